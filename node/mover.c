#include "node/mover.h"

#include "common/clock.h"
#include "common/pool.h"

#include <sys/param.h>

struct Mover {
    Engine *engine;
    Inbox *inbox;
    size_t state_bytes, token_bytes, page_bytes;
    uint8_t *pages;
    void *store_buffers;
    StoreClient *stores;
    Pool *lanes[JOB_KIND_COUNT];
};

typedef struct {
    Mover *mover;
    Job *job;
} Task;

static uint8_t *page_at(const Mover *mover, int page) {
    return mover->pages + (size_t)page * mover->page_bytes;
}

// ---- Between VRAM and RAM

static bool move_page(const Task *task, Region region, int page) {
    Job *job = task->job;
    Engine *engine = task->mover->engine;
    uint8_t *bytes = page_at(task->mover, page);
    return job->kind == JOB_SPILL ? engine_read(engine, region, bytes, &job->error)
                                  : engine_write(engine, region, bytes, &job->error);
}

static bool move_locally(Task *task) {
    const Mover *mover = task->mover;
    const Checkpoint *checkpoint = task->job->checkpoint;
    for (size_t offset = 0; offset < mover->state_bytes; offset += mover->page_bytes) {
        Region region = {REGION_STATE, checkpoint->state, offset, MIN(mover->page_bytes, mover->state_bytes - offset)};
        if (!move_page(task, region, checkpoint->state_pages[offset / mover->page_bytes]))
            return false;
    }
    for (int i = 0; i < checkpoint->block_count; i++) {
        const Block *block = checkpoint->blocks[i];
        Region region = {REGION_BLOCK, block->index[VRAM], 0, (size_t)block->token_count * mover->token_bytes};
        if (!task->job->skip_blocks[i] && !move_page(task, region, block->index[RAM]))
            return false;
    }
    return true;
}

// ---- To and from the stores

static StoreSequence store_sequence(const Origin *origin, const int32_t *tokens, int count) {
    return (StoreSequence){.owner = origin->owner,
                           .tokens = tokens,
                           .token_count = count,
                           .conversation = origin->conversation,
                           .marks = origin->message_ends,
                           .mark_count = origin->message_count};
}

static bool find(Task *task) {
    Job *job = task->job;
    StoreSequence sequence = store_sequence(job->origin, job->tokens, job->token_count);
    return store_find(task->mover->stores, &sequence, job->after, &job->found, &job->error);
}

static Region region_of(const Checkpoint *checkpoint, const Piece *piece) {
    if (piece->kind == PIECE_STATE)
        return (Region){REGION_STATE, checkpoint->state, piece->offset, piece->size};
    return (Region){REGION_BLOCK, checkpoint->blocks[piece->block]->index[VRAM], piece->offset, piece->size};
}

static bool write_piece(void *context, const Piece *piece, const void *bytes, Error *error) {
    const Task *task = context;
    return engine_write(task->mover->engine, region_of(task->job->checkpoint, piece), bytes, error);
}

static bool fetch(Task *task) {
    Job *job = task->job;
    return store_fetch(task->mover->stores, job->stored, job->skip_blocks, write_piece, task, &job->traffic,
                       &job->error);
}

static const void *read_piece(void *context, const Piece *piece, void *buffer, Error *error) {
    const Task *task = context;
    const Mover *mover = task->mover;
    const Checkpoint *checkpoint = task->job->checkpoint;
    if (task->job->source == VRAM)
        return engine_read(mover->engine, region_of(checkpoint, piece), buffer, error) ? buffer : NULL;
    if (piece->kind == PIECE_BLOCK)
        return page_at(mover, checkpoint->blocks[piece->block]->index[RAM]);
    for (size_t done = 0; done < piece->size;) {
        size_t offset = piece->offset + done, within = offset % mover->page_bytes;
        size_t size = MIN(piece->size - done, mover->page_bytes - within);
        memcpy((uint8_t *)buffer + done, page_at(mover, checkpoint->state_pages[offset / mover->page_bytes]) + within,
               size);
        done += size;
    }
    return buffer;
}

