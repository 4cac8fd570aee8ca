// The CPU back end against transformers, and against itself under other batching.
#include "common/memory.h"
#include "engine/ranking.h"
#include "tests/unit/check.h"
#include "tests/unit/rig.h"

#include <json-c/json.h>
#include <stdio.h>

static json_object *at(json_object *array, size_t index) {
    return json_object_array_get_idx(array, index);
}

typedef struct {
    double total, worst;
    int count;
} Gap;

static void compare_top(const Sample *sample, json_object *ids, json_object *logprobs, Gap *gap) {
    for (size_t rank = 0; rank < json_object_array_length(ids); rank++) {
        int found = 0;
        while (found < MAX_TOP_LOGPROBS && sample->top[found].token != json_object_get_int(at(ids, rank)))
            found++;
        CHECK(found < MAX_TOP_LOGPROBS);
        double error = fabs(sample->top[found].value - json_object_get_double(at(logprobs, rank)));
        *gap = (Gap){gap->total + error, fmax(gap->worst, error), gap->count + 1};
    }
}

static void run_case(Engine *engine, json_object *expected, Gap *gap) {
    json_object *ids = json_object_object_get(expected, "ids"),
                *greedy = json_object_object_get(expected, "greedy_ids");
    int count = (int)json_object_array_length(ids);
    int32_t *tokens = memory_alloc((size_t)count, sizeof *tokens), *blocks = rig_blocks(0, 16);
    for (int i = 0; i < count; i++)
        tokens[i] = json_object_get_int(at(ids, (size_t)i));
    StepItem item = {.tokens = tokens, .token_count = count, .blocks = blocks};
    for (size_t step = 0; step < json_object_array_length(greedy); step++) {
        Sample sample = rig_run(engine, item);
        CHECK_EQUAL(sample.token, json_object_get_int(at(greedy, step)));
        compare_top(&sample, at(json_object_object_get(expected, "top_ids"), step),
                    at(json_object_object_get(expected, "top_logprobs"), step), gap);
        item.position += item.token_count;
        item.token_count = 1;
        tokens[0] = sample.token;
    }
    free(tokens);
    free(blocks);
}

// The cases whose names contain `part`.
static Gap run_expected(KvType kv_type, const char *part) {
    Model *model = rig_model(TINY_MODEL_PATH);
    Engine *engine = rig_engine(model, (EngineOptions){DEVICE_CPU, kv_type});
    Sampling sampling = GREEDY;
    sampling.top_logprobs = MAX_TOP_LOGPROBS;
    rig_start_sampler(engine, 0, sampling);
    json_object *file = json_object_from_file("tests/tiny/expected.json"),
                *cases = json_object_object_get(file, "cases");
    CHECK_EQUAL(json_object_array_length(cases), 12);
    Gap gap = {0};
    for (size_t i = 0; i < json_object_array_length(cases); i++)
        if (strstr(json_object_get_string(json_object_object_get(at(cases, i), "name")), part))
            run_case(engine, at(cases, i), &gap);
    printf("     top 8 log-probabilities: mean error %.5f, worst %.5f\n", gap.total / gap.count, gap.worst);
    json_object_put(file);
    engine_close(engine);
    model_close(model);
    return gap;
}

// Rounding the KV is the only error that the reference has.
TEST(matches_transformers_with_f16_kv) {
    Gap gap = run_expected(KV_F16, "");
    CHECK(gap.total / gap.count < 0.001 && gap.worst < 0.05);
}

// The bounds are llama.cpp's errors with f16 KV.
TEST(matches_transformers_with_q8_kv) {
    Gap gap = run_expected(KV_Q8, "");
    CHECK(gap.total / gap.count < 0.06 && gap.worst < 2.7);
}

TEST(recalls_over_3000_tokens_with_q8q4_kv) {
    CHECK(run_expected(KV_Q8Q4, "recall").count > 0);
}

enum { SEQUENCES = 3, LENGTH = 290, SEQUENCE_BLOCKS = 2 };

typedef struct {
    Sample sample;
    void *state, *kv;
} Outcome;

