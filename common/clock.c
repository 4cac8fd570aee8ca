#include "common/clock.h"

#include <errno.h>

static int64_t read_us(clockid_t clock) {
    struct timespec now;
    clock_gettime(clock, &now);
    return (int64_t)now.tv_sec * 1000000 + now.tv_nsec / 1000;
}

int64_t clock_now_us(void) {
    return read_us(CLOCK_MONOTONIC);
}

int64_t clock_now_ms(void) {
    return clock_now_us() / 1000;
}

double clock_seconds(void) {
    return (double)clock_now_us() * 1e-6;
}

int64_t clock_wall_ms(void) {
    return read_us(CLOCK_REALTIME) / 1000;
}

struct timespec clock_timespec(int64_t time_ms) {
    return (struct timespec){.tv_sec = time_ms / 1000, .tv_nsec = time_ms % 1000 * 1000000};
}

void clock_sleep_ms(int64_t duration_ms) {
    struct timespec left = clock_timespec(duration_ms);
    while (nanosleep(&left, &left) != 0 && errno == EINTR)
        continue;
}
