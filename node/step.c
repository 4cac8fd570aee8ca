// Builds a step and takes in its results. Decodes come first, and prompts share what is left.
//
// Every item samples, even in the middle of a prompt. A NaN in a state or in KV reaches the logits, so a good sample
// vouches for all that the item captured, and for the request's own state: nothing else ever becomes a checkpoint.
#include "node/eviction.h"
#include "node/holdings.h"

#include <math.h>
#include <sys/param.h>

// How long prompts may make a step that others are waiting for.
static const double SHARED_STEP_SECONDS = 0.07;

enum {
    INTERVAL_TOKENS = 16384,
    SMALL_STEP_DIVISOR = 16, // a smaller share of a full step than this is mostly overhead
    OLDEST_DIVISOR = 4,      // the oldest prompt is sure of this share
};

static int unread(const Request *request) {
    return request->sequence.count - request->position;
}

static bool can_run(const Request *request) {
    return request->phase == PHASE_RUNNING && !request->outcome && !request->is_yielding;
}

static StepItem *add_item(Scheduler *scheduler, Request *request, int token_count) {
    request->step_tokens = token_count;
    scheduler->item_requests[scheduler->item_count] = request;
    StepItem *item = &scheduler->items[scheduler->item_count++];
    *item = (StepItem){
        .state = request->state,
        .position = request->position,
        .tokens = request->sequence.tokens + request->position,
        .token_count = token_count,
        .blocks = request->block_table,
        .sampler = request->sampler,
    };
    if (request->constraint && token_count == unread(request)) {
        item->mask = request->constraint->mask;
        item->mask_after = constraint_mask_after;
        item->mask_context = request->constraint;
    }
    return item;
}

static void copy_tail(Scheduler *scheduler, const Block *from, const Block *to, int position) {
    size_t size = (size_t)(position % BLOCK_TOKENS) * scheduler->plan->token_bytes;
    if (size)
        engine_copy(scheduler->engine, (Region){REGION_BLOCK, from->index[VRAM], 0, size}, to->index[VRAM]);
}

// The checkpoint's state and its partly filled block are about to be written, so the request gets copies.
static void copy_checkpoint(Scheduler *scheduler, const Request *request) {
    const Checkpoint *source = request->checkpoint;
    int last = source->block_count - 1;
    engine_copy(scheduler->engine, (Region){REGION_STATE, source->state, 0, scheduler->plan->state_bytes},
                request->state);
    copy_tail(scheduler, source->blocks[last], request->blocks[last], source->position);
}

static void start_sampler(Scheduler *scheduler, const Request *request, bool is_real) {
    SamplerStart start = {.sampling = {.top_p = 1, .repetition_penalty = 1}};
    if (is_real)
        start = (SamplerStart){request->sampling,        request->biases,         request->bias_count,
                               request->sequence.tokens, request->sequence.count, request->prompt_count};
    engine_start_sampler(scheduler->engine, request->sampler, &start);
}

// Takes the memory for the checkpoints up to `end`, the last first when there is not enough for all. Returns false if
// it is better to wait for that memory.
static bool prepare_captures(Scheduler *scheduler, Request *request, int end, double now) {
    Cache *cache = &scheduler->cache;
    Stop wanted[MAX_CAPTURES];
    int count = 0;
    for (; count < request->stop_count && request->stops[count].position <= end; count++)
        wanted[count] = request->stops[count];
    if (scheduler->options.is_caching && count == 0 && end - request->last_checkpoint >= INTERVAL_TOKENS &&
        end + INTERVAL_TOKENS / 4 <= request->header)
        wanted[count++] = (Stop){end, CHECKPOINT_INTERVAL};
    if (count == 0)
        return true;
    if (eviction_make_room(cache, count, count, now) == ROOM_SOON)
        return false;
    request->capture_count = MIN(count, MIN(cache->states.free_count, cache->blocks.free_count));
    for (int i = 0; i < request->capture_count; i++) {
        Stop *capture = &request->captures[i];
        *capture = wanted[count - request->capture_count + i];
        capture->state = free_list_take(&cache->states);
        capture->tail = capture->position % BLOCK_TOKENS ? cache_new_block(cache) : NULL;
    }
    return true;
}

