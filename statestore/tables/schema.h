// The tables and counters of checkpoints.mdb, which docs/cache.md describes. The counters' numbers are stored.
#pragma once

#include "statestore/protocol.h"
#include "statestore/tables/database.h"

enum {
    TABLE_PIECES,      // digest -> PieceRow
    TABLE_CHUNKS,      // digest, number -> a run of the encoded piece
    TABLE_LOOSE,       // index: the pieces that no checkpoint names yet, by arrival
    TABLE_CHECKPOINTS, // key -> Manifest
    TABLE_USES,        // key -> Use
    TABLE_POSITIONS,   // base key, tokens after it -> how many checkpoints lie there
    TABLE_RANKS,       // index: checkpoints in the order of eviction
    TABLE_AGES,        // index: checkpoints by last use
    TABLE_GROUPS,      // hash of model and tenant -> Group
    TABLE_RECORDS,     // conversation -> Record
    TABLE_RECORD_AGES, // index: records by last write
    TABLE_REMOVALS,    // time, id -> Removal
};

#define CHECKPOINT_TABLE_NAMES                                                                                         \
    {                                                                                                                  \
        "pieces", "chunks", "loose", "checkpoints", "uses", "positions", "ranks", "ages", "groups", "records",         \
            "record_ages", "removals", NULL                                                                            \
    }

enum {
    COUNTER_ID,
    COUNTER_CAPACITY, // as last served with, for work on the directory alone
    COUNTER_TTL_MS,
    COUNTER_USED_BYTES, // by pieces and checkpoints
    COUNTER_RECORD_BYTES,
    COUNTER_WRITTEN_BYTES,
    COUNTER_HITS,
    COUNTER_EVICTED,
    COUNTER_EXPIRED,
    COUNTER_DAMAGED,
    COUNTER_REMOVAL_SUM,
    COUNTER_NEEDS_REBUILD, // damage was met, so the counts may be off
};

static inline uint64_t used_bytes(const Txn *txn) {
    return txn->counters[COUNTER_USED_BYTES] + txn->counters[COUNTER_RECORD_BYTES];
}
