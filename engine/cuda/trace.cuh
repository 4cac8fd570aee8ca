// With BATON_TRACE defined, each kernel notes when its inputs became ready, and closing the engine prints the notes
// for tests/tools/trace.py.
// The gap to the next note is what the kernel adds to a step. Profilers cannot show that: they undo the overlap.
#pragma once

#include <set>

inline std::set<void (*)()> trace_printers; // one for each source file

#ifdef BATON_TRACE

#include <cstdio>

struct TraceNote {
    unsigned long long nanoseconds;
    const char *name;
    unsigned blocks;
};

constexpr unsigned TRACE_NOTES = 1 << 17; // the newest of each source file are kept
static __device__ TraceNote trace_notes[TRACE_NOTES];
static __device__ unsigned trace_count;

// Takes its place before the wait, so as not to delay what follows.
static __device__ inline TraceNote *trace_reserve() {
    bool first = threadIdx.x + blockIdx.x + blockIdx.y + blockIdx.z == 0;
    return first ? &trace_notes[atomicAdd(&trace_count, 1) % TRACE_NOTES] : nullptr;
}

static __device__ inline void trace_mark(TraceNote *place, const char *name) {
    TraceNote note = {0, name, gridDim.x * gridDim.y * gridDim.z};
    asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(note.nanoseconds));
    if (place)
        *place = note;
}

// The host cannot read the names where they are.
static __device__ char trace_names[TRACE_NOTES][24];

static __global__ void trace_spell() {
    const char *name = trace_notes[blockIdx.x].name;
    for (unsigned i = 0; name && name[i] && i < sizeof *trace_names - 1; i++)
        trace_names[blockIdx.x][i] = name[i];
}

static void trace_print() {
    static TraceNote notes[TRACE_NOTES];
    static char names[TRACE_NOTES][sizeof *trace_names];
    trace_spell<<<TRACE_NOTES, 1>>>();
    cudaMemcpyFromSymbol(notes, trace_notes, sizeof notes);
    cudaMemcpyFromSymbol(names, trace_names, sizeof names);
    for (unsigned i = 0; i < TRACE_NOTES && notes[i].name; i++)
        printf("trace %llu %s %u\n", notes[i].nanoseconds, names[i], notes[i].blocks);
}

static inline void trace_register() {
    trace_printers.insert(trace_print);
}

#else

inline void trace_register() {}

__device__ inline int trace_reserve() {
    return 0;
}

__device__ inline void trace_mark(int, const char *) {}

#endif
