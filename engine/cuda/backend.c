// The CUDA back end: the card's memory, its streams, and a graph for each size of decode step.
#include "common/array.h"
#include "common/parallel.h"
#include "engine/cuda/forward.h"
#include "engine/cuda/status.h"

#include <stdatomic.h>
#include <stdio.h>
#include <sys/mman.h>
#include <sys/param.h>

enum { RESERVE_BYTES = 1 << 30, MAX_GRAPHS = 192 }; // that much is left to the driver, for kernels and graphs

enum { FINISHED, DRAWN = 2, COPIED, DRAFTED, MASKED, EVENT_COUNT };
enum { HUGE_PAGE_BYTES = 2 << 20, TOUCH_THREADS = 8 };

typedef struct {
    int decodes, drafts, draft_vocabulary, stages;
    cudaGraphExec_t ready;
} Graph;

typedef struct {
    Engine engine;
    int number;
    Device device;
    uint8_t *fixed; // weights and workspace
    // A step is collected at DRAWN, so that the host's turn overlaps the rest of it. Steps end at the two FINISHED in
    // turn: transfers wait for the last one collected, and for the latest engine_copy().
    cudaEvent_t events[EVENT_COUNT];
    atomic_int collected;
    BatchContext context;
    SamplerSettings *samplers;
    uint8_t *batch; // pinned, like the masks
    uint32_t *masks;
    ARRAY(Graph) graphs; // made on first use
    int *draw_counts;    // of each item in the step
    int item_count;
} CudaEngine;

int cuda_device_count(void) {
    int count = 0;
    return cudaGetDeviceCount(&count) == cudaSuccess ? count : 0;
}

static bool choose_device(int number, Queue *queue, Error *error) {
    int major = 0, minor = 0;
    cudaDeviceGetAttribute(&major, cudaDevAttrComputeCapabilityMajor, number);
    cudaDeviceGetAttribute(&minor, cudaDevAttrComputeCapabilityMinor, number);
    cudaDeviceGetAttribute(&queue->multiprocessors, cudaDevAttrMultiProcessorCount, number);
    cudaDeviceGetAttribute(&queue->shared_bytes, cudaDevAttrMaxSharedMemoryPerBlockOptin, number);
    if (!cuda_succeeded(cudaSetDevice(number), "opening the card", error))
        return false;
    if (major < 8)
        return error_set(error, ERROR_UNAVAILABLE,
                         "cuda:%d is sm_%d%d, and Baton needs sm_80 or later; use --device cpu", number, major, minor);
    int architecture = kernels_architecture();
    queue->overlaps = architecture >= 90;
    queue->is_hopper = architecture == 90;
    return architecture ||
           error_set(error, ERROR_UNAVAILABLE, "this build has no kernels for cuda:%d; rebuild with CUDA_ARCHS=%d%d",
                     number, major, minor);
}

static size_t workspace_bytes(const Shape *shape, const Queue *queue, const EnginePlan *plan) {
    Arena arena = {0};
    BatchCounts limits = batch_limits(&(BatchContext){shape, queue->multiprocessors}, plan);
    workspace_take(&arena, shape, plan, &limits, queue);
    return arena.used;
}

static bool cuda_needs(const Model *model, const EngineOptions *options, const EnginePlan *plan, BackendNeeds *needs,
                       Error *error) {
    const Shape *shape = &model->shape;
    if (shape->gdn_value_heads % 2 || shape->expert_count % 2 || shape->vocabulary_size > MAX_SLICES * SLICE_TOKENS)
        return error_set(error, ERROR_INVALID,
                         "CUDA needs even numbers of value heads and experts, and at most %d tokens in the vocabulary; "
                         "use --device cpu",
                         MAX_SLICES * SLICE_TOKENS);
    Queue queue = {0};
    size_t unused = 0, total = 0;
    if (!choose_device(options->device, &queue, error) ||
        !cuda_succeeded(cudaMemGetInfo(&unused, &total), "opening the card", error))
        return false;
    *needs = (BackendNeeds){unused - MIN(unused, RESERVE_BYTES), weights_bytes(model, plan->drafts),
                            workspace_bytes(shape, &queue, plan)};
    return true;
}

static void touch_page(void *bytes, size_t page, int worker) {
    (void)worker;
    memset((uint8_t *)bytes + page * HUGE_PAGE_BYTES, 0, HUGE_PAGE_BYTES);
}

