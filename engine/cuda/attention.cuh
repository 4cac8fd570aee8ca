// What the attention kernels share: where KV lies, and how it is read.
#pragma once

#include "engine/cuda/device.cuh"

#include <type_traits>

constexpr float SCORE_SCALE = LOG2_E / 16; // scores are kept in bits
constexpr float NO_SCORE = -1e30f;         // the largest score before any is seen: finite, so that differences are

// The keys of one head at a position. Its values are values_offset() further on.
__device__ inline uint8_t *kv_row(const AttentionJob &job, int table, int position, int head) {
    size_t token = (size_t)job.tables[table + position / BLOCK_TOKENS] * BLOCK_TOKENS + position % BLOCK_TOKENS;
    return job.kv + token * job.token_bytes + head * kv_row_bytes(KEY_CODING(job.kv_type));
}

// Sixteen values of a KV row.
template <KvCoding CODING>
struct KvPiece;

template <>
struct KvPiece<CODING_F16> {
    static constexpr int ROW_BYTES = HEAD_SIZE * 2;
    uint4 halves[2];

    __device__ void load(const uint8_t *row, int index) {
        halves[0] = at<uint4>(row + index * 32);
        halves[1] = at<uint4>(row + index * 32 + 16);
    }

    __device__ uint32_t pair(int i) const { return (&halves[i / 4].x)[i % 4]; }
    __device__ uint4 eight(int i) const { return halves[i]; }
};

template <>
struct KvPiece<CODING_Q8> {
    static constexpr int ROW_BYTES = HEAD_SIZE + HEAD_SIZE / QUANT_GROUP * 2;
    uint4 codes;
    uint32_t scale;

    __device__ void load(const uint8_t *row, int index) {
        codes = at<uint4>(row + index * 16);
        scale = at<Half>(row + HEAD_SIZE + index / 2 * 2);
    }

    __device__ uint32_t pair(int i) const {
        return pair_mul(bytes_to_pair((&codes.x)[i / 2] ^ 0x80808080, i % 2), pair_spread(scale, 0));
    }

    __device__ uint4 eight(int i) const { return {pair(4 * i), pair(4 * i + 1), pair(4 * i + 2), pair(4 * i + 3)}; }
};

template <>
struct KvPiece<CODING_FP4> {
    static constexpr int ROW_BYTES = HEAD_SIZE / 2 + HEAD_SIZE / QUANT_GROUP * 2;
    uint2 codes;
    uint32_t scale;

    __device__ void load(const uint8_t *row, int index) {
        codes = at<uint2>(row + index * 8);
        scale = at<Half>(row + HEAD_SIZE / 2 + index / 2 * 2);
    }

    // As a half, an E2M1 value has only a high byte. Those of four codes are looked up at once, for two pairs.
    __device__ uint32_t pair(int i) const {
        uint32_t word = (&codes.x)[i / 4];
        bool is_late = i / 2 % 2;
        uint32_t sizes = __byte_perm(0x3e3c3800, 0x46444240, (word & 0x77777777) >> (is_late ? 16 : 0));
        uint32_t bytes = mask_or(__byte_perm(word << 4, word, is_late ? 0x7362 : 0x5140), 0x80808080, sizes);
        return pair_mul(__byte_perm(bytes, 0, i % 2 ? 0x3424 : 0x1404), pair_spread(scale, 0));
    }

    __device__ uint4 eight(int i) const { return {pair(4 * i), pair(4 * i + 1), pair(4 * i + 2), pair(4 * i + 3)}; }
};

template <KvType TYPE>
using KeyPiece = KvPiece<KEY_CODING(TYPE)>;
template <KvType TYPE>
using ValuePiece = KvPiece<VALUE_CODING(TYPE)>;

// Calls visit(a constant that holds the type).
template <class Visit>
void with_kv_type(KvType type, Visit visit) {
    if (type == KV_F16)
        visit(std::integral_constant<KvType, KV_F16>());
    else if (type == KV_Q8)
        visit(std::integral_constant<KvType, KV_Q8>());
    else
        visit(std::integral_constant<KvType, KV_Q8Q4>());
}

// From a head's keys to its values.
template <KvType TYPE>
__device__ inline int values_offset(const AttentionJob &job, int head) {
    constexpr int KEY_BYTES = KeyPiece<TYPE>::ROW_BYTES;
    return job.kv_heads * KEY_BYTES - head * (KEY_BYTES - ValuePiece<TYPE>::ROW_BYTES);
}

template <int COUNT>
__device__ inline float4 load_gate(const AttentionJob &job, size_t row, int head, int column) {
    return load_projected<COUNT>(job.projection, row, (2 * head + 1) * HEAD_SIZE + column);
}

__device__ inline size_t head_index(const AttentionJob &job, size_t row, int head) {
    return row * job.query_heads + head;
}

// The weighted values of some positions, not yet normalised, joined with those of others.
struct Merged {
    float4 values = splat(0);
    float largest = NO_SCORE, sum = 0;

    __device__ void add(float4 other_values, float2 other) {
        float joint = fmaxf(largest, other.x), own = fast_exp2(largest - joint), others = fast_exp2(other.x - joint);
        values = values * own + other_values * others;
        sum = sum * own + other.y * others;
        largest = joint;
    }
};
