// What the attention kernels share: where KV lies, and how it is read.
#pragma once

#include "engine/cuda/device.cuh"

constexpr float SCORE_SCALE = LOG2_E / 16; // scores are kept in bits
constexpr float NO_SCORE = -1e30f;         // the largest score before any is seen: finite, so that differences are

// The keys of one head at a position. Its values are kv_heads rows further on.
__device__ inline uint8_t *kv_row(const AttentionJob &job, int table, int position, int head) {
    int entry = table + position / BLOCK_TOKENS;
    size_t token =
        (size_t)(job.tables ? job.tables[entry] : entry - job.first_entry) * BLOCK_TOKENS + position % BLOCK_TOKENS;
    return job.kv + token * job.token_bytes + head * kv_row_bytes(job.kv_type);
}

// Sixteen values of a KV row.
template <KvType TYPE>
struct KvPiece;

template <>
struct KvPiece<KV_F16> {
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
struct KvPiece<KV_Q8> {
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
