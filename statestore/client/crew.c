#include "statestore/client/crew.h"

#include "common/memory.h"
#include "common/pool.h"

#include <pthread.h>

struct Crew {
    Pool *pool;
    int worker_count;
    pthread_mutex_t lock; // also for the runs
    int spare_count;
    void *spares[];
};

typedef struct {
    Crew *crew;
    CrewWork *work;
    void *context;
    Error *error;
    int count, next, turns;
    bool has_failed;
    pthread_cond_t finished;
} Run;

Crew *crew_create(const char *name, int worker_count, void *buffers, size_t buffer_bytes) {
    Crew *crew = memory_alloc(1, sizeof *crew + (size_t)worker_count * sizeof(void *));
    *crew = (Crew){pool_create(name, worker_count), worker_count, PTHREAD_MUTEX_INITIALIZER, worker_count};
    for (int i = 0; i < worker_count; i++)
        crew->spares[i] = buffers ? (char *)buffers + (size_t)i * buffer_bytes : NULL;
    return crew;
}

void crew_destroy(Crew *crew) {
    if (crew)
        pool_destroy(crew->pool);
    free(crew);
}

// Does one index and then queues again, so that a short run does not wait for the end of a long one.
static void take_turn(void *argument) {
    Run *run = argument;
    Crew *crew = run->crew;
    pthread_mutex_lock(&crew->lock);
    if (!run->has_failed && run->next < run->count) {
        int index = run->next++;
        void *buffer = crew->spares[--crew->spare_count];
        pthread_mutex_unlock(&crew->lock);
        Error error;
        bool ok = run->work(run->context, index, buffer, &error);
        pthread_mutex_lock(&crew->lock);
        crew->spares[crew->spare_count++] = buffer;
        if (!ok && !run->has_failed) {
            run->has_failed = true;
            *run->error = error;
        }
    }
    if (!run->has_failed && run->next < run->count)
        pool_submit(crew->pool, take_turn, run);
    else if (--run->turns == 0)
        pthread_cond_signal(&run->finished);
    pthread_mutex_unlock(&crew->lock);
}

bool crew_run(Crew *crew, int count, CrewWork *work, void *context, Error *error) {
    Run run = {crew, work, context, error, count, .finished = PTHREAD_COND_INITIALIZER};
    pthread_mutex_lock(&crew->lock);
    for (; run.turns < count && run.turns < crew->worker_count; run.turns++)
        pool_submit(crew->pool, take_turn, &run);
    while (run.turns)
        pthread_cond_wait(&run.finished, &crew->lock);
    pthread_mutex_unlock(&crew->lock);
    return !run.has_failed;
}
