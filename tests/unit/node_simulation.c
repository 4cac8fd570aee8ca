#include "tests/unit/node_simulation.h"

#include "tests/unit/check.h"

#include <math.h>
#include <sys/param.h>

enum { PAGE_BYTES = BLOCK_TOKENS * TOY_TOKEN_BYTES };

static const double STEP_SECONDS = 0.0015, COPY_SECONDS = 0.002, IDLE_SECONDS = 0.02;
static const KeyModel toy_key_model = {.kv_type = "toy"};

// ---- Workers and the store. A job does all its work at its last moment, when a missing pin shows most.

static void move(Simulation *simulation, Region region, void *bytes, bool is_out) {
    Error error;
    CHECK_OK(is_out ? engine_read(simulation->engine, region, bytes, &error)
                    : engine_write(simulation->engine, region, bytes, &error),
             error);
}

// Piece `i` of a checkpoint: the pages of its state, then its blocks.
typedef struct {
    Region region;
    uint8_t *page; // if it is in RAM
    size_t offset; // in Stored.bytes
    int block;     // or -1
} SimulatedPiece;

static SimulatedPiece piece_of(const Simulation *simulation, const Checkpoint *checkpoint, int i) {
    int block = i - simulation->scheduler.cache.pages_per_state;
    SimulatedPiece piece = {.block = MAX(block, -1)};
    if (block < 0) {
        piece.offset = (size_t)i * PAGE_BYTES;
        piece.region =
            (Region){REGION_STATE, checkpoint->state, piece.offset, MIN(PAGE_BYTES, TOY_STATE_BYTES - piece.offset)};
    } else {
        piece.offset = TOY_STATE_BYTES + (size_t)block * PAGE_BYTES;
        piece.region = (Region){REGION_BLOCK, checkpoint->blocks[block]->index[VRAM], 0,
                                (size_t)checkpoint->blocks[block]->token_count * TOY_TOKEN_BYTES};
    }
    if (checkpoint->copies[RAM] != COPY_ABSENT) {
        int page = block < 0 ? checkpoint->state_pages[i] : checkpoint->blocks[block]->index[RAM];
        piece.page = simulation->pages + (size_t)page * PAGE_BYTES;
    }
    return piece;
}

static int piece_count(const Simulation *simulation, const Checkpoint *checkpoint) {
    return simulation->scheduler.cache.pages_per_state + checkpoint->block_count;
}

static Stored *stored_at(const SimulatedStore *store, const Key *key) {
    for (size_t i = 0; i < store->checkpoints.count; i++)
        if (key_equal(&store->checkpoints.items[i].key, key))
            return &store->checkpoints.items[i];
    return NULL;
}

static void run_move(Simulation *simulation, Job *job) {
    const Stored *stored = job->kind == JOB_FETCH ? stored_at(simulation->store, &job->stored->key) : NULL;
    if (stored && stored->is_corrupt) {
        job->error.status = ERROR_CORRUPT;
        return;
    }
    for (int i = 0; i < piece_count(simulation, job->checkpoint); i++) {
        SimulatedPiece piece = piece_of(simulation, job->checkpoint, i);
        if (piece.block >= 0 && job->skip_blocks[piece.block])
            continue;
        move(simulation, piece.region, stored ? stored->bytes + piece.offset : piece.page, job->kind == JOB_SPILL);
        job->traffic.wire_bytes = job->traffic.bytes += piece.region.size;
    }
}

static void run_put(Simulation *simulation, Job *job) {
    const Checkpoint *checkpoint = job->checkpoint;
    if (stored_at(simulation->store, &checkpoint->key))
        return;
    uint8_t *bytes = memory_alloc(TOY_STATE_BYTES + (size_t)checkpoint->position * TOY_TOKEN_BYTES, 1);
    for (int i = 0; i < piece_count(simulation, checkpoint); i++) {
        SimulatedPiece piece = piece_of(simulation, checkpoint, i);
        if (job->source == RAM)
            memcpy(bytes + piece.offset, piece.page, piece.region.size);
        else
            move(simulation, piece.region, bytes + piece.offset, true);
        if (piece.block >= 0 && !key_equal(&job->digests[piece.block], &(Digest){0}))
            continue;
        if (piece.block >= 0)
            job->digests[piece.block] = key_content(&checkpoint->origin->root, bytes + piece.offset, piece.region.size);
        job->traffic.wire_bytes = job->traffic.bytes += piece.region.size;
    }
    CHECK(!toy_state_is_poisoned(bytes));
    Digest *digests = memory_copy(job->digests, (size_t)checkpoint->block_count, sizeof(Digest));
    array_push(&simulation->store->checkpoints, (Stored){checkpoint->key, checkpoint->position, bytes, digests});
}

