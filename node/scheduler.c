// The life of requests between steps. When blocks run short, older requests win: a younger one is set aside as a
// checkpoint, which eviction may move to RAM or drop, and is admitted again like a new one. The engine has blocks for
// one full context, so the oldest can always go on.
#include "node/scheduler.h"

#include "node/admission.h"
#include "node/eviction.h"
#include "node/holdings.h"

#include <math.h>
#include <sys/param.h>

enum {
    MAX_LEAVING = 4,          // streams paused for their checkpoints' writes; the rest run on meanwhile
    SPARE_STATES_DIVISOR = 8, // of those beyond the slots
    SPARE_BLOCKS_DIVISOR = 32,
};

void scheduler_init(Scheduler *scheduler, Engine *engine, const SchedulerOptions *options, double now) {
    const EnginePlan *plan = engine_plan(engine);
    *scheduler = (Scheduler){
        .options = *options,
        .engine = engine,
        .plan = plan,
        .costs = options->costs,
        .drafting = options->drafting,
        .history = history_create(),
        .samplers = free_list_create(plan->slots),
        .items = memory_alloc((size_t)plan->slots, sizeof(StepItem)),
        .item_requests = memory_alloc((size_t)plan->slots, sizeof(Request *)),
        .results = memory_zeroed((size_t)plan->slots, sizeof(StepResult)),
        .draft_choices = memory_alloc((size_t)plan->slots, sizeof(DraftChoice)),
    };
    CacheSize size = {plan->state_count, plan->block_count, options->page_count, plan->state_bytes, plan->token_bytes};
    cache_init(&scheduler->cache, &size);
    writer_init(&scheduler->writer, &options->writer, now);
}

void scheduler_free(Scheduler *scheduler) {
    while (scheduler->active.count) {
        Request *request = scheduler->active.items[--scheduler->active.count];
        holdings_release(scheduler, request, NULL, 0);
        request_destroy(request);
    }
    for (size_t i = 0; i < scheduler->queue.count; i++)
        request_destroy(scheduler->queue.items[i]);
    array_free(&scheduler->active);
    array_free(&scheduler->queue);
    cache_free(&scheduler->cache);
    history_destroy(scheduler->history);
    free_list_destroy(&scheduler->samplers);
    free(scheduler->items);
    free(scheduler->item_requests);
    free(scheduler->results);
    free(scheduler->draft_choices);
}

static void report_end(Scheduler *scheduler, Request *request, double now) {
    scheduler->options.report(scheduler->options.report_context, request, true, now);
    request_destroy(request);
}

// ---- Orders

void scheduler_add(Scheduler *scheduler, Request *request) {
    array_push(&scheduler->queue, request);
}

static bool is_named(const Request *request, uint64_t epoch, const uint64_t *id) {
    return request->epoch == epoch && (!id || request->id == *id);
}

void scheduler_cancel(Scheduler *scheduler, uint64_t epoch, const uint64_t *id, double now) {
    for (size_t i = 0; i < scheduler->active.count; i++) {
        Request *request = scheduler->active.items[i];
        if (is_named(request, epoch, id) && !request->outcome)
            request->outcome = OUTCOME_CANCELLED;
    }
    size_t kept = 0;
    for (size_t i = 0; i < scheduler->queue.count; i++) {
        Request *request = scheduler->queue.items[i];
        if (is_named(request, epoch, id)) {
            request->outcome = OUTCOME_CANCELLED;
            report_end(scheduler, request, now);
        } else {
            scheduler->queue.items[kept++] = request;
        }
    }
    scheduler->queue.count = kept;
}

void scheduler_finish_job(Scheduler *scheduler, Job *job, double now) {
    bool is_done = job->error.status == ERROR_NONE;
    if (job->kind == JOB_FETCH) {
        scheduler->counts.fetched_bytes += job->traffic.wire_bytes;
        if (is_done)
            costs_note_fetch(&scheduler->costs, job->traffic.bytes, job->seconds, now);
    }
    if (job->kind == JOB_PUT) {
        writer_note_put(&scheduler->writer, job);
        scheduler->counts.written_bytes += job->traffic.wire_bytes;
        scheduler->counts.checkpoints_written += is_done;
        scheduler->counts.writes_failed += !is_done;
    }
    job_finish(&scheduler->cache, job);
}

