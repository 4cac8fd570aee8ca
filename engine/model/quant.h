// The weight types, each described once for both back ends. A row is read in groups of 32 weights.
#pragma once

#include "engine/model/iq3_grid.h"

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <string.h>

// The values are GGUF's type ids.
typedef enum {
    TYPE_F32 = 0,
    TYPE_F16 = 1,
    TYPE_Q4_0 = 2,
    TYPE_Q4_1 = 3,
    TYPE_Q5_0 = 6,
    TYPE_Q5_1 = 7,
    TYPE_Q8_0 = 8,
    TYPE_Q3_K = 11,
    TYPE_Q4_K = 12,
    TYPE_Q5_K = 13,
    TYPE_Q6_K = 14,
    TYPE_IQ4_NL = 20,
    TYPE_IQ3_S = 21,
    TYPE_IQ4_XS = 23,
    TYPE_BF16 = 30,
    TYPE_MXFP4 = 39,
} TensorType;

enum { QUANT_GROUP = 32 };

typedef struct {
    int weights; // 0 for a type that Baton does not read
    int bytes;
} QuantBlock;

// Weight i of a group is scales[i / 16] * codes[i] - minimum.
typedef struct {
    int8_t codes[QUANT_GROUP];
    float scales[2];
    float minimum;
} QuantGroup;

// Each type, with the weights and the bytes of its block.
// clang-format off
#define FOR_EACH_TENSOR_TYPE(X)                                             \
    X(F32, 1, 4) X(F16, 1, 2) X(BF16, 1, 2) X(Q8_0, 32, 34) X(MXFP4, 32, 17) \
    X(Q4_0, 32, 18) X(Q4_1, 32, 20) X(Q5_0, 32, 22) X(Q5_1, 32, 24)         \
    X(Q3_K, 256, 110) X(Q4_K, 256, 144) X(Q5_K, 256, 176) X(Q6_K, 256, 210) \
    X(IQ4_NL, 32, 18) X(IQ4_XS, 256, 136) X(IQ3_S, 256, 110)
// clang-format on

