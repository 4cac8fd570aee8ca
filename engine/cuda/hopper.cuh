// Hopper's own instructions: barriers in shared memory, bulk copies, and products by a group of four warps.
// tests/emulator has this file's twin. For other cards, kernels that use them compile to nothing and are not launched.
#pragma once

#include "engine/cuda/ptx.cuh"

#if defined(__CUDA_ARCH_FEAT_SM90_ALL) || !defined(__CUDA_ARCH__)
#define HOPPER_KERNELS
#elif __CUDA_ARCH__ == 900
#error "compile for sm_90a, not sm_90"
#endif

// Completes a phase when `arrivals` arrivals, and all the bytes they announced, have come.
struct SharedBarrier {
    uint64_t state;

    __device__ void init(int arrivals) {
        asm volatile("mbarrier.init.shared.b64 [%0], %1;" ::"r"(shared_address(this)), "r"(arrivals) : "memory");
    }

    __device__ void arrive() {
        asm volatile("mbarrier.arrive.shared.b64 _, [%0];" ::"r"(shared_address(this)) : "memory");
    }

    __device__ void arrive_expecting(int bytes) {
        asm volatile("mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;" ::"r"(shared_address(this)), "r"(bytes)
                     : "memory");
    }

    // Once this thread's copy_async() so far have landed.
    __device__ void arrive_after_copies() {
        asm volatile("cp.async.mbarrier.arrive.noinc.shared.b64 [%0];" ::"r"(shared_address(this)) : "memory");
    }

    // Until the phase of this parity is over. A new barrier counts as having finished a phase of parity 1.
    __device__ void await(int parity) {
        asm volatile(
            "{ .reg .pred over; again: mbarrier.try_wait.parity.shared.b64 over, [%0], %1; @!over bra again; }" ::"r"(
                shared_address(this)),
            "r"(parity)
            : "memory");
    }

    __device__ void copy_in(void *to, const void *from, int bytes) {
        asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::"r"(
                         shared_address(to)),
                     "l"(from), "r"(bytes), "r"(shared_address(this))
                     : "memory");
    }

    // The same for weights that are read once.
    __device__ void stream_in(void *to, const void *from, int bytes) {
        asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint [%0], [%1], %2, "
                     "[%3], %4;" ::"r"(shared_address(to)),
                     "l"(from), "r"(bytes), "r"(shared_address(this)), "l"(streaming_policy())
                     : "memory");
    }
};

// Between ordinary accesses to shared memory and those of bulk copies or group products.
__device__ inline void fence_async() {
    asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

__device__ inline void sync_threads(int barrier, int threads) {
    asm volatile("bar.sync %0, %1;" ::"r"(barrier), "r"(threads) : "memory");
}

// A group gives registers up, or takes what another gave.
template <int COUNT>
__device__ inline void shrink_registers() {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(COUNT));
}

template <int COUNT>
__device__ inline void grow_registers() {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(COUNT));
}

// Describes a SharedTile<64> on a 1024-byte boundary, from some column on; adding n moves it 16 n bytes. An operand
// that is summed down its columns goes on, every 64 columns, in a tile `tile_bytes` further.
__device__ inline uint32_t describe_operand(const void *start, int tile_bytes = 16) {
    return (shared_address(start) >> 4 & 0x3fff) + (tile_bytes >> 4 << 16);
}

// With the half that never changes: eight rows take 1024 bytes, swizzled by 128.
__device__ inline uint64_t whole_description(uint32_t operand) {
    asm volatile("" : "+r"(operand)); // or the compiler keeps every one of a loop in registers
    return 0x40000040ull << 32 | operand;
}

// A group's products run in the background. Their registers must not be touched from begin_products() until
// await_products() has seen them finish; pin() keeps the compiler from moving accesses into that time.
__device__ inline void begin_products() {
    asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
}

__device__ inline void commit_products() {
    asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

template <int PENDING>
__device__ inline void await_products() {
    asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(PENDING) : "memory");
}

template <int COUNT>
__device__ inline void pin(float (&sums)[COUNT][4]) {
#pragma unroll
    for (int i = 0; i < 4 * COUNT; i++)
        asm volatile("" : "+f"(sums[i / 4][i % 4])::"memory");
}

template <int COUNT>
__device__ inline void pin(uint32_t (&words)[COUNT][4]) {
#pragma unroll
    for (int i = 0; i < 4 * COUNT; i++)
        asm volatile("" : "+r"(words[i / 4][i % 4])::"memory");
}

