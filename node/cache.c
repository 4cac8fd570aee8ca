#include "node/cache.h"

#include <sys/param.h>

enum { STRIDE = 16 }; // tokens that are compared at once

void cache_init(Cache *cache, const CacheSize *size) {
    *cache = (Cache){
        .size = *size,
        .states = free_list_create(size->state_count),
        .blocks = free_list_create(size->block_count),
        .pages = free_list_create(size->page_count),
        .pages_per_state = (int)howmany(size->state_bytes, size->token_bytes * BLOCK_TOKENS),
    };
}

void cache_free(Cache *cache) {
    for (size_t i = cache->checkpoints.count; i-- > 0;)
        cache_forget(cache, cache->checkpoints.items[i]);
    array_free(&cache->checkpoints);
    array_free(&cache->jobs);
    free_list_destroy(&cache->states);
    free_list_destroy(&cache->blocks);
    free_list_destroy(&cache->pages);
}

static FreeList *block_pool(Cache *cache, Memory memory) {
    return memory == VRAM ? &cache->blocks : &cache->pages;
}

static void hold_block(Cache *cache, Block *block, Memory memory) {
    if (block->holds[memory]++ == 0)
        block->index[memory] = free_list_take(block_pool(cache, memory));
}

static void release_block(Cache *cache, Block *block, Memory memory) {
    if (--block->holds[memory] == 0)
        free_list_give(block_pool(cache, memory), block->index[memory]);
}

static void free_block_if_unknown(Block *block) {
    if (block->listings == 0 && block->users == 0)
        free(block);
}

Block *cache_new_block(Cache *cache) {
    Block *block = memory_zeroed(1, sizeof *block);
    cache_use_block(cache, block);
    return block;
}

void cache_use_block(Cache *cache, Block *block) {
    hold_block(cache, block, VRAM);
    cache->blocks_in_use += block->users++ == 0;
}

void cache_leave_block(Cache *cache, Block *block) {
    release_block(cache, block, VRAM);
    cache->blocks_in_use -= --block->users == 0;
    free_block_if_unknown(block);
}

static void seal_block(Block *block, Sequence *sequence, int start, int end) {
    block->token_count = end - start;
    block->key = sequence_key(sequence, end);
    memcpy(block->tokens, sequence->tokens + start, (size_t)block->token_count * sizeof(int32_t));
}

Checkpoint *cache_add(Cache *cache, Sequence *sequence, int position, Block *const *blocks, CheckpointKind kind,
                      double now) {
    Checkpoint *checkpoint = memory_alloc(1, sizeof *checkpoint);
    *checkpoint = (Checkpoint){
        .origin = origin_share(sequence->origin),
        .key = sequence_key(sequence, position),
        .position = position,
        .blocks = memory_alloc((size_t)blocks_for(position), sizeof(Block *)),
        .block_count = blocks_for(position),
        .pins[VRAM] = 1,
        .kind = kind,
        .used_at = now,
    };
    for (int i = 0; i < checkpoint->block_count; i++) {
        Block *block = blocks[i] ? blocks[i] : memory_zeroed(1, sizeof *block);
        if (block->token_count == 0)
            seal_block(block, sequence, i * BLOCK_TOKENS, MIN((i + 1) * BLOCK_TOKENS, position));
        block->listings++;
        checkpoint->blocks[i] = block;
    }
    array_push(&cache->checkpoints, checkpoint);
    return checkpoint;
}

int cache_blocks_lacking(const Checkpoint *checkpoint, Memory memory) {
    int count = 0;
    for (int i = 0; i < checkpoint->block_count; i++)
        count += checkpoint->blocks[i]->holds[memory] == 0;
    return count;
}

void cache_hold(Cache *cache, Checkpoint *checkpoint, Memory memory) {
    checkpoint->copies[memory] = COPY_FILLING;
    for (int i = 0; i < checkpoint->block_count; i++)
        hold_block(cache, checkpoint->blocks[i], memory);
    if (memory == VRAM)
        return;
    checkpoint->state_pages = memory_alloc((size_t)cache->pages_per_state, sizeof(int));
    for (int i = 0; i < cache->pages_per_state; i++)
        checkpoint->state_pages[i] = free_list_take(&cache->pages);
}

static void release_copy(Cache *cache, Checkpoint *checkpoint, Memory memory) {
    if (checkpoint->copies[memory] == COPY_ABSENT)
        return;
    checkpoint->copies[memory] = COPY_ABSENT;
    for (int i = 0; i < checkpoint->block_count; i++)
        release_block(cache, checkpoint->blocks[i], memory);
    if (memory == VRAM) {
        free_list_give(&cache->states, checkpoint->state);
        return;
    }
    for (int i = 0; i < cache->pages_per_state; i++)
        free_list_give(&cache->pages, checkpoint->state_pages[i]);
    free(checkpoint->state_pages);
    checkpoint->state_pages = NULL;
}

