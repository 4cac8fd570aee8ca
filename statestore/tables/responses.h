// responses.mdb: replies of the Responses API. Nothing can recompute them, so they have a file of their own, and go
// only when they expire or are deleted. A deleted one leaves a row without content, which a late copy cannot replace.
#pragma once

#include "statestore/protocol.h"
#include "statestore/tables/database.h"

Database *responses_open(const char *path, bool read_only, Error *error);

// ERROR_NOT_FOUND if it is absent. The caller frees it.
Store__Response *responses_get(Database *database, const Key *key, Error *error);
// ERROR_LIMIT if the tenant's responses would take more than `quota`. A deletion always fits.
bool responses_put(Database *database, const Key *key, const Store__Response *response, uint64_t quota, Error *error);
// Appends the keys of those that the tenant made up to that time, and has not deleted.
bool responses_list(Database *database, const Key *tenant, int64_t made_by_ms, KeyList *keys, Error *error);
// Deletes the same.
bool responses_remove(Database *database, const char *tenant, int64_t made_by_ms, Error *error);
// Counts those that are damaged. A repair drops them without a trace, so that a read brings back another store's copy.
bool responses_audit(Database *database, bool repair, uint64_t *damaged, Error *error);
bool responses_expire(Database *database, int64_t made_before_ms, Error *error);
bool responses_count(Database *database, uint64_t *count, uint64_t *bytes, Error *error);
