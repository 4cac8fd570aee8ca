// The twin of engine/cuda/ptx.cuh, which this folder's place on the include path hides.
#pragma once

#include "engine/cuda/kernels.h"
#include "tests/emulator/builtins.cuh"

#include "engine/cuda/trace.cuh"

#include <cassert>
#include <immintrin.h>

template <auto KERNEL, class Job>
void launch(const Queue *queue, dim3 grid, int threads, size_t shared_bytes, const Job &job) {
    assert(grid.x && grid.y && grid.z && grid.y < 65536 && threads <= 1024);
    assert((int)shared_bytes <= queue->shared_bytes);
    emulator_enqueue([=] { emulator_run_grid(grid, threads, shared_bytes, [&] { KERNEL(job); }); });
}

inline uint8_t *dynamic_shared() {
    return emulator_dynamic_shared();
}

inline void release_next_kernel() {}
inline void await_earlier_kernels(const char * = nullptr) {}

template <class T>
void keep(T &) {}

template <class T>
T load_streaming(const T *address) {
    return *address;
}

template <class T>
void store_streaming(T *address, T value) {
    *address = value;
}

inline void store_if(bool wanted, uint4 *address, uint4 value) {
    if (wanted)
        *address = value;
}

template <class T>
T load_fresh(const T *address) {
    return *address;
}

inline void prefetch_line(const uint8_t *) {}

inline void prefetch_l2(const uint8_t *address, int bytes) {
    assert(((size_t)address | bytes) % 16 == 0);
}

inline void copy_async(void *to, const void *from, bool present = true) {
    emulator_copy(to, present ? from : nullptr);
}

using StreamAddress = uint8_t *;

inline StreamAddress stream_address(void *shared) {
    return static_cast<uint8_t *>(shared);
}

inline void copy_streaming(bool wanted, StreamAddress to, const void *from) {
    if (wanted)
        emulator_copy(to, from);
}

inline void commit_copies() {
    emulator_commit_copies();
}

template <int PENDING>
void await_copies() {
    emulator_await_copies(PENDING);
}

inline __m128 widen(uint32_t pair, uint32_t second = 0) {
    return _mm_cvtph_ps(_mm_set_epi32(0, 0, (int)second, (int)pair));
}

inline uint32_t narrow(__m128 values) {
    return _mm_cvtsi128_si32(_mm_cvtps_ph(values, _MM_FROUND_TO_NEAREST_INT));
}

inline void load_matrices(uint32_t (&out)[4], const void *row) {
    assert((size_t)row % 16 == 0);
    Lanes<uint4> rows(*static_cast<const uint4 *>(row));
    for (unsigned matrix = 0, lane = threadIdx.x % 32; matrix < 4; matrix++)
        out[matrix] = (&rows[matrix * 8 + lane / 4].x)[lane % 4];
}

inline void load_matrices_transposed(uint32_t (&out)[4], const void *row) {
    assert((size_t)row % 16 == 0);
    struct Halves {
        uint16_t at[8];
    };
    Lanes<Halves> rows(*static_cast<const Halves *>(row));
    for (unsigned matrix = 0, g = threadIdx.x % 32 / 4, t = threadIdx.x % 4; matrix < 4; matrix++)
        out[matrix] = rows[matrix * 8 + 2 * t].at[g] | (uint32_t)rows[matrix * 8 + 2 * t + 1].at[g] << 16;
}

inline uint32_t transpose_matrix(uint32_t pair) {
    Lanes<uint32_t> pairs(pair);
    unsigned g = threadIdx.x % 32 / 4, t = threadIdx.x % 4;
    return __byte_perm(pairs[8 * t + g / 2], pairs[8 * t + 4 + g / 2], g % 2 ? 0x7632 : 0x5410);
}

inline void mma(float (&c)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
    struct Operands {
        uint32_t a[4], b[2];
    };
    Lanes<Operands> lanes({{a[0], a[1], a[2], a[3]}, {b0, b1}});
    unsigned g = threadIdx.x % 32 / 4, t = threadIdx.x % 4;
    for (unsigned i = 0; i < 4; i++) {
        __m128 sum = {};
        for (unsigned k = 0; k < 4; k++) {
            const Operands &row = lanes[4 * g + k], &column = lanes[4 * (2 * t + i % 2) + k];
            sum += widen(row.a[i / 2], row.a[i / 2 + 2]) * widen(column.b[0], column.b[1]);
        }
        c[i] += sum[0] + sum[1] + sum[2] + sum[3];
    }
}

inline uint32_t pack_pair(float low, float high) {
    return narrow(_mm_min_ps(_mm_set1_ps(65504), _mm_max_ps(_mm_set1_ps(-65504), __m128{low, high})));
}

inline uint32_t pack_wide_pair(float low, float high) {
    auto round = [](uint32_t bits) {
        return (bits & 0x7fffffff) > 0x7f800000 ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
    };
    return round(__float_as_uint(low)) | round(__float_as_uint(high)) << 16;
}

inline float2 unpack_pair(uint32_t pair) {
    return {widen(pair)[0], widen(pair)[1]};
}

inline uint32_t pair_spread(uint32_t pair, int which) {
    return (pair >> 16 * which & 0xffff) * 0x10001;
}

inline uint32_t pair_sub(uint32_t a, uint32_t b) {
    return narrow(widen(a) - widen(b));
}

inline uint32_t pair_mul(uint32_t a, uint32_t b) {
    return narrow(widen(a) * widen(b));
}

inline uint32_t pair_fma(uint32_t a, uint32_t b, uint32_t c) {
    return narrow(widen(a) * widen(b) + widen(c));
}

inline uint32_t mask_or(uint32_t a, uint32_t mask, uint32_t b) {
    return (a & mask) | b;
}

inline uint32_t bytes_or_signs(uint32_t low, uint32_t high, uint32_t nibbles) {
    uint32_t bytes = __byte_perm(low, high, nibbles);
    for (int i = 0; i < 4; i++)
        if (nibbles >> 4 * i & 8)
            bytes = bytes >> 8 * i & 128 ? bytes | 255u << 8 * i : bytes & ~(255u << 8 * i);
    return bytes;
}

inline float fast_exp2(float x) {
    return exp2f(x);
}
