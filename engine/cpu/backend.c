// The CPU back end's memory and its entry points. A step runs inside submit.
#include "common/machine.h"
#include "common/memory.h"
#include "common/thread.h"
#include "engine/cpu/cpu.h"
#include "engine/model/tensors.h"

#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/param.h>

enum { MAX_DEFAULT_THREADS = 32, CHECKPOINT_STATES = 64, LEAST_DEFAULT_TOKENS = 1 << 17, CACHE_LINE = 64 };

// Room for two long conversations and some checkpoints, within a quarter of the machine.
static bool cpu_needs(const Model *model, const EngineOptions *options, const EnginePlan *plan, BackendNeeds *needs,
                      Error *error) {
    (void)model;
    (void)options;
    (void)error;
    size_t quarter = machine_memory_bytes() / 4;
    size_t ample = (size_t)(2 * plan->slots + CHECKPOINT_STATES) * plan->state_bytes +
                   MAX(2 * (size_t)plan->context, LEAST_DEFAULT_TOKENS) * plan->token_bytes;
    *needs = (BackendNeeds){.memory = ample < quarter ? ample : quarter};
    return true;
}

static void *take(Cpu *cpu, size_t count, size_t size) {
    void *part = cpu->work ? cpu->work + cpu->work_bytes : NULL;
    cpu->work_bytes += (count * size + CACHE_LINE - 1) / CACHE_LINE * CACHE_LINE;
    return part;
}

// Adds up `work_bytes`, and points into `work` once there is one.
static void divide_work(Cpu *cpu) {
    const Shape *shape = &cpu->model->shape;
    size_t slots = (size_t)cpu->engine.plan.slots, rows = (size_t)cpu->engine.plan.step_tokens;
    size_t width = (size_t)shape->width, used = (size_t)shape->experts_used,
           vocabulary = (size_t)shape->vocabulary_size;
    size_t projection = MAX((size_t)gdn_projection_width(shape), (size_t)attention_projection_width(shape));
    size_t hidden = MAX((size_t)shape->shared_width, used * (size_t)shape->expert_width), column = rows * sizeof(float);
    cpu->scratch_floats = MAX(SCRATCH_FLOATS, (2 * vocabulary / CACHE_LINE + 1) * CACHE_LINE);
    size_t verified = slots * (MAX_DRAFTS + 1);
    cpu->work_bytes = 0;
    cpu->rows = take(cpu, rows, sizeof(Row));
    cpu->first_rows = take(cpu, slots, sizeof(int));
    cpu->results = take(cpu, slots, sizeof(StepResult));
    cpu->extended_items = take(cpu, slots, sizeof(StepItem));
    cpu->drafting_items = take(cpu, slots, sizeof(StepItem));
    cpu->drafted = take(cpu, verified, sizeof(int32_t));
    cpu->final = take(cpu, width, column);
    cpu->preceding = take(cpu, slots * width, sizeof(float));
    cpu->replay = take(cpu, verified * (size_t)shape->gdn_layer_count * projection, sizeof(float));
    cpu->choices = take(cpu, rows * used, sizeof(Choice));
    cpu->products = take(cpu, 2 * (size_t)shape->expert_count, sizeof(Product));
    cpu->residual = take(cpu, width, column);
    cpu->normed = take(cpu, width, column);
    cpu->result = take(cpu, width, column);
    cpu->projection = take(cpu, MAX(projection, 2 * width), column);
    cpu->prepared = take(cpu, projection, column);
    cpu->mixed = take(cpu, projection, column);
    cpu->router = take(cpu, (size_t)shape->expert_count + 1, column);
    cpu->gate_up = take(cpu, 2 * hidden, column);
    cpu->hidden = take(cpu, hidden, column);
    cpu->expert_rows = take(cpu, used * width, column);
    cpu->logits = take(cpu, verified * vocabulary, sizeof(float));
    cpu->scratch = take(cpu, (size_t)parallel_thread_count(cpu->parallel) * cpu->scratch_floats, sizeof(float));
}

static size_t block_bytes(const Cpu *cpu) {
    return BLOCK_TOKENS * cpu->engine.plan.token_bytes;
}

static bool reserve(uint8_t **bytes, size_t size, Error *error) {
    void *mapped = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (mapped == MAP_FAILED)
        return error_set(error, ERROR_LIMIT, "cannot reserve %zu MiB of memory; lower --vram or --step-tokens",
                         size >> 20);
    *bytes = mapped;
    return true;
}

static void release(uint8_t *bytes, size_t size) {
    if (bytes)
        munmap(bytes, size);
}

