// A ring of stages in shared memory, between a group of warps that fills them and two that use them.
#pragma once

#include "engine/cuda/device.cuh"
#include "engine/cuda/hopper.cuh"

constexpr int GROUP = 4 * WARP, USER_WARPS = 8, RING_THREADS = USER_WARPS * WARP + GROUP;
constexpr int MAX_STAGES = 12, RING_BYTES = 2 * MAX_STAGES * sizeof(SharedBarrier);

// Each thread has its own view, which walks round the ring.
struct Ring {
    SharedBarrier *full, *empty;
    int stages, stage = 0, parity = 0;

    // By the whole block. A stage is full after `arrivals` arrivals.
    __device__ Ring(uint8_t *barriers, int stages, int arrivals)
        : full(reinterpret_cast<SharedBarrier *>(barriers)), empty(full + MAX_STAGES), stages(stages) {
        if ((int)threadIdx.x < stages) {
            full[threadIdx.x].init(arrivals);
            empty[threadIdx.x].init(USER_WARPS);
            fence_async();
        }
        __syncthreads();
    }

    __device__ void await_empty() const { empty[stage].await(parity ^ 1); }
    __device__ void await_full() const { full[stage].await(parity); }

    // By each using warp.
    __device__ void release(int used) const {
        if (lane_index() == 0)
            empty[used].arrive();
    }

    __device__ void advance() {
        if (++stage == stages)
            stage = 0, parity ^= 1;
    }
};
