// The router's event loop. One thread runs it and owns all that it touches; other threads reach it only by posting.
#pragma once

#include "common/error.h"

#include <event2/event.h>
#include <stdint.h>

typedef struct Loop Loop;
typedef void LoopTask(void *argument);

Loop *loop_open(Error *error);
// Nothing may be left posted: see loop_run_posted().
void loop_close(Loop *loop);
struct event_base *loop_base(const Loop *loop);

// From any thread. Tasks run on the loop, in the order posted.
void loop_post(Loop *loop, LoopTask *task, void *argument);
// Runs what has been posted, and what that posts, once the loop has ended.
void loop_run_posted(Loop *loop);

static inline struct timeval loop_duration(int64_t duration_ms) {
    return (struct timeval){duration_ms / 1000, duration_ms % 1000 * 1000};
}

// Starts a timer, or starts it again.
static inline void loop_schedule(struct event *timer, int64_t delay_ms) {
    struct timeval delay = loop_duration(delay_ms);
    event_add(timer, &delay);
}
