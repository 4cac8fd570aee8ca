// A parallel `for` that is cheap enough to start once per matrix product. The caller works too, and never waits for
// a helper that has not taken an index, so a busy machine slows it but does not stall it.
#pragma once

#include <stddef.h>

typedef struct Parallel Parallel;
// `worker` is below the thread count, and no two calls run with the same one at once: index scratch memory by it.
typedef void ParallelBody(void *context, size_t index, int worker);

// `thread_count` includes the caller.
Parallel *parallel_create(int thread_count);
int parallel_thread_count(const Parallel *parallel);
// Calls `body` for each index below `count`, and returns when all are done. Indices are handed out one at a time, so
// make each worth a few microseconds. One caller at a time, and not from a body.
void parallel_for(Parallel *parallel, size_t count, ParallelBody *body, void *context);
// Takes NULL.
void parallel_destroy(Parallel *parallel);
