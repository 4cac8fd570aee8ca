// Checkpoints, and the tables that follow from them. One is in the table only while all its pieces are.
#pragma once

#include "common/array.h"
#include "statestore/tables/schema.h"
#include "statestore/tables/sieve.h"

typedef struct {
    int64_t used_ms;
    uint64_t hits, rank;
} Use;

typedef ARRAY(uint32_t) PieceNumbers;

// NULL if it is absent or damaged. The caller frees it.
Store__Manifest *checkpoint_get(Txn *txn, const Key *key);
Use checkpoint_use(Txn *txn, const Key *key);

void checkpoints_fill_sieve(Txn *txn, Sieve *sieve);
// The longest checkpoints of these tokens above `after` that pass the sieve, longest first. Returns how many.
size_t checkpoints_find(Txn *txn, const Sieve *sieve, const Key *root, const int32_t *tokens, int token_count,
                        int after, Store__Manifest *found[STORE_MAX_FOUND]);

uint64_t checkpoint_cost(size_t manifest_bytes);
// Either stores it or lists the pieces that are lacking. One with that key already stays, and counts as used.
void checkpoint_add(Txn *txn, const Store__Manifest *manifest, int64_t now_ms, PieceNumbers *missing);
void checkpoint_touch(Txn *txn, const Key *key, bool is_hit, int64_t now_ms);
void checkpoint_delete(Txn *txn, const Key *key);

// Whether the manifest is readable and names only pieces that are there and not among `bad`, which is sorted.
bool checkpoint_is_whole(Txn *txn, const Key *key, const KeyList *bad);
// Drops the checkpoints that are not whole, and works out all else again from those that are.
void checkpoints_rebuild(Txn *txn);
