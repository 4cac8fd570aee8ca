// One warp's pass along a row of units, for up to 8 tokens. The units come through a ring in shared memory that is the
// warp's own, so it needs no barrier, and a kernel can fill it before its input exists.
#pragma once

#include "engine/cuda/formats.cuh"

constexpr int WEIGHT_RING_BYTES = 4 * UnitQ8::BYTES;

template <class U>
struct WeightStream {
    static constexpr int DEPTH = WEIGHT_RING_BYTES / U::BYTES;
    uint8_t *ring;
    StreamAddress own;   // this lane's part of the slot
    const uint8_t *next; // this lane's part of the first unit that is not yet asked for
    int stride, unfetched, slot = 0;
    UnitSums sums = {};

    // Takes `count` units, each `skip` on from the last. A kernel that is early asks for them one by one: that is
    // enough to keep memory busy, and a longer queue would hold up the loads of the kernel that it is waiting for.
    __device__ WeightStream(uint8_t *ring, UnitRow row, int skip, int count, bool is_early)
        : ring(ring), own(stream_address(ring + lane_index() * 16)), next(row.first + lane_index() * 16),
          stride(skip * row.stride), unfetched(count) {
#pragma unroll
        for (int i = 0; i < DEPTH; i++) {
            if (is_early)
                await_copies<(U::BYTES < 600)>();
            fetch(own + i * U::BYTES);
        }
    }

    // Multiplies the next `count` units, as multiply_unit() does. Copies committed since the last unit's must have
    // landed.
    __device__ __forceinline__ void multiply(const uint8_t *input, int skip, int count) {
#pragma unroll 1
        for (; count > 0; count--, input += skip * UNIT_COLUMNS * sizeof(Half)) {
            await_copies<DEPTH - 1>();
            __syncwarp();
            multiply_unit<U>(&sums, ring + slot, input, lane_index());
            __syncwarp();
            fetch(own);
            int step = slot == (DEPTH - 1) * U::BYTES ? -(DEPTH - 1) * U::BYTES : U::BYTES;
            slot += step, own += step;
        }
    }

  private:
    __device__ __forceinline__ void fetch(StreamAddress to) {
#pragma unroll
        for (int offset = 0; offset < U::BYTES; offset += WARP * 16)
            copy_streaming(unfetched > 0 && lane_index() < (U::BYTES - offset) / 16, to + offset, next + offset);
        commit_copies();
        next += stride, unfetched--;
    }
};
