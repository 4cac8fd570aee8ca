// Every instruction that C++ cannot spell, and the launch. tests/emulator has this file's twin for the CPU.
// A pair of halves travels as a uint32_t.
#pragma once

#include "engine/cuda/kernels.h"
#include "engine/cuda/trace.cuh"

#include <cuda_fp16.h>

template <auto KERNEL, class Job>
static void launch(const Queue *queue, dim3 grid, int threads, size_t shared_bytes, const Job &job) {
    // Kernels share a multiprocessor only if they divide its memory between L1 and shared in the same way.
    static size_t allowed_bytes = 0;
    if (shared_bytes >= allowed_bytes) {
        allowed_bytes = shared_bytes + 1;
        trace_register();
        cudaFuncSetAttribute(KERNEL, cudaFuncAttributeMaxDynamicSharedMemorySize, (int)shared_bytes);
        cudaFuncSetAttribute(KERNEL, cudaFuncAttributePreferredSharedMemoryCarveout, cudaSharedmemCarveoutMaxShared);
    }
    cudaLaunchAttribute overlap = {cudaLaunchAttributeProgrammaticStreamSerialization};
    overlap.val.programmaticStreamSerializationAllowed = 1;
    cudaLaunchConfig_t config = {grid, dim3(threads), shared_bytes, queue->stream, &overlap, queue->overlaps};
    cudaLaunchKernelEx(&config, KERNEL, job);
}

__device__ inline uint8_t *dynamic_shared() {
    extern __shared__ __align__(1024) uint8_t dynamic_shared_bytes[];
    return dynamic_shared_bytes;
}

// ---- Overlapping kernels ----

// Lets the next kernel start, once every block has said so.
__device__ inline void release_next_kernel() {
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.launch_dependents;");
#endif
}

// Until this returns, a kernel may read only what no kernel of this step has written, and may write nothing they use.
static __device__ inline void await_earlier_kernels(const char *name = __builtin_FUNCTION()) {
    auto place = trace_reserve();
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
    trace_mark(place, name);
}

// Makes the compiler work a value out here, before a wait, and keep it rather than work it out again.
template <class T>
__device__ inline void keep(T &value) {
    if constexpr (sizeof(T) == 8)
        asm volatile("" : "+l"(reinterpret_cast<uint64_t &>(value)));
    else
        asm volatile("" : "+r"(reinterpret_cast<uint32_t &>(value)));
}

// ---- Memory ----

// A read of something that will not be needed again soon.
template <class T>
__device__ inline T load_streaming(const T *address) {
    return __ldcs(address);
}

template <class T>
__device__ inline void store_streaming(T *address, T value) {
    __stcs(address, value);
}

// Without the branch that the compiler would put round a store and its address.
__device__ inline void store_if(bool wanted, uint4 *address, uint4 value) {
    asm volatile(
        "{ .reg .pred wanted; setp.ne.b32 wanted, %0, 0; @wanted st.global.v4.b32 [%1], {%2,%3,%4,%5}; }" ::"r"(
            (int)wanted),
        "l"(address), "r"(value.x), "r"(value.y), "r"(value.z), "r"(value.w));
}

// A read that passes L1 by, which before await_earlier_kernels() may hold an older value.
template <class T>
__device__ inline T load_fresh(const T *address) {
    return __ldcg(address);
}

__device__ inline uint64_t streaming_policy() {
    uint64_t policy;
    asm("createpolicy.fractional.L2::evict_first.b64 %0, 1.0;" : "=l"(policy));
    return policy;
}

// One line of 128 bytes, for each lane at once.
__device__ inline void prefetch_line(const uint8_t *address) {
    asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
}

// `address` and `bytes` are multiples of 16. Lanes take their turns, so ask for few, large pieces.
__device__ inline void prefetch_l2(const uint8_t *address, int bytes) {
#if __CUDA_ARCH__ >= 900
    asm volatile("cp.async.bulk.prefetch.L2.global.L2::cache_hint [%0], %1, %2;" ::"l"(address), "r"(bytes),
                 "l"(streaming_policy()));
#else
    for (int offset = 0; offset < bytes; offset += 128)
        prefetch_line(address + offset);
#endif
}

__device__ inline uint32_t shared_address(const void *pointer) {
    return (uint32_t)__cvta_generic_to_shared(pointer);
}

// Starts a copy of 16 bytes to shared memory, or of zeros.
__device__ inline void copy_async(void *to, const void *from, bool present = true) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(shared_address(to)), "l"(from),
                 "r"(present ? 16 : 0)
                 : "memory");
}

