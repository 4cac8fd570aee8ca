// All of a fleet's stores as one, without bytes: checkpoints that share their blocks, evicted by the stores' own rank.
// Rendezvous hashing gives each store a like share of conversations, so `capacity` is their sum over the replicas.
#pragma once

#include "node/job.h"

typedef struct {
    uint64_t capacity;
    bool is_plain_lru; // to compare with
    size_t state_bytes, token_bytes;
    int vocabulary_size; // tokens are those of workload.h
} PaperStoreOptions;

// Bytes are before compression and replication.
typedef struct {
    uint64_t used_bytes, written_bytes, fetched_bytes;
    uint64_t lookups, lookup_bytes; // a put makes one too
} PaperStoreCounts;

typedef struct PaperStore PaperStore;

PaperStore *paper_store_create(const PaperStoreOptions *options);
void paper_store_destroy(PaperStore *store);
PaperStoreCounts paper_store_counts(const PaperStore *store);

// Does a FIND, a FETCH or a PUT at once, and fills in its result and its traffic.
void paper_store_run(PaperStore *store, Job *job);
// The bytes that a SPILL, a LOAD or a FETCH moves.
size_t job_bytes(const Job *job, size_t state_bytes, size_t token_bytes);
