// Measures rows on an engine, with no scheduler in between. A stream's KV is filled once and serves every depth up to
// its end. Its state is not wound back with it: a step costs the same whatever the state holds.
#include "cli/bench.h"
#include "common/clock.h"
#include "engine/plan.h"
#include "engine/ranking.h"

#include <sys/param.h>

enum { WARM_UP_STEPS = 4 };

typedef struct {
    int32_t *blocks;
    int length; // the most that any row needs
    int filled, position;
    int32_t next_token;
} Stream;

typedef struct {
    Bencher bencher;
    const BenchSettings *settings;
    Model *model;
    Engine *engine;
    Stream streams[MAX_SLOTS];
    StepItem items[MAX_SLOTS];
    StepResult results[MAX_SLOTS];
    int32_t *tokens; // of one step
    int token_limit;
} Local;

static bool step(Local *local, int count, Error *error) {
    engine_submit(local->engine, local->items, count);
    if (!engine_collect(local->engine, local->results, error))
        return false;
    for (int i = 0; i < count; i++) {
        const StepItem *item = &local->items[i];
        Stream *stream = &local->streams[item->state];
        const StepResult *result = &local->results[i];
        stream->position = item->position + MAX(item->token_count, result->count);
        stream->filled = MAX(stream->filled, stream->position);
        if (result->count > 0 && (stream->next_token = result->samples[result->count - 1].token) < 0)
            return error_set(error, ERROR_CORRUPT, "the model's logits are not finite; check the file with baton info");
    }
    return true;
}

static void start_sampler(Local *local, int stream, uint64_t seed) {
    Sampling sampling = {.seed = seed, .top_p = 1, .repetition_penalty = 1};
    if (local->settings->sampling == SAMPLING_RECOMMENDED) {
        sampling.temperature = local->model->sampling.temperature;
        sampling.top_k = local->model->sampling.top_k;
        sampling.top_p = local->model->sampling.top_p;
        sampling.presence_penalty = 1.5f;
    }
    engine_start_sampler(local->engine, stream, &(SamplerStart){.sampling = sampling});
}

static bool prefill(Local *local, int stream, int position, int end, uint64_t text, Error *error) {
    for (int count; position < end; position += count) {
        count = MIN(end - position, engine_plan(local->engine)->step_tokens);
        for (int i = 0; i < count; i++)
            local->tokens[i] = bench_token(text, position + i, local->token_limit);
        local->items[0] = (StepItem){stream,
                                     position,
                                     local->tokens,
                                     count,
                                     local->streams[stream].blocks,
                                     .sampler = position + count == end ? stream : -1};
        if (!step(local, 1, error))
            return false;
    }
    return true;
}

// Each stream goes on from a token of its own, and then from what it samples.
static bool decode(Local *local, const BenchRow *row, int steps, int repetition, Error *error) {
    for (int i = 0; i < row->streams; i++) {
        local->streams[i].next_token =
            bench_token(bench_text(local->settings, row, i, repetition), row->depth, local->token_limit);
        local->streams[i].position = row->depth;
    }
    for (; steps > 0; steps--) {
        for (int i = 0; i < row->streams; i++)
            local->items[i] = (StepItem){i,
                                         local->streams[i].position,
                                         &local->streams[i].next_token,
                                         1,
                                         local->streams[i].blocks,
                                         .sampler = i,
                                         .draft_count = row->drafts,
                                         .draft_vocabulary = local->settings->draft_vocabulary};
        if (!step(local, row->streams, error))
            return false;
    }
    return true;
}

static bool run(Local *local, const BenchRow *row, int tokens, int repetition, Error *error) {
    if (row->kind != BENCH_PREFILL)
        return decode(local, row, tokens, repetition, error);
    return prefill(local, 0, row->depth, row->depth + tokens, bench_text(local->settings, row, 0, repetition), error);
}

typedef struct {
    const Shape *shape;
    int distinct; // summed over the layers
} ExpertCount;

static void count_experts(void *context, int layer, Tap tap, float *values, int rows, int columns) {
    (void)layer;
    ExpertCount *count = context;
    bool is_used[MAX_EXPERTS] = {0};
    for (int row = 0; tap == TAP_ROUTER && row < rows; row++) {
        int chosen[MAX_EXPERTS_USED] = {0};
        rank_largest(values + (size_t)row * columns, count->shape->expert_count, count->shape->experts_used, chosen);
        for (int i = 0; i < count->shape->experts_used; i++) {
            count->distinct += !is_used[chosen[i]];
            is_used[chosen[i]] = true;
        }
    }
}

// Runs the last timed step again on the tokens that it chose, where streams that have fallen together would show.
static bool measure_experts(Local *local, BenchRow *row, Error *error) {
    ExpertCount count = {&local->model->shape};
    engine_set_probe(local->engine, count_experts, &count);
    bool stepped = step(local, row->streams, error);
    engine_set_probe(local->engine, NULL, NULL);
    row->experts = (double)count.distinct / count.shape->layer_count;
    return stepped;
}