static Outcome outcome_of(Engine *engine, Sample sample, int state, const int32_t *blocks) {
    return (Outcome){sample, rig_read_state(engine, state), rig_read_kv(engine, blocks, 0, LENGTH)};
}

static void check_same(const EnginePlan *plan, Outcome a, Outcome b) {
    CHECK(a.sample.token >= 0 && a.sample.token == b.sample.token && a.sample.logprob == b.sample.logprob);
    CHECK(memcmp(a.state, b.state, plan->state_bytes) == 0);
    CHECK(memcmp(a.kv, b.kv, LENGTH * plan->token_bytes) == 0);
    free(a.state);
    free(a.kv);
    free(b.state);
    free(b.kv);
}

// Runs the sequences side by side in random pieces.
static void run_in_pieces(Engine *engine, int32_t *const *tokens, const int32_t *blocks, Sample *last) {
    uint64_t seed = 1;
    for (int positions[SEQUENCES] = {0}, count = 1; count > 0;) {
        StepItem items[SEQUENCES];
        Sample samples[SEQUENCES];
        count = 0;
        for (int i = 0; i < SEQUENCES; i++) {
            int size = 1 + (int)(check_random(&seed) % (check_random(&seed) % 2 ? 3 : 110));
            size = size < LENGTH - positions[i] ? size : LENGTH - positions[i];
            if (size > 0)
                items[count++] = (StepItem){
                    i, positions[i], tokens[i] + positions[i], size, blocks + i * SEQUENCE_BLOCKS, .sampler = i};
            positions[i] += size;
        }
        if (count > 0)
            rig_step(engine, items, count, samples);
        for (int i = 0; i < count; i++)
            last[items[i].state] = samples[i];
    }
}

static void check_invariance(const char *source, KvType kv_type) {
    Model *model = rig_model(source);
    Engine *alone = rig_engine(model, (EngineOptions){DEVICE_CPU, kv_type, .threads = 1, .drafts = 1});
    Engine *mixed = rig_engine(model, (EngineOptions){DEVICE_CPU, kv_type, .threads = 5, .drafts = 1});
    const int32_t blocks[SEQUENCES * SEQUENCE_BLOCKS] = {5, 0, 3, 4, 2, 1};
    int32_t *tokens[SEQUENCES];
    Sampling sampling = {.seed = 7, .temperature = 1, .top_p = 1, .repetition_penalty = 1};
    rig_start_sampler(alone, 0, sampling);
    for (int i = 0; i < SEQUENCES; i++) {
        tokens[i] = rig_tokens(model, LENGTH, (uint64_t)i);
        rig_start_sampler(mixed, i, sampling);
    }
    Sample last[SEQUENCES];
    run_in_pieces(mixed, tokens, blocks, last);
    for (int i = 0; i < SEQUENCES; i++) {
        Sample sample = rig_run(alone, (StepItem){.tokens = tokens[i], .token_count = LENGTH, .blocks = blocks});
        check_same(engine_plan(alone), outcome_of(alone, sample, 0, blocks),
                   outcome_of(mixed, last[i], i, blocks + i * SEQUENCE_BLOCKS));
        free(tokens[i]);
    }
    engine_close(alone);
    engine_close(mixed);
    model_close(model);
}

TEST(bits_do_not_depend_on_batching_or_threads) {
    check_invariance(TINY_MODEL_PATH, KV_Q8);
    check_invariance(TINY_MODEL_PATH, KV_Q8Q4);
    check_invariance("seeded:0.8b,layers=4,width=256,ffn=1280,key_heads=2,value_heads=6,query_heads=6,kv_heads=1,"
                     "vocabulary=1001,type=q6_k",
                     KV_F16);
}