static void cpu_close(Engine *engine) {
    Cpu *cpu = (Cpu *)engine;
    parallel_destroy(cpu->parallel);
    release(cpu->states, (size_t)engine->plan.state_count * engine->plan.state_bytes);
    release(cpu->blocks, (size_t)engine->plan.block_count * block_bytes(cpu));
    release(cpu->work, cpu->work_bytes);
    for (int i = 0; i < engine->plan.slots; i++)
        free(cpu->samplers[i].history);
    free(cpu->samplers);
    model_close(cpu->own_model);
    free(cpu);
}

static bool make_memory(Cpu *cpu, Error *error) {
    const EnginePlan *plan = &cpu->engine.plan;
    if (!cpu->model->embedding.data) {
        cpu->model = cpu->own_model = model_materialise(cpu->model, error);
        if (!cpu->model)
            return false;
    }
    divide_work(cpu);
    if (!reserve(&cpu->work, cpu->work_bytes, error))
        return false;
    divide_work(cpu);
    return reserve(&cpu->states, (size_t)plan->state_count * plan->state_bytes, error) &&
           reserve(&cpu->blocks, (size_t)plan->block_count * block_bytes(cpu), error);
}

static Engine *cpu_open(const Model *model, const EngineOptions *options, const EnginePlan *plan, Error *error) {
    Cpu *cpu = memory_zeroed(1, sizeof *cpu);
    cpu->engine.plan = *plan;
    cpu->model = model;
    for (const Kernels *const *set = cpu_kernel_sets; !cpu->kernels; set++)
        cpu->kernels = (*set)->is_supported() ? *set : NULL;
    int cores = thread_cpu_count() < MAX_DEFAULT_THREADS ? thread_cpu_count() : MAX_DEFAULT_THREADS;
    cpu->parallel = parallel_create(options->threads > 0 ? options->threads : cores);
    cpu->samplers = memory_zeroed((size_t)plan->slots, sizeof(Sampler));
    for (int i = 0; i < ROTARY_SIZE / 2; i++)
        cpu->frequencies[i] = (float)pow(model->shape.rope_base, -2.0 * i / ROTARY_SIZE);
    snprintf(cpu->engine.device_name, sizeof cpu->engine.device_name, "CPU (%s, %d threads)", cpu->kernels->name,
             parallel_thread_count(cpu->parallel));
    if (make_memory(cpu, error))
        return &cpu->engine;
    cpu_close(&cpu->engine);
    return NULL;
}

static void cpu_start_sampler(Engine *engine, int index, const Sampling *sampling, const TokenHistory *history) {
    Sampler *sampler = &((Cpu *)engine)->samplers[index];
    size_t size = (size_t)engine->model->shape.vocabulary_size * sizeof *history;
    free(sampler->history);
    *sampler = (Sampler){*sampling, history ? memory_copy(history, 1, size) : NULL};
}

static void cpu_submit(Engine *engine, const StepItem *items, int item_count) {
    cpu_step((Cpu *)engine, items, item_count);
}

static bool cpu_collect(Engine *engine, StepResult *results, Error *error) {
    (void)error;
    const Cpu *cpu = (Cpu *)engine;
    memcpy(results, cpu->results, (size_t)cpu->result_count * sizeof *results);
    return true;
}

static uint8_t *region_bytes(Engine *engine, Region region) {
    const Cpu *cpu = (Cpu *)engine;
    size_t index = (size_t)region.index;
    return region.offset + (region.kind == REGION_STATE ? cpu->states + index * engine->plan.state_bytes
                                                        : cpu->blocks + index * block_bytes(cpu));
}

static void cpu_copy(Engine *engine, Region from, int to_index) {
    Region to = from;
    to.index = to_index;
    memcpy(region_bytes(engine, to), region_bytes(engine, from), from.size);
}

static bool cpu_read(Engine *engine, Region region, void *bytes, Error *error) {
    (void)error;
    memcpy(bytes, region_bytes(engine, region), region.size);
    return true;
}

static bool cpu_write(Engine *engine, Region region, const void *bytes, Error *error) {
    (void)error;
    memcpy(region_bytes(engine, region), bytes, region.size);
    return true;
}

static void *cpu_host_alloc(size_t size, Error *error) {
    void *bytes = malloc(size);
    if (!bytes)
        error_set(error, ERROR_LIMIT, "cannot allocate %zu MiB of host memory", size >> 20);
    return bytes;
}

const Backend cpu_backend = {
    .default_slots = 16,
    .default_step_tokens = 384,
    .needs = cpu_needs,
    .open = cpu_open,
    .close = cpu_close,
    .start_sampler = cpu_start_sampler,
    .submit = cpu_submit,
    .collect = cpu_collect,
    .copy = cpu_copy,
    .read = cpu_read,
    .write = cpu_write,
    .host_alloc = cpu_host_alloc,
    .host_free = free,
};