static bool measure(Bencher *bencher, BenchRow *row, Error *error) {
    Local *local = (Local *)bencher;
    for (int i = 0; i < row->streams; i++) {
        uint64_t text = bench_text(local->settings, row, i, -1);
        start_sampler(local, i, text);
        if (!prefill(local, i, local->streams[i].filled, row->depth, text, error))
            return false;
    }
    int warm_up = row->kind != BENCH_PREFILL ? WARM_UP_STEPS : engine_plan(local->engine)->step_tokens;
    if (!run(local, row, MIN(row->tokens, warm_up), -1, error))
        return false;
    while (row->value_count < local->settings->repetitions) {
        double started = clock_seconds();
        if (!run(local, row, row->tokens, row->value_count, error))
            return false;
        double seconds = (clock_seconds() - started) / row->tokens;
        row->values[row->value_count++] = row->kind == BENCH_ROUND ? seconds * 1000 : row->streams / seconds;
        for (int i = 0; i < row->streams; i++)
            row->round_tokens += (double)(local->streams[i].position - row->depth) / row->tokens / row->streams /
                                 local->settings->repetitions;
    }
    return row->kind == BENCH_PREFILL || local->model->shape.expert_count == 0 || measure_experts(local, row, error);
}

static void close_local(Bencher *bencher) {
    Local *local = (Local *)bencher;
    engine_close(local->engine);
    model_close(local->model);
    for (int i = 0; i < MAX_SLOTS; i++)
        free(local->streams[i].blocks);
    free(local->tokens);
    free(bencher->model);
    free(bencher->device);
    free(local);
}

// Gives the streams their blocks, and asks for more slots than the default if the rows need them.
static bool plan_streams(Local *local, EngineOptions *options, const BenchRow *rows, size_t row_count, Error *error) {
    int count = 0, blocks = 0, drafts = 0, step_tokens = 0;
    for (const BenchRow *row = rows; row < rows + row_count; row++) {
        count = MAX(count, row->streams);
        drafts = MAX(drafts, row->drafts);
        step_tokens = MAX(step_tokens, row->streams * (1 + row->drafts));
        for (int i = 0; i < row->streams; i++)
            local->streams[i].length = MAX(local->streams[i].length, row->depth + row->tokens * (1 + row->drafts));
    }
    EnginePlan plan;
    if (!engine_plan_for(local->model, options, &plan, error))
        return false;
    if (!options->slots && count > plan.slots)
        options->slots = count;
    if (!engine_plan_for(local->model, options, &plan, error))
        return false;
    if (count > plan.slots || local->streams[0].length > plan.context)
        return error_set(error, ERROR_LIMIT, "the rows need --slots %d and --ctx %d, and there are %d and %d", count,
                         local->streams[0].length, plan.slots, plan.context);
    if (drafts > plan.drafts || step_tokens > plan.step_tokens)
        return error_set(error, ERROR_LIMIT,
                         "the rounds need a model with an MTP block, --draft %d and --step-tokens %d", drafts,
                         step_tokens);
    for (Stream *stream = local->streams; stream < local->streams + count; stream++) {
        stream->blocks = memory_alloc((size_t)blocks_for(stream->length), sizeof(int32_t));
        for (int i = 0; i < blocks_for(stream->length); i++)
            stream->blocks[i] = blocks++;
    }
    return blocks <= plan.block_count ||
           error_set(error, ERROR_LIMIT, "the rows need %d blocks of KV, and the memory holds %d; raise --vram", blocks,
                     plan.block_count);
}

Bencher *bench_engine_open(BenchSettings *settings, const BenchRow *rows, size_t row_count, Error *error) {
    Local *local = memory_zeroed(1, sizeof *local);
    local->bencher = (Bencher){.measure = measure, .close = close_local};
    local->settings = settings;
    local->model = engine_options_open_model(&settings->engine, error);
    if (local->model && plan_streams(local, &settings->engine.options, rows, row_count, error))
        local->engine = engine_open(local->model, &settings->engine.options, error);
    if (!local->model || !local->engine) {
        close_local(&local->bencher);
        return NULL;
    }
    const EnginePlan *plan = engine_plan(local->engine);
    local->tokens = memory_alloc((size_t)plan->step_tokens, sizeof(int32_t));
    local->token_limit = local->model->shape.vocabulary_size;
    local->bencher.model = string_copy(local->model->name);
    local->bencher.device = string_format("%s, %s KV, steps of %d tokens, MTP %s", engine_device_name(local->engine),
                                          kv_type_name(plan->kv_type), plan->step_tokens, plan->drafts ? "on" : "off");
    return &local->bencher;
}
