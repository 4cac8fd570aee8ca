// The result is part of the fingerprint, so every host must get the same bits: no sum of products, which may be fused.
#include "engine/model/convert.h"

#include "engine/model/file.h"
#include "engine/model/half.h"

#include <float.h>
#include <math.h>
#include <stdatomic.h>

enum { WEIGHTS_PER_TASK = 1 << 16, LARGEST_CODE = 127 };
static const float largest_weight = 65504.0f * LARGEST_CODE;

typedef struct {
    const Conversion *job;
    size_t row_count, task_rows;
    atomic_bool is_damaged;
} Work;

// Where row or column `index` of `count` is stored. The value heads are the last of them, 128 or 1 for each.
static size_t grouped(const Shape *shape, size_t index, size_t count) {
    size_t keys = (size_t)shape->gdn_key_heads, values = (size_t)shape->gdn_value_heads;
    size_t head_size = count == values ? 1 : GDN_HEAD_SIZE, start = count - values * head_size;
    if (index < start)
        return index;
    size_t head = (index - start) / head_size;
    return start + (head % keys * (values / keys) + head / keys) * head_size + (index - start) % head_size;
}

static size_t stored_column(const Conversion *job, size_t column) {
    return job->change & CHANGE_TILE_COLUMNS ? grouped(job->shape, column, (size_t)job->tensor->columns) : column;
}

// Compared as integers, so that a NaN wins.
static float largest_magnitude(const float *weights) {
    int32_t largest = 0;
    for (int i = 0; i < QUANT_GROUP; i++) {
        int32_t bits = (int32_t)(float_bits(weights[i]) & INT32_MAX);
        largest = bits > largest ? bits : largest;
    }
    return float_from_bits((uint32_t)largest);
}

static void quantise(const float *restrict weights, float largest, uint8_t *restrict block) {
    float scale = largest / LARGEST_CODE, inverse = scale >= FLT_MIN ? 1 / scale : 0;
    half_store(block, scale);
    for (int i = 0; i < QUANT_GROUP; i++) {
        float code = weights[i] * inverse;
        block[2 + i] = (uint8_t)((int)(2 * code) - (int)code); // roundf(), in a form that is vectorised
    }
}

static bool convert_by_groups(const Conversion *job, StoredTensor row, uint8_t *out) {
    TensorType type = job->tensor->type;
    size_t stored_bytes = quant_bytes(row.type, QUANT_GROUP), out_bytes = quant_bytes(type, QUANT_GROUP);
    for (size_t column = 0; column < (size_t)job->tensor->columns; column += QUANT_GROUP, out += out_bytes) {
        const uint8_t *stored = row.data + stored_column(job, column) / QUANT_GROUP * stored_bytes;
        float weights[QUANT_GROUP];
        if (row.type == TYPE_BF16) // the usual type, named so that its loop is vectorised
            quant_decode(TYPE_BF16, stored, 0, weights);
        else
            quant_decode(row.type, stored, 0, weights);
        float largest = largest_magnitude(weights);
        if (!(largest <= largest_weight))
            return false;
        if (type == TYPE_Q8_0)
            quantise(weights, largest, out);
        else
            memcpy(out, stored, out_bytes);
    }
    return true;
}

static bool convert_to_floats(const Conversion *job, StoredTensor row, float *out) {
    for (size_t column = 0; column < (size_t)job->tensor->columns; column++) {
        float weight = quant_float_at(row.type, row.data, stored_column(job, column));
        if (job->change & CHANGE_ADD_ONE)
            weight += 1;
        if (job->change & CHANGE_NEGATED_EXP)
            weight = (float)-exp((double)weight);
        if (!isfinite(weight))
            return false;
        out[column] = weight;
    }
    return true;
}

static bool convert_row(const Conversion *job, size_t index) {
    const Tensor *tensor = job->tensor;
    size_t rows = (size_t)tensor->rows, within = index % rows;
    StoredTensor row = job->slabs[index / rows];
    within = job->change & CHANGE_TILE_ROWS ? grouped(job->shape, within, rows) : within;
    row.data += within * quant_bytes(row.type, (size_t)tensor->columns);
    uint8_t *out = job->out + index * tensor_row_bytes(tensor);
    return tensor->type == TYPE_F32 ? convert_to_floats(job, row, (float *)out) : convert_by_groups(job, row, out);
}

static void convert_task(void *context, size_t task, int thread) {
    (void)thread;
    Work *work = context;
    for (size_t row = task * work->task_rows; row < (task + 1) * work->task_rows && row < work->row_count; row++)
        if (!convert_row(work->job, row))
            work->is_damaged = true;
}

bool convert_tensor(const Conversion *job, Parallel *parallel, Error *error) {
    const Tensor *tensor = job->tensor;
    size_t rows = (size_t)tensor->rows, columns = (size_t)tensor->columns;
    Work work = {job, rows * (size_t)tensor->experts, WEIGHTS_PER_TASK / columns + 1};
    parallel_for(parallel, (work.row_count + work.task_rows - 1) / work.task_rows, convert_task, &work);
    for (int expert = 0; expert < tensor->experts; expert++)
        mapping_release(job->slabs[expert].data, quant_bytes(job->slabs[expert].type, rows * columns));
    return !work.is_damaged ||
           error_set(error, ERROR_CORRUPT, "the weights of %s are not all finite and in range; download it again",
                     tensor->name);
}