static bool put(Task *task) {
    Job *job = task->job;
    const Checkpoint *checkpoint = job->checkpoint;
    int32_t *tokens = memory_alloc((size_t)checkpoint->position, sizeof *tokens);
    for (int i = 0; i < checkpoint->block_count; i++)
        memcpy(tokens + (size_t)i * BLOCK_TOKENS, checkpoint->blocks[i]->tokens,
               (size_t)checkpoint->blocks[i]->token_count * sizeof *tokens);
    StoreSequence sequence = store_sequence(checkpoint->origin, tokens, checkpoint->position);
    if (checkpoint->kind == CHECKPOINT_SYSTEM)
        sequence.conversation = key_conversation(&sequence.owner, tokens, checkpoint->position);
    bool is_done =
        store_put(task->mover->stores, &sequence, job->digests, read_piece, task, &job->traffic, &job->error);
    free(tokens);
    return is_done;
}

// ---- Workers

// One thread keeps spills in order, and one loads; either alone fills PCIe. The store client has workers of its own.
static const struct {
    const char *name;
    int thread_count;
    bool (*run)(Task *task);
} lanes[JOB_KIND_COUNT] = {
    [JOB_SPILL] = {"spill", 1, move_locally},
    [JOB_LOAD] = {"load", 1, move_locally},
    [JOB_FIND] = {"find", 8, find},
    [JOB_FETCH] = {"fetch", 2, fetch},
    [JOB_PUT] = {"put", 1, put},
};

static void run_task(void *argument) {
    Task *task = argument;
    Job *job = task->job;
    double start = clock_seconds();
    if (lanes[job->kind].run(task))
        job->error.status = ERROR_NONE;
    job->seconds = clock_seconds() - start;
    inbox_post(task->mover->inbox, (Mail){MAIL_JOB_DONE, .job = job});
    free(task);
}

void mover_start(Mover *mover, Job *job) {
    pool_submit(mover->lanes[job->kind], run_task, memory_copy(&(Task){mover, job}, 1, sizeof(Task)));
}

static bool open_stores(Mover *mover, StoreClientOptions options, Error *error) {
    options.buffers = engine_host_alloc(mover->engine, store_client_buffer_bytes(&options.model), error);
    mover->store_buffers = options.buffers;
    mover->stores = options.buffers ? store_client_open(&options, error) : NULL;
    return mover->stores != NULL;
}

static bool open_pages(Mover *mover, int page_count, Error *error) {
    mover->pages = engine_host_alloc(mover->engine, (size_t)page_count * mover->page_bytes, error);
    return mover->pages || error_wrap(error, "cannot get the memory of --cache-ram; lower it");
}

Mover *mover_open(Engine *engine, int page_count, const StoreClientOptions *stores, Inbox *inbox, Error *error) {
    const EnginePlan *plan = engine_plan(engine);
    Mover *mover = memory_alloc(1, sizeof *mover);
    *mover = (Mover){engine, inbox, plan->state_bytes, plan->token_bytes, plan->token_bytes * BLOCK_TOKENS};
    if ((page_count && !open_pages(mover, page_count, error)) ||
        (stores->url_count && !open_stores(mover, *stores, error))) {
        mover_close(mover);
        return NULL;
    }
    for (int kind = 0; kind < JOB_KIND_COUNT; kind++)
        mover->lanes[kind] = pool_create(lanes[kind].name, lanes[kind].thread_count);
    return mover;
}

void mover_close(Mover *mover) {
    if (!mover)
        return;
    for (int kind = 0; kind < JOB_KIND_COUNT; kind++)
        pool_destroy(mover->lanes[kind]);
    if (mover->stores)
        store_client_close(mover->stores);
    engine_host_free(mover->engine, mover->store_buffers);
    engine_host_free(mover->engine, mover->pages);
    free(mover);
}
