// CUDA's keywords and built-in functions, for a host compiler.
#pragma once

#include "tests/emulator/emulator.cuh"

#include <cmath>
#include <cstdint>
#include <cstring>

// NOLINTBEGIN(bugprone-reserved-identifier)
#undef __shared__
#undef __grid_constant__
#undef __launch_bounds__
#undef __maxnreg__
#undef __align__
#define __shared__ static
#define __grid_constant__
#define __launch_bounds__(...)
#define __maxnreg__(count)
#define __align__(bytes) __attribute__((aligned(bytes)))

using std::isfinite;

template <class A, class B>
auto min(A a, B b) {
    return +a < +b ? +a : +b;
}

template <class A, class B>
auto max(A a, B b) {
    return +a < +b ? +b : +a;
}

template <class To, class From>
To same_bits(From from) {
    To to;
    memcpy(&to, &from, sizeof to);
    return to;
}

inline uint32_t __float_as_uint(float x) {
    return same_bits<uint32_t>(x);
}

inline float __uint_as_float(uint32_t x) {
    return same_bits<float>(x);
}

inline int __float2int_rn(float x) {
    return (int)lrintf(x);
}

inline float __fdividef(float a, float b) {
    return a / b;
}

inline float rsqrtf(float x) {
    return 1 / sqrtf(x);
}

inline int __ffs(int x) {
    return __builtin_ffs(x);
}

inline int __clz(int x) {
    return x ? __builtin_clz(x) : 32;
}

inline uint32_t __byte_perm(uint32_t a, uint32_t b, uint32_t selector) {
    uint64_t bytes = (uint64_t)b << 32 | a, result = 0;
    for (int i = 0; i < 4; i++)
        result |= (bytes >> (selector >> 4 * i & 7) * 8 & 255) << 8 * i;
    return (uint32_t)result;
}

template <class T, class Value>
T atomicExch(T *address, Value value) {
    T old = *address;
    *address = value;
    return old;
}

template <class T, class Value>
T atomicAdd(T *address, Value value) {
    return atomicExch(address, *address + value);
}

inline unsigned atomicMax(unsigned *address, unsigned value) {
    return atomicExch(address, max(*address, value));
}

inline unsigned atomicInc(unsigned *address, unsigned limit) {
    return atomicExch(address, *address >= limit ? 0 : *address + 1);
}

inline void __threadfence() {}

inline void __syncthreads() {
    emulator_barrier(0, (int)blockDim.x);
}

inline bool __syncthreads_or(bool own) {
    static bool any;
    any |= own;
    __syncthreads();
    bool result = any;
    __syncthreads();
    any = false;
    __syncthreads();
    return result;
}

// What each lane of the warp gave.
template <class T>
struct Lanes {
    static_assert(sizeof(T) <= EXCHANGE_BYTES);
    const unsigned char *bytes;
    explicit Lanes(const T &own) : bytes(emulator_exchange(&own, sizeof(T))) {}
    const T &operator[](unsigned lane) const {
        return *reinterpret_cast<const T *>(bytes + lane % 32 * EXCHANGE_BYTES);
    }

    template <class Fold>
    uint32_t fold(uint32_t result, Fold with) const {
        for (unsigned lane = 0; lane < 32; lane++)
            result = with(result, (*this)[lane], lane);
        return result;
    }
};

inline void __syncwarp() {
    (void)Lanes<int>(0);
}

template <class T>
T __shfl_sync(unsigned, T own, int lane) {
    return Lanes<T>(own)[lane];
}

template <class T>
T __shfl_xor_sync(unsigned, T own, int bits) {
    return Lanes<T>(own)[threadIdx.x ^ bits];
}

template <class T>
T __shfl_up_sync(unsigned, T own, unsigned distance) {
    return Lanes<T>(own)[threadIdx.x % 32 < distance ? threadIdx.x : threadIdx.x - distance];
}

inline uint32_t __ballot_sync(unsigned, bool own) {
    return Lanes<bool>(own).fold(0, [](uint32_t all, uint32_t one, unsigned lane) { return all | one << lane; });
}

inline bool __any_sync(unsigned lanes, bool own) {
    return __ballot_sync(lanes, own) != 0;
}

inline uint32_t __reduce_max_sync(unsigned, uint32_t own) {
    return Lanes<uint32_t>(own).fold(0, [](uint32_t all, uint32_t one, unsigned) { return max(all, one); });
}

inline uint32_t __reduce_min_sync(unsigned lanes, uint32_t own) {
    return ~__reduce_max_sync(lanes, ~own);
}
// NOLINTEND(bugprone-reserved-identifier)
