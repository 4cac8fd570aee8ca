// A tile of a prompt's attention: its (token, head) pairs, their running softmax, and their results. Accumulators are
// laid out as the c of mma(), 16 pairs to a warp, so a lane has pairs g and g + 8.
#pragma once

#include "engine/cuda/attention.cuh"

using PairOutputs = float[HEAD_SIZE / 8][4];

struct PairTile {
    const AttentionJob &job;
    AttentionWork work;
    int kv_head, group;

    __device__ PairTile(const AttentionJob &job, const AttentionWork &work, int kv_head)
        : job(job), work(work), kv_head(kv_head), group(job.query_heads / job.kv_heads) {}

    // Pairs past the prompt's end repeat its last token.
    __device__ int row_of(int pair) const { return work.row + min((work.first_pair + pair) / group, work.count - 1); }
    __device__ int head_of(int pair) const { return kv_head * group + (work.first_pair + pair) % group; }
    __device__ int end_of(int pair) const { return min(job.rows[row_of(pair)].position + 1, work.end); }

    __device__ const Half *query(int pair) const {
        return job.queries + head_index(job, row_of(pair), head_of(pair)) * HEAD_SIZE;
    }

    // In batches, so that the gates' loads overlap but fit the registers.
    __device__ __forceinline__ void write_gated(const PairOutputs &outputs, int half, float scale, int row,
                                                int head) const {
        constexpr int BATCH = 16;
        int column = lane_index() % 4 * 2;
#pragma unroll
        for (int first = 0; first < HEAD_SIZE / 8; first += BATCH) {
            float4 gates[BATCH];
#pragma unroll
            for (int i = 0; i < BATCH; i++)
                gates[i] = load_gate<2>(job, row, head, (first + i) * 8 + column);
#pragma unroll
            for (int i = 0; i < BATCH; i++)
                at<uint32_t>(job.mixed + head_index(job, row, head) * HEAD_SIZE + (first + i) * 8 + column) =
                    pack_pair(outputs[first + i][2 * half] * scale * sigmoid(gates[i].x),
                              outputs[first + i][2 * half + 1] * scale * sigmoid(gates[i].y));
        }
    }

    // The finished, gated result, or a piece for attention_merge.
    __device__ __forceinline__ void write(int own_pair, const PairOutputs &outputs, const float (&largest)[2],
                                          const float (&sums)[2]) const {
#pragma unroll
        for (int half = 0; half < 2; half++) {
            int pair = own_pair + 8 * half, row = row_of(pair), head = head_of(pair), column = lane_index() % 4 * 2;
            float sum = lanes_sum<1, 4>(sums[half]), scale = 1 / sum;
            if (work.first_pair + pair >= work.count * group)
                continue;
            if (job.rows[row].partial_count) {
                size_t index = head_index(job, job.rows[row].first_partial + work.split, head);
                at<float2>(job.partial_sums + index * 2) = {largest[half], sum};
#pragma unroll
                for (int n = 0; n < HEAD_SIZE / 8; n++)
                    at<float2>(job.partials + index * HEAD_SIZE + n * 8 + column) = {outputs[n][2 * half],
                                                                                     outputs[n][2 * half + 1]};
                continue;
            }
            write_gated(outputs, half, scale, row, head);
        }
    }
};

// Turns the scores of positions from `first` into weights. The reference point `largest` moves only when a score
// passes it by 8 bits, which halves can still hold, so the outputs seldom need rescaling.
template <int COLUMNS>
__device__ __forceinline__ void update_softmax(float (&scores)[COLUMNS][4], PairOutputs &outputs, float (&largest)[2],
                                               float (&sums)[2], const int (&ends)[2], int first) {
    if (first + COLUMNS * 8 > min(ends[0], ends[1])) {
#pragma unroll
        for (int i = 0; i < COLUMNS * 4; i++)
            if (first + i / 4 * 8 + lane_index() % 4 * 2 + i % 2 >= ends[i / 2 % 2])
                scores[i / 4][i % 4] = -INFINITY;
    }
    float top[2] = {-INFINITY, -INFINITY};
#pragma unroll
    for (int i = 0; i < COLUMNS * 4; i++)
        top[i / 2 % 2] = fmaxf(top[i / 2 % 2], scores[i / 4][i % 4]);
    if (__any_sync(ALL_LANES, top[0] * SCORE_SCALE > largest[0] + 8 || top[1] * SCORE_SCALE > largest[1] + 8)) {
#pragma unroll
        for (int half = 0; half < 2; half++) {
            float joint = fmaxf(largest[half], lanes_max<1, 4>(top[half]) * SCORE_SCALE);
            float shrink = fast_exp2(largest[half] - joint);
            largest[half] = joint;
            sums[half] *= shrink;
#pragma unroll
            for (auto &four : outputs)
                four[2 * half] *= shrink, four[2 * half + 1] *= shrink;
        }
    }
#pragma unroll
    for (int i = 0; i < COLUMNS * 4; i++) {
        scores[i / 4][i % 4] = fast_exp2(scores[i / 4][i % 4] * SCORE_SCALE - largest[i / 2 % 2]);
        sums[i / 2 % 2] += scores[i / 4][i % 4];
    }
}
