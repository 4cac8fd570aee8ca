// One warp's pass along a row of units, for up to 8 tokens. The units come through a ring in shared memory that is the
// warp's own, so it needs no barrier, and a kernel can fill it before its input exists.
#pragma once

#include "engine/cuda/formats.cuh"

template <int RING_BYTES>
struct WeightStream {
    static_assert(RING_BYTES >= UnitFloat<2>::BYTES);
    uint8_t *ring;
    const uint8_t *next; // this lane's part of the first unit that is not yet asked for
    int stride, unfetched, slot = 0;
    float sums[2][4] = {};

    // The caller commits the copies, and waits for them before multiply().
    __device__ WeightStream(uint8_t *ring, const Matrix &matrix, UnitRow row, int skip, int count)
        : ring(ring), next(row.first + lane_index() * 16), stride(skip * row.stride), unfetched(count) {
        uint8_t *own = ring + lane_index() * 16;
#pragma unroll 1
        for (int used = 0; used + matrix.unit_bytes <= RING_BYTES && unfetched > 0; used += matrix.unit_bytes) {
#pragma unroll 1
            for (int offset = 0; offset + lane_index() * 16 < matrix.unit_bytes; offset += WARP * 16)
                copy_async(own + used + offset, next + offset);
            next += stride, unfetched--;
        }
    }

    // Multiplies the next `count` units. `input` is this lane's row for load_matrices(): its token is lane % 8, and it
    // starts 8 * (lane / 8) columns into the first unit.
    __device__ __forceinline__ void multiply(Format format, const uint8_t *input, int skip, int count) {
        with_format(format, [&](auto tag) {
#pragma unroll 2
            for (int done = 0; done < count; done++, input += skip * UNIT_COLUMNS * sizeof(Half))
                multiply_unit<typename decltype(tag)::Type>(input);
        });
    }

    __device__ float4 result() const {
        return {sums[0][0] + sums[1][0], sums[0][1] + sums[1][1], sums[0][2] + sums[1][2], sums[0][3] + sums[1][3]};
    }

  private:
    template <class U>
    __device__ __forceinline__ void multiply_unit(const uint8_t *input) {
        constexpr int DEPTH = RING_BYTES / U::BYTES;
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
#pragma unroll
        for (int offset = 0; offset < U::BYTES; offset += WARP * 16)
            if (unfetched > 0 && offset + lane_index() * 16 < U::BYTES)
                copy_async(ring + slot + lane_index() * 16 + offset, next + offset);
        commit_copies();
        next += stride, unfetched--;
        slot = slot == (DEPTH - 1) * U::BYTES ? 0 : slot + U::BYTES;
    }
};