// cudaHostAlloc() faults small pages in on one thread, which takes seconds for a RAM cache.
static void *cuda_host_alloc(size_t size, Error *error) {
    size = roundup(size, HUGE_PAGE_BYTES);
    void *bytes = aligned_alloc(HUGE_PAGE_BYTES, size);
    if (bytes) {
        madvise(bytes, size, MADV_HUGEPAGE);
        Parallel *parallel = parallel_create(TOUCH_THREADS);
        parallel_for(parallel, size / HUGE_PAGE_BYTES, touch_page, bytes);
        parallel_destroy(parallel);
        if (cudaHostRegister(bytes, size, cudaHostRegisterPortable) == cudaSuccess)
            return bytes;
    }
    free(bytes);
    cudaGetLastError();
    error_set(error, ERROR_LIMIT, "cannot pin %zu MiB of host memory", size >> 20);
    return NULL;
}

static void cuda_host_free(void *bytes) {
    cudaHostUnregister(bytes);
    free(bytes);
}

static void cuda_close(Engine *engine) {
    CudaEngine *cuda = (CudaEngine *)engine;
    cudaSetDevice(cuda->number);
    cudaDeviceSynchronize();
    trace_print_all();
    for (size_t i = 0; i < cuda->graphs.count; i++)
        cudaGraphExecDestroy(cuda->graphs.items[i].ready);
    for (int i = 0; i < EVENT_COUNT; i++)
        cudaEventDestroy(cuda->events[i]);
    cudaStreamDestroy(cuda->device.queue.stream);
    cudaFree(cuda->fixed);
    cudaFree(cuda->device.states);
    cudaFree(cuda->device.kv);
    cudaFreeHost(cuda->batch);
    cudaFreeHost(cuda->masks);
    cudaFreeHost(cuda->device.samples);
    cudaFreeHost(cuda->device.accepted);
    weights_free(&cuda->device.weights);
    free(cuda->samplers);
    array_free(&cuda->graphs);
    free(cuda->draw_counts);
    free(cuda);
}

static size_t mask_bytes(const CudaEngine *cuda, int count) {
    return (size_t)count * batch_mask_words(&cuda->context) * sizeof(uint32_t);
}

// States and KV come last, once loading has given back what it borrowed.
static bool fill_card(CudaEngine *cuda, Error *error) {
    const EnginePlan *plan = &cuda->engine.plan;
    Device *device = &cuda->device;
    size_t unused = 0, total = 0;
    if (cudaMemGetInfo(&unused, &total) == cudaSuccess && plan->total_bytes > unused)
        return error_set(error, ERROR_LIMIT, "too little memory: cuda:%d has %zu MiB free, not %zu; lower --vram",
                         cuda->number, unused >> 20, plan->total_bytes >> 20);
    if (!cuda_succeeded(cudaMalloc((void **)&cuda->fixed, plan->weight_bytes + plan->scratch_bytes), "loading weights",
                        error))
        return false;
    Arena arena = {cuda->fixed, 0};
    BatchCounts limits = batch_limits(&cuda->context, plan);
    device->space = workspace_take(&arena, cuda->context.shape, plan, &limits, &device->queue);
    cudaMemsetAsync(cuda->fixed, 0, arena.used, device->queue.stream);
    if (!weights_load(&device->weights, cuda->engine.model, plan->drafts, &arena, &device->queue, error))
        return false;
    cudaMalloc((void **)&device->states, plan->state_count * plan->state_bytes);
    cudaMalloc((void **)&device->kv, (size_t)plan->block_count * BLOCK_TOKENS * plan->token_bytes);
    cudaMallocHost((void **)&cuda->batch, batch_tables(&limits, NULL).bytes);
    cudaMallocHost((void **)&cuda->masks, mask_bytes(cuda, limits.masks + limits.draft_masks));
    cudaMallocHost((void **)&device->accepted, limits.decodes * sizeof(int));
    cudaMallocHost((void **)&device->samples, limits.draws * sizeof(Sample));
    return cuda_succeeded(cudaStreamSynchronize(device->queue.stream), "allocating states and KV", error);
}

static Engine *cuda_open(const Model *model, const EngineOptions *options, const EnginePlan *plan, Error *error) {
    Queue queue = {0};
    struct cudaDeviceProp properties;
    if (!choose_device(options->device, &queue, error) ||
        !cuda_succeeded(cudaGetDeviceProperties(&properties, options->device), "opening the card", error))
        return NULL;
    CudaEngine *cuda = memory_alloc(1, sizeof *cuda);
    *cuda = (CudaEngine){
        .engine = {.model = model, .plan = *plan},
        .number = options->device,
        .device.queue = queue,
        .samplers = memory_zeroed(plan->slots, sizeof *cuda->samplers),
        .draw_counts = memory_zeroed(plan->slots, sizeof *cuda->draw_counts),
    };
    cuda->context = (BatchContext){&model->shape, queue.multiprocessors, cuda->samplers};
    snprintf(cuda->engine.device_name, sizeof cuda->engine.device_name, "%s", properties.name);
    cudaStreamCreateWithFlags(&cuda->device.queue.stream, cudaStreamNonBlocking);
    for (int i = 0; i < EVENT_COUNT; i++)
        cudaEventCreateWithFlags(&cuda->events[i], cudaEventDisableTiming);
    if (fill_card(cuda, error))
        return &cuda->engine;
    cuda_close(&cuda->engine);
    return NULL;
}

