#include "node/job.h"

static Job *start(Cache *cache, JobKind kind, Checkpoint *checkpoint) {
    Job *job = memory_alloc(1, sizeof *job);
    *job = (Job){.kind = kind, .references = 1, .checkpoint = checkpoint};
    array_push(&cache->jobs, job);
    return job;
}

static Memory target_of(JobKind kind) {
    return kind == JOB_SPILL ? RAM : VRAM;
}

Job *job_start_move(Cache *cache, JobKind kind, Checkpoint *checkpoint) {
    Job *job = start(cache, kind, checkpoint);
    Memory target = target_of(kind);
    job->skip_blocks = memory_alloc((size_t)checkpoint->block_count, sizeof(bool));
    for (int i = 0; i < checkpoint->block_count; i++)
        job->skip_blocks[i] = checkpoint->blocks[i]->holds[target] > 0;
    cache_hold(cache, checkpoint, target);
    if (target == VRAM)
        checkpoint->state = free_list_take(&cache->states);
    checkpoint->pins[VRAM]++;
    checkpoint->pins[RAM]++;
    return job;
}

Job *job_start_find(Cache *cache, const Sequence *sequence, int after) {
    Job *job = start(cache, JOB_FIND, NULL);
    job->origin = origin_share(sequence->origin);
    job->token_count = sequence->count - 1;
    job->tokens = memory_copy(sequence->tokens, (size_t)job->token_count, sizeof(int32_t));
    job->after = after;
    return job;
}

Job *job_start_put(Cache *cache, Checkpoint *checkpoint) {
    Job *job = start(cache, JOB_PUT, checkpoint);
    // A slow store should tie up RAM rather than VRAM.
    job->source = checkpoint->copies[RAM] == COPY_READY ? RAM : VRAM;
    job->digests = memory_alloc((size_t)checkpoint->block_count, sizeof(Digest));
    for (int i = 0; i < checkpoint->block_count; i++)
        job->digests[i] = checkpoint->blocks[i]->digest;
    checkpoint->pins[job->source]++;
    checkpoint->storage = STORAGE_WRITING;
    return job;
}

static void finish_move(Cache *cache, const Job *job) {
    Checkpoint *checkpoint = job->checkpoint;
    if (job->error.status)
        cache_forget(cache, checkpoint);
    else
        checkpoint->copies[target_of(job->kind)] = COPY_READY;
    cache_unpin(cache, checkpoint, VRAM);
    cache_unpin(cache, checkpoint, RAM);
}

static void finish_put(Cache *cache, const Job *job) {
    Checkpoint *checkpoint = job->checkpoint;
    checkpoint->storage = job->error.status ? STORAGE_NONE : STORAGE_DONE;
    for (int i = 0; i < checkpoint->block_count; i++)
        checkpoint->blocks[i]->digest = job->digests[i];
    cache_unpin(cache, checkpoint, job->source);
}

void job_finish(Cache *cache, Job *job) {
    if (job->kind == JOB_PUT)
        finish_put(cache, job);
    else if (job->kind != JOB_FIND)
        finish_move(cache, job);
    job->is_finished = true;
    job->checkpoint = NULL;
    job_release(job);
}

Job *job_share(Job *job) {
    job->references++;
    return job;
}

void job_release(Job *job) {
    while (job && --job->references == 0) {
        if (job->kind == JOB_FIND) {
            store_found_free(&job->found);
            origin_release(job->origin);
        }
        Job *find = job->find;
        free(job->skip_blocks);
        free(job->digests);
        free(job->tokens);
        free(job);
        job = find;
    }
}
