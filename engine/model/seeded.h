// The weights of a seeded model, made from counters, so that any block can be made alone and on any device. They have
// mean 0 and the given standard deviation: about normal in the float types, uniform codes under one scale in the rest.
// Floats are only multiplied, which gives the same bits everywhere. Changing the bytes means raising SEEDED_VERSION.
#pragma once

#include "engine/model/half.h"
#include "engine/sampling.h"

enum { SEEDED_VERSION = 1 };

PORTABLE uint64_t seeded_bits(uint64_t seed, uint64_t counter) {
    return mix_bits(seed + (counter + 1) * 0x9e3779b97f4a7c15u);
}

// The sum of four uniforms, scaled to a variance of 1.
PORTABLE float seeded_normal(uint64_t seed, uint64_t counter) {
    uint64_t bits = seeded_bits(seed, counter);
    int sum = (int)((bits & 0xffff) + (bits >> 16 & 0xffff) + (bits >> 32 & 0xffff) + (bits >> 48));
    return (float)(sum - 131070) * (1.7320508f / 65536);
}

// Up to 256 bytes; `count` is a multiple of 8.
PORTABLE void seeded_codes(uint64_t seed, size_t block_index, uint8_t *out, int count) {
    for (int at = 0; at < count; at += 8) {
        uint64_t bits = seeded_bits(seed, (uint64_t)block_index * 32 + (uint64_t)(at / 8));
        memcpy(out + at, &bits, sizeof bits);
    }
}

PORTABLE void seeded_scale_and_offset(float scale, float codes, uint8_t *out) {
    half_store(out, scale);
    half_store(out + 2, scale * codes);
}

// Every sub-scale and minimum is 15, so `middle` is the code that means 0. `spread` is the codes' own deviation.
PORTABLE void seeded_k_scales(float deviation, float middle, float inverse_spread, uint8_t *out) {
    seeded_scale_and_offset(deviation * inverse_spread * (1.0f / 15), middle, out);
    memset(out + 4, 15, 8);
    memset(out + 12, 255, 4);
}

// Writes block number `block_index` of a tensor: quant_block(type).bytes bytes, which need not be aligned.
PORTABLE void seeded_block(TensorType type, uint64_t seed, float deviation, size_t block_index, uint8_t *out) {
    float alternating = block_index % 2 ? -deviation : deviation; // cancels the codes' mean
    switch (type) {
    case TYPE_F32:
    case TYPE_BF16: {
        uint32_t bits = float_bits(seeded_normal(seed, block_index) * deviation);
        for (int byte = type == TYPE_F32 ? 0 : 2; byte < 4; byte++)
            *out++ = (uint8_t)(bits >> 8 * byte);
        break;
    }
    case TYPE_F16:
        half_store(out, seeded_normal(seed, block_index) * deviation);
        break;
    case TYPE_Q8_0:
        half_store(out, deviation * (1 / 73.3f));
        seeded_codes(seed, block_index, out + 2, 32);
        for (int i = 2; i < 34; i++)
            out[i] = out[i] == 128 ? 0 : out[i];
        break;
    case TYPE_MXFP4: // the power of two nearest to deviation / 5.85
        out[0] = (uint8_t)((float_bits(deviation * (1.4142135f / 5.85f)) >> 23) + 1);
        seeded_codes(seed, block_index, out + 1, 16);
        break;
    case TYPE_Q4_0:
    case TYPE_IQ4_NL:
        half_store(out, alternating * (type == TYPE_Q4_0 ? 1 / 4.64f : 1 / 67.44f));
        seeded_codes(seed, block_index, out + 2, 16);
        break;
    case TYPE_Q5_0:
        seeded_codes(~seed, block_index, out, 8);
        half_store(out, alternating * (1 / 9.25f));
        seeded_codes(seed, block_index, out + 6, 16);
        break;
    case TYPE_Q4_1:
        seeded_scale_and_offset(deviation * (1 / 4.61f), -7.5f, out);
        seeded_codes(seed, block_index, out + 4, 16);
        break;
    case TYPE_Q5_1:
        seeded_codes(seed, block_index, out, 24);
        seeded_scale_and_offset(deviation * (1 / 9.23f), -15.5f, out);
        break;
    case TYPE_IQ4_XS: // every sub-scale is 8
        half_store(out, alternating * (1 / 539.5f));
        memset(out + 2, 0xaa, 2);
        memset(out + 4, 0x88, 4);
        seeded_codes(seed, block_index, out + 8, 128);
        break;
    case TYPE_Q3_K: // here too
        seeded_codes(seed, block_index, out, 96);
        memset(out + 96, 0x88, 8);
        memset(out + 104, 0xaa, 4);
        half_store(out + 108, alternating * (1 / 18.76f));
        break;
    case TYPE_IQ3_S:
        half_store(out, deviation * (1 / 7.594f));
        seeded_codes(seed, block_index, out + 2, 104);
        memset(out + 106, 0, 4);
        break;
    case TYPE_Q4_K:
        seeded_k_scales(deviation, 7.5f, 1 / 4.61f, out);
        seeded_codes(seed, block_index, out + 16, 128);
        break;
    case TYPE_Q5_K:
        seeded_k_scales(deviation, 15.5f, 1 / 9.23f, out);
        seeded_codes(seed, block_index, out + 16, 160);
        break;
    case TYPE_Q6_K: // scales of 8 and -8 in turn cancel the codes' mean of -0.5
        seeded_codes(seed, block_index, out, 192);
        for (int i = 0; i < 16; i++)
            out[192 + i] = i % 2 ? 248 : 8;
        half_store(out + 208, deviation * (1 / 148.0f));
        break;
    }
}
