// How many tokens to draft, and from how much of the vocabulary. Plain data.
//
// A step's drafts are chosen to give the most tokens a second, from each stream's recent acceptance and from what steps
// of each length have been measured to cost. That may be none; a rare probe then keeps both estimates alive.
#pragma once

#include "engine/engine.h"

enum { BATCH_CLASSES = 11 }; // 1, 2, up to 4, up to 8, ...

// Recent drafts that had their chance, since all before them were accepted.
typedef struct {
    double accepted, tried;
} Acceptance;

// One stream's.
typedef struct {
    Acceptance acceptance;
    double outside_share; // of recent tokens, beyond the slice
    int drafted, accepted;
} DraftHistory;

typedef struct {
    int limit;
    int slice; // the ids below it are the likely ones; 0 for all
    const int32_t *token_types;
    Acceptance acceptance;                       // over all streams: where a new one starts
    double costs[BATCH_CLASSES][MAX_DRAFTS + 1]; // of a step, by its drafts, in any one unit
    int steps_to_probe, probes;
    struct {
        int streams, length;
        double seconds;
    } last; // step
} Drafting;

// `slice` may be below 0, for what suits the vocabulary.
Drafting drafting_create(int limit, int slice, const Vocabulary *vocabulary);
// For a stream that goes on after these tokens.
void drafting_begin(const Drafting *drafting, DraftHistory *history, const int32_t *tokens, int count);

typedef struct {
    const DraftHistory *history;
    int most;   // that it has room for
    int length; // the result
} DraftChoice;

// Sets each stream's length, to at most `most`, and returns the longest that was considered.
int drafting_choose(Drafting *drafting, DraftChoice *streams, int count, int most);
// StepItem.draft_vocabulary.
int drafting_slice(const Drafting *drafting, const DraftHistory *history);

void drafting_note_result(Drafting *drafting, DraftHistory *history, int drafted, const StepResult *result);
// `streams` is 0 for a step that also read a prompt.
void drafting_note_step(Drafting *drafting, int streams, int length, double seconds);
