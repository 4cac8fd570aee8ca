#include "node/eviction.h"

#include "node/job.h"

enum { SHARED_HITS = 3 }; // with so many, a checkpoint serves more than one line of a conversation

// Conversations that take turns, and are too many to fit, would each be evicted just before their turn if all were
// worth the same. A draw from the key, mostly low, lets some stay for a hit, and hits keep them on.
static double lucky_likelihood(const Checkpoint *checkpoint) {
    double draw = checkpoint->key.bytes[0] / 255.0, cube = draw * draw * draw;
    return checkpoint->hits + checkpoint->turns ? 8 + 8 * cube : 1 + 7 * cube * cube;
}

static double likelihood(const Checkpoint *checkpoint) {
    if (checkpoint->standing != STANDING_CURRENT)
        return checkpoint->standing == STANDING_OLDER ? 1.0 / 16 : 1e-4;
    if (checkpoint->kind == CHECKPOINT_PAUSE)
        return 1e6;
    if (checkpoint->kind == CHECKPOINT_END)
        return 1;
    return lucky_likelihood(checkpoint);
}

double checkpoint_value(const Cache *cache, const Checkpoint *checkpoint, double now) {
    // A reply's end adds only the reply to what the checkpoint at its header saves, and holds.
    int tokens = checkpoint->position - (checkpoint->kind == CHECKPOINT_END ? checkpoint->trunk : 0);
    double bytes = (double)cache->size.state_bytes + (double)cache->size.token_bytes * tokens;
    return likelihood(checkpoint) * tokens / bytes / (now - checkpoint->used_at + 0.01);
}

typedef struct {
    Checkpoint *checkpoint;
    double rank;
} Candidate;
typedef ARRAY(Candidate) Candidates;

// Few are wanted of many, so they are not sorted.
static Checkpoint *take_lowest(Candidates *candidates) {
    if (candidates->count == 0)
        return NULL;
    Candidate *lowest = candidates->items;
    for (size_t i = 1; i < candidates->count; i++)
        if (candidates->items[i].rank < lowest->rank)
            lowest = &candidates->items[i];
    Checkpoint *checkpoint = lowest->checkpoint;
    *lowest = candidates->items[--candidates->count];
    return checkpoint;
}

// Frees the RAM for a copy of `newcomer`, at the cost of less valuable checkpoints only.
static Room make_ram_room(Cache *cache, const Checkpoint *newcomer, double now) {
    if (newcomer->standing == STANDING_STALE || cache->pages_per_state + newcomer->block_count > cache->pages.count)
        return ROOM_NONE;
    while (cache->pages.free_count < cache->pages_per_state + cache_blocks_lacking(newcomer, RAM)) {
        Candidate victim = {NULL, checkpoint_value(cache, newcomer, now)};
        bool is_spilling = false;
        for (size_t i = 0; i < cache->checkpoints.count; i++) {
            Checkpoint *checkpoint = cache->checkpoints.items[i];
            is_spilling |= checkpoint->copies[RAM] == COPY_FILLING && !checkpoint->is_forgotten;
            if (checkpoint->copies[RAM] != COPY_READY || checkpoint->pins[RAM])
                continue;
            double value = checkpoint_value(cache, checkpoint, now);
            if (value < victim.rank)
                victim = (Candidate){checkpoint, value};
        }
        if (!victim.checkpoint)
            return is_spilling ? ROOM_SOON : ROOM_NONE;
        cache_drop(cache, victim.checkpoint, RAM);
    }
    return ROOM_READY;
}

// Returns whether it has left VRAM already.
static bool evict(Cache *cache, Checkpoint *checkpoint, double now) {
    if (checkpoint->copies[RAM] == COPY_FILLING)
        return false;
    Room room = checkpoint->copies[RAM] == COPY_READY ? ROOM_NONE : make_ram_room(cache, checkpoint, now);
    if (room == ROOM_READY)
        job_start_move(cache, JOB_SPILL, checkpoint);
    if (room == ROOM_NONE)
        cache_drop(cache, checkpoint, VRAM);
    return room == ROOM_NONE;
}

static int blocks_of_its_own(const Checkpoint *checkpoint) {
    int count = 0;
    for (int i = 0; i < checkpoint->block_count; i++)
        count += checkpoint->blocks[i]->holds[VRAM] == 1;
    return count;
}

static bool has_room(const Cache *cache, int states, int blocks) {
    return cache->states.free_count >= states && cache->blocks.free_count >= blocks;
}

Room eviction_make_room(Cache *cache, int states, int blocks, double now) {
    if (has_room(cache, states, blocks))
        return ROOM_READY;
    Candidates candidates = {0};
    for (size_t i = 0; i < cache->checkpoints.count; i++) {
        Checkpoint *checkpoint = cache->checkpoints.items[i];
        int spill_pins = checkpoint->copies[RAM] == COPY_FILLING;
        if (checkpoint->copies[VRAM] == COPY_READY && checkpoint->pins[VRAM] == spill_pins)
            array_push(&candidates, (Candidate){checkpoint, checkpoint_value(cache, checkpoint, now)});
    }
    int states_coming = 0, blocks_coming = 0;
    while (candidates.count && !has_room(cache, states - states_coming, blocks - blocks_coming)) {
        Checkpoint *victim = take_lowest(&candidates);
        if (evict(cache, victim, now))
            continue;
        states_coming++;
        blocks_coming += blocks_of_its_own(victim);
    }
    array_free(&candidates);
    if (has_room(cache, states, blocks))
        return ROOM_READY;
    return states_coming ? ROOM_SOON : ROOM_NONE;
}

static void demote(Checkpoint *checkpoint, Standing standing) {
    checkpoint->standing = standing;
    if (checkpoint->storage == STORAGE_QUEUED)
        checkpoint->storage = STORAGE_NONE;
}

// One is kept if losing it would leave a gap wider than the way from there to the newest.
static void space_out(Candidates *ancestors, int newest) {
    int above = newest;
    for (Checkpoint *checkpoint = take_lowest(ancestors), *next; checkpoint; checkpoint = next) {
        next = take_lowest(ancestors);
        bool is_kept = above - (next ? next->position : 0) > newest - above;
        demote(checkpoint, is_kept ? STANDING_OLDER : STANDING_STALE);
        if (is_kept)
            above = checkpoint->position;
    }
}

void eviction_thin(Cache *cache, const Checkpoint *newest, Sequence *sequence, int anchor, double now) {
    Candidates ancestors = {0};
    for (size_t i = 0; i < cache->checkpoints.count; i++) {
        Checkpoint *other = cache->checkpoints.items[i];
        if (other == newest || other->standing == STANDING_STALE || other->hits >= SHARED_HITS ||
            other->kind == CHECKPOINT_SYSTEM || other->kind == CHECKPOINT_BRANCH ||
            !key_equal(&other->origin->conversation, &newest->origin->conversation))
            continue;
        int overlap = checkpoint_overlap(other, sequence);
        bool is_ancestor = overlap == other->position && overlap < newest->position;
        if (is_ancestor && other->position == anchor) {
            other->standing = STANDING_CURRENT;
            other->used_at = now;
        } else if (is_ancestor) {
            array_push(&ancestors, (Candidate){other, -other->position});
        } else if (other->kind == CHECKPOINT_END && overlap >= other->trunk && other->trunk < newest->position) {
            demote(other, STANDING_STALE); // its reply came back in other tokens
        }
    }
    space_out(&ancestors, newest->position);
    array_free(&ancestors);
}
