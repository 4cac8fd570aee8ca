#include "common/parallel.h"

#include <stdatomic.h>
#include <stdbool.h>

#include "common/clock.h"
#include "common/memory.h"
#include "common/thread.h"

// Waking a sleeping thread costs about this much, so spinning for longer gains nothing.
enum { SPIN_US = 50 };

struct Parallel {
    // A thread reads these three only while it holds an index, which keeps the loop that they describe alive.
    ParallelBody *body;
    void *context;
    size_t count;

    atomic_long unclaimed; // goes below zero when threads race for the last index
    atomic_long unfinished;
    atomic_int sleepers, next_worker;
    atomic_bool closing;
    pthread_mutex_t lock;
    pthread_cond_t changed;
    int thread_count;
    pthread_t helpers[];
};

static bool has_work(Parallel *parallel) {
    return parallel->unclaimed > 0 || parallel->closing;
}

static bool is_finished(Parallel *parallel) {
    return parallel->unfinished == 0;
}

static void await(Parallel *parallel, bool (*condition)(Parallel *)) {
    for (int64_t deadline = clock_now_us() + SPIN_US; clock_now_us() < deadline;)
        if (condition(parallel))
            return;
    pthread_mutex_lock(&parallel->lock);
    parallel->sleepers++;
    while (!condition(parallel))
        pthread_cond_wait(&parallel->changed, &parallel->lock);
    parallel->sleepers--;
    pthread_mutex_unlock(&parallel->lock);
}

static void wake(Parallel *parallel) {
    if (!parallel->sleepers)
        return;
    pthread_mutex_lock(&parallel->lock);
    pthread_cond_broadcast(&parallel->changed);
    pthread_mutex_unlock(&parallel->lock);
}

// Returns whether this thread finished the loop.
static bool run_indices(Parallel *parallel, int worker) {
    long done = 0;
    for (long left; (left = parallel->unclaimed--) > 0; done++)
        parallel->body(parallel->context, parallel->count - (size_t)left, worker);
    return done && atomic_fetch_sub(&parallel->unfinished, done) == done;
}

static void *help(void *argument) {
    Parallel *parallel = argument;
    int worker = ++parallel->next_worker;
    while (!parallel->closing) {
        if (run_indices(parallel, worker))
            wake(parallel);
        await(parallel, has_work);
    }
    return NULL;
}

Parallel *parallel_create(int thread_count) {
    Parallel *parallel = memory_zeroed(1, sizeof *parallel + (size_t)thread_count * sizeof(pthread_t));
    pthread_mutex_init(&parallel->lock, NULL);
    pthread_cond_init(&parallel->changed, NULL);
    parallel->thread_count = thread_count;
    for (int i = 1; i < thread_count; i++)
        parallel->helpers[i] = thread_start("compute", help, parallel);
    return parallel;
}

int parallel_thread_count(const Parallel *parallel) {
    return parallel->thread_count;
}

void parallel_for(Parallel *parallel, size_t count, ParallelBody *body, void *context) {
    parallel->body = body;
    parallel->context = context;
    parallel->count = count;
    parallel->unfinished = (long)count;
    parallel->unclaimed = (long)count;
    if (count > 1)
        wake(parallel);
    if (!run_indices(parallel, 0))
        await(parallel, is_finished);
}

void parallel_destroy(Parallel *parallel) {
    if (!parallel)
        return;
    parallel->closing = true;
    wake(parallel);
    for (int i = 1; i < parallel->thread_count; i++)
        pthread_join(parallel->helpers[i], NULL);
    pthread_cond_destroy(&parallel->changed);
    pthread_mutex_destroy(&parallel->lock);
    free(parallel);
}
