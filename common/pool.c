#include "common/pool.h"

#include <stdbool.h>
#include <sys/queue.h>

#include "common/memory.h"
#include "common/thread.h"

typedef struct Task {
    PoolJob *job;
    void *argument;
    STAILQ_ENTRY(Task) link;
} Task;

struct Pool {
    pthread_mutex_t lock;
    pthread_cond_t has_work, idle;
    STAILQ_HEAD(, Task) queue;
    size_t unfinished;
    bool closing;
    int thread_count;
    pthread_t threads[];
};

static void *work(void *argument) {
    Pool *pool = argument;
    pthread_mutex_lock(&pool->lock);
    while (!pool->closing) {
        Task *task = STAILQ_FIRST(&pool->queue);
        if (!task) {
            pthread_cond_wait(&pool->has_work, &pool->lock);
            continue;
        }
        STAILQ_REMOVE_HEAD(&pool->queue, link);
        pthread_mutex_unlock(&pool->lock);
        task->job(task->argument);
        free(task);
        pthread_mutex_lock(&pool->lock);
        if (--pool->unfinished == 0)
            pthread_cond_broadcast(&pool->idle);
    }
    pthread_mutex_unlock(&pool->lock);
    return NULL;
}

Pool *pool_create(const char *name, int thread_count) {
    Pool *pool = memory_zeroed(1, sizeof *pool + (size_t)thread_count * sizeof(pthread_t));
    pthread_mutex_init(&pool->lock, NULL);
    pthread_cond_init(&pool->has_work, NULL);
    pthread_cond_init(&pool->idle, NULL);
    STAILQ_INIT(&pool->queue);
    pool->thread_count = thread_count;
    for (int i = 0; i < thread_count; i++)
        pool->threads[i] = thread_start(name, work, pool);
    return pool;
}

void pool_submit(Pool *pool, PoolJob *job, void *argument) {
    Task *task = memory_alloc(1, sizeof *task);
    *task = (Task){.job = job, .argument = argument};
    pthread_mutex_lock(&pool->lock);
    STAILQ_INSERT_TAIL(&pool->queue, task, link);
    pool->unfinished++;
    pthread_cond_signal(&pool->has_work);
    pthread_mutex_unlock(&pool->lock);
}

void pool_wait(Pool *pool) {
    pthread_mutex_lock(&pool->lock);
    while (pool->unfinished)
        pthread_cond_wait(&pool->idle, &pool->lock);
    pthread_mutex_unlock(&pool->lock);
}

void pool_destroy(Pool *pool) {
    if (!pool)
        return;
    pool_wait(pool);
    pthread_mutex_lock(&pool->lock);
    pool->closing = true;
    pthread_cond_broadcast(&pool->has_work);
    pthread_mutex_unlock(&pool->lock);
    for (int i = 0; i < pool->thread_count; i++)
        pthread_join(pool->threads[i], NULL);
    pthread_cond_destroy(&pool->idle);
    pthread_cond_destroy(&pool->has_work);
    pthread_mutex_destroy(&pool->lock);
    free(pool);
}
