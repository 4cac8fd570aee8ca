#include "node/admission.h"

#include "node/eviction.h"
#include "node/holdings.h"

#include <math.h>
#include <sys/param.h>

enum {
    BRANCH_GAIN_TOKENS = 128, // a branch point must lie so far from other checkpoints to get its own
    BRANCH_ROUNDING = 32,     // the last tokens that two prompts share are often shared by chance
    FOLLOW_GAIN_TOKENS = 128, // worth waiting a step for
};

static int position_of(const Checkpoint *checkpoint) {
    return checkpoint ? checkpoint->position : 0;
}

// ---- The stores

static void set_deadline(const Scheduler *scheduler, Request *request, int from, double floor, double multiple,
                         double now) {
    double recomputing = costs_prefill_seconds(&scheduler->costs, from, request->sequence.count);
    request->deadline = scheduler->options.always_fetches ? INFINITY : now + floor + multiple * recomputing;
}

// Returns whether the request is waiting for their answer.
static bool is_asking_stores(Scheduler *scheduler, Request *request, int local, double now) {
    if (!request->find) {
        // Only a reply's end, or a stream's last position, can lie beyond the header.
        bool could_gain = local < request->header || request->sequence.count > request->prompt_count;
        if (!scheduler->options.writer.has_stores || !could_gain || request->started_at > 0)
            return false;
        request->find = job_share(job_start_find(&scheduler->cache, &request->sequence, local));
        set_deadline(scheduler, request, local, 0.25, 1, now);
    }
    if (!request->find->is_finished && now >= request->deadline)
        request->is_impatient = true;
    return !request->find->is_finished && !request->is_impatient;
}

// Blocks that are in VRAM already need not be fetched, but only the very same bytes will do.
static Block **shared_blocks(const StoreCheckpoint *stored, const Checkpoint *nearest, Sequence *sequence) {
    Block **blocks = memory_zeroed((size_t)stored->block_count, sizeof(Block *));
    int count = nearest ? MIN(checkpoint_overlap(nearest, sequence), stored->position) / BLOCK_TOKENS : 0;
    for (int i = 0; i < count; i++)
        if (key_equal(&nearest->blocks[i]->digest, &stored->blocks[i]))
            blocks[i] = nearest->blocks[i];
    return blocks;
}

static size_t bytes_to_fetch(const CacheSize *size, const StoreCheckpoint *stored, Block *const *shared) {
    int tokens = stored->position;
    for (int i = 0; i < stored->block_count; i++)
        tokens -= shared[i] ? BLOCK_TOKENS : 0;
    return size->state_bytes + (size_t)tokens * size->token_bytes;
}

static CheckpointKind kind_at(const Request *request, int position) {
    return position == request->system_end ? CHECKPOINT_SYSTEM : CHECKPOINT_HEADER;
}

// Returns the next of the stores' findings as a pinned checkpoint that is in no memory yet, if it is worth fetching.
static Checkpoint *draft_fetch(Scheduler *scheduler, Request *request, const Match *match, double now) {
    const Job *find = request->find;
    if (!find || !find->is_finished || request->is_impatient || request->findings_tried >= find->found.count)
        return NULL;
    const StoreCheckpoint *stored = &find->found.checkpoints[request->findings_tried];
    int local = position_of(match->longest);
    request->stored = stored->position;
    if (stored->position <= local)
        return NULL;
    Block **blocks = shared_blocks(stored, match->nearest, &request->sequence);
    size_t bytes = bytes_to_fetch(&scheduler->cache.size, stored, blocks);
    Checkpoint *draft = NULL;
    if (scheduler->options.always_fetches || costs_fetch_seconds(&scheduler->costs, bytes, now) <
                                                 costs_prefill_seconds(&scheduler->costs, local, stored->position)) {
        draft = cache_add(&scheduler->cache, &request->sequence, stored->position, blocks,
                          kind_at(request, stored->position), now);
        draft->storage = STORAGE_DONE;
        for (int i = 0; i < draft->block_count; i++)
            draft->blocks[i]->digest = stored->blocks[i];
    } else if (!request->miss.reason) {
        request->miss.reason = NODE__MISS__REASON__RECOMPUTE_FASTER;
    }
    free(blocks);
    return draft;
}

static void start_fetch(Scheduler *scheduler, Request *request, Checkpoint *draft) {
    Job *job = job_start_move(&scheduler->cache, JOB_FETCH, draft);
    job->find = job_share(request->find);
    job->stored = &request->find->found.checkpoints[request->findings_tried];
    job_release(request->fetch);
    request->fetch = job_share(job);
    if (request->miss.reason == NODE__MISS__REASON__RECOMPUTE_FASTER)
        request->miss.reason = 0; // the rates changed while it waited for memory
}

