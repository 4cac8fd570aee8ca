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
template <int PER_LANE>
__device__ inline ExpertChoice choose_among(const Routing &routing, int row, int count) {
    int lane = lane_index(), chosen = 0;
    uint32_t keys[PER_LANE]; // 0 for an expert that is taken or does not exist
#pragma unroll
    for (int i = 0; i < PER_LANE; i += 4) {
        float4 four = router_logits(routing, row, lane * PER_LANE + i);
#pragma unroll
        for (int j = 0; j < 4; j++)
            keys[i + j] = lane * PER_LANE + i + j < routing.expert_count ? max(sort_key((&four.x)[j]), 1u) : 0;
    }
    float4 last = router_logits(routing, row, routing.expert_count / 4 * 4);
    float shared = routing.expert_count % 4 ? last.z : last.x, logit = -INFINITY;
#pragma unroll 1
    for (int choice = 0; choice < count; choice++) {
        uint32_t own = keys[0], expert = MAX_EXPERTS;
#pragma unroll
        for (int i = 1; i < PER_LANE; i++)
            own = max(own, keys[i]);
        uint32_t best = __reduce_max_sync(ALL_LANES, own);
#pragma unroll
        for (int i = PER_LANE - 1; i >= 0; i--)
            expert = keys[i] == own ? lane * PER_LANE + i : expert;
        expert = __reduce_min_sync(ALL_LANES, own == best ? expert : (uint32_t)MAX_EXPERTS);
#pragma unroll
        for (int i = 0; i < PER_LANE; i++)
            keys[i] = (int)expert == lane * PER_LANE + i ? 0 : keys[i];
        if (lane == choice)
            chosen = (int)expert, logit = sort_value(best);
    }
    float share = fast_exp2((logit - __shfl_sync(ALL_LANES, logit, 0)) * LOG2_E), total = lanes_sum(share);
    return {chosen, lane == count ? sigmoid(shared) : __fdividef(share, total)};
}

__device__ inline ExpertChoice choose_experts(const Routing &routing, int row, int count) {
    return routing.expert_count <= MAX_EXPERTS / 2 ? choose_among<MAX_EXPERTS / 2 / WARP>(routing, row, count)
                                                   : choose_among<MAX_EXPERTS / WARP>(routing, row, count);
}
