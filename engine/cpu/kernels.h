// The CPU's inner loops, one set for each width of vector. All arithmetic is f32. Within a set, a result's bits depend
// on its own inputs alone, never on what is computed beside it.
#pragma once

#include "engine/layout.h"

enum {
    KV_TILE = 16,            // positions that attention takes at a time; divides BLOCK_TOKENS
    PRODUCT_TOKENS = 96,     // the most in a call of multiply: their inputs stay in the second-level cache
    SCRATCH_FLOATS = 1 << 14 // for a thread's call of multiply or attend, or for a head's state
};

// out[t][r] = weights[r] . in[t]. `columns` is a multiple of 256, and the strides count floats.
typedef struct {
    TensorType type;
    const uint8_t *weights;
    int rows, columns, count;
    const float *in;
    float *out;
    size_t in_stride, out_stride;
} Product;

// One query head of one token, part of the way through an online softmax.
typedef struct {
    float sum[HEAD_SIZE];
    float largest, total;
    int length; // the positions that it may see
} Attention;

// Up to KV_TILE positions of one KV head, from `position` on, as stored.
typedef struct {
    KvType type;
    const uint8_t *keys, *values;
    size_t stride;
    int position, count;
} KvTile;

typedef struct {
    const char *name;
    bool (*is_supported)(void);
    void (*multiply)(const Product *product, float *scratch);
    // Advances `count` heads, whose scaled queries are the rows of `queries`, over a tile.
    void (*attend)(const KvTile *tile, const float *queries, Attention *heads, int count, float *scratch);
    // One token of the delta rule for one head.
    void (*delta)(float *state, const float *q, const float *k, const float *v, float decay, float beta, float *out);
    // One head of the convolution with its SiLU. `inputs` are the raw vectors, oldest first.
    void (*convolve)(const float *taps, const float *const inputs[CONV_WIDTH], float *out);
    // In these, `count` is a multiple of 128.
    float (*sum_of_squares)(const float *values, int count);
    void (*silu_gate)(const float *gate, const float *values, float *out, int count);
    void (*sigmoid_gate)(const float *gate, const float *values, float *out, int count);
    // The logarithm of the sum of their exponentials, for any count from 1. NaN when a logit is not finite.
    float (*log_total)(const float *logits, int count);
} Kernels;

// The fastest first. The last runs everywhere, and NULL follows it.
extern const Kernels *const cpu_kernel_sets[];
extern const Kernels kernels_avx512, kernels_avx2, kernels_portable;
