#include "node/holdings.h"

#include "node/eviction.h"

void holdings_append_block(Request *request, Block *block) {
    request->blocks[request->block_count] = block;
    request->block_table[request->block_count++] = block->index[VRAM];
}

void holdings_unpin(Scheduler *scheduler, Request *request) {
    if (request->checkpoint)
        cache_unpin(&scheduler->cache, request->checkpoint, VRAM);
    request->checkpoint = NULL;
}

static Checkpoint *add_checkpoint(Scheduler *scheduler, Request *request, const Stop *stop, double now) {
    Cache *cache = &scheduler->cache;
    int count = blocks_for(stop->position);
    Block **blocks = memory_copy(request->blocks, (size_t)count, sizeof(Block *));
    if (stop->tail)
        blocks[count - 1] = stop->tail;
    Checkpoint *checkpoint = cache_add(cache, &request->sequence, stop->position, blocks, stop->kind, now);
    free(blocks);
    cache_hold(cache, checkpoint, VRAM);
    checkpoint->copies[VRAM] = COPY_READY;
    checkpoint->state = stop->state;
    checkpoint->trunk = request->header;
    checkpoint->turns = request->turns;
    if (stop->kind == CHECKPOINT_HEADER || stop->kind == CHECKPOINT_INTERVAL)
        eviction_thin(cache, checkpoint, &request->sequence, request->anchor, now);
    int stored = request->stored <= stop->position ? request->stored : 0;
    writer_consider(&scheduler->writer, cache, &scheduler->costs, checkpoint, &request->sequence, stored);
    return checkpoint;
}

Checkpoint *holdings_checkpoint(Scheduler *scheduler, Request *request, const Stop *stop, double now) {
    Cache *cache = &scheduler->cache;
    Key key = sequence_key(&request->sequence, stop->position);
    Checkpoint *twin = cache_find_key(cache, &key), *checkpoint = NULL;
    if (twin) {
        twin->used_at = now;
        twin->standing = STANDING_CURRENT;
        free_list_give(&cache->states, stop->state);
    } else {
        checkpoint = add_checkpoint(scheduler, request, stop, now);
    }
    if (stop->tail)
        cache_leave_block(cache, stop->tail);
    request->last_checkpoint = stop->position;
    return checkpoint;
}

Checkpoint *holdings_release(Scheduler *scheduler, Request *request, const CheckpointKind *kind, double now) {
    Checkpoint *checkpoint = NULL;
    if (kind)
        checkpoint = holdings_checkpoint(scheduler, request, &(Stop){request->position, *kind, request->state}, now);
    else if (request->phase == PHASE_RESTORING || request->phase == PHASE_RUNNING)
        free_list_give(&scheduler->cache.states, request->state);
    while (request->block_count > 0)
        cache_leave_block(&scheduler->cache, request->blocks[--request->block_count]);
    holdings_unpin(scheduler, request);
    holdings_wake_followers(scheduler, request);
    request->phase = PHASE_WAITING;
    request->is_decoding = request->is_yielding = request->can_checkpoint = false;
    request->stop_count = 0;
    return checkpoint;
}

void holdings_wake_followers(Scheduler *scheduler, const Request *leader) {
    for (size_t i = 0; i < scheduler->active.count; i++)
        if (scheduler->active.items[i]->leader == leader)
            scheduler->active.items[i]->leader = NULL;
}
