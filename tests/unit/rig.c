#include "tests/unit/rig.h"

#include "common/memory.h"
#include "tests/unit/check.h"

Model *rig_model(const char *source) {
    Error error;
    Model *model = model_open(source, &error);
    CHECK_OK(model, error);
    return model;
}

Engine *rig_engine(const Model *model, EngineOptions options) {
    Error error;
    Engine *engine = engine_open(model, &options, &error);
    CHECK_OK(engine, error);
    return engine;
}

void rig_start_sampler(Engine *engine, int sampler, Sampling sampling) {
    engine_start_sampler(engine, sampler, &(SamplerStart){.sampling = sampling});
}

void rig_step(Engine *engine, const StepItem *items, int item_count, Sample *samples) {
    Error error;
    engine_submit(engine, items, item_count);
    CHECK_OK(engine_collect(engine, samples, &error), error);
}

Sample rig_run(Engine *engine, StepItem item) {
    Sample sample = {0};
    for (int most = engine_plan(engine)->step_tokens; item.token_count > most;) {
        StepItem part = item;
        part.token_count = most;
        part.sampler = -1;
        rig_step(engine, &part, 1, &sample);
        item.position += most;
        item.tokens += most;
        item.token_count -= most;
        item.capture_count = 0;
    }
    rig_step(engine, &item, 1, &sample);
    return sample;
}

void *rig_read_state(Engine *engine, int state) {
    Error error;
    Region region = {REGION_STATE, state, 0, engine_plan(engine)->state_bytes};
    void *bytes = memory_alloc(1, region.size);
    CHECK_OK(engine_read(engine, region, bytes, &error), error);
    return bytes;
}

void *rig_read_kv(Engine *engine, const int32_t *blocks, int first, int end) {
    Error error;
    size_t token_bytes = engine_plan(engine)->token_bytes;
    uint8_t *bytes = memory_alloc((size_t)(end - first), token_bytes);
    for (int at = first, count; at < end; at += count) {
        int offset = at % BLOCK_TOKENS;
        count = end - at < BLOCK_TOKENS - offset ? end - at : BLOCK_TOKENS - offset;
        Region region = {REGION_BLOCK, blocks[at / BLOCK_TOKENS], offset * token_bytes, count * token_bytes};
        CHECK_OK(engine_read(engine, region, bytes + (at - first) * token_bytes, &error), error);
    }
    return bytes;
}

int32_t *rig_tokens(const Model *model, int count, uint64_t seed) {
    int32_t *tokens = memory_alloc((size_t)count, sizeof *tokens);
    for (int i = 0; i < count; i++)
        do
            tokens[i] = (int32_t)(check_random(&seed) % (uint64_t)model->shape.vocabulary_size);
        while (model->vocabulary.token_types[tokens[i]] != TOKEN_NORMAL);
    return tokens;
}

int32_t *rig_blocks(int first, int count) {
    int32_t *blocks = memory_alloc((size_t)count, sizeof *blocks);
    for (int i = 0; i < count; i++)
        blocks[i] = first + i;
    return blocks;
}
