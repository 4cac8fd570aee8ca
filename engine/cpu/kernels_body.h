// The kernels, written once over a Vector of LANES floats. Each kernels_*.c defines that type and a few operations on
// it, then includes this file.
//
// A dot product is summed lane by lane over CHUNK columns, then across the lanes, then over the chunks. One token reads
// the weights as stored and is bound by memory; several share a decoded tile that fits the first-level cache and are
// bound by arithmetic. Both do the same operations in the same order.
#pragma once

#include <math.h>

#define INLINE TARGET static inline __attribute__((always_inline))
// NOLINTNEXTLINE(bugprone-macro-parentheses): `index` is a name to declare
#define UNROLLED(index, count) _Pragma("GCC unroll 16") for (size_t index = 0; index < (count); index++)

enum { TILE_ROWS = 4, CHUNK = 1024, TILE_STRIDE = CHUNK + 16, GROUP_VECTORS = QUANT_GROUP / LANES, STRIP_VECTORS = 8 };
typedef int32_t Integers __attribute__((vector_size(sizeof(Vector))));
typedef float Quad __attribute__((vector_size(4 * sizeof(float))));

INLINE Vector load(const void *values) {
    Vector vector;
    memcpy(&vector, values, sizeof vector);
    return vector;
}

INLINE void store(float *values, Vector vector) {
    memcpy(values, &vector, sizeof vector);
}

INLINE Quad fold(Vector vector) {
    Quad quads[LANES / 4];
    memcpy(quads, &vector, sizeof vector);
    UNROLLED (i, LANES / 4)
        quads[0] = i > 0 ? quads[0] + quads[i] : quads[0];
    return quads[0];
}

INLINE float sum_lanes(Vector vector) {
    Quad quad = fold(vector);
    return (quad[0] + quad[2]) + (quad[1] + quad[3]);
}

// sum_lanes() of four vectors at once.
INLINE Quad sum_lanes_of_four(const Vector vectors[4]) {
    Quad a = fold(vectors[0]), b = fold(vectors[1]), c = fold(vectors[2]), d = fold(vectors[3]);
    Quad ab = __builtin_shufflevector(a, b, 0, 1, 4, 5) + __builtin_shufflevector(a, b, 2, 3, 6, 7);
    Quad cd = __builtin_shufflevector(c, d, 0, 1, 4, 5) + __builtin_shufflevector(c, d, 2, 3, 6, 7);
    return __builtin_shufflevector(ab, cd, 0, 2, 4, 6) + __builtin_shufflevector(ab, cd, 1, 3, 5, 7);
}

// Within two units in the last place; 0 below -87, exp(88) above 88, and NaN for NaN.
INLINE Vector exponential(Vector x) {
    Integers tiny = x<splat(-87), huge = x> splat(88);
    x = (Vector)(((Integers)x & ~(tiny | huge)) | ((Integers)splat(88) & huge));
    const Vector rounder = splat(0x1.8p23f + 127); // leaves the biased exponent in the lowest bits
    Vector rounded = multiply_add(x, splat(1.442695041f), rounder), twos = rounded - rounder;
    Vector rest = multiply_add(twos, splat(2.12194440e-4f), multiply_add(twos, splat(-0.693359375f), x));
    static const float series[] = {1 / 720.0f, 1 / 120.0f, 1 / 24.0f, 1 / 6.0f, 1 / 2.0f, 1, 1};
    Vector result = splat(1 / 5040.0f);
    UNROLLED (i, 7)
        result = multiply_add(result, rest, splat(series[i]));
    return result * (Vector)(((Integers)rounded & 0xff & ~tiny) << 23);
}

INLINE Vector sigmoid(Vector x) {
    return splat(1) / (splat(1) + exponential(-x));
}

#include "engine/cpu/kernels_decode.h"
#include "engine/cpu/kernels_multiply.h"

