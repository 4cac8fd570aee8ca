// With BATON_TRACE defined, each kernel notes when its inputs became ready, and closing the engine prints the notes.
// The gap to the next note is what the kernel adds to a step. Profilers cannot show that: they undo the overlap.
#pragma once

#include <set>

inline std::set<void (*)()> trace_printers; // one for each source file

#ifdef BATON_TRACE

#include <cstdio>
#include <vector>

struct TraceNote {
    unsigned long long nanoseconds;
    const char *name;
    unsigned blocks;
};

constexpr unsigned TRACE_NOTES = 8192; // the newest of each source file are kept
static __device__ TraceNote trace_notes[TRACE_NOTES];
static __device__ unsigned trace_count;

static __device__ inline void trace_mark(const char *name) {
    if (threadIdx.x + blockIdx.x + blockIdx.y + blockIdx.z != 0)
        return;
    TraceNote note = {0, name, gridDim.x * gridDim.y * gridDim.z};
    asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(note.nanoseconds));
    trace_notes[atomicAdd(&trace_count, 1) % TRACE_NOTES] = note;
}

static void trace_print() {
    std::vector<TraceNote> notes(TRACE_NOTES);
    cudaMemcpyFromSymbol(notes.data(), trace_notes, sizeof trace_notes);
    for (const TraceNote &note : notes) {
        char name[32] = "";
        if (note.name && cudaMemcpy(name, note.name, sizeof name - 1, cudaMemcpyDeviceToHost) == cudaSuccess)
            fprintf(stderr, "trace %llu %s %u\n", note.nanoseconds, name, note.blocks);
    }
}

static inline void trace_register() {
    trace_printers.insert(trace_print);
}

#else

inline void trace_register() {}

__device__ inline void trace_mark(const char *) {}

#endif