// Selects the card for the calling thread.
static cudaStream_t step_stream(const CudaEngine *cuda) {
    cudaSetDevice(cuda->number);
    return cuda->device.queue.stream;
}

static void cuda_start_sampler(Engine *engine, int sampler, const Sampling *sampling, const TokenHistory *history) {
    CudaEngine *cuda = (CudaEngine *)engine;
    size_t count = engine->model->shape.vocabulary_size;
    cuda->samplers[sampler] = (SamplerSettings){*sampling, history != NULL};
    if (history) // from pageable memory, the call returns only when it has taken the bytes
        cudaMemcpyAsync(cuda->device.space.histories + sampler * count, history, count * sizeof *history,
                        cudaMemcpyHostToDevice, step_stream(cuda));
}

// NULL after a failure, which the collect reports.
static cudaGraphExec_t graph_for(CudaEngine *cuda, const BatchCounts *counts, int stages) {
    Graph wanted = {counts->decodes, counts->passes, counts->draft_vocabulary, stages};
    for (size_t i = 0; i < cuda->graphs.count; i++)
        if (memcmp(&cuda->graphs.items[i], &wanted, offsetof(Graph, ready)) == 0)
            return cuda->graphs.items[i].ready;
    if (cuda->graphs.count == MAX_GRAPHS) {
        cudaGraphExecDestroy(cuda->graphs.items[0].ready);
        array_remove(&cuda->graphs, 0);
    }
    cudaGraph_t graph = NULL;
    cudaStreamBeginCapture(cuda->device.queue.stream, cudaStreamCaptureModeRelaxed);
    forward(&cuda->engine, &cuda->device, counts, stages);
    if (cudaStreamEndCapture(cuda->device.queue.stream, &graph) != cudaSuccess)
        return NULL;
    if (cudaGraphInstantiate(&wanted.ready, graph, 0) == cudaSuccess)
        array_push(&cuda->graphs, wanted);
    cudaGraphDestroy(graph);
    return wanted.ready;
}

static void send(const CudaEngine *cuda, void *to, const void *from, size_t size) {
    if (size)
        cudaMemcpyAsync(to, from, size, cudaMemcpyHostToDevice, step_stream(cuda));
}

static void run_stages(CudaEngine *cuda, const BatchCounts *counts, int stages) {
    bool is_regular = counts->decodes == cuda->item_count && counts->draws == counts->decodes * (1 + counts->passes);
    cudaGraphExec_t graph = is_regular && !cuda->engine.probe ? graph_for(cuda, counts, stages) : NULL;
    if (graph)
        cudaGraphLaunch(graph, cuda->device.queue.stream);
    else
        forward(&cuda->engine, &cuda->device, counts, stages);
}

// While the trunk runs, the drafts come to the host and their masks go back, both on the thread's own stream. Only
// draws read masks, and the last step's were collected.
static void run_with_draft_masks(CudaEngine *cuda, const StepItem *items, const BatchCounts *counts) {
    const Workspace *space = &cuda->device.space;
    run_stages(cuda, counts, STAGE_DRAFTS);
    cudaEventRecord(cuda->events[DRAFTED], cuda->device.queue.stream);
    run_stages(cuda, counts, STAGE_TRUNK);

    BatchTables tables = batch_tables(counts, cuda->batch);
    cudaStreamWaitEvent(cudaStreamPerThread, cuda->events[DRAFTED], 0);
    cudaMemcpyAsync(tables.tokens, batch_tables(counts, space->batch).tokens, counts->rows * sizeof(int32_t),
                    cudaMemcpyDeviceToHost, cudaStreamPerThread);
    if (cudaStreamSynchronize(cudaStreamPerThread) != cudaSuccess || cudaPeekAtLastError() != cudaSuccess)
        return; // the collect reports it
    batch_mask_drafts(&cuda->context, items, counts, &tables, cuda->masks);
    size_t first = (size_t)counts->masks * batch_mask_words(&cuda->context);
    cudaMemcpyAsync(space->masks + first, cuda->masks + first, mask_bytes(cuda, counts->draft_masks),
                    cudaMemcpyHostToDevice, cudaStreamPerThread);
    cudaEventRecord(cuda->events[MASKED], cudaStreamPerThread);

    cudaStreamWaitEvent(cuda->device.queue.stream, cuda->events[MASKED], 0);
    forward(&cuda->engine, &cuda->device, counts, STAGE_DRAWS);
}