static void run_find(const SimulatedStore *store, Job *job) {
    KeyChain chain;
    key_chain_init(&chain, &job->origin->root);
    for (int below = job->token_count + 1; job->found.count < STORE_MAX_FOUND;) {
        const Stored *best = NULL;
        for (size_t i = 0; i < store->checkpoints.count; i++) {
            const Stored *stored = &store->checkpoints.items[i];
            if (stored->position >= below || stored->position <= (best ? best->position : job->after))
                continue;
            Key key = key_chain_at(&chain, job->tokens, stored->position);
            best = key_equal(&key, &stored->key) ? stored : best;
        }
        if (!best)
            break;
        job->found.checkpoints[job->found.count++] =
            (StoreCheckpoint){best->key, best->position, blocks_for(best->position), best->digests};
        below = best->position;
    }
    key_chain_free(&chain);
}

static void run_job(Simulation *simulation, Job *job) {
    bool is_local = job_is_copy(job);
    if (!is_local && (int)(check_random(&simulation->random) % 100) < simulation->store->failure_percent)
        job->error.status = ERROR_UNAVAILABLE;
    else if (job->kind == JOB_FIND)
        run_find(simulation->store, job);
    else if (job->kind == JOB_PUT)
        run_put(simulation, job);
    else
        run_move(simulation, job);
}

static void start_jobs(Simulation *simulation) {
    Jobs *jobs = &simulation->scheduler.cache.jobs;
    for (size_t i = 0; i < jobs->count; i++) {
        Job *job = jobs->items[i];
        bool is_local = job_is_copy(job);
        double mean = is_local ? COPY_SECONDS : simulation->store->seconds, start = simulation->now;
        for (size_t j = 0; is_local && j < simulation->jobs.count; j++)
            if (simulation->jobs.items[j].job->kind == job->kind)
                start = fmax(start, simulation->jobs.items[j].due);
        job->seconds = mean * (0.5 + (double)(check_random(&simulation->random) % 100) / 100);
        array_push(&simulation->jobs, (PendingJob){job, start + job->seconds});
    }
    jobs->count = 0;
}

static void settle(Simulation *simulation) {
    for (size_t i = 0; i < simulation->jobs.count;) {
        PendingJob pending = simulation->jobs.items[i];
        if (pending.due > simulation->now) {
            i++;
            continue;
        }
        array_remove(&simulation->jobs, i);
        run_job(simulation, pending.job);
        scheduler_finish_job(&simulation->scheduler, pending.job, simulation->now);
    }
    scheduler_settle(&simulation->scheduler, simulation->now);
    start_jobs(simulation);
}

// ---- The router

void call_append(Call *call, int count, uint64_t seed) {
    for (int i = 0; i < count; i++)
        array_push(&call->tokens, (int32_t)(check_random(&seed) % TOY_POISON));
}

static void add_message(Call *call, int tokens) {
    call_append(call, tokens, mix_bits((uint64_t)call->conversation << 32 | call->tokens.count));
    call->header = (int)call->tokens.count;
    call_append(call, 2, 0);
}

Call call_opening(int conversation, int system_tokens, int message_tokens) {
    Call call = {.conversation = conversation, .system_end = system_tokens, .max_tokens = 4};
    call_append(&call, system_tokens, (uint64_t)system_tokens);
    add_message(&call, message_tokens);
    return call;
}