static void add_prompt(Scheduler *scheduler, Request *request, int token_count, double now) {
    int end = request->position + token_count;
    if (!prepare_captures(scheduler, request, end, now))
        return;
    if (request->checkpoint)
        copy_checkpoint(scheduler, request);
    start_sampler(scheduler, request, end == request->sequence.count);
    StepItem *item = add_item(scheduler, request, token_count);
    item->capture_count = request->capture_count;
    for (int i = 0; i < request->capture_count; i++)
        item->captures[i] = (Capture){request->captures[i].position - request->position, request->captures[i].state};
    scheduler->prompt_tokens += token_count;
    scheduler->prompt_work += costs_work(&scheduler->costs, request->position, end);
}

static int compare_unread(const void *left, const void *right) {
    const Request *a = *(Request *const *)left, *b = *(Request *const *)right;
    return unread(a) != unread(b) ? unread(a) - unread(b) : a->sampler - b->sampler;
}

// The shortest go first, so that none waits behind a long one; the oldest keeps a share, so that it is not starved.
// A prompt fills the step only when nobody is waiting for the step to end.
static void add_prompts(Scheduler *scheduler, Requests *prompts, double now) {
    const Request *oldest = prompts->items[0];
    qsort(prompts->items, prompts->count, sizeof(Request *), compare_unread);
    int room = scheduler->plan->step_tokens;
    for (int i = 0; i < scheduler->item_count; i++)
        room -= scheduler->item_requests[i]->step_tokens;
    int small_step = MAX(scheduler->plan->step_tokens / SMALL_STEP_DIVISOR, 1);
    bool is_shared = scheduler->item_count > 0 || (prompts->count > 1 && unread(prompts->items[0]) < room);
    double work = is_shared ? scheduler->costs.work_per_second * SHARED_STEP_SECONDS : INFINITY;

    int kept_tokens = MIN(unread(oldest), howmany(room, OLDEST_DIVISOR));
    double kept_work =
        fmin(costs_work(&scheduler->costs, oldest->position, oldest->position + kept_tokens), work / OLDEST_DIVISOR);
    for (size_t i = 0; i < prompts->count; i++) {
        Request *request = prompts->items[i];
        if (request == oldest)
            kept_work = kept_tokens = 0;
        int affordable = costs_tokens(&scheduler->costs, request->position, work - kept_work - scheduler->prompt_work);
        affordable = MAX(affordable, MAX(small_step - scheduler->prompt_tokens, request == oldest));
        int token_count = MIN(MIN(unread(request), affordable), room - kept_tokens - scheduler->prompt_tokens);
        if (token_count > 0)
            add_prompt(scheduler, request, token_count, now);
    }
}

// The items so far are the decodes. Prompts are left half of the step at least.
static void add_drafts(Scheduler *scheduler, bool has_prompts) {
    int count = scheduler->item_count;
    for (int i = 0; i < count; i++) {
        const Request *request = scheduler->item_requests[i];
        int end = MIN(request->token_limit - 1, request->block_count * BLOCK_TOKENS);
        scheduler->draft_choices[i] = (DraftChoice){&request->drafts, end - request->position - 1};
    }
    int most = MAX(scheduler->plan->step_tokens / (has_prompts ? 2 : 1) / count - 1, 0);
    scheduler->draft_length = drafting_choose(&scheduler->drafting, scheduler->draft_choices, count, most);
    for (int i = 0; i < count; i++) {
        Request *request = scheduler->item_requests[i];
        scheduler->items[i].draft_count = scheduler->draft_choices[i].length;
        scheduler->items[i].draft_vocabulary = drafting_slice(&scheduler->drafting, &request->drafts);
        request->step_tokens += scheduler->items[i].draft_count;
    }
}

bool scheduler_submit(Scheduler *scheduler, double now) {
    scheduler->item_count = scheduler->prompt_tokens = scheduler->draft_length = 0;
    scheduler->prompt_work = 0;
    Requests prompts = {0};
    for (size_t i = 0; i < scheduler->active.count; i++) {
        Request *request = scheduler->active.items[i];
        if (!can_run(request))
            continue;
        if (!request->is_decoding)
            array_push(&prompts, request);
        else if (request->position < request->block_count * BLOCK_TOKENS)
            add_item(scheduler, request, 1);
    }
    if (scheduler->item_count && scheduler->plan->drafts)
        add_drafts(scheduler, prompts.count > 0);
    if (prompts.count)
        add_prompts(scheduler, &prompts, now);
    array_free(&prompts);
    if (scheduler->item_count == 0)
        return false;
    scheduler->submitted_at = now;
    engine_submit(scheduler->engine, scheduler->items, scheduler->item_count);
    return true;
}

