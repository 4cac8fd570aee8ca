// The weight types, each described once for both back ends. A row is read in groups of 32 weights.
#pragma once

#include "common/portable.h"

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <string.h>

// The values are GGUF's type ids.
typedef enum {
    TYPE_F32 = 0,
    TYPE_F16 = 1,
    TYPE_Q8_0 = 8,
    TYPE_Q4_K = 12,
    TYPE_Q5_K = 13,
    TYPE_Q6_K = 14,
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

PORTABLE QuantBlock quant_block(TensorType type) {
    const QuantBlock f32 = {1, 4}, half = {1, 2}, q8_0 = {32, 34}, mxfp4 = {32, 17};
    const QuantBlock q4_k = {256, 144}, q5_k = {256, 176}, q6_k = {256, 210}, unknown = {0, 0};
    switch (type) {
    case TYPE_F32:
        return f32;
    case TYPE_F16:
    case TYPE_BF16:
        return half;
    case TYPE_Q8_0:
        return q8_0;
    case TYPE_MXFP4:
        return mxfp4;
    case TYPE_Q4_K:
        return q4_k;
    case TYPE_Q5_K:
        return q5_k;
    case TYPE_Q6_K:
        return q6_k;
    }
    return unknown;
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

PORTABLE void quant_unpack_mxfp4(const uint8_t *block, QuantGroup *out) {
    out->scales[0] = quant_mxfp4_scale(block[0]);
    for (int i = 0; i < QUANT_GROUP; i++) {
        int nibble = block[1 + i % 16] >> (i / 16 * 4) & 15;
        int magnitude = (int)(0xc8643210u >> (nibble & 7) * 4 & 15);
        out->codes[i] = (int8_t)(nibble & 8 ? -magnitude : magnitude);
    }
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
    out->minimum = 0;
    if (type == TYPE_Q6_K) {
        quant_unpack_q6_k(block, (int)(group % 8), out);
        return;
    }
    if (type == TYPE_MXFP4) {
        quant_unpack_mxfp4(block, out);
    } else if (type == TYPE_Q8_0) {
        out->scales[0] = half_at(block);
        memcpy(out->codes, block + 2, QUANT_GROUP);
    } else {
        quant_unpack_k(block, (int)(group % 8), type == TYPE_Q5_K, out);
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