static void note_failed_fetch(Request *request) {
    ErrorStatus status = request->fetch && request->fetch->is_finished ? request->fetch->error.status : ERROR_NONE;
    if (status == ERROR_CORRUPT || status == ERROR_NOT_FOUND) {
        request->miss.reason = status == ERROR_CORRUPT ? NODE__MISS__REASON__CORRUPT : NODE__MISS__REASON__EVICTED;
        request->findings_tried++;
    } else if (status || !request->checkpoint->is_forgotten) {
        request->miss.reason = NODE__MISS__REASON__STORE_UNREACHABLE;
        request->is_impatient = true;
    }
    request->stored = 0;
    job_release(request->fetch);
    request->fetch = NULL;
}

// ---- Choosing checkpoints

static void add_stop(Request *request, int position, CheckpointKind kind) {
    int place = 0;
    while (place < request->stop_count && request->stops[place].position < position)
        place++;
    if (position <= request->position || (place < request->stop_count && request->stops[place].position == position))
        return;
    memmove(request->stops + place + 1, request->stops + place, (size_t)(request->stop_count++ - place) * sizeof(Stop));
    request->stops[place] = (Stop){position, kind};
}

static void choose_stops(Request *request, int known) {
    add_stop(request, request->system_end, CHECKPOINT_SYSTEM);
    add_stop(request, request->anchor, CHECKPOINT_HEADER);
    add_stop(request, request->header, CHECKPOINT_HEADER);
    int branch = known / BRANCH_ROUNDING * BRANCH_ROUNDING, before = request->position;
    for (int i = 0; i < request->stop_count && request->stops[i].position <= known; i++)
        before = request->stops[i].position;
    if (branch - before >= BRANCH_GAIN_TOKENS && branch < request->header)
        add_stop(request, branch, CHECKPOINT_BRANCH);
}

// Requests that arrive together with one prefix read it once.
static Request *find_leader(const Scheduler *scheduler, Request *request, int start) {
    Sequence *own = &request->sequence;
    int gain = MIN(FOLLOW_GAIN_TOKENS, (own->count - start + 1) / 2);
    for (size_t i = 0; i < scheduler->active.count; i++) {
        Request *other = scheduler->active.items[i];
        for (int j = 0; j < other->stop_count; j++) {
            int position = other->stops[j].position;
            if (position >= start + gain && position < own->count &&
                key_equal(&own->origin->root, &other->sequence.origin->root) &&
                memcmp(own->tokens, other->sequence.tokens, (size_t)position * sizeof(int32_t)) == 0)
                return other;
        }
    }
    return NULL;
}

// ---- Reserving

// Each running request is left a block to grow into, or the newcomer would soon be set aside again.
static bool make_room(Scheduler *scheduler, int states, int blocks, double now) {
    Cache *cache = &scheduler->cache;
    int headroom = 0;
    for (size_t i = 0; i < scheduler->active.count; i++) {
        const Request *other = scheduler->active.items[i];
        headroom += other->phase == PHASE_RUNNING && other->block_count < blocks_for(other->token_limit - 1);
    }
    return cache->blocks_in_use + blocks + headroom <= cache->blocks.count &&
           eviction_make_room(cache, states, blocks, now) == ROOM_READY;
}

// Makes room for the request and for what `source` lacks in VRAM, and starts to bring that in.
static bool reserve_with_source(Scheduler *scheduler, Request *request, Checkpoint *source, double now) {
    Cache *cache = &scheduler->cache;
    // Its blocks that are here must stay, though other checkpoints hold them.
    Block **kept = memory_alloc((size_t)source->block_count, sizeof(Block *));
    int kept_count = 0;
    for (int i = 0; i < source->block_count; i++)
        if (source->blocks[i]->holds[VRAM])
            cache_use_block(cache, kept[kept_count++] = source->blocks[i]);
    source->pins[RAM]++;

    bool is_absent = source->copies[VRAM] == COPY_ABSENT;
    int own_blocks = blocks_for(request->sequence.count) - source->position / BLOCK_TOKENS;
    bool has_room = make_room(scheduler, 1 + is_absent, own_blocks + source->block_count - kept_count, now);
    if (has_room && is_absent && source->copies[RAM] == COPY_READY)
        job_start_move(cache, JOB_LOAD, source);
    else if (has_room && is_absent)
        start_fetch(scheduler, request, source);

    cache_unpin(cache, source, RAM);
    for (int i = 0; i < kept_count; i++)
        cache_leave_block(cache, kept[i]);
    free(kept);
    return has_room;
}