static bool is_filtered(const Checkpoint *checkpoint, const Node__Forget *filter, double now) {
    const ProtobufCBinaryData *prefix = &filter->key_prefix;
    return (!filter->tenant || strcmp(filter->tenant, checkpoint->origin->owner.tenant) == 0) &&
           prefix->len <= KEY_BYTES && (!prefix->len || memcmp(prefix->data, &checkpoint->key, prefix->len) == 0) &&
           now - checkpoint->used_at >= (double)filter->idle_seconds;
}

void scheduler_forget(Scheduler *scheduler, const Node__Forget *filter, double now) {
    Cache *cache = &scheduler->cache;
    for (size_t i = cache->checkpoints.count; i-- > 0;)
        if (is_filtered(cache->checkpoints.items[i], filter, now))
            cache_forget(cache, cache->checkpoints.items[i]);
}

// Shorter checkpoints are clearly faster to recompute, even when the stores are at their best.
static int shortest_worth_fetching(const Scheduler *scheduler) {
    static const double MARGIN_SECONDS = 0.01;
    const EnginePlan *plan = scheduler->plan;
    int tokens = 0;
    while (!scheduler->options.always_fetches && tokens < plan->context &&
           costs_fetch_seconds(&scheduler->costs, plan->state_bytes + (size_t)tokens * plan->token_bytes, INFINITY) >
               costs_prefill_seconds(&scheduler->costs, 0, tokens) + MARGIN_SECONDS)
        tokens += BLOCK_TOKENS;
    return tokens;
}

void scheduler_drain(Scheduler *scheduler, double hand_over_at, double give_up_at) {
    scheduler->is_draining = true;
    scheduler->hand_over_at = hand_over_at;
    scheduler->give_up_at = give_up_at;
    writer_flush(&scheduler->writer, &scheduler->cache, shortest_worth_fetching(scheduler));
}

bool scheduler_is_drained(const Scheduler *scheduler) {
    return scheduler->is_draining && !scheduler->active.count && !scheduler->queue.count &&
           writer_is_idle(&scheduler->writer);
}

// ---- Settling

static void hand_over(Scheduler *scheduler, double now) {
    for (size_t i = 0; i < scheduler->queue.count; i++) {
        Request *request = scheduler->queue.items[i];
        request->outcome = request->outcome ? request->outcome : OUTCOME_HANDED_OVER;
        report_end(scheduler, request, now);
    }
    scheduler->queue.count = 0;
    int leaving = 0;
    for (size_t i = 0; i < scheduler->active.count; i++)
        leaving += scheduler->active.items[i]->outcome == OUTCOME_HANDED_OVER;
    for (size_t i = 0; i < scheduler->active.count; i++) {
        Request *request = scheduler->active.items[i];
        bool is_due = now >= scheduler->give_up_at || (now >= scheduler->hand_over_at && leaving < MAX_LEAVING);
        if (!request->outcome && (request->phase != PHASE_RUNNING || is_due)) {
            request->outcome = OUTCOME_HANDED_OVER;
            leaving += request->phase == PHASE_RUNNING;
        }
    }
}

// Frees the memory of a request that has stopped running, and keeps its state as a checkpoint if that may be of use.
static void stop(Scheduler *scheduler, Request *request, double now) {
    CheckpointKind kind = request->is_decoding ? CHECKPOINT_END : CHECKPOINT_INTERVAL;
    if (!request->outcome || request->outcome == OUTCOME_HANDED_OVER)
        kind = CHECKPOINT_PAUSE;
    bool is_kept = scheduler->options.is_caching && request->can_checkpoint && request->outcome != OUTCOME_FAILED;
    scheduler->counts.set_aside += !request->outcome;
    request->checkpoint = holdings_release(scheduler, request, is_kept ? &kind : NULL, now);
    if (request->outcome == OUTCOME_HANDED_OVER && request->checkpoint)
        request->phase = PHASE_LEAVING;
    else
        holdings_unpin(scheduler, request);
}

static bool is_being_stored(const Scheduler *scheduler, const Request *request, double now) {
    Storage storage = request->checkpoint ? request->checkpoint->storage : STORAGE_NONE;
    return (storage == STORAGE_QUEUED || storage == STORAGE_WRITING) && now < scheduler->give_up_at;
}

