#include "engine/cuda/weights.h"

#include "common/memory.h"
#include "common/parallel.h"
#include "engine/cuda/status.h"

#include <sys/param.h>

// Files reach the card through two pinned buffers, which threads fill in turn while the other one is sent.
enum { BUFFER_BYTES = 32 << 20, PIECE_BYTES = 1 << 20, COPY_THREADS = 8 };

typedef struct {
    Arena *arena;
    bool with_mtp;
    const Queue *queue; // NULL while counting
    uint8_t *staging;   // on the card: a matrix's tensors as the file has them
    size_t staging_bytes;
    int *out_of_range;
    Parallel *parallel;
    uint8_t *buffers;
    cudaEvent_t sent[2];
    int turn;
} Loader;

typedef struct {
    uint8_t *to;
    const uint8_t *from;
    size_t size;
} Copy;

static void copy_piece(void *context, size_t index, int worker) {
    (void)worker;
    const Copy *copy = context;
    size_t at = index * PIECE_BYTES;
    memcpy(copy->to + at, copy->from + at, MIN(copy->size - at, PIECE_BYTES));
}

static void upload(Loader *loader, void *to, const void *from, size_t size) {
    for (size_t done = 0; loader->queue && done < size; done += BUFFER_BYTES, loader->turn ^= 1) {
        Copy copy = {loader->buffers + (size_t)loader->turn * BUFFER_BYTES, (const uint8_t *)from + done,
                     MIN(size - done, BUFFER_BYTES)};
        cudaEventSynchronize(loader->sent[loader->turn]);
        parallel_for(loader->parallel, howmany(copy.size, PIECE_BYTES), copy_piece, &copy);
        cudaMemcpyAsync((uint8_t *)to + done, copy.to, copy.size, cudaMemcpyHostToDevice, loader->queue->stream);
        cudaEventRecord(loader->sent[loader->turn], loader->queue->stream);
    }
}

// Gives the tensor with its bytes in `arena`.
static Tensor place(Loader *loader, const Tensor *tensor, Arena *arena) {
    size_t size = tensor_bytes(tensor);
    uint8_t *data = arena_take(arena, size, 1);
    if (tensor->data)
        upload(loader, data, tensor->data, size);
    else if (loader->queue && size)
        launch_seed(loader->queue, tensor, data, size / (size_t)quant_block(tensor->type).bytes);
    Tensor placed = *tensor;
    placed.data = data;
    return placed;
}

static float *load_vector(Loader *loader, const Tensor *tensor) {
    return (float *)place(loader, tensor, loader->arena).data;
}

static Format format_of(const Tensor *tensor) {
    switch (tensor->type) {
    case TYPE_MXFP4:
        return FORMAT_FP4;
    case TYPE_IQ4_NL:
    case TYPE_IQ4_XS:
        return FORMAT_IQ4;
    case TYPE_IQ3_S:
    case TYPE_Q4_0:
    case TYPE_Q4_1:
    case TYPE_Q4_K:
        return FORMAT_Q4;
    case TYPE_Q5_0:
    case TYPE_Q5_1:
    case TYPE_Q5_K:
        return FORMAT_Q5;
    case TYPE_Q3_K:
        return FORMAT_Q3;
    case TYPE_Q6_K:
        return FORMAT_Q6;
    case TYPE_Q8_0:
        return FORMAT_Q8;
    case TYPE_F16:
    case TYPE_BF16:
        return FORMAT_F16;
    case TYPE_F32:
        break;
    }
    return FORMAT_F32;
}

// The narrowest format that loses nothing of either.
static Format common_format(Format a, Format b) {
    Format narrow = MIN(a, b), wide = MAX(a, b);
    bool holds = a == b || (narrow == FORMAT_Q4 && wide == FORMAT_Q5) || (narrow == FORMAT_Q3 && wide == FORMAT_Q6);
    return holds ? wide : MAX(wide, FORMAT_MIXED);
}