PORTABLE QuantBlock quant_block(TensorType type) {
    QuantBlock block = {0, 0};
#define QUANT_BLOCK(name, weight_count, byte_count)                                                                    \
    if (type == TYPE_##name)                                                                                           \
        block.weights = (weight_count), block.bytes = (byte_count);
    FOR_EACH_TENSOR_TYPE(QUANT_BLOCK)
    return block;
}

PORTABLE bool quant_is_float(TensorType type) {
    return quant_block(type).weights == 1;
}

PORTABLE size_t quant_bytes(TensorType type, size_t weights) {
    QuantBlock block = quant_block(type);
    return block.weights ? weights / block.weights * block.bytes : 0;
}

PORTABLE float float_from_bits(uint32_t bits) {
    float value;
    memcpy(&value, &bits, sizeof value);
    return value;
}

// Reads an IEEE half that need not be aligned.
PORTABLE float half_at(const uint8_t *bytes) {
    uint32_t half = bytes[0] | (uint32_t)bytes[1] << 8, magnitude = half & 0x7fff;
    float value = magnitude >= 0x7c00  ? float_from_bits(0x7f800000 | magnitude << 13)
                  : magnitude >= 0x400 ? float_from_bits((magnitude << 13) + (112u << 23))
                                       : (float)magnitude * (1.0f / (1 << 24));
    return half & 0x8000 ? -value : value;
}

// Codes are twice the E2M1 values, hence the exponent bias of 128.
PORTABLE float quant_mxfp4_scale(uint8_t exponent) {
    return float_from_bits(exponent < 2 ? 0x00200000u << exponent : (uint32_t)(exponent - 1) << 23);
}

// Four bits of code i, where 16 bytes hold a group's first half in their lower bits and its second in the upper.
PORTABLE int quant_nibble(const uint8_t *nibbles, int i) {
    return nibbles[i % 16] >> (i / 16 * 4) & 15;
}

PORTABLE void quant_unpack_mxfp4(const uint8_t *block, QuantGroup *out) {
    out->scales[0] = quant_mxfp4_scale(block[0]);
    for (int i = 0; i < QUANT_GROUP; i++) {
        int nibble = quant_nibble(block + 1, i), magnitude = (int)(0xc8643210u >> (nibble & 7) * 4 & 15);
        out->codes[i] = (int8_t)(nibble & 8 ? -magnitude : magnitude);
    }
}

// Q4_0, Q4_1, Q5_0 and Q5_1: a scale, an offset in the _1 types, fifth bits in the Q5 types, and nibbles.
PORTABLE bool quant_has_fifth_bits(TensorType type) {
    return type == TYPE_Q5_0 || type == TYPE_Q5_1;
}

PORTABLE bool quant_has_offset(TensorType type) {
    return type == TYPE_Q4_1 || type == TYPE_Q5_1;
}

PORTABLE void quant_unpack_plain(TensorType type, const uint8_t *block, QuantGroup *out) {
    bool five_bits = quant_has_fifth_bits(type);
    const uint8_t *fifth = block + (quant_has_offset(type) ? 4 : 2), *nibbles = fifth + (five_bits ? 4 : 0);
    out->scales[0] = half_at(block);
    out->minimum = quant_has_offset(type) ? -half_at(block + 2) : out->scales[0] * (five_bits ? 16.0f : 8.0f);
    for (int i = 0; i < QUANT_GROUP; i++)
        out->codes[i] = (int8_t)(quant_nibble(nibbles, i) | (five_bits ? (fifth[i / 8] >> i % 8 & 1) << 4 : 0));
}

// The 16 codes of IQ4_NL and IQ4_XS, from -127 to 113: eight signed bytes in each half, the first lowest.
PORTABLE uint64_t quant_iq4_codes(int half) {
    return half ? 0x7159453526190d01u : 0xf6eaddcfbfad9881u;
}

PORTABLE int8_t quant_iq4_code(int nibble) {
    return (int8_t)(quant_iq4_codes(nibble / 8) >> nibble % 8 * 8);
}

PORTABLE int quant_iq4_xs_scale(const uint8_t *block, int j) {
    return ((block[4 + j / 2] >> j % 2 * 4 & 15) | (block[2 + j / 4] >> j % 4 * 2 & 3) << 4) - 32;
}

PORTABLE void quant_unpack_iq4(const uint8_t *block, int j, bool is_xs, QuantGroup *out) {
    out->scales[0] = half_at(block) * (is_xs ? (float)quant_iq4_xs_scale(block, j) : 1);
    for (int i = 0; i < QUANT_GROUP; i++)
        out->codes[i] = quant_iq4_code(quant_nibble(block + (is_xs ? 8 + 16 * j : 2), i));
}

PORTABLE int quant_iq3_s_scale(const uint8_t *block, int j) {
    return 1 + 2 * (block[106 + j / 2] >> j % 2 * 4 & 15);
}

// The sizes of weights 4 * k to 4 * k + 3 of group j.
PORTABLE uint32_t quant_iq3_s_sizes(const uint8_t *block, int j, int k) {
    return iq3_grid(block[2 + 8 * j + k] | (block[66 + j] >> k & 1) << 8);
}

// Its weights are the odd multiples of a step, from -15 to 15, which are 16 codes two steps apart.
PORTABLE void quant_unpack_iq3_s(const uint8_t *block, int j, QuantGroup *out) {
    float step = half_at(block) * (float)quant_iq3_s_scale(block, j);
    out->scales[0] = 2 * step;
    out->minimum = 15 * step;
    for (int i = 0; i < QUANT_GROUP; i++) {
        int size = (int)(quant_iq3_s_sizes(block, j, i / 4) >> i % 4 * 8 & 15);
        out->codes[i] = (int8_t)((15 + (block[74 + 4 * j + i / 8] >> i % 8 & 1 ? -size : size)) / 2);
    }
}

PORTABLE void quant_unpack_q3_k(const uint8_t *block, int j, QuantGroup *out) {
    const uint8_t *low = block + 32 + j / 4 * 32, *packed = block + 96;
    for (int n = 2 * j; n < 2 * j + 2; n++) {
        int scale = (packed[n % 8] >> n / 8 * 4 & 15) | (packed[8 + n % 4] >> n / 4 * 2 & 3) << 4;
        out->scales[n - 2 * j] = half_at(block + 108) * (float)(scale - 32);
    }
    for (int i = 0; i < QUANT_GROUP; i++)
        out->codes[i] = (int8_t)(((low[i] >> j % 4 * 2 & 3) | (block[i] >> j & 1) << 2) - 4);
}

// Q4_K, or Q5_K, which adds a plane of fifth bits before the nibbles.
PORTABLE void quant_unpack_k(const uint8_t *block, int j, bool five_bits, QuantGroup *out) {
    const uint8_t *packed = block + 4, *nibbles = block + (five_bits ? 48 : 16) + j / 2 * 32;
    int scale = j < 4 ? packed[j] & 63 : (packed[j + 4] & 15) | packed[j - 4] >> 6 << 4;
    int minimum = j < 4 ? packed[j + 4] & 63 : packed[j + 4] >> 4 | packed[j] >> 6 << 4;
    out->scales[0] = half_at(block) * (float)scale;
    out->minimum = half_at(block + 2) * (float)minimum;
    for (int i = 0; i < QUANT_GROUP; i++)
        out->codes[i] = (int8_t)((nibbles[i] >> (j % 2 * 4) & 15) | (five_bits ? (block[16 + i] >> j & 1) << 4 : 0));
}

PORTABLE void quant_unpack_q6_k(const uint8_t *block, int j, QuantGroup *out) {
    const uint8_t *low = block + j / 4 * 64 + j % 2 * 32, *high = block + 128 + j / 4 * 32;
    for (int half = 0; half < 2; half++)
        out->scales[half] = half_at(block + 208) * (float)(int8_t)block[192 + 2 * j + half];
    for (int i = 0; i < QUANT_GROUP; i++)
        out->codes[i] = (int8_t)(((low[i] >> (j % 4 / 2 * 4) & 15) | (high[i] >> (j % 4 * 2) & 3) << 4) - 32);
}

// Unpacks group number `group` of a row of a quantised type.
PORTABLE void quant_unpack(TensorType type, const uint8_t *row, size_t group, QuantGroup *out) {
    const uint8_t *block = row + quant_bytes(type, group * QUANT_GROUP);
    int j = (int)(group % 8);
    out->minimum = 0;
    if (type == TYPE_Q6_K || type == TYPE_Q3_K) {
        type == TYPE_Q6_K ? quant_unpack_q6_k(block, j, out) : quant_unpack_q3_k(block, j, out);
        return;
    }
    if (type == TYPE_Q8_0) {
        out->scales[0] = half_at(block);
        memcpy(out->codes, block + 2, QUANT_GROUP);
    } else if (type == TYPE_MXFP4) {
        quant_unpack_mxfp4(block, out);
    } else if (type == TYPE_Q4_K || type == TYPE_Q5_K) {
        quant_unpack_k(block, j, type == TYPE_Q5_K, out);
    } else if (type == TYPE_IQ4_NL || type == TYPE_IQ4_XS) {
        quant_unpack_iq4(block, j, type == TYPE_IQ4_XS, out);
    } else if (type == TYPE_IQ3_S) {
        quant_unpack_iq3_s(block, j, out);
    } else {
        quant_unpack_plain(type, block, out);
    }
    out->scales[1] = out->scales[0];
}

// Reads one weight of a row of F32, F16 or BF16.
PORTABLE float quant_float_at(TensorType type, const uint8_t *row, size_t index) {
    if (type == TYPE_F16)
        return half_at(row + 2 * index);
    if (type == TYPE_BF16)
        return float_from_bits((uint32_t)row[2 * index] << 16 | (uint32_t)row[2 * index + 1] << 24);
    float value;
    memcpy(&value, row + 4 * index, sizeof value);
    return value;
}

// Writes the 32 weights of group number `group` of a row of any type.
PORTABLE void quant_decode(TensorType type, const uint8_t *row, size_t group, float *out) {
    if (quant_is_float(type)) {
        for (int i = 0; i < QUANT_GROUP; i++)
            out[i] = quant_float_at(type, row, group * QUANT_GROUP + i);
        return;
    }
    QuantGroup unpacked;
    quant_unpack(type, row, group, &unpacked);
    for (int i = 0; i < QUANT_GROUP; i++)
        out[i] = unpacked.scales[i / 16] * (float)unpacked.codes[i] - unpacked.minimum;
}