void call_next_turn(Call *call, int message_tokens) {
    call->tokens.count = (size_t)call->header;
    *call = (Call){call->tokens,           call->system_end,
                   call->anchor,           .conversation = call->conversation,
                   .tenant = call->tenant, .max_tokens = call->max_tokens};
    add_message(call, message_tokens);
}

static uint64_t seed_of(const Call *call) {
    return (uint64_t)call->prompt_count * 1000;
}

static void check_reply(const Call *call) {
    int count = (int)call->tokens.count - call->prompt_count;
    int32_t *expected = memory_copy(call->tokens.items, call->tokens.count, sizeof *expected);
    toy_expect(expected, call->prompt_count, count, seed_of(call));
    bool is_same = memcmp(expected, call->tokens.items, call->tokens.count * sizeof *expected) == 0;
    free(expected);
    CHECK(is_same);
    CHECK(call->outcome != OUTCOME_LENGTH || count == call->max_tokens);
    for (int i = 0; call->stop_token && i < count; i++)
        CHECK_EQUAL(call->tokens.items[call->prompt_count + i] == call->stop_token,
                    call->outcome == OUTCOME_STOP && i == count - 1);
    bool is_poisoned = false;
    for (int i = 0; i < call->prompt_count; i++)
        is_poisoned |= call->tokens.items[i] == TOY_POISON;
    CHECK(is_poisoned ? count == 0 : call->outcome != OUTCOME_FAILED);
}

static void report(void *context, const Request *request, bool is_end, double now) {
    Simulation *simulation = context;
    Call *call = simulation->calls.items[request->id];
    CHECK(call && call->outcome == OUTCOME_NONE);
    for (int i = 0; i < request->sample_count; i++) {
        array_push(&call->tokens, request->samples[i].token);
        if (call->first_token_at == 0)
            call->first_token_at = call->last_token_at = now;
        call->longest_gap = fmax(call->longest_gap, now - call->last_token_at);
        call->last_token_at = now;
    }
    if (!is_end)
        return;
    CHECK_EQUAL(call->tokens.count, request->sequence.count);
    call->outcome = request->outcome;
    call->cached_tokens = request->cached_tokens;
    call->tier = request->tier;
    call->miss = request->miss;
    simulation->calls.items[request->id] = NULL;
    simulation->open_calls--;
    check_reply(call);
}

void simulation_send(Simulation *simulation, Call *call) {
    if (call->prompt_count == 0)
        call->prompt_count = (int)call->tokens.count;
    call->id = simulation->calls.count;
    call->outcome = OUTCOME_NONE;
    call->sent_at = simulation->now;
    Node__Sampling sampling = NODE__SAMPLING__INIT;
    sampling.seed = seed_of(call);
    sampling.presence_penalty = 1;
    Node__Generate message = NODE__GENERATE__INIT;
    message.request = call->id;
    message.sampling = &sampling;
    message.tenant = (char *)call->tenant;
    message.max_tokens = (uint32_t)call->max_tokens;
    message.stop_tokens = &call->stop_token;
    message.n_stop_tokens = call->stop_token != 0;
    message.prompt = call->tokens.items;
    message.n_prompt = (size_t)call->prompt_count;
    message.generated = message.prompt + message.n_prompt;
    message.n_generated = call->tokens.count - message.n_prompt;
    Key conversation = key_conversation(&(KeyOwner){""}, &call->conversation, 1);
    message.has_conversation = call->conversation != 0;
    message.conversation = (ProtobufCBinaryData){KEY_BYTES, conversation.bytes};

    const int positions[] = {call->system_end, call->anchor, call->header};
    const Node__Mark__Kind kinds[] = {NODE__MARK__KIND__SYSTEM, NODE__MARK__KIND__QUERY, NODE__MARK__KIND__REPLY};
    Node__Mark marks[COUNT_OF(kinds)], *mark_list[COUNT_OF(kinds)];
    message.marks = mark_list;
    for (size_t i = 0; i < COUNT_OF(kinds); i++) {
        marks[i] = (Node__Mark){.kind = kinds[i], .position = (uint32_t)positions[i]};
        if (positions[i])
            mark_list[message.n_marks++] = &marks[i];
    }

    Error error;
    RequestLimits limits = {toy_key_model, TOY_VOCABULARY, simulation->scheduler.plan->context};
    Request *request = request_create(&message, &limits, simulation->now, &error);
    CHECK_OK(request, error);
    array_push(&simulation->calls, call);
    simulation->open_calls++;
    simulation->is_hurried = false;
    scheduler_add(&simulation->scheduler, request);
}

