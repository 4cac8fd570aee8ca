// The requests that do not go through the writer. Each runs to its end on the calling thread, and either answers the
// call or returns false.
#pragma once

#include "statestore/protocol.h"
#include "statestore/store.h"
#include "statestore/tables/sieve.h"

typedef struct {
    Directory directory;
    uint64_t response_quota;
    Sieve sieve;
} Shelf;

typedef bool Query(const Shelf *shelf, RpcCall *call, Error *error);

Query query_hello, query_find, query_has_piece, query_get_piece, query_stats, query_list, query_scrub, query_audit,
    query_remove, query_removals, query_get_response, query_put_response, query_count_responses;
