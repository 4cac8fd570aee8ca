// Runs CUDA kernels on the CPU, so that their logic is tested where there is no card. Blocks run one after another; a
// block's threads are fibers that switch at barriers and warp-wide instructions. It cannot show races between blocks
// or kernels, or speed. x86-64 only.
#pragma once

#include <cuda_runtime_api.h>
#include <functional>

extern uint3 threadIdx, blockIdx;
extern dim3 blockDim, gridDim;

// Runs `work` now, or keeps it for the graph being captured.
void emulator_enqueue(const std::function<void()> &work);
void emulator_run_grid(dim3 grid, int threads, size_t shared_bytes, const std::function<void()> &kernel);

// For a kernel's threads.
unsigned char *emulator_dynamic_shared();
// Waits until `threads` threads have come to barrier `id`.
void emulator_barrier(int id, int threads);

// Lets every other thread run first.
void emulator_yield();

// Every lane of the warp gives `size` bytes, and gets all of them, EXCHANGE_BYTES apart, until its next exchange.
constexpr int EXCHANGE_BYTES = 32;
const unsigned char *emulator_exchange(const void *own, size_t size);

// An asynchronous copy lands as late as the kernel allows, so that a missing wait shows. NULL copies zeros.
void emulator_copy(void *to, const void *from);
void emulator_commit_copies();
void emulator_await_copies(size_t pending);