#define SUMS_16 "%0,%1,%2,%3,%4,%5,%6,%7,%8,%9,%10,%11,%12,%13,%14,%15"
#define SUMS_32 SUMS_16 ",%16,%17,%18,%19,%20,%21,%22,%23,%24,%25,%26,%27,%28,%29,%30,%31"
#define SUMS_48 SUMS_32 ",%32,%33,%34,%35,%36,%37,%38,%39,%40,%41,%42,%43,%44,%45,%46,%47"
#define SUMS_64 SUMS_48 ",%48,%49,%50,%51,%52,%53,%54,%55,%56,%57,%58,%59,%60,%61,%62,%63"
#define SUMS_80 SUMS_64 ",%64,%65,%66,%67,%68,%69,%70,%71,%72,%73,%74,%75,%76,%77,%78,%79"
#define SUMS_96 SUMS_80 ",%80,%81,%82,%83,%84,%85,%86,%87,%88,%89,%90,%91,%92,%93,%94,%95"
#define SUMS_112 SUMS_96 ",%96,%97,%98,%99,%100,%101,%102,%103,%104,%105,%106,%107,%108,%109,%110,%111"
#define SUMS_128 SUMS_112 ",%112,%113,%114,%115,%116,%117,%118,%119,%120,%121,%122,%123,%124,%125,%126,%127"
#define BIND_FOUR(n) "+f"(c[n][0]), "+f"(c[n][1]), "+f"(c[n][2]), "+f"(c[n][3])
#define BIND_16 BIND_FOUR(0), BIND_FOUR(1), BIND_FOUR(2), BIND_FOUR(3)
#define BIND_32 BIND_16, BIND_FOUR(4), BIND_FOUR(5), BIND_FOUR(6), BIND_FOUR(7)
#define BIND_48 BIND_32, BIND_FOUR(8), BIND_FOUR(9), BIND_FOUR(10), BIND_FOUR(11)
#define BIND_64 BIND_48, BIND_FOUR(12), BIND_FOUR(13), BIND_FOUR(14), BIND_FOUR(15)
#define BIND_80 BIND_64, BIND_FOUR(16), BIND_FOUR(17), BIND_FOUR(18), BIND_FOUR(19)
#define BIND_96 BIND_80, BIND_FOUR(20), BIND_FOUR(21), BIND_FOUR(22), BIND_FOUR(23)
#define BIND_112 BIND_96, BIND_FOUR(24), BIND_FOUR(25), BIND_FOUR(26), BIND_FOUR(27)
#define BIND_128 BIND_112, BIND_FOUR(28), BIND_FOUR(29), BIND_FOUR(30), BIND_FOUR(31)

// c (64 x COLUMNS) += a (64x16) b. Each warp holds 16 rows of a and c, as in mma(). b's rows are c's columns, unless
// TRANSPOSED.
#define GROUP_PRODUCT(NAME, COLUMNS, COUNT, OPERANDS, TRANSPOSED)                                                      \
    __device__ inline void NAME(float(&c)[(COUNT) / 4][4], const uint32_t(&a)[4], uint32_t b) {                        \
        asm volatile("wgmma.mma_async.sync.aligned.m64n" #COLUMNS "k16.f32.f16.f16 {" SUMS_##COUNT                     \
                     "}, " OPERANDS ", 1, 1, 1, " #TRANSPOSED ";"                                                      \
                     : BIND_##COUNT                                                                                    \
                     : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(whole_description(b)));                         \
    }

GROUP_PRODUCT(group_product, 32, 16, "{%16,%17,%18,%19}, %20", 0)
GROUP_PRODUCT(group_product, 64, 32, "{%32,%33,%34,%35}, %36", 0)
GROUP_PRODUCT(group_product, 96, 48, "{%48,%49,%50,%51}, %52", 0)
GROUP_PRODUCT(group_product, 128, 64, "{%64,%65,%66,%67}, %68", 0)
GROUP_PRODUCT(group_product, 160, 80, "{%80,%81,%82,%83}, %84", 0)
GROUP_PRODUCT(group_product_transposed, 128, 64, "{%64,%65,%66,%67}, %68", 1)
GROUP_PRODUCT(group_product_transposed, 256, 128, "{%128,%129,%130,%131}, %132", 1)

// c (64x64) = a b, or += if `add`, with both in shared memory.
__device__ inline void group_product(float (&c)[8][4], uint32_t a, uint32_t b, bool add) {
    asm volatile(
        "{ .reg .pred add; setp.ne.b32 add, %34, 0; wgmma.mma_async.sync.aligned.m64n64k16.f32.f16.f16 {" SUMS_32
        "}, %32, %33, add, 1, 1, 0, 0; }"
        : BIND_32
        : "l"(whole_description(a)), "l"(whole_description(b)), "r"((int)add));
}
