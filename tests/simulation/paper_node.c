#include "tests/simulation/paper_node.h"

#include <math.h>
#include <sys/param.h>

// ---- Costs

typedef struct {
    double tokens, seconds;
} Point;

// Measured with `baton bench -m seeded:35b` on one H100. The prompts are less their attention, which is fitted to
// prompts of 32k and 90k tokens.
static const Point prompt_steps[] = {{0, 0}, {64, 0.0106}, {256, 0.01505}, {2048, 0.0333}, {8192, 0.1061}};
static const double ATTENTION_SECONDS = 2.85e-10; // for each pair of tokens
static const Point decode_steps[] = {{0, 0},
                                     {1, 1.0 / 662},
                                     {2, 2.0 / 965},
                                     {4, 4.0 / 1496},
                                     {8, 8.0 / 2113},
                                     {16, 16.0 / 2749},
                                     {32, 32.0 / 3755},
                                     {64, 64.0 / 5279},
                                     {128, 128.0 / 7474}};
// Fitted to resumes of 155, 422 and 1,048 MB from a store on the same machine.
static const double FETCH_SECONDS = 0.007, FETCH_RATE = 5.3e9;
// Assumed. Rates are in bytes a second.
static const double KV_READ_RATE = 2.5e12, PCIE_RATE = 25e9, PUT_RATE = 0.5e9, FIND_SECONDS = 0.002;

// Past the last point, the line goes on.
static double interpolate(const Point *points, size_t count, int tokens) {
    const Point *high = points + 1;
    while (high < points + count - 1 && high->tokens < tokens)
        high++;
    const Point *low = high - 1;
    return low->seconds + (tokens - low->tokens) * (high->seconds - low->seconds) / (high->tokens - low->tokens);
}

// Decodes and prompts in one step are taken to share nothing.
static double step_seconds(const Scheduler *scheduler) {
    int decodes = 0;
    double seconds = 0;
    for (int i = 0; i < scheduler->item_count; i++) {
        const StepItem *item = &scheduler->items[i];
        bool is_decoding = scheduler->item_requests[i]->is_decoding;
        decodes += is_decoding;
        seconds += is_decoding ? item->position * (double)scheduler->plan->token_bytes / KV_READ_RATE
                               : item->token_count * (item->position + item->token_count / 2.0) * ATTENTION_SECONDS;
    }
    return seconds + interpolate(decode_steps, COUNT_OF(decode_steps), decodes) +
           interpolate(prompt_steps, COUNT_OF(prompt_steps), scheduler->prompt_tokens);
}

static double job_seconds(const PaperNode *node, const Job *job) {
    const EnginePlan *plan = &node->engine.plan;
    switch (job->kind) {
    case JOB_FIND:
        return FIND_SECONDS;
    case JOB_FETCH:
        return FETCH_SECONDS + (double)job->traffic.bytes / fmin(FETCH_RATE, node->network_rate);
    case JOB_PUT:
        return FIND_SECONDS + (double)job->traffic.bytes / fmin(PUT_RATE, node->network_rate / 2); // two replicas
    default:
        return (double)job_bytes(job, plan->state_bytes, plan->token_bytes) / PCIE_RATE;
    }
}

// ---- The card

// NOLINTBEGIN(misc-unused-parameters)
#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wunused-parameter"
static bool needs(const Model *model, const EngineOptions *options, const EnginePlan *plan, BackendNeeds *needs,
                  Error *error) {
    return true;
}

static void start_sampler(Engine *engine, int sampler, const Sampling *sampling, const TokenHistory *history) {}
static void submit(Engine *engine, const StepItem *items, int item_count) {}
static void copy(Engine *engine, Region from, int to_index) {}
#pragma GCC diagnostic pop
// NOLINTEND(misc-unused-parameters)

static const Backend paper_backend = {128, 8320, needs, .start_sampler = start_sampler, .submit = submit, .copy = copy};

bool paper_model_init(PaperModel *model, int vocabulary_size, int64_t memory, Error *error) {
    Model *seeded = model_open("seeded:35b,vocabulary=4096", error);
    if (!seeded)
        return false;
    *model = (PaperModel){.model.shape = seeded->shape};
    model_close(seeded);
    model->model.shape.vocabulary_size = model->model.vocabulary.token_count = vocabulary_size;
    EngineOptions options = {.kv_type = KV_Q8, .memory = (size_t)memory};
    return plan_memory(&paper_backend, &model->model, &options, &model->plan, error);
}

// ---- The node, which goes round as node.c does

static void report(void *context, const Request *request, bool is_end, double now) {
    (void)now;
    PaperNode *node = context;
    if (!is_end)
        return;
    assert(request->outcome == OUTCOME_LENGTH);
    node->candidate.load--;
    node->counts.requests++;
    node->counts.prompt_tokens += (uint64_t)request->prompt_count;
    node->counts.cached_tokens[request->tier] += (uint64_t)request->cached_tokens;
    node->counts.first_token_seconds += request->first_token_at - request->arrived_at;
}

