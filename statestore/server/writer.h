// Applies the requests that add to checkpoints.mdb (pieces, commits and uses) on one thread. Those that arrive while
// a transaction is being synced share the next one, and a commit is answered once it is on disk.
#pragma once

#include "statestore/protocol.h"
#include "statestore/tables/directory.h"
#include "statestore/tables/sieve.h"

typedef struct Writer Writer;

Writer *writer_create(const Directory *directory, Sieve *sieve, uint64_t capacity);
// Answers what is queued first. Takes NULL.
void writer_destroy(Writer *writer);

// From any thread. Each checks the request and, unless it returns false, answers the call, now or later.
bool writer_put_piece(Writer *writer, RpcCall *call, Error *error);
bool writer_commit(Writer *writer, RpcCall *call, Error *error);
bool writer_use(Writer *writer, RpcCall *call, Error *error);
