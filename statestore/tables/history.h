// What outlives checkpoints: the records that explain misses, and the removals that keep copies from coming back.
#pragma once

#include "common/array.h"
#include "statestore/tables/schema.h"

// NULL if there is none. The caller frees it.
Store__Record *record_get(Txn *txn, const Key *conversation);
// Keeps the last few checkpoints of the record that it replaces.
void record_put(Txn *txn, const Key *conversation, const Store__Record *record, int64_t now_ms);
void record_delete(Txn *txn, const Key *conversation);

typedef ARRAY(Store__Removal *) Removals;

void removals_get(Txn *txn, Removals *removals);
void removals_free(Removals *removals);
// The newest 256 are kept.
void removal_add(Txn *txn, const Store__Removal *removal);
// Whether a removal after its making, and by `until_ms`, chose this checkpoint. One by age does not: it is in use now.
bool removals_cover(Txn *txn, const Store__Manifest *manifest, int64_t until_ms);