void paper_node_init(PaperNode *node, const PaperModel *model, const PaperNodeOptions *options, PaperStore *store) {
    *node = (PaperNode){.engine = {&paper_backend, &model->model, model->plan},
                        .candidate.slots = model->plan.slots,
                        .store = store,
                        .network_rate = options->gigabits * 1e9 / 8};
    SchedulerOptions scheduler = {
        .is_caching = true,
        .page_count = (int)((size_t)options->cache_ram / (model->plan.token_bytes * BLOCK_TOKENS)),
        .writer = {store != NULL, options->cache_min, (double)options->write_budget},
        .costs = costs_guess(&model->model.shape, true),
        .drafting = drafting_create(0, 0, &model->model.vocabulary),
        .report = report,
        .report_context = node,
    };
    scheduler_init(&node->scheduler, &node->engine, &scheduler, 0);
    for (int i = 0; i < model->plan.slots; i++)
        node->scheduler.results[i] = (StepResult){.count = 1, .samples[0].token = REPLY_TOKEN};
}

void paper_node_free(PaperNode *node) {
    scheduler_free(&node->scheduler);
    array_free(&node->jobs);
}

bool paper_node_send(PaperNode *node, const Turn *turn, double now, Error *error) {
    Key conversation = key_content(&(Key){0}, &turn->waypoints.items[0].key, sizeof(uint64_t));
    Node__Mark system = {.kind = NODE__MARK__KIND__SYSTEM, .position = (uint32_t)turn->system_end};
    Node__Mark header = {.kind = NODE__MARK__KIND__REPLY,
                         .position = (uint32_t)turn->waypoints.items[turn->waypoints.count - 1].position};
    Node__Mark *marks[] = {&system, &header};
    Node__Sampling sampling = NODE__SAMPLING__INIT;
    Node__Generate message = {.prompt = turn->tokens.items,
                              .n_prompt = turn->tokens.count,
                              .marks = marks + !turn->system_end,
                              .n_marks = COUNT_OF(marks) - !turn->system_end,
                              .has_conversation = true,
                              .conversation = {KEY_BYTES, conversation.bytes},
                              .sampling = &sampling,
                              .max_tokens = (uint32_t)turn->reply_tokens};
    RequestLimits limits = {{.kv_type = "q8"}, node->engine.model->shape.vocabulary_size, node->engine.plan.context};
    Request *request = request_create(&message, &limits, now, error);
    if (!request)
        return false;
    scheduler_add(&node->scheduler, request);
    node->candidate.load++;
    node->is_hurried = false;
    node->now = fmax(node->now, now);
    return true;
}

// The stores do a job's work when it starts. Jobs of one kind take turns, but for lookups.
static void start_jobs(PaperNode *node) {
    Jobs *jobs = &node->scheduler.cache.jobs;
    for (size_t i = 0; i < jobs->count; i++) {
        Job *job = jobs->items[i];
        if (!job_is_copy(job))
            paper_store_run(node->store, job);
        job->seconds = job_seconds(node, job);
        double *free_at = &node->lane_free_at[job->kind];
        *free_at = (job->kind == JOB_FIND ? node->now : fmax(*free_at, node->now)) + job->seconds;
        array_push(&node->jobs, (TimedJob){job, *free_at});
    }
    jobs->count = 0;
}

static void settle(PaperNode *node) {
    size_t kept = 0;
    for (size_t i = 0; i < node->jobs.count; i++) {
        if (node->jobs.items[i].due <= node->now)
            scheduler_finish_job(&node->scheduler, node->jobs.items[i].job, node->now);
        else
            node->jobs.items[kept++] = node->jobs.items[i];
    }
    node->jobs.count = kept;
    scheduler_settle(&node->scheduler, node->now);
    start_jobs(node);
}

static double next_due(const PaperNode *node, double until) {
    for (size_t i = 0; i < node->jobs.count; i++)
        until = fmin(until, node->jobs.items[i].due);
    return until;
}

static bool has_work(const PaperNode *node) {
    return node->candidate.load || node->jobs.count || !writer_is_idle(&node->scheduler.writer);
}

bool paper_node_run(PaperNode *node, double until) {
    Scheduler *scheduler = &node->scheduler;
    while (node->now < until && has_work(node)) {
        if (!node->is_hurried)
            settle(node);
        if (!scheduler_submit(scheduler, node->now)) {
            start_jobs(node);
            node->now = node->is_hurried ? node->now : next_due(node, until);
            node->is_hurried = false;
            continue;
        }
        double seconds = step_seconds(scheduler);
        settle(node);
        node->now += seconds;
        node->counts.busy_seconds += seconds;
        scheduler_collect(scheduler, node->now);
        node->is_hurried = scheduler->prompt_tokens == 0 && next_due(node, INFINITY) > node->now;
    }
    return has_work(node);
}