// Reports new tokens, and stops the requests that are to stop and are not in the step in flight.
static void report_and_retire(Scheduler *scheduler, double now) {
    for (size_t i = 0; i < scheduler->active.count;) {
        Request *request = scheduler->active.items[i];
        if (request->sample_count && request->first_token_at == 0)
            request->first_token_at = now;
        bool is_stopping = (request->outcome || request->is_yielding) && request->step_tokens == 0;
        if (is_stopping && request->phase != PHASE_LEAVING)
            stop(scheduler, request, now);
        if (is_stopping && request->outcome && !is_being_stored(scheduler, request, now)) {
            holdings_unpin(scheduler, request);
            array_remove(&scheduler->active, i);
            free_list_give(&scheduler->samplers, request->sampler);
            report_end(scheduler, request, now);
            continue;
        }
        if (request->sample_count)
            scheduler->options.report(scheduler->options.report_context, request, false, now);
        request->sample_count = 0;
        i++;
    }
}

// Sets aside the youngest running request after the one at `index`. Returns whether its blocks are free already.
static bool take_from_younger(Scheduler *scheduler, size_t index, double now) {
    for (size_t i = 0; i < scheduler->active.count; i++) {
        const Request *request = scheduler->active.items[i];
        if (request->phase == PHASE_RUNNING && (request->outcome || request->is_yielding))
            return false; // it may free enough
    }
    for (size_t i = scheduler->active.count; --i > index;) {
        Request *request = scheduler->active.items[i];
        if (request->phase != PHASE_RUNNING)
            continue;
        request->is_yielding = true;
        if (request->step_tokens)
            return false;
        stop(scheduler, request, now);
        return true;
    }
    return false;
}

// Gives each decoding request the block for its next step, ahead of time. Returns whether all have theirs.
static bool grow(Scheduler *scheduler, double now) {
    for (size_t i = 0; i < scheduler->active.count; i++) {
        Request *request = scheduler->active.items[i];
        if (request->phase != PHASE_RUNNING || request->outcome || request->is_yielding)
            continue;
        int end = request->position + request->step_tokens + 1 + scheduler->plan->drafts;
        int needed = blocks_for(MIN(end, request->token_limit - 1));
        while (request->block_count < needed) {
            Room room = eviction_make_room(&scheduler->cache, 0, 1, now);
            if (room == ROOM_READY)
                holdings_append_block(request, cache_new_block(&scheduler->cache));
            else if (room == ROOM_SOON || !take_from_younger(scheduler, i, now))
                return false;
        }
    }
    return true;
}

static void fill_slots(Scheduler *scheduler, double now) {
    while (scheduler->queue.count && scheduler->samplers.free_count) {
        Request *request = scheduler->queue.items[0];
        array_remove(&scheduler->queue, 0);
        request->admitted_at = now;
        if (request->outcome) {
            report_end(scheduler, request, now);
            continue;
        }
        request->sampler = free_list_take(&scheduler->samplers);
        array_push(&scheduler->active, request);
    }
}

// Moving a checkpoint to RAM takes milliseconds, so some room is made before anybody waits for it.
static void keep_spare_room(Scheduler *scheduler, double now) {
    const EnginePlan *plan = scheduler->plan;
    if (scheduler->options.page_count)
        eviction_make_room(&scheduler->cache, (plan->state_count - plan->slots) / SPARE_STATES_DIVISOR,
                           plan->block_count / SPARE_BLOCKS_DIVISOR, now);
}

void scheduler_settle(Scheduler *scheduler, double now) {
    if (scheduler->is_draining)
        hand_over(scheduler, now);
    report_and_retire(scheduler, now);
    fill_slots(scheduler, now);
    // Memory goes to requests in the order they came.
    bool may_reserve = grow(scheduler, now);
    for (size_t i = 0; i < scheduler->active.count; i++) {
        Request *request = scheduler->active.items[i];
        if (request->phase == PHASE_WAITING || request->phase == PHASE_RESTORING)
            may_reserve &= admission_continue(scheduler, request, may_reserve, now);
    }
    keep_spare_room(scheduler, now);
    writer_continue(&scheduler->writer, &scheduler->cache, now);
}
