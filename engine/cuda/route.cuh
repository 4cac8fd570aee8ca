// The choice of a token's experts, by one warp.
#pragma once

#include "engine/cuda/device.cuh"

struct ExpertChoice {
    int expert;
    float weight;
};

__device__ inline float router_logit(const Partials &logits, int row, int index) {
    const float *values = logits.values + (size_t)row * logits.stride + index;
    float sum = 0;
#pragma unroll
    for (int split = 0; split < ROUTER_SPLITS; split++)
        sum += split < logits.splits ? load_fresh(values + split * logits.split_floats) : 0;
    return sum;
}

// Lane i gets the row's choice i, up to `count`: the best expert first, the lowest on a tie. The weights are right
// when `count` is all of them; the lane after the last then has the shared expert's.
template <int PER_LANE>
__device__ inline ExpertChoice choose_among(const Routing &routing, int row, int count) {
    int lane = lane_index();
    uint32_t keys[PER_LANE]; // 0 for an expert that is taken or does not exist
#pragma unroll
    for (int i = 0; i < PER_LANE; i++) {
        int expert = i * WARP + lane;
        float logit = router_logit(routing.logits, row, min(expert, routing.expert_count));
        keys[i] = expert < routing.expert_count ? max(sort_key(logit), 1u) : 0;
    }
    float shared = router_logit(routing.logits, row, routing.expert_count), logit = -INFINITY;
    int chosen = 0;
    for (int choice = 0; choice < count; choice++) {
        uint32_t best = keys[0], expert = MAX_EXPERTS;
#pragma unroll
        for (int i = 1; i < PER_LANE; i++)
            best = max(best, keys[i]);
        best = __reduce_max_sync(ALL_LANES, best);
#pragma unroll
        for (int i = PER_LANE - 1; i >= 0; i--)
            expert = keys[i] == best ? i * WARP + lane : expert;
        expert = __reduce_min_sync(ALL_LANES, expert);
#pragma unroll
        for (int i = 0; i < PER_LANE; i++)
            keys[i] = (int)expert == i * WARP + lane ? 0 : keys[i];
        if (lane == choice)
            chosen = (int)expert, logit = sort_value(best);
    }
    float share = fast_exp2((logit - __shfl_sync(ALL_LANES, logit, 0)) * LOG2_E), total = lanes_sum(share);
    return {chosen, lane == count ? sigmoid(shared) : share / total};
}

__device__ inline ExpertChoice choose_experts(const Routing &routing, int row, int count) {
    return routing.expert_count <= MAX_EXPERTS / 2 ? choose_among<MAX_EXPERTS / 2 / WARP>(routing, row, count)
                                                   : choose_among<MAX_EXPERTS / WARP>(routing, row, count);
}
