// A block's threads, as fibers on one thread of the host.
#include "tests/emulator/emulator.cuh"

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <deque>
#include <vector>

uint3 threadIdx, blockIdx;
dim3 blockDim, gridDim;

// Saves the callee's registers and the stack pointer, and resumes another stack. swapcontext() is 30 times slower.
extern "C" void switch_stack(void **from, void *to);
asm(".text\nswitch_stack:\n"
    "push %rbp; push %rbx; push %r12; push %r13; push %r14; push %r15\n"
    "mov %rsp, (%rdi); mov %rsi, %rsp\n"
    "pop %r15; pop %r14; pop %r13; pop %r12; pop %rbx; pop %rbp; pop %rax; jmp *%rax\n");

namespace {

constexpr int MAX_THREADS = 1024, LANES = 32, STACK_WORDS = 8192 + 72, NAMED_BARRIERS = 16;

struct Copy {
    void *to;
    const void *from;
    size_t group;
};

struct Fiber {
    alignas(16) void *stack[STACK_WORDS];
    void *stack_pointer;
    std::deque<Copy> copies;
    size_t groups, exchanges;
};

Fiber fibers[MAX_THREADS];
void *host_stack_pointer;
std::deque<unsigned> runnable;
std::vector<unsigned> waiting[NAMED_BARRIERS + MAX_THREADS / LANES];
unsigned char exchanged[MAX_THREADS / LANES][2][LANES][EXCHANGE_BYTES];
std::vector<uint4> dynamic_shared;
const std::function<void()> *running;
unsigned alive;

// The newest runnable fiber goes first, so one warp runs as far ahead of the others as the barriers let it.
void run_another() {
    Fiber &own = fibers[threadIdx.x];
    if (runnable.empty())
        return switch_stack(&own.stack_pointer, host_stack_pointer);
    threadIdx.x = runnable.back();
    runnable.pop_back();
    switch_stack(&own.stack_pointer, fibers[threadIdx.x].stack_pointer);
}

void fiber_main() {
    (*running)();
    fibers[threadIdx.x].copies.clear();
    alive--;
    run_another();
}

void run_block() {
    memset(dynamic_shared.data(), 0xff, dynamic_shared.size() * sizeof(uint4));
    for (alive = 0; alive < blockDim.x; alive++) {
        Fiber &fiber = fibers[alive];
        fiber.stack[STACK_WORDS - 2] = reinterpret_cast<void *>(fiber_main);
        fiber.stack_pointer = &fiber.stack[STACK_WORDS - 8];
        fiber.exchanges = 0;
        runnable.push_back(alive);
    }
    threadIdx.x = runnable.back();
    runnable.pop_back();
    switch_stack(&host_stack_pointer, fibers[threadIdx.x].stack_pointer);
    if (alive) {
        fprintf(stderr, "emulator: %u threads of block %u wait at barriers that others never reach\n", alive,
                blockIdx.x);
        abort();
    }
}

} // namespace

void emulator_run_grid(dim3 grid, int threads, size_t shared_bytes, const std::function<void()> &kernel) {
    gridDim = grid, blockDim = dim3(threads), running = &kernel;
    dynamic_shared = std::vector<uint4>(shared_bytes / sizeof(uint4) + 1);
    for (blockIdx.z = 0; blockIdx.z < grid.z; blockIdx.z++)
        for (blockIdx.y = 0; blockIdx.y < grid.y; blockIdx.y++)
            for (blockIdx.x = 0; blockIdx.x < grid.x; blockIdx.x++)
                run_block();
}

unsigned char *emulator_dynamic_shared() {
    return reinterpret_cast<unsigned char *>(dynamic_shared.data());
}

void emulator_barrier(int id, int threads) {
    std::vector<unsigned> &arrived = waiting[id];
    if ((int)arrived.size() + 1 < threads) {
        arrived.push_back(threadIdx.x);
        return run_another();
    }
    runnable.insert(runnable.end(), arrived.begin(), arrived.end());
    arrived.clear();
}

void emulator_yield() {
    if (runnable.empty()) {
        fprintf(stderr, "emulator: thread %u of block %u waits for ever\n", threadIdx.x, blockIdx.x);
        abort();
    }
    runnable.push_front(threadIdx.x);
    run_another();
}

const unsigned char *emulator_exchange(const void *own, size_t size) {
    int warp = (int)threadIdx.x / LANES;
    auto &lanes = exchanged[warp][fibers[threadIdx.x].exchanges++ % 2];
    memcpy(lanes[threadIdx.x % LANES], own, size);
    emulator_barrier(NAMED_BARRIERS + warp, LANES);
    return lanes[0];
}

void emulator_copy(void *to, const void *from) {
    if (((size_t)to | (size_t)from) % 16) {
        fprintf(stderr, "emulator: an asynchronous copy is not aligned\n");
        abort();
    }
    fibers[threadIdx.x].copies.push_back({to, from, fibers[threadIdx.x].groups});
}

void emulator_commit_copies() {
    fibers[threadIdx.x].groups++;
}

void emulator_await_copies(size_t pending) {
    static const uint4 zeros = {};
    Fiber &own = fibers[threadIdx.x];
    for (; !own.copies.empty() && own.copies[0].group + pending < own.groups; own.copies.pop_front())
        memcpy(own.copies[0].to, own.copies[0].from ? own.copies[0].from : &zeros, sizeof zeros);
}
