#include "router/loop.h"

#include "common/array.h"

#include <errno.h>
#include <pthread.h>
#include <sys/eventfd.h>
#include <unistd.h>

typedef struct {
    LoopTask *task;
    void *argument;
} Posted;

typedef ARRAY(Posted) PostedList;

struct Loop {
    struct event_base *base;
    int bell; // an eventfd: libevent's own wake-up would put a lock around each of its calls
    struct event *rung;
    pthread_mutex_t lock;
    PostedList posted;
};

static bool run_batch(Loop *loop) {
    pthread_mutex_lock(&loop->lock);
    PostedList batch = loop->posted;
    loop->posted = (PostedList){0};
    pthread_mutex_unlock(&loop->lock);
    for (size_t i = 0; i < batch.count; i++)
        batch.items[i].task(batch.items[i].argument);
    free(batch.items);
    return batch.count > 0;
}

static void on_bell(evutil_socket_t bell, short what, void *loop) {
    (void)what;
    eventfd_read(bell, &(eventfd_t){0});
    run_batch(loop);
}

Loop *loop_open(Error *error) {
    int bell = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK);
    struct event_base *base = bell < 0 ? NULL : event_base_new();
    if (!base) {
        error_set(error, ERROR_SYSTEM, "cannot start the event loop: %s", strerror(errno));
        if (bell >= 0)
            close(bell);
        return NULL;
    }
    Loop *loop = memory_zeroed(1, sizeof *loop);
    *loop = (Loop){base, bell, event_new(base, bell, EV_READ | EV_PERSIST, on_bell, loop), PTHREAD_MUTEX_INITIALIZER};
    event_add(loop->rung, NULL);
    return loop;
}

void loop_close(Loop *loop) {
    event_free(loop->rung);
    event_base_free(loop->base);
    close(loop->bell);
    free(loop);
}

struct event_base *loop_base(const Loop *loop) {
    return loop->base;
}

void loop_post(Loop *loop, LoopTask *task, void *argument) {
    pthread_mutex_lock(&loop->lock);
    bool is_first = loop->posted.count == 0;
    array_push(&loop->posted, (Posted){task, argument});
    pthread_mutex_unlock(&loop->lock);
    if (is_first)
        eventfd_write(loop->bell, 1);
}

void loop_run_posted(Loop *loop) {
    while (run_batch(loop)) {
    }
}