// `source` is NULL, or has a pin in VRAM, which is the request's from here on.
static bool reserve(Scheduler *scheduler, Request *request, Checkpoint *source, double now) {
    Cache *cache = &scheduler->cache;
    int block_count = blocks_for(request->sequence.count);
    request->checkpoint = source;
    if (source ? !reserve_with_source(scheduler, request, source, now) : !make_room(scheduler, 1, block_count, now)) {
        holdings_unpin(scheduler, request);
        return false;
    }
    request->phase = PHASE_RESTORING;
    request->state = free_list_take(&cache->states);
    request->position = request->last_checkpoint = position_of(source);
    for (int i = 0; source && i < source->position / BLOCK_TOKENS; i++) {
        cache_use_block(cache, source->blocks[i]);
        holdings_append_block(request, source->blocks[i]);
    }
    while (request->block_count < block_count)
        holdings_append_block(request, cache_new_block(cache));
    return true;
}

static Node__Tier tier_of(const Checkpoint *source) {
    if (!source)
        return NODE__TIER__NONE;
    if (source->copies[VRAM] == COPY_READY)
        return NODE__TIER__VRAM;
    return source->copies[RAM] == COPY_READY ? NODE__TIER__RAM : NODE__TIER__STORE;
}

static bool continue_waiting(Scheduler *scheduler, Request *request, bool may_reserve, double now) {
    bool is_asking = request->find && is_asking_stores(scheduler, request, 0, now);
    if (request->leader || is_asking)
        return true;
    if (!may_reserve)
        return false;
    Match match = cache_match(&scheduler->cache, &request->sequence, !request->is_impatient);
    int local = position_of(match.longest);
    if (is_asking_stores(scheduler, request, local, now))
        return true;
    Checkpoint *source = draft_fetch(scheduler, request, &match, now);
    if (!source) {
        request->leader = find_leader(scheduler, request, local);
        if (request->leader)
            return true;
        source = match.longest;
        if (source)
            source->pins[VRAM]++;
    }
    if (!reserve(scheduler, request, source, now))
        return false;
    if (scheduler->options.is_caching)
        choose_stops(request, match.known);
    if (request->started_at == 0)
        request->tier = tier_of(source);
    set_deadline(scheduler, request, local, 1, 4, now);
    return true;
}

static void begin_running(Scheduler *scheduler, Request *request, double now) {
    Checkpoint *source = request->checkpoint;
    request->phase = PHASE_RUNNING;
    if (source) {
        source->used_at = now;
        source->standing = source->kind == CHECKPOINT_PAUSE ? STANDING_STALE : STANDING_CURRENT;
        source->hits++;
    }
    if (request->started_at > 0)
        return; // it was set aside
    bool is_own = source && source->kind != CHECKPOINT_SYSTEM && source->kind != CHECKPOINT_BRANCH;
    request->turns = is_own ? source->turns + 1 : 0;
    request->started_at = now;
    drafting_begin(&scheduler->drafting, &request->drafts, request->sequence.tokens, request->sequence.count);
    request->cached_tokens = MIN(request->position, request->prompt_count);
    if (scheduler->options.is_caching)
        request->miss = history_explain(scheduler->history, request);
    job_release(request->find);
    request->find = NULL;
}

// Returns false if the checkpoint will not come, and the request is waiting again.
static bool continue_restoring(Scheduler *scheduler, Request *request, double now) {
    const Checkpoint *source = request->checkpoint;
    if (!source || source->copies[VRAM] == COPY_READY) {
        begin_running(scheduler, request, now);
        return true;
    }
    if (!source->is_forgotten && (tier_of(source) != NODE__TIER__STORE || now < request->deadline))
        return true;
    if (request->started_at == 0)
        note_failed_fetch(request);
    else
        request->is_impatient = true;
    holdings_release(scheduler, request, NULL, now);
    return false;
}

bool admission_continue(Scheduler *scheduler, Request *request, bool may_reserve, double now) {
    if (request->phase == PHASE_RESTORING && continue_restoring(scheduler, request, now))
        return true;
    bool is_served = continue_waiting(scheduler, request, may_reserve, now);
    if (request->phase == PHASE_RESTORING)
        continue_restoring(scheduler, request, now);
    return is_served;
}
