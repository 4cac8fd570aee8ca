#include "engine/cuda/probe.h"

#include "common/memory.h"
#include "engine/model/half.h"

static void *download(const Queue *queue, const void *from, size_t size) {
    void *bytes = memory_zeroed(size, 1);
    cudaMemcpyAsync(bytes, from, size, cudaMemcpyDeviceToHost, queue->stream);
    cudaStreamSynchronize(queue->stream);
    return bytes;
}

static size_t buffer_bytes(const Tapped *tapped) {
    return (size_t)tapped->buffer.splits * tapped->rows * tapped->buffer.stride * (tapped->halves ? 2 : 4);
}

static float *read_values(const Queue *queue, const Tapped *tapped) {
    uint8_t *bytes = download(queue, tapped->buffer.values, buffer_bytes(tapped));
    float *values = memory_zeroed((size_t)tapped->rows * tapped->columns, sizeof *values);
    for (size_t row = 0; row < (size_t)tapped->buffer.splits * tapped->rows; row++)
        for (int column = 0; column < tapped->columns; column++)
            values[row % tapped->rows * tapped->columns + column] +=
                quant_float_at(tapped->halves ? TYPE_F16 : TYPE_F32, bytes, row * tapped->buffer.stride + column);
    free(bytes);
    return values;
}

// The first split gets it all.
static void write_values(const Queue *queue, const Tapped *tapped, const float *values) {
    uint8_t *bytes = memory_zeroed(buffer_bytes(tapped), 1);
    for (size_t i = 0; i < (size_t)tapped->rows * tapped->columns; i++) {
        size_t at = i / tapped->columns * tapped->buffer.stride + i % tapped->columns;
        if (tapped->halves)
            half_store(bytes + 2 * at, values[i]);
        else
            memcpy(bytes + 4 * at, &values[i], 4);
    }
    cudaMemcpyAsync(tapped->buffer.values, bytes, buffer_bytes(tapped), cudaMemcpyHostToDevice, queue->stream);
    cudaStreamSynchronize(queue->stream);
    free(bytes);
}

// The scale of each hidden vector.
static float *read_scales(const Shape *shape, const Queue *queue, const Tapped *tapped, int choices) {
    int experts = tapped->router ? shape->expert_count : 1;
    float *reach = download(queue, tapped->reach, sizeof *reach * 2 * experts);
    float *logits = tapped->router ? read_values(queue, &(Tapped){*tapped->router, tapped->rows, experts})
                                   : memory_zeroed(tapped->rows, sizeof *logits);
    float *scales = memory_alloc((size_t)tapped->rows * choices, sizeof *scales);
    for (int slot = 0; slot < tapped->rows * choices; slot++) {
        float *own = logits + slot / choices * experts;
        int best = 0;
        for (int expert = 1; expert < experts; expert++)
            best = own[expert] > own[best] ? expert : best;
        own[best] = -INFINITY;
        scales[slot] = hidden_scale(reach + 2 * best);
    }
    free(logits);
    free(reach);
    return scales;
}

void probe_tap(const Engine *engine, const Queue *queue, int layer, Tap tap, const Tapped *tapped) {
    const Shape *shape = &engine->model->shape;
    int choices = tapped->router ? shape->experts_used : 1, width = tapped->columns / choices;
    size_t count = (size_t)tapped->rows * tapped->columns;
    float *values = read_values(queue, tapped);
    float *scales = tapped->reach ? read_scales(shape, queue, tapped, choices) : NULL;
    for (size_t i = 0; scales && i < count; i++)
        values[i] /= scales[i / width];
    engine->probe(engine->probe_context, layer, tap, values, tapped->rows, tapped->columns);
    for (size_t i = 0; scales && i < count; i++)
        values[i] *= scales[i / width];
    write_values(queue, tapped, values);
    free(scales);
    free(values);
}