// ---- The node

Simulation *simulation_create(EnginePlan plan, SchedulerOptions options, SimulatedStore *store, uint64_t seed) {
    plan.context = plan.context ? plan.context : 32768;
    plan.slots = plan.slots ? plan.slots : 32;
    plan.step_tokens = plan.step_tokens ? plan.step_tokens : 8192;
    plan.state_count = plan.state_count ? plan.state_count : 128;
    plan.block_count = plan.block_count ? plan.block_count : 512;
    Simulation *simulation = memory_alloc(1, sizeof *simulation);
    *simulation = (Simulation){toy_engine_open(plan), .store = store, .now = 1, .random = seed};
    simulation->pages = memory_zeroed((size_t)options.page_count, PAGE_BYTES);
    options.costs = (Costs){30000, SIMULATED_TOKENS_PER_SECOND, .fetch_bytes_per_second = 2e9};
    options.drafting = drafting_create(plan.drafts, 0, &(Vocabulary){TOY_VOCABULARY});
    options.writer.has_stores = store != NULL;
    if (options.writer.bytes_per_second == 0)
        options.writer.bytes_per_second = 1e9;
    options.report = report;
    options.report_context = simulation;
    scheduler_init(&simulation->scheduler, simulation->engine, &options, simulation->now);
    return simulation;
}

void simulation_round(Simulation *simulation) {
    Scheduler *scheduler = &simulation->scheduler;
    bool was_hurried = simulation->is_hurried;
    simulation->is_hurried = false;
    if (!was_hurried)
        settle(simulation);
    if (!scheduler_submit(scheduler, simulation->now)) {
        start_jobs(simulation);
        double wake = simulation->now + IDLE_SECONDS;
        for (size_t i = 0; i < simulation->jobs.count; i++)
            wake = fmin(wake, simulation->jobs.items[i].due);
        simulation->now = was_hurried ? simulation->now : fmax(wake, simulation->now);
        audit_scheduler(scheduler);
        return;
    }
    settle(simulation);
    audit_scheduler(scheduler);
    simulation->now += STEP_SECONDS * (1 + simulation->draft_cost * scheduler->draft_length) +
                       scheduler->prompt_work / SIMULATED_TOKENS_PER_SECOND;
    Error error;
    CHECK_OK(engine_collect(simulation->engine, scheduler->results, &error), error);
    scheduler_collect(scheduler, simulation->now);
    simulation->is_hurried = scheduler->prompt_tokens == 0;
}

void simulation_finish(Simulation *simulation) {
    double deadline = simulation->now + 3600;
    do {
        simulation_round(simulation);
        CHECK(simulation->now < deadline);
    } while (simulation->open_calls || simulation->jobs.count);
}

void simulation_run(Simulation *simulation, Call *call) {
    simulation_send(simulation, call);
    simulation_finish(simulation);
}

void simulation_destroy(Simulation *simulation) {
    simulation_finish(simulation);
    Scheduler *scheduler = &simulation->scheduler;
    scheduler_forget(scheduler, &(Node__Forget)NODE__FORGET__INIT, simulation->now);
    CHECK_EQUAL(scheduler->cache.checkpoints.count, 0);
    audit_scheduler(scheduler);
    scheduler_free(scheduler);
    engine_close(simulation->engine);
    array_free(&simulation->jobs);
    array_free(&simulation->calls);
    free(simulation->pages);
    free(simulation);
}

void simulated_store_free(SimulatedStore *store) {
    for (size_t i = 0; i < store->checkpoints.count; i++) {
        free(store->checkpoints.items[i].bytes);
        free(store->checkpoints.items[i].digests);
    }
    array_free(&store->checkpoints);
}