// The tensors stay in staging until the next call.
static PackJob load_matrix(Loader *loader, const Tensor *const *tensors, int count, bool alternate) {
    PackJob job = {.matrix = {.format = format_of(tensors[0]), .columns = tensors[0]->columns},
                   .experts = tensors[0]->experts,
                   .source_count = count,
                   .alternate = alternate,
                   .out_of_range = loader->out_of_range};
    Matrix *matrix = &job.matrix;
    Arena staging = {loader->staging, 0};
    for (int i = 0; i < count; i++) {
        job.sources[i] = place(loader, tensors[i], &staging);
        matrix->rows += tensors[i]->rows;
        matrix->format = common_format(matrix->format, format_of(tensors[i]));
    }
    loader->staging_bytes = MAX(loader->staging_bytes, staging.used);
    matrix->unit_bytes = format_unit_bytes(matrix->format);
    matrix->expert_bytes =
        (size_t)matrix->unit_bytes * howmany(matrix->rows, UNIT_ROWS) * (matrix->columns / UNIT_COLUMNS);
    matrix->units = arena_take(loader->arena, job.experts, matrix->expert_bytes);
    if (loader->queue)
        launch_pack(loader->queue, &job);
    return job;
}

static Matrix load_alone(Loader *loader, const Tensor *tensor) {
    return load_matrix(loader, &tensor, 1, false).matrix;
}

static void load_projection(Loader *loader, Projection *projection, const Tensor *const *tensors, int count) {
    for (int first = 0, end = 1; first < count; first = end++) {
        while (end < count && format_of(tensors[end]) == format_of(tensors[first]))
            end++;
        projection->matrices[projection->count++] = load_matrix(loader, tensors + first, end - first, false).matrix;
    }
}

static DeviceFeedForward load_feed_forward(Loader *loader, const FeedForward *ffn, const float *norm) {
    DeviceFeedForward loaded;
    ARENA_TAKE(loader->arena, loaded.reach, 2 * ffn->gate.experts);
    PackJob job = load_matrix(loader, (const Tensor *[]){&ffn->gate, &ffn->up}, 2, true);
    for (int i = 0; i < 2 && loader->queue; i++)
        launch_reach(loader->queue, &job.sources[i], norm, loaded.reach + i);
    loaded.up = job.matrix;
    loaded.down = load_alone(loader, &ffn->down);
    return loaded;
}

static void load_experts(Loader *loader, const Layer *layer, DeviceLayer *loaded) {
    if (layer->router.rows)
        loaded->experts = load_feed_forward(loader, &layer->experts, loaded->ffn_norm);
}

// All but the routed experts.
static DeviceLayer load_layer(Loader *loader, const Layer *layer, bool q_apart) {
    DeviceLayer loaded = {0};
    loaded.mixer_norm = load_vector(loader, &layer->mixer_norm);
    loaded.ffn_norm = load_vector(loader, &layer->ffn_norm);
    if (layer->is_attention) {
        const Tensor *inputs[] = {&layer->attention.q, &layer->attention.k, &layer->attention.v};
        load_projection(loader, &loaded.mixer_input, inputs, q_apart);
        load_projection(loader, &loaded.mixer_input, inputs + q_apart, (int)COUNT_OF(inputs) - q_apart);
        loaded.q_norm = load_vector(loader, &layer->attention.q_norm);
        loaded.k_norm = load_vector(loader, &layer->attention.k_norm);
    } else {
        const Tensor *inputs[] = {&layer->gdn.qkv, &layer->gdn.gate, &layer->gdn.alpha, &layer->gdn.beta};
        load_projection(loader, &loaded.mixer_input, inputs, COUNT_OF(inputs));
        loaded.conv = load_vector(loader, &layer->gdn.conv);
        loaded.a = load_vector(loader, &layer->gdn.a);
        loaded.dt_bias = load_vector(loader, &layer->gdn.dt_bias);
        loaded.gdn_norm = load_vector(loader, &layer->gdn.norm);
    }
    loaded.mixer_output = load_alone(loader, &layer->mixer_output);
    loaded.shared = load_feed_forward(loader, &layer->shared, loaded.ffn_norm);
    if (layer->router.rows)
        load_projection(loader, &loaded.router, (const Tensor *[]){&layer->router, &layer->shared_router}, 2);
    return loaded;
}