INLINE void decode_fp4_row(const uint8_t *row, float *out) {
    int8_t codes[HEAD_SIZE];
    for (size_t at = 0; at < HEAD_SIZE; at += QUANT_GROUP) {
        Sixteen nibbles = load_sixteen(row + at / 2), low = nibbles & 15, high = nibbles >> 4;
        Sixteen early = __builtin_shufflevector(low, high, 0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23);
        Sixteen late = __builtin_shufflevector(low, high, 8, 24, 9, 25, 10, 26, 11, 27, 12, 28, 13, 29, 14, 30, 15, 31);
        look_up(doubled_e2m1, &early, codes + at);
        look_up(doubled_e2m1, &late, codes + at + 16);
    }
    for (size_t at = 0; at < HEAD_SIZE; at += QUANT_GROUP)
        scale_codes(codes + at, QUANT_GROUP, splat_half(row + kv_scale_offset(CODING_FP4, at)) * splat(0.5f), out + at);
}

INLINE void decode_row(bool is_f16, const uint8_t *row, float *out) {
    for (size_t at = 0; at < HEAD_SIZE; at += QUANT_GROUP) {
        Vector scale = is_f16 ? splat(1) : splat_half(row + kv_scale_offset(CODING_Q8, at));
        UNROLLED (v, GROUP_VECTORS) {
            size_t i = at + v * LANES;
            store(out + i, is_f16 ? load_halves(row + 2 * i) : load_codes(row + i) * scale);
        }
    }
}

TARGET static void decode_kv(KvCoding coding, const uint8_t *row, size_t stride, int count, float *out) {
    for (int position = 0; position < count; position++, row += stride, out += HEAD_SIZE)
        if (coding == CODING_FP4)
            decode_fp4_row(row, out);
        else
            decode_row(coding == CODING_F16, row, out);
}

// Turns a tile's scores into weights, and returns the factor that brings the earlier tiles to the same scale.
INLINE float weigh(Attention *head, float *scores, int count) {
    float largest = head->largest;
    for (int i = 0; i < KV_TILE; i++) {
        scores[i] = i < count ? scores[i] : -INFINITY;
        largest = scores[i] > largest ? scores[i] : largest;
    }
    Vector total = splat(0);
    for (int i = 0; i < KV_TILE; i += LANES) {
        Vector weights = exponential(load(scores + i) - splat(largest));
        store(scores + i, weights);
        total += weights;
    }
    float factor = largest == head->largest ? 1 : expf(head->largest - largest);
    head->largest = largest;
    head->total = head->total * factor + sum_lanes(total);
    return factor;
}

INLINE void add_values(Attention *head, float *scores, const float *values, int count) {
    Vector factor = splat(weigh(head, scores, count));
    for (size_t strip = 0; strip < HEAD_SIZE; strip += (size_t)STRIP_VECTORS * LANES) {
        Vector sums[STRIP_VECTORS];
        UNROLLED (v, STRIP_VECTORS)
            sums[v] = load(head->sum + strip + v * LANES) * factor;
        for (size_t i = 0; i < (size_t)count; i++)
            UNROLLED (v, STRIP_VECTORS)
                sums[v] = multiply_add(splat(scores[i]), load(values + i * HEAD_SIZE + strip + v * LANES), sums[v]);
        UNROLLED (v, STRIP_VECTORS)
            store(head->sum + strip + v * LANES, sums[v]);
    }
}

TARGET static void attend(const KvTile *tile, const float *queries, Attention *heads, int count, float *scratch) {
    float *decoded = scratch, *scores = scratch + (size_t)KV_TILE * HEAD_SIZE;
    decode_kv(KEY_CODING(tile->type), tile->keys, tile->stride, tile->count, decoded);
    for (size_t first = 0; first < (size_t)tile->count; first += TILE_ROWS) {
        Product keys = {.rows = TILE_ROWS, .count = count, .in_stride = HEAD_SIZE, .out_stride = KV_TILE};
        multiply_tile(&keys, decoded + first * HEAD_SIZE, HEAD_SIZE, HEAD_SIZE, queries, scores + first, false);
    }
    decode_kv(VALUE_CODING(tile->type), tile->values, tile->stride, tile->count, decoded);
    for (int head = 0; head < count; head++, scores += KV_TILE) {
        int visible = heads[head].length - tile->position;
        if (visible > 0)
            add_values(&heads[head], scores, decoded, visible < tile->count ? visible : tile->count);
    }
}

