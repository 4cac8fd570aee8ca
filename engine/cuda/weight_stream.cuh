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
    float sums[2][4] = {};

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

    // Multiplies the next `count` units. `input` is this lane's row for load_matrices(): its token is lane % 8, and it
    // starts 8 * (lane / 8) columns into the first unit. Copies committed since the last unit's must have landed.
    __device__ __forceinline__ void multiply(const uint8_t *input, int skip, int count) {
#pragma unroll 1
        for (; count > 0; count--, input += skip * UNIT_COLUMNS * sizeof(Half)) {
            uint32_t a[4], b[2][4];
            U unit = {};
            await_copies<DEPTH - 1>();
            __syncwarp();
            unit.load_shared(ring + slot);
            load_matrices(b[0], input);
            load_matrices(b[1], input + UNIT_COLUMNS);
#pragma unroll
            for (int i = 0; i < 4 * U::PLANES; i++) {
                unit.unpack(a, i % 4, i / 4);
                mma(sums[i % 2], a, b[i / 2 % 2][i % 2 * 2], b[i / 2 % 2][i % 2 * 2 + 1]);
            }
            __syncwarp();
            fetch(own);
            int step = slot == (DEPTH - 1) * U::BYTES ? -(DEPTH - 1) * U::BYTES : U::BYTES;
            slot += step, own += step;
        }
    }

    __device__ float4 result() const {
        return {sums[0][0] + sums[1][0], sums[0][1] + sums[1][1], sums[0][2] + sums[1][2], sums[0][3] + sums[1][3]};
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