// The same for weights, which are to leave L2 first, before code and activations do. nvcc 13.0 makes an illegal
// instruction of this when it finds a part of `to` that all lanes share, so stream_address() hides that. All lanes
// must call it.
using StreamAddress = uint32_t;

__device__ inline StreamAddress stream_address(void *shared) {
    return __shfl_xor_sync(0xffffffff, shared_address(shared), 0);
}

__device__ inline void copy_streaming(bool wanted, StreamAddress to, const void *from) {
    asm volatile("{ .reg .pred wanted; setp.ne.b32 wanted, %0, 0;"
                 "@wanted cp.async.cg.shared.global.L2::cache_hint [%1], [%2], 16, %3; }" ::"r"((int)wanted),
                 "r"(to), "l"(from), "l"(streaming_policy())
                 : "memory");
}

__device__ inline void commit_copies() {
    asm volatile("cp.async.commit_group;" ::: "memory");
}

// Waits for all of this thread's committed groups but the newest PENDING.
template <int PENDING>
__device__ inline void await_copies() {
    asm volatile("cp.async.wait_group %0;" ::"n"(PENDING) : "memory");
}

// ---- Tensor cores ----

// Four 8x8 matrices of halves. Lane i gives the address of row i % 8 of matrix i / 8.
__device__ inline void load_matrices(uint32_t (&out)[4], const void *row) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0,%1,%2,%3}, [%4];"
                 : "=r"(out[0]), "=r"(out[1]), "=r"(out[2]), "=r"(out[3])
                 : "r"(shared_address(row))
                 : "memory");
}

__device__ inline void load_matrices_transposed(uint32_t (&out)[4], const void *row) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0,%1,%2,%3}, [%4];"
                 : "=r"(out[0]), "=r"(out[1]), "=r"(out[2]), "=r"(out[3])
                 : "r"(shared_address(row))
                 : "memory");
}

__device__ inline uint32_t transpose_matrix(uint32_t pair) {
    asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(pair));
    return pair;
}

// c (16x8) += a (16x16) b (16x8). With g = lane / 4 and t = lane % 4, a lane holds columns 2t and 2t + 1 of rows g and
// g + 8 of c; the same of a, then the same 8 columns on; and rows 2t, 2t + 1, then 2t + 8, 2t + 9 of column g of b.
__device__ inline void mma(float (&c)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
    asm("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
        : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
}

// ---- Arithmetic ----

__device__ inline __half2 as_half2(uint32_t pair) {
    return reinterpret_cast<const __half2 &>(pair);
}

__device__ inline uint32_t as_pair(__half2 halves) {
    return reinterpret_cast<const uint32_t &>(halves);
}

// Saturates at 65504. A NaN stays one.
__device__ inline uint32_t pack_pair(float low, float high) {
    uint32_t pair;
    asm("cvt.rn.satfinite.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
    return pair;
}

// As bf16.
__device__ inline uint32_t pack_wide_pair(float low, float high) {
    uint32_t pair;
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
    return pair;
}

__device__ inline float2 unpack_pair(uint32_t pair) {
    return __half22float2(as_half2(pair));
}

// Both halves become the low one (0) or the high one (1).
__device__ inline uint32_t pair_spread(uint32_t pair, int which) {
    return as_pair(which ? __high2half2(as_half2(pair)) : __low2half2(as_half2(pair)));
}

__device__ inline uint32_t pair_sub(uint32_t a, uint32_t b) {
    return as_pair(__hsub2_rn(as_half2(a), as_half2(b)));
}

__device__ inline uint32_t pair_mul(uint32_t a, uint32_t b) {
    return as_pair(__hmul2_rn(as_half2(a), as_half2(b)));
}

__device__ inline uint32_t pair_fma(uint32_t a, uint32_t b, uint32_t c) {
    return as_pair(__hfma2(as_half2(a), as_half2(b), as_half2(c)));
}

// (a & mask) | b in one instruction, which the compiler splits when mask and b are both constants.
__device__ inline uint32_t mask_or(uint32_t a, uint32_t mask, uint32_t b) {
    asm("lop3.b32 %0, %0, %1, %2, 0xea;" : "+r"(a) : "r"(mask), "r"(b));
    return a;
}

// __byte_perm(), but a nibble from 8 on gives its byte's sign in all bits.
__device__ inline uint32_t bytes_or_signs(uint32_t low, uint32_t high, uint32_t nibbles) {
    asm("prmt.b32 %0, %1, %2, %0;" : "+r"(nibbles) : "r"(low), "r"(high));
    return nibbles;
}

__device__ inline float fast_exp2(float x) {
    asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
    return x;
}