TEST(a_capture_is_the_state_at_its_position_and_resumes) {
    Model *model = rig_model(TINY_MODEL_PATH);
    Engine *engine = rig_engine(model, (EngineOptions){DEVICE_CPU, KV_Q8, .drafts = 1});
    const EnginePlan *plan = engine_plan(engine);
    int32_t *tokens = rig_tokens(model, LENGTH, 3);
    const int32_t blocks[] = {0, 1}, other_blocks[] = {2, 3};
    rig_start_sampler(engine, 0, GREEDY);
    rig_run(engine, (StepItem){0, 0, tokens, 2, blocks});
    StepItem whole = {0, 2, tokens + 2, LENGTH - 2, blocks, {{1, 1}, {2, 2}, {100, 3}, {LENGTH - 3, 4}}, MAX_CAPTURES};
    Sample sample = rig_run(engine, whole);
    for (int i = 0; i < MAX_CAPTURES; i++) {
        Capture capture = whole.captures[i];
        int position = whole.position + capture.tokens;
        engine_copy(engine, (Region){REGION_STATE, capture.state, 0, plan->state_bytes}, 5);
        for (int block = 0; block < SEQUENCE_BLOCKS; block++)
            engine_copy(engine, (Region){REGION_BLOCK, block, 0, BLOCK_TOKENS * plan->token_bytes},
                        other_blocks[block]);
        Sample resumed = rig_run(engine, (StepItem){5, position, tokens + position, LENGTH - position, other_blocks});
        check_same(plan, outcome_of(engine, sample, 0, blocks), outcome_of(engine, resumed, 5, other_blocks));
    }
    free(tokens);
    engine_close(engine);
    model_close(model);
}

TEST(a_nan_state_loses_only_its_own_sequence) {
    Model *model = rig_model(TINY_MODEL_PATH);
    Engine *engine = rig_engine(model, (EngineOptions){DEVICE_CPU, KV_Q8});
    const int32_t tokens[] = {5, 6, 7}, blocks[] = {0, 1};
    Error error;
    rig_start_sampler(engine, 0, GREEDY);
    rig_start_sampler(engine, 1, GREEDY);
    Sample clean = rig_run(engine, (StepItem){0, 0, tokens, 3, blocks}), samples[2];
    CHECK_OK(engine_write(engine, (Region){REGION_STATE, 0, 0, sizeof(float)}, &(float){NAN}, &error), error);
    rig_step(engine, (StepItem[]){{0, 3, tokens, 3, blocks}, {1, 0, tokens, 3, blocks + 1, .sampler = 1}}, 2, samples);
    CHECK_EQUAL(samples[0].token, -1);
    CHECK(samples[1].token == clean.token && samples[1].logprob == clean.logprob);
    CHECK(rig_run(engine, (StepItem){0, 0, tokens, 3, blocks}).logprob == clean.logprob);
    engine_close(engine);
    model_close(model);
}

static void count_experts(void *context, int layer, Tap tap, float *values, int rows, int columns) {
    int(*loads)[MAX_EXPERTS] = context, chosen[8] = {0};
    for (int row = 0; tap == TAP_ROUTER && row < rows; row++) {
        rank_largest(values + row * columns, columns - 1, 8, chosen);
        for (int i = 0; i < 8; i++)
            loads[layer][chosen[i]]++;
    }
}

TEST(seeded_routing_does_not_collapse) {
    enum { LAYERS = 12, EXPERTS = 64, TOKENS = 128, EVEN = TOKENS * 8 / EXPERTS };
    Model *model = rig_model("seeded:35b,layers=12,width=256,experts=64,expert_width=256,ffn=256,key_heads=1,"
                             "value_heads=2,query_heads=2,vocabulary=4096,mtp=0");
    Engine *engine = rig_engine(model, (EngineOptions){DEVICE_CPU});
    int loads[LAYERS][MAX_EXPERTS] = {0};
    int32_t *tokens = rig_tokens(model, TOKENS, 1);
    engine_set_probe(engine, count_experts, loads);
    rig_run(engine, (StepItem){0, 0, tokens, TOKENS, (int32_t[]){0}, .sampler = -1});
    for (int layer = 0; layer < LAYERS; layer++)
        for (int expert = 0; expert < EXPERTS; expert++)
            CHECK(loads[layer][expert] > 0 && loads[layer][expert] < 3 * EVEN);
    free(tokens);
    engine_close(engine);
    model_close(model);
}
