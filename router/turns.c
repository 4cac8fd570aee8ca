#include "router/turns.h"

#include "common/array.h"

#include <pthread.h>

typedef struct {
    PoolJob *job;
    void *argument;
} Task;

typedef struct {
    const void *owner;
    ARRAY(Task) tasks; // never empty
} Line;

struct Turns {
    Pool *pool;
    pthread_mutex_t lock;
    ARRAY(Line) lines; // the next to be served first
};

Turns *turns_create(Pool *pool) {
    return memory_copy(&(Turns){pool, PTHREAD_MUTEX_INITIALIZER}, 1, sizeof(Turns));
}

void turns_destroy(Turns *turns) {
    array_free(&turns->lines);
    free(turns);
}

// The pool runs this once for each task, but which task is decided only now.
static void take_turn(void *argument) {
    Turns *turns = argument;
    pthread_mutex_lock(&turns->lock);
    Line line = turns->lines.items[0];
    Task task = line.tasks.items[0];
    array_remove(&turns->lines, 0);
    array_remove(&line.tasks, 0);
    if (line.tasks.count)
        array_push(&turns->lines, line);
    else
        array_free(&line.tasks);
    pthread_mutex_unlock(&turns->lock);
    task.job(task.argument);
}

void turns_submit(Turns *turns, const void *owner, PoolJob *job, void *argument) {
    pthread_mutex_lock(&turns->lock);
    size_t index = 0;
    while (index < turns->lines.count && turns->lines.items[index].owner != owner)
        index++;
    if (index == turns->lines.count)
        array_push(&turns->lines, (Line){owner});
    array_push(&turns->lines.items[index].tasks, (Task){job, argument});
    pthread_mutex_unlock(&turns->lock);
    pool_submit(turns->pool, take_turn, turns);
}