static uint32_t *load_usable(Loader *loader, const Model *model, TokenType also_barred) {
    size_t words = howmany(model->shape.vocabulary_size, 32);
    uint32_t *bits = memory_zeroed(words, sizeof *bits), *loaded;
    const int32_t *types = model->vocabulary.token_types;
    for (int token = 0; loader->queue && token < model->shape.vocabulary_size; token++)
        bits[token / 32] |= (uint32_t)(types[token] != TOKEN_UNUSED && types[token] != (int32_t)also_barred)
                            << token % 32;
    upload(loader, ARENA_TAKE(loader->arena, loaded, words), bits, words * sizeof *bits);
    free(bits);
    return loaded;
}

static void load_all(Loader *loader, const Model *model, Weights *weights) {
    ARENA_TAKE(loader->arena, loader->out_of_range, 1);
    weights->layers = memory_zeroed(model->shape.layer_count, sizeof *weights->layers);
    for (int i = 0; i < model->shape.layer_count; i++)
        weights->layers[i] = load_layer(loader, &model->layers[i], false);
    weights->output_norm = load_vector(loader, &model->output_norm);
    weights->output = load_alone(loader, &model->output);
    weights->embedding = place(loader, &model->embedding, loader->arena);
    for (int i = 0; i < model->shape.layer_count; i++)
        load_experts(loader, &model->layers[i], &weights->layers[i]);
    weights->usable = load_usable(loader, model, TOKEN_UNUSED);
    if (!loader->with_mtp)
        return;
    weights->mtp.layer = load_layer(loader, &model->mtp.layer, true);
    load_experts(loader, &model->mtp.layer, &weights->mtp.layer);
    weights->mtp.projection = load_alone(loader, &model->mtp.projection);
    weights->mtp.embedding_norm = load_vector(loader, &model->mtp.embedding_norm);
    weights->mtp.hidden_norm = load_vector(loader, &model->mtp.hidden_norm);
    weights->mtp.output_norm = load_vector(loader, &model->mtp.output_norm);
    weights->mtp.usable = load_usable(loader, model, TOKEN_CONTROL);
}

// Returns the bytes of the weights.
static size_t count(const Model *model, bool with_mtp, size_t *staging_bytes) {
    Arena arena = {0};
    Loader counter = {&arena, with_mtp};
    Weights weights;
    load_all(&counter, model, &weights);
    weights_free(&weights);
    *staging_bytes = counter.staging_bytes;
    return arena.used;
}

size_t weights_bytes(const Model *model, bool with_mtp) {
    size_t staging_bytes;
    return count(model, with_mtp, &staging_bytes);
}

bool weights_load(Weights *weights, const Model *model, bool with_mtp, Arena *arena, const Queue *queue, Error *error) {
    Loader loader = {arena, with_mtp, queue};
    size_t size = count(model, with_mtp, &loader.staging_bytes);
    cudaMemsetAsync(arena->base + arena->used, 0, size, queue->stream);
    cudaMalloc((void **)&loader.staging, loader.staging_bytes);
    for (int i = 0; i < 2; i++)
        cudaEventCreateWithFlags(&loader.sent[i], cudaEventDisableTiming);
    bool loaded = cuda_succeeded(cudaMallocHost((void **)&loader.buffers, 2 * BUFFER_BYTES), "loading weights", error);
    int out_of_range = 0;
    if (loaded) {
        loader.parallel = parallel_create(COPY_THREADS);
        load_all(&loader, model, weights);
        parallel_destroy(loader.parallel);
        cudaMemcpyAsync(&out_of_range, loader.out_of_range, sizeof(int), cudaMemcpyDeviceToHost, queue->stream);
        loaded = cuda_succeeded(cudaStreamSynchronize(queue->stream), "loading weights", error);
    }
    for (int i = 0; i < 2; i++)
        cudaEventDestroy(loader.sent[i]);
    cudaFreeHost(loader.buffers);
    cudaFree(loader.staging);
    if (out_of_range)
        return error_set(error, ERROR_INVALID,
                         "%s has a weight that is not finite, or beyond 65504 (192 in MXFP4): the file is damaged",
                         model->name);
    return loaded;
}

void weights_free(Weights *weights) {
    free(weights->layers);
}
