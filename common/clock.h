// Time. The first three never go back, and have an arbitrary origin.
#pragma once

#include <stdint.h>
#include <time.h>

int64_t clock_now_us(void);
int64_t clock_now_ms(void);
double clock_seconds(void);

// Milliseconds since 1970, for what is stored or shown.
int64_t clock_wall_ms(void);
void clock_sleep_ms(int64_t duration_ms);
// A duration, or a time of clock_now_ms(), in the form that pthread_cond_clockwait(CLOCK_MONOTONIC) takes.
struct timespec clock_timespec(int64_t time_ms);
