// Small helpers for all kernels: warp reductions, vectors, activations, and tiles in shared memory.
#pragma once

#include "engine/cuda/ptx.cuh"

#define KERNEL_JOB(Type) const __grid_constant__ Type

constexpr int WARP = 32;
constexpr unsigned ALL_LANES = 0xffffffffu;
constexpr float LOG2_E = 1.4426950408889634f;

constexpr __host__ __device__ int divide_up(int a, int b) {
    return (a + b - 1) / b;
}

// Divides numbers under 2^22 in three instructions.
struct Divisor {
    int value;
    float inverse;

    Divisor(int value = 1) : value(value), inverse(1.0f / (float)value) {}
    __device__ int into(int number) const { return (int)(((float)number + 0.5f) * inverse); }
};

__device__ inline int lane_index() {
    return (int)(threadIdx.x % WARP);
}

__device__ inline int warp_index() {
    return (int)(threadIdx.x / WARP);
}

// The same, in a form that the compiler knows to be one for the warp. All lanes must call it.
__device__ inline int uniform_warp_index() {
    return __shfl_sync(ALL_LANES, warp_index(), 0) & (WARP - 1);
}

// Over the lanes that differ only in the bits from LOW up to, but not including, HIGH.
template <int LOW = 1, int HIGH = WARP>
__device__ inline float lanes_sum(float value) {
#pragma unroll
    for (int bit = LOW; bit < HIGH; bit *= 2)
        value += __shfl_xor_sync(ALL_LANES, value, bit);
    return value;
}

template <int LOW = 1, int HIGH = WARP>
__device__ inline float lanes_max(float value) {
#pragma unroll
    for (int bit = LOW; bit < HIGH; bit *= 2)
        value = fmaxf(value, __shfl_xor_sync(ALL_LANES, value, bit));
    return value;
}

// Every thread gets the result. `operation` reduces over a warp, and `neutral` does not change it.
template <class Operation>
__device__ inline float block_reduce(float value, float neutral, Operation operation) {
    __shared__ float of_warps[WARP];
    value = operation(value);
    __syncthreads();
    if (lane_index() == 0)
        of_warps[warp_index()] = value;
    __syncthreads();
    return operation(lane_index() < (int)blockDim.x / WARP ? of_warps[lane_index()] : neutral);
}

__device__ inline float block_sum(float value) {
    return block_reduce(value, 0, [](float x) { return lanes_sum(x); });
}

__device__ inline float block_max(float value) {
    return block_reduce(value, -INFINITY, [](float x) { return lanes_max(x); });
}

// An unsigned number that sorts as the float does, and back.
__device__ inline uint32_t sort_key(float value) {
    uint32_t bits = __float_as_uint(value + 0.0f); // -0 becomes 0
    return bits >> 31 ? ~bits : bits | 0x80000000u;
}

__device__ inline float sort_value(uint32_t key) {
    return __uint_as_float(key >> 31 ? key & 0x7fffffffu : ~key);
}

template <class T>
__device__ inline T &at(void *address) {
    return *static_cast<T *>(address);
}

template <class T>
__device__ inline T at(const void *address) {
    return *static_cast<const T *>(address);
}

// Adds without waiting for the old values. No other thread adds there, so the order cannot vary.
__device__ inline void add_once(void *address, float2 pair) {
    atomicAdd(static_cast<float *>(address), pair.x);
    atomicAdd(static_cast<float *>(address) + 1, pair.y);
}

__device__ inline float4 splat(float x) {
    return {x, x, x, x};
}

__device__ inline float4 operator+(float4 a, float4 b) {
    return {a.x + b.x, a.y + b.y, a.z + b.z, a.w + b.w};
}

__device__ inline float4 operator*(float4 a, float4 b) {
    return {a.x * b.x, a.y * b.y, a.z * b.z, a.w * b.w};
}

__device__ inline float4 operator*(float4 a, float b) {
    return a * splat(b);
}

// Spelt out, so that every kernel rounds it alike.
__device__ inline float dot(float4 a, float4 b) {
    return fmaf(a.w, b.w, fmaf(a.z, b.z, fmaf(a.y, b.y, a.x * b.x)));
}

__device__ inline uint2 pack_four(float4 a) {
    return {pack_pair(a.x, a.y), pack_pair(a.z, a.w)};
}

__device__ inline float4 unpack_four(uint2 pairs) {
    float2 low = unpack_pair(pairs.x), high = unpack_pair(pairs.y);
    return {low.x, low.y, high.x, high.y};
}

