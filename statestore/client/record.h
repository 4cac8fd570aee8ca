// Conversation records: making one, and reading from one why a prompt missed. Plain functions over plain data.
#pragma once

#include "statestore/protocol.h"

enum { RECORD_MAX_MARKS = 128 };

// The record points into the struct, which therefore stays where it is.
typedef struct {
    Store__Record record;
    Store__Record__Point points[RECORD_MAX_MARKS + 1], *pointers[RECORD_MAX_MARKS + 1];
} RecordDraft;

// For a checkpoint at the sequence's end.
void record_draft(RecordDraft *draft, const StoreSequence *sequence, const Key *root);

// Why nothing beyond `position` was found for this sequence. Sets `changed_message` for a changed history.
StoreMiss record_explain(const Store__Record *record, const StoreSequence *sequence, const Key *root, int position,
                         int *changed_message);