static void remove_if_done(Cache *cache, Checkpoint *checkpoint) {
    bool has_copy = checkpoint->copies[VRAM] != COPY_ABSENT || checkpoint->copies[RAM] != COPY_ABSENT;
    if (checkpoint->pins[VRAM] || checkpoint->pins[RAM] || (has_copy && !checkpoint->is_forgotten))
        return;
    release_copy(cache, checkpoint, VRAM);
    release_copy(cache, checkpoint, RAM);
    for (int i = 0; i < checkpoint->block_count; i++) {
        checkpoint->blocks[i]->listings--;
        free_block_if_unknown(checkpoint->blocks[i]);
    }
    // The last takes its place, so a loop that removes must run backwards.
    Checkpoints *all = &cache->checkpoints;
    size_t place = --all->count;
    while (all->items[place] != checkpoint)
        place--;
    all->items[place] = all->items[all->count];
    origin_release(checkpoint->origin);
    free(checkpoint->blocks);
    free(checkpoint);
}

void cache_drop(Cache *cache, Checkpoint *checkpoint, Memory memory) {
    assert(checkpoint->pins[memory] == 0);
    release_copy(cache, checkpoint, memory);
    remove_if_done(cache, checkpoint);
}

void cache_unpin(Cache *cache, Checkpoint *checkpoint, Memory memory) {
    assert(checkpoint->pins[memory] > 0);
    checkpoint->pins[memory]--;
    remove_if_done(cache, checkpoint);
}

void cache_forget(Cache *cache, Checkpoint *checkpoint) {
    checkpoint->is_forgotten = true;
    if (checkpoint->storage == STORAGE_QUEUED)
        checkpoint->storage = STORAGE_NONE;
    remove_if_done(cache, checkpoint);
}

static bool shares_blocks(const Checkpoint *checkpoint, Sequence *sequence, int count) {
    if (count >= sequence->chain.count)
        sequence_key(sequence, count * BLOCK_TOKENS);
    return key_equal(&checkpoint->blocks[count - 1]->key, &sequence->chain.bases[count]);
}

int checkpoint_overlap(const Checkpoint *checkpoint, Sequence *sequence) {
    if (checkpoint->is_forgotten || !key_equal(&checkpoint->origin->root, &sequence->origin->root))
        return 0;
    int limit = MIN(checkpoint->position, sequence->count);
    // Most checkpoints are strangers, so the search for the last shared block starts at the first.
    int low = 0, high = limit / BLOCK_TOKENS;
    for (int probe = 1; low < high; probe = (low + high + 1) / 2) {
        if (shares_blocks(checkpoint, sequence, probe))
            low = probe;
        else
            high = probe - 1;
    }
    int start = low * BLOCK_TOKENS;
    if (start == limit)
        return limit;
    const int32_t *own = checkpoint->blocks[low]->tokens, *other = sequence->tokens + start;
    int count = MIN(limit - start, BLOCK_TOKENS), same = 0;
    while (same + STRIDE <= count && memcmp(own + same, other + same, STRIDE * sizeof *own) == 0)
        same += STRIDE;
    while (same < count && own[same] == other[same])
        same++;
    return start + same;
}

Checkpoint *cache_find_key(const Cache *cache, const Key *key) {
    for (size_t i = 0; i < cache->checkpoints.count; i++) {
        Checkpoint *checkpoint = cache->checkpoints.items[i];
        if (!checkpoint->is_forgotten && key_equal(&checkpoint->key, key))
            return checkpoint;
    }
    return NULL;
}

Match cache_match(const Cache *cache, Sequence *sequence, bool is_patient) {
    Match match = {0};
    int nearest_overlap = 0;
    for (size_t i = 0; i < cache->checkpoints.count; i++) {
        Checkpoint *checkpoint = cache->checkpoints.items[i];
        int overlap = checkpoint_overlap(checkpoint, sequence);
        match.known = MAX(match.known, overlap);
        if (checkpoint->copies[VRAM] == COPY_READY && overlap > nearest_overlap) {
            match.nearest = checkpoint;
            nearest_overlap = overlap;
        }
        bool is_here = checkpoint->copies[VRAM] == COPY_READY || checkpoint->copies[RAM] == COPY_READY;
        if (overlap == checkpoint->position && overlap < sequence->count && (is_here || is_patient) &&
            (!match.longest || overlap > match.longest->position))
            match.longest = checkpoint;
    }
    return match;
}