TARGET static void delta(float *state, const float *q, const float *k, const float *v, float decay, float beta,
                         float *out) {
    enum { VECTORS = LANES == 16 ? 8 : 4 };
    for (size_t strip = 0; strip < GDN_HEAD_SIZE; strip += (size_t)VECTORS * LANES) {
        Vector change[VECTORS] = {0}, result[VECTORS] = {0};
        for (size_t i = 0; i < GDN_HEAD_SIZE; i++)
            UNROLLED (n, VECTORS)
                change[n] = multiply_add(load(state + i * GDN_HEAD_SIZE + strip + n * LANES), splat(k[i]), change[n]);
        UNROLLED (n, VECTORS)
            change[n] = multiply_add(change[n], splat(-decay), load(v + strip + n * LANES)) * splat(beta);
        for (size_t i = 0; i < GDN_HEAD_SIZE; i++) {
            Vector key = splat(k[i]), query = splat(q[i]);
            UNROLLED (n, VECTORS) {
                float *cells = state + i * GDN_HEAD_SIZE + strip + n * LANES;
                Vector updated = multiply_add(key, change[n], load(cells) * splat(decay));
                store(cells, updated);
                result[n] = multiply_add(updated, query, result[n]);
            }
        }
        UNROLLED (n, VECTORS)
            store(out + strip + n * LANES, result[n]);
    }
}

TARGET static void convolve(const float *taps, const float *const inputs[CONV_WIDTH], float *out) {
    float sums[GDN_HEAD_SIZE];
    for (size_t i = 0; i < GDN_HEAD_SIZE; i++)
        sums[i] = taps[4 * i] * inputs[0][i] + taps[4 * i + 1] * inputs[1][i] + taps[4 * i + 2] * inputs[2][i] +
                  taps[4 * i + 3] * inputs[3][i];
    for (int i = 0; i < GDN_HEAD_SIZE; i += LANES)
        store(out + i, load(sums + i) * sigmoid(load(sums + i)));
}

TARGET static float sum_of_squares(const float *values, int count) {
    Vector sum = splat(0);
    for (int i = 0; i < count; i += LANES)
        sum = multiply_add(load(values + i), load(values + i), sum);
    return sum_lanes(sum);
}

TARGET static void silu_gate(const float *gate, const float *values, float *out, int count) {
    for (int i = 0; i < count; i += LANES)
        store(out + i, load(gate + i) * sigmoid(load(gate + i)) * load(values + i));
}

TARGET static void sigmoid_gate(const float *gate, const float *values, float *out, int count) {
    for (int i = 0; i < count; i += LANES)
        store(out + i, sigmoid(load(gate + i)) * load(values + i));
}

// The lanes past the end get `padding`.
INLINE Vector load_up_to(const float *values, int count, float padding) {
    if (count >= LANES)
        return load(values);
    Vector vector = splat(padding);
    memcpy(&vector, values, (size_t)count * sizeof *values);
    return vector;
}

TARGET static float log_total(const float *logits, int count) {
    Vector peaks = splat(logits[0]), zeros = splat(0); // or NaN
    for (int i = 0; i < count; i += LANES) {
        Vector next = load_up_to(logits + i, count - i, logits[0]);
        Integers is_higher = next > peaks;
        peaks = (Vector)(((Integers)next & is_higher) | ((Integers)peaks & ~is_higher));
        zeros += next * splat(0);
    }
    float largest = peaks[0];
    UNROLLED (lane, LANES)
        largest = fmaxf(largest, peaks[lane]);
    double total = sum_lanes(zeros);
    for (int i = 0; i < count; i += LANES)
        total += sum_lanes(exponential(load_up_to(logits + i, count - i, -INFINITY) - splat(largest)));
    return (float)(largest + log(total));
}

const Kernels KERNELS = {KERNELS_NAME, is_supported,   multiply,  attend,       delta,
                         convolve,     sum_of_squares, silu_gate, sigmoid_gate, log_total};