static void cuda_submit(Engine *engine, const StepItem *items, int item_count) {
    CudaEngine *cuda = (CudaEngine *)engine;
    cuda->item_count = item_count;
    for (int i = 0; i < item_count; i++)
        cuda->draw_counts[i] = items[i].sampler < 0 ? 0 : 1 + items[i].draft_count;
    BatchCounts counts = batch_build(&cuda->context, items, item_count, cuda->batch, cuda->masks);
    send(cuda, cuda->device.space.masks, cuda->masks, mask_bytes(cuda, counts.masks));
    send(cuda, cuda->device.space.batch, cuda->batch, batch_tables(&counts, NULL).bytes);
    if (counts.draft_masks)
        run_with_draft_masks(cuda, items, &counts);
    else
        run_stages(cuda, &counts, ALL_STAGES);
    cudaEventRecord(cuda->events[DRAWN], cuda->device.queue.stream);
    forward_finish(engine, &cuda->device, &counts);
    cudaEventRecord(cuda->events[FINISHED + !cuda->collected], cuda->device.queue.stream);
}

static bool cuda_collect(Engine *engine, StepResult *results, Error *error) {
    CudaEngine *cuda = (CudaEngine *)engine;
    if (!cuda_succeeded(cudaEventSynchronize(cuda->events[DRAWN]), "running a step", error))
        return false;
    cuda->collected ^= 1;
    const Sample *samples = cuda->device.samples;
    for (int i = 0; i < cuda->item_count; samples += cuda->draw_counts[i++]) {
        results[i].count = cuda->draw_counts[i] > 1 ? 1 + cuda->device.accepted[i] : cuda->draw_counts[i];
        memcpy(results[i].samples, samples, results[i].count * sizeof *samples);
    }
    return true;
}

static uint8_t *address_of(const CudaEngine *cuda, Region region) {
    const EnginePlan *plan = &cuda->engine.plan;
    if (region.kind == REGION_STATE)
        return (uint8_t *)cuda->device.states + region.index * plan->state_bytes + region.offset;
    return cuda->device.kv + (size_t)region.index * BLOCK_TOKENS * plan->token_bytes + region.offset;
}

static void cuda_copy(Engine *engine, Region from, int to_index) {
    CudaEngine *cuda = (CudaEngine *)engine;
    cudaStream_t stream = step_stream(cuda);
    Region to = from;
    to.index = to_index;
    cudaMemcpyAsync(address_of(cuda, to), address_of(cuda, from), from.size, cudaMemcpyDeviceToDevice, stream);
    cudaEventRecord(cuda->events[COPIED], stream);
}

// On the calling thread's own stream, so that it runs beside the steps and beside other threads' transfers.
static bool transfer(const CudaEngine *cuda, void *to, const void *from, size_t size, Error *error) {
    cudaSetDevice(cuda->number);
    cudaStreamWaitEvent(cudaStreamPerThread, cuda->events[COPIED], 0);
    cudaStreamWaitEvent(cudaStreamPerThread, cuda->events[FINISHED + cuda->collected], 0);
    cudaMemcpyAsync(to, from, size, cudaMemcpyDefault, cudaStreamPerThread);
    return cuda_succeeded(cudaStreamSynchronize(cudaStreamPerThread), "moving a checkpoint", error);
}

static bool cuda_read(Engine *engine, Region region, void *bytes, Error *error) {
    const CudaEngine *cuda = (CudaEngine *)engine;
    return transfer(cuda, bytes, address_of(cuda, region), region.size, error);
}

static bool cuda_write(Engine *engine, Region region, const void *bytes, Error *error) {
    const CudaEngine *cuda = (CudaEngine *)engine;
    return transfer(cuda, address_of(cuda, region), bytes, region.size, error);
}

const Backend cuda_backend = {
    .default_slots = 128,
    .default_step_tokens = 8192 + 128, // a round prompt still fits beside the decodes
    .needs = cuda_needs,
    .open = cuda_open,
    .close = cuda_close,
    .start_sampler = cuda_start_sampler,
    .submit = cuda_submit,
    .collect = cuda_collect,
    .copy = cuda_copy,
    .read = cuda_read,
    .write = cuda_write,
    .host_alloc = cuda_host_alloc,
    .host_free = cuda_host_free,
};