static void finish_captures(Scheduler *scheduler, Request *request, double now) {
    Cache *cache = &scheduler->cache;
    for (int i = 0; i < request->capture_count; i++) {
        const Stop *capture = &request->captures[i];
        if (request->outcome == OUTCOME_FAILED) {
            free_list_give(&cache->states, capture->state);
            if (capture->tail)
                cache_leave_block(cache, capture->tail);
            continue;
        }
        if (capture->tail)
            copy_tail(scheduler, request->blocks[capture->position / BLOCK_TOKENS], capture->tail, capture->position);
        Checkpoint *checkpoint = holdings_checkpoint(scheduler, request, capture, now);
        if (checkpoint)
            cache_unpin(cache, checkpoint, VRAM);
    }
    request->capture_count = 0;
}

static void finish_chunk(Scheduler *scheduler, Request *request, const StepResult *result, double now) {
    if (result->samples[0].token < 0)
        request->outcome = OUTCOME_FAILED;
    request->position += request->step_tokens;
    request->can_checkpoint = true;
    request->is_decoding = unread(request) == 0;
    holdings_unpin(scheduler, request);
    finish_captures(scheduler, request, now);
    int passed = 0;
    while (passed < request->stop_count && request->stops[passed].position <= request->position)
        passed++;
    if (passed == 0)
        return;
    request->stop_count -= passed;
    memmove(request->stops, request->stops + passed, (size_t)request->stop_count * sizeof(Stop));
    holdings_wake_followers(scheduler, request);
}

static Outcome append_token(Request *request, int32_t token) {
    if (token < 0)
        return OUTCOME_FAILED;
    request->sequence.tokens[request->sequence.count++] = token;
    request->sample_count++;
    for (int i = 0; i < request->stop_token_count; i++)
        if (request->stop_tokens[i] == token)
            return OUTCOME_STOP;
    return request->sequence.count == request->token_limit ? OUTCOME_LENGTH : OUTCOME_NONE;
}

static void take_tokens(Scheduler *scheduler, Request *request, const StepResult *result) {
    const int32_t *added = request->sequence.tokens + request->sequence.count;
    Outcome outcome = OUTCOME_NONE;
    for (int i = 0; i < result->count && !outcome; i++)
        outcome = append_token(request, result->samples[i].token);
    if (!outcome && request->constraint && !constraint_advance(request->constraint, added, (size_t)result->count))
        outcome = OUTCOME_FAILED;
    if (outcome)
        request->outcome = outcome;
    request->samples = result->samples;
    request->can_checkpoint = unread(request) == 1; // not if accepted drafts took the state past a stop token
    scheduler->counts.generated_tokens += (uint64_t)request->sample_count;
}

void scheduler_collect(Scheduler *scheduler, double now) {
    for (int i = 0; i < scheduler->item_count; i++) {
        Request *request = scheduler->item_requests[i];
        const StepResult *result = &scheduler->results[i];
        if (request->is_decoding) {
            request->position += result->count;
            drafting_note_result(&scheduler->drafting, &request->drafts, request->step_tokens - 1, result);
            scheduler->counts.drafted_tokens += (uint64_t)request->step_tokens - 1;
            scheduler->counts.accepted_tokens += (uint64_t)result->count - 1;
        } else {
            finish_chunk(scheduler, request, result, now);
        }
        request->step_tokens = 0;
        if (request->is_decoding)
            take_tokens(scheduler, request, result);
    }
    double seconds = now - scheduler->submitted_at;
    drafting_note_step(&scheduler->drafting, scheduler->prompt_tokens ? 0 : scheduler->item_count,
                       scheduler->draft_length, seconds);
    scheduler->counts.steps++;
    scheduler->counts.prefill_tokens += (uint64_t)scheduler->prompt_tokens;
    if (scheduler->prompt_tokens && scheduler->prompt_tokens >= scheduler->plan->step_tokens / SMALL_STEP_DIVISOR)
        costs_note_prefill(&scheduler->costs, scheduler->prompt_work, seconds);
}
