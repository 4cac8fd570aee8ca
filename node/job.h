// Work that must not hold up a step: moving a checkpoint's bytes, and asking the stores. The scheduler's thread makes
// and finishes jobs; in between, a worker (mover.h) reads what the job has pinned, and fills in the result.
#pragma once

#include "node/cache.h"

// Spills must run, and be finished, in the order they were made, and loads too: a later one skips the blocks that it
// shares with an earlier one.
typedef enum {
    JOB_SPILL, // VRAM to RAM
    JOB_LOAD,  // RAM to VRAM
    JOB_FIND,  // which checkpoints do the stores have?
    JOB_FETCH, // a store to VRAM
    JOB_PUT,   // VRAM or RAM to the stores
    JOB_KIND_COUNT,
} JobKind;

typedef struct Job {
    JobKind kind;
    int references; // the scheduler's thread only
    bool is_finished;

    Checkpoint *checkpoint; // all but FIND
    bool *skip_blocks;      // SPILL, LOAD, FETCH: they are there already
    Memory source;          // PUT
    Digest *digests;        // PUT: in and out

    Origin *origin; // FIND
    int32_t *tokens;
    int token_count, after;
    StoreFound found;

    struct Job *find; // FETCH: it moves one of this job's findings
    const StoreCheckpoint *stored;

    Error error; // ERROR_NONE on success
    StoreTraffic traffic;
    double seconds;
} Job;

// Each of these leaves the job in cache->jobs, with one reference that job_finish() gives up.

// Takes the room for the checkpoint's copy in the other memory: SPILL, LOAD or FETCH.
Job *job_start_move(Cache *cache, JobKind kind, Checkpoint *checkpoint);
Job *job_start_find(Cache *cache, const Sequence *sequence, int after);
Job *job_start_put(Cache *cache, Checkpoint *checkpoint);

// Books the result. A checkpoint that could not be moved is forgotten.
void job_finish(Cache *cache, Job *job);

// Between VRAM and RAM.
static inline bool job_is_copy(const Job *job) {
    return job->kind == JOB_SPILL || job->kind == JOB_LOAD;
}

Job *job_share(Job *job);
// Takes NULL.
void job_release(Job *job);
