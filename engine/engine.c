// Picks the back end and checks what it is given. A wrong argument is the caller's bug, hence the asserts.
#include "common/memory.h"
#include "engine/plan.h"

#include <assert.h>
#include <stdlib.h>

int engine_gpu_count(void) {
#ifdef BATON_CUDA
    return cuda_device_count();
#else
    return 0;
#endif
}

static const Backend *backend_for(int device, Error *error) {
    if (device == DEVICE_CPU)
        return &cpu_backend;
#ifdef BATON_CUDA
    int count = cuda_device_count();
    if (device >= 0 && device < count)
        return &cuda_backend;
    error_set(error, ERROR_UNAVAILABLE,
              "there is no cuda:%d: %d CUDA devices can be used; check the driver with nvidia-smi, or use --device cpu",
              device, count);
#else
    error_set(error, ERROR_UNAVAILABLE,
              "there is no cuda:%d: this build has no CUDA back end; build with nvcc, or use --device cpu", device);
#endif
    return NULL;
}

bool engine_plan_for(const Model *model, const EngineOptions *options, EnginePlan *plan, Error *error) {
    const Backend *backend = backend_for(options->device, error);
    return backend && plan_memory(backend, model, options, plan, error);
}

Engine *engine_open(const Model *model, const EngineOptions *options, Error *error) {
    const Backend *backend = backend_for(options->device, error);
    EnginePlan plan;
    if (!backend || !plan_memory(backend, model, options, &plan, error))
        return NULL;
    Engine *engine = backend->open(model, options, &plan, error);
    if (!engine)
        return NULL;
    engine->backend = backend;
    engine->model = model;
    engine->plan = plan;
    engine_set_probe(engine, NULL, NULL);
    return engine;
}

void engine_close(Engine *engine) {
    if (engine)
        engine->backend->close(engine);
}

const EnginePlan *engine_plan(const Engine *engine) {
    return &engine->plan;
}

const char *engine_device_name(const Engine *engine) {
    return engine->device_name;
}

static bool within(int index, int count) {
    return index >= 0 && index < count;
}

static TokenHistory *history_of(const SamplerStart *start, int vocabulary_size) {
    const Sampling *sampling = &start->sampling;
    if (start->bias_count == 0 && sampling->presence_penalty == 0 && sampling->frequency_penalty == 0 &&
        sampling->repetition_penalty == 1)
        return NULL;
    TokenHistory *history = memory_zeroed((size_t)vocabulary_size, sizeof *history);
    for (int i = 0; i < start->bias_count; i++) {
        assert(within(start->biases[i].token, vocabulary_size));
        history[start->biases[i].token].bias = start->biases[i].value;
    }
    for (int i = 0; i < start->token_count; i++) {
        assert(within(start->tokens[i], vocabulary_size));
        uint32_t *seen = &history[start->tokens[i]].seen;
        *seen = i < start->prompt_count ? *seen | 1 : *seen + 2;
    }
    return history;
}

void engine_start_sampler(Engine *engine, int sampler, const SamplerStart *start) {
    assert(within(sampler, engine->plan.slots));
    assert(start->sampling.temperature >= 0 && start->sampling.repetition_penalty > 0 && start->sampling.top_k >= 0);
    assert(within(start->sampling.top_logprobs, MAX_TOP_LOGPROBS + 1));
    TokenHistory *history = history_of(start, engine->model->shape.vocabulary_size);
    engine->backend->start_sampler(engine, sampler, &start->sampling, history);
    free(history);
}

// Marks an index that only one part of a step may use.
static void claim(bool *used, int index, int count) {
    assert(within(index, count) && !used[index]);
    used[index] = true;
}

static void check_item(const Engine *engine, const StepItem *item, bool *states, bool *samplers) {
    const EnginePlan *plan = &engine->plan;
    assert(item->position >= 0 && item->token_count > 0 &&
           item->token_count + item->draft_count <= plan->context - item->position);
    assert(within(item->draft_count, plan->drafts + 1) && item->draft_vocabulary >= 0 &&
           item->draft_vocabulary % 256 == 0);
    assert(item->draft_count == 0 || (item->sampler >= 0 && item->capture_count == 0));
    assert(item->draft_count == 0 || !item->mask || item->mask_after);
    for (int i = 0; i < item->token_count; i++)
        assert(within(item->tokens[i], engine->model->shape.vocabulary_size));
    // Only those that are written, since the device waits while this runs.
    for (int i = item->position / BLOCK_TOKENS; i < blocks_for(item->position + item->token_count + item->draft_count);
         i++)
        assert(within(item->blocks[i], plan->block_count));
    claim(states, item->state, plan->state_count);
    assert(within(item->capture_count, MAX_CAPTURES + 1));
    for (int i = 0; i < item->capture_count; i++) {
        assert(item->captures[i].tokens > (i > 0 ? item->captures[i - 1].tokens : 0));
        assert(item->captures[i].tokens <= item->token_count);
        claim(states, item->captures[i].state, plan->state_count);
    }
    if (item->sampler != -1)
        claim(samplers, item->sampler, plan->slots);
}

void engine_submit(Engine *engine, const StepItem *items, int item_count) {
    assert(item_count > 0 && item_count <= engine->plan.slots);
    bool states[MAX_STATES] = {0}, samplers[MAX_SLOTS] = {0};
    int token_count = 0;
    bool only_decodes = true;
    for (int i = 0; i < item_count; i++) {
        check_item(engine, &items[i], states, samplers);
        only_decodes &= items[i].token_count == 1;
        assert(only_decodes || items[i].draft_count == 0);
        token_count += items[i].token_count + items[i].draft_count;
        assert(token_count <= engine->plan.step_tokens);
    }
    engine->backend->submit(engine, items, item_count);
}

bool engine_collect(Engine *engine, StepResult *results, Error *error) {
    return engine->backend->collect(engine, results, error);
}

static void check_region(const EnginePlan *plan, Region region) {
    bool is_state = region.kind == REGION_STATE;
    size_t size = is_state ? plan->state_bytes : BLOCK_TOKENS * plan->token_bytes;
    assert(within(region.index, is_state ? plan->state_count : plan->block_count));
    assert(region.offset <= size && region.size <= size - region.offset);
}

void engine_copy(Engine *engine, Region from, int to_index) {
    check_region(&engine->plan, from);
    check_region(&engine->plan, (Region){.kind = from.kind, .index = to_index});
    assert(to_index != from.index);
    engine->backend->copy(engine, from, to_index);
}

bool engine_read(Engine *engine, Region region, void *bytes, Error *error) {
    check_region(&engine->plan, region);
    return engine->backend->read(engine, region, bytes, error);
}

bool engine_write(Engine *engine, Region region, const void *bytes, Error *error) {
    check_region(&engine->plan, region);
    return engine->backend->write(engine, region, bytes, error);
}

void *engine_host_alloc(Engine *engine, size_t size, Error *error) {
    return engine->backend->host_alloc(size, error);
}

void engine_host_free(Engine *engine, void *bytes) {
    if (bytes)
        engine->backend->host_free(bytes);
}

void engine_set_probe(Engine *engine, Probe *probe, void *context) {
    engine->probe = probe;
    engine->probe_context = context;
}
