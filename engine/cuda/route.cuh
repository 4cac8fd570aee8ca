// The choice of a token's experts, by one warp.
#pragma once

#include "engine/cuda/device.cuh"

struct ExpertChoice {
    int expert;
    float weight;
};

// Logits `index` to `index + 3`, or some that exist if those do not.
__device__ inline float4 router_logits(const Routing &routing, int row, int index) {
    const Partials &logits = routing.logits;
    const float *values = logits.values + (size_t)row * logits.stride + min(index, logits.stride - 4);
    float4 sum = splat(0);
#pragma unroll
    for (int split = 0; split < ROUTER_SPLITS; split++)
        if (split < logits.splits)
            sum = sum + load_fresh(reinterpret_cast<const float4 *>(values + split * logits.split_floats));
    return sum;
}

// Lane i gets the row's choice i, up to `count`: the best expert first, the lowest on a tie. The weights are right
// when `count` is all of them; the lane after the last then has the shared expert's.
// Each lane sorts its own logits first, so that a round only compares the lanes' best.
template <int PER_LANE>
__device__ inline ExpertChoice choose_among(const Routing &routing, int row, int count) {
    int lane = lane_index();
    uint32_t keys[PER_LANE], sorted[PER_LANE]; // 0 for an expert that does not exist
#pragma unroll
    for (int i = 0; i < PER_LANE; i += 4) {
        float4 four = router_logits(routing, row, lane * PER_LANE + i);
#pragma unroll
        for (int j = i; j < i + 4; j++)
            sorted[j] = keys[j] = lane * PER_LANE + j < routing.expert_count ? max(sort_key((&four.x)[j - i]), 1u) : 0;
    }
    float4 last = router_logits(routing, row, routing.expert_count / 4 * 4);
#pragma unroll
    for (int i = 0; i < PER_LANE * PER_LANE; i++) {
        if (int low = i % PER_LANE; (low + i / PER_LANE) % 2 == 0 && low + 1 < PER_LANE) {
            uint32_t larger = max(sorted[low], sorted[low + 1]);
            sorted[low + 1] = min(sorted[low], sorted[low + 1]), sorted[low] = larger;
        }
    }
    uint32_t key = 0, holders = 1; // of this lane's choice; the first of the lanes that held it gave it
#pragma unroll 1
    for (int choice = 0; choice < count; choice++) {
        uint32_t best = __reduce_max_sync(ALL_LANES, sorted[0]), holding = __ballot_sync(ALL_LANES, sorted[0] == best);
        bool gives = holding << (WARP - 1 - lane) == 0x80000000u;
#pragma unroll
        for (int i = 0; i < PER_LANE; i++)
            sorted[i] = !gives ? sorted[i] : i + 1 < PER_LANE ? sorted[(i + 1) % PER_LANE] : 0;
        key = lane == choice ? best : key, holders = lane == choice ? holding : holders;
    }
    // Equal logits of one lane were given in successive rounds.
    int giver = __ffs((int)holders) - 1, found = 0;
    bool repeats = __shfl_up_sync(ALL_LANES, key, 1) == key;
    repeats &= __shfl_up_sync(ALL_LANES, giver, 1) == giver && lane > 0;
    int skip = __clz((int)~(__ballot_sync(ALL_LANES, repeats) << (WARP - 1 - lane)));
#pragma unroll
    for (int i = 0; i < PER_LANE; i++)
        if (__shfl_sync(ALL_LANES, keys[i], giver) == key && skip-- == 0)
            found = i;
    float logit = lane < count ? sort_value(key) : -INFINITY;
    float share = fast_exp2((logit - __shfl_sync(ALL_LANES, logit, 0)) * LOG2_E), total = lanes_sum(share);
    return {lane < count ? giver * PER_LANE + found : 0,
            lane == count ? sigmoid(routing.expert_count % 4 ? last.z : last.x) : __fdividef(share, total)};
}

__device__ inline ExpertChoice choose_experts(const Routing &routing, int row, int count) {
    return routing.expert_count <= MAX_EXPERTS / 2 ? choose_among<MAX_EXPERTS / 2 / WARP>(routing, row, count)
                                                   : choose_among<MAX_EXPERTS / WARP>(routing, row, count);
}
