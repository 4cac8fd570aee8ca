// Taking checkpoints out of checkpoints.mdb: for room, for age, on request, and for damage. Each works in bounded
// transactions of its own, beside other readers and writers.
#pragma once

#include "statestore/tables/checkpoints.h"

// Evicts until `bytes` more fit the capacity, and `extra_bytes` at least are freed, or nothing is left.
bool upkeep_make_room(Database *database, uint64_t bytes, uint64_t extra_bytes, Error *error);

// Drops what has outlived its time, and rebuilds if damage was met. Writes nothing when there is nothing to do.
bool upkeep_expire(Database *database, int64_t now_ms, Error *error);

bool upkeep_remove(Database *database, const Store__Remove *request, Store__Removed *removed, Error *error);

// Lists the damaged checkpoints. `suspects` are digests; those that are intact count for nothing.
bool upkeep_audit(Database *database, const Store__Audit *request, Bytes suspects, KeyList *damaged, Error *error);