__device__ inline float4 unpack_wide_four(uint2 pairs) {
    return {__uint_as_float(pairs.x << 16), __uint_as_float(pairs.x & 0xffff0000), __uint_as_float(pairs.y << 16),
            __uint_as_float(pairs.y & 0xffff0000)};
}

// COUNT is 1, 2 or 4. The values come in a vector's first fields.
template <int COUNT = 4>
__device__ inline float4 load_projected(const Projected &projection, size_t row, int column) {
    size_t index = row * projection.stride + column;
    const auto *halves = static_cast<const Half *>(projection.values) + index;
    const auto *floats = static_cast<const float *>(projection.values) + index;
    if constexpr (COUNT == 4)
        return projection.halves ? unpack_four(at<uint2>(halves)) : at<float4>(floats);
    if (projection.halves)
        return unpack_four({COUNT == 2 ? at<uint32_t>(halves) : *halves, 0});
    return {floats[0], floats[COUNT - 1], 0, 0};
}

__device__ inline float sigmoid(float x) {
    return __fdividef(1, 1 + fast_exp2(-LOG2_E * x));
}

__device__ inline float silu(float x) {
    return x * sigmoid(x);
}

__device__ inline float4 sigmoid(float4 a) {
    return {sigmoid(a.x), sigmoid(a.y), sigmoid(a.z), sigmoid(a.w)};
}

__device__ inline float4 silu(float4 a) {
    return a * sigmoid(a);
}

__device__ inline float inverse_rms(float squares, int count, float epsilon) {
    return rsqrtf(fmaf(squares, __fdividef(1, (float)count), epsilon));
}

// Bytes 2 * which and 2 * which + 1 of a word, each a code plus 128, as a pair of halves.
__device__ inline uint32_t bytes_to_pair(uint32_t word, int which) {
    return pair_sub(__byte_perm(word, 0x64646464, which ? 0x4342 : 0x4140), 0x64806480); // 1024 + byte - 1152
}

// Rows of COLUMNS halves. The 16-byte chunks of a row are permuted, so that a column of chunks spans all the banks.
template <int COLUMNS>
struct SharedTile {
    static constexpr int CHUNKS = COLUMNS / 8, ROW_BYTES = COLUMNS * 2;
    uint8_t *bytes;

    __device__ uint8_t *chunk(int row, int index) const { return bytes + row * ROW_BYTES + (index ^ (row & 7)) * 16; }

    // The whole block starts to copy ROWS rows; those from `count` on are zeros.
    template <int ROWS, int THREADS>
    __device__ void fill(const Half *from, int stride, int count) const {
        constexpr int TOGETHER = THREADS / CHUNKS;
        static_assert(TOGETHER % 8 == 0 && ROWS % TOGETHER == 0);
        int row = (int)threadIdx.x / CHUNKS, index = (int)threadIdx.x % CHUNKS;
        from += row * stride + index * 8;
#pragma unroll
        for (int first = 0; first < ROWS; first += TOGETHER)
            copy_async(chunk(row, index) + first * ROW_BYTES, from + first * stride, first + row < count);
    }

    // The a of mma() for the 16x16 values at (row, column).
    __device__ void load_a(uint32_t (&a)[4], int row, int column) const {
        load_matrices(a, chunk(row + lane_index() % 16, column / 8 + lane_index() / 16));
    }

    // Two b, for rows 0-7 and 8-15 of those values, where the sum runs along the rows.
    __device__ void load_b(uint32_t (&b)[4], int row, int column) const {
        load_matrices(b, chunk(row + lane_index() % 8 + lane_index() / 16 * 8, column / 8 + lane_index() / 8 % 2));
    }

    // Two b, for columns 0-7 and 8-15, where the sum runs down the columns.
    __device__ void load_b_transposed(uint32_t (&b)[4], int row, int column) const {
        load_matrices_transposed(b, chunk(row + lane_index() % 16, column / 8 + lane_index() / 16));
    }
};

// The products of `a` with both b of a load_b().
__device__ inline void mma_both(float (&first)[4], float (&second)[4], const uint32_t (&a)[4], const uint32_t (&b)[4]) {
    mma(first, a, b[0], b[1]);
    mma(second, a, b[2], b[3]);
}

// Two results side by side become the a of a further product.
__device__ inline void results_to_a(uint32_t (&a)[4], const float (&left)[4], const float (&right)[4]) {
    a[0] = pack_pair(left[0], left[1]);
    a[1] = pack_pair(left[2], left[3]);
    a[2] = pack_pair(right[0], right[1]);
    a[3] = pack_pair(right[2], right[3]);
}
