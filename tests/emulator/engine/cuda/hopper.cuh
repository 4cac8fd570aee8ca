// The twin of engine/cuda/hopper.cuh. Bulk copies and group products finish at once.
#pragma once

#include "engine/cuda/ptx.cuh"

#define HOPPER_KERNELS

struct alignas(8) SharedBarrier {
    int16_t arrivals, missing;
    int32_t bytes : 31;
    uint32_t parity : 1;

    void init(int count) { *this = {(int16_t)count, (int16_t)count, 0, 0}; }
    void arrive() { count(1, 0); }
    void arrive_expecting(int size) { count(1, size); }

    void arrive_after_copies() {
        commit_copies();
        await_copies<0>();
        arrive();
    }

    void await(int awaited) const {
        while ((int)parity == awaited)
            emulator_yield();
    }

    void copy_in(void *to, const void *from, int size) {
        assert(((size_t)to | (size_t)from | size) % 16 == 0);
        memcpy(to, from, size);
        count(0, -size);
    }

    void stream_in(void *to, const void *from, int size) { copy_in(to, from, size); }

  private:
    void count(int arrived, int announced) {
        missing = (int16_t)(missing - arrived), bytes += announced;
        assert(missing >= 0);
        if (missing == 0 && bytes == 0)
            missing = arrivals, parity ^= 1;
    }
};

inline void sync_threads(int barrier, int threads) {
    emulator_barrier(barrier, threads);
}

inline void fence_async() {}
inline void begin_products() {}
inline void commit_products() {}

template <int PENDING>
void await_products() {
    __syncwarp();
}

template <int COUNT>
void shrink_registers() {}

template <int COUNT>
void grow_registers() {}

template <class Registers>
void pin(Registers &) {}

inline uint32_t describe_operand(const void *start, int tile_bytes = 16) {
    return (static_cast<const uint8_t *>(start) - dynamic_shared()) >> 4 | tile_bytes >> 4 << 16;
}

// Half number `column` of row `row` of an operand, with those after it in its 16 bytes.
inline const Half *operand_at(uint32_t operand, unsigned row, unsigned column) {
    size_t offset = (operand & 0xffff) * 16 + column / 64 * (operand >> 16) * 16 + row * 128 + column % 64 * 2;
    return reinterpret_cast<const Half *>(dynamic_shared() + (offset ^ (offset >> 7 & 7) << 4));
}

inline __m256 widen_eight(const Half *halves) {
    return _mm256_cvtph_ps(_mm_loadu_si128(reinterpret_cast<const __m128i *>(halves)));
}

template <bool TRANSPOSED = false, int COUNT>
void group_product(float (&c)[COUNT][4], const uint32_t (&a)[4], uint32_t b) {
    Lanes<uint4> lanes({a[0], a[1], a[2], a[3]});
    uint32_t rows[2][8];
    for (unsigned i = 0; i < 16; i++)
        rows[i % 2][i / 2] = (&lanes[threadIdx.x / 4 * 4 + i / 2 % 4].x)[i / 8 * 2 + i % 2];
    for (unsigned i = 0; i < 4 * COUNT; i++) {
        unsigned column = i / 4 * 8 + threadIdx.x % 4 * 2 + i % 2;
        __m256 sum = {};
        for (unsigned k = 0; k < 16; k += 8) {
            Half gathered[8];
            for (unsigned j = 0; TRANSPOSED && j < 8; j++)
                gathered[j] = *operand_at(b, k + j, column);
            sum += widen_eight(reinterpret_cast<const Half *>(rows[i / 2 % 2]) + k) *
                   widen_eight(TRANSPOSED ? gathered : operand_at(b, column, k));
        }
        c[i / 4][i % 4] += sum[0] + sum[1] + sum[2] + sum[3] + sum[4] + sum[5] + sum[6] + sum[7];
    }
}

inline void group_product(float (&c)[8][4], uint32_t a, uint32_t b, bool add) {
    uint32_t own[4];
    for (unsigned i = 0; i < 4; i++)
        memcpy(&own[i],
               operand_at(a, threadIdx.x / 32 % 4 * 16 + threadIdx.x % 32 / 4 + i % 2 * 8,
                          i / 2 * 8 + threadIdx.x % 4 * 2),
               4);
    if (!add)
        memset(c, 0, sizeof c);
    group_product(c, own, b);
}

template <int COUNT>
void group_product_transposed(float (&c)[COUNT][4], const uint32_t (&a)[4], uint32_t b) {
    group_product<true>(c, a, b);
}
