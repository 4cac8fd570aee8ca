#include "common/thread.h"

#include <math.h>
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "common/log.h"
#include "common/machine.h"

pthread_t thread_start(const char *name, void *(*body)(void *), void *argument) {
    pthread_t thread;
    int status = pthread_create(&thread, NULL, body, argument);
    if (status != 0) {
        log_error("cannot start the thread %s: %s", name, strerror(status));
        abort();
    }
    char short_name[16];
    snprintf(short_name, sizeof short_name, "%s", name);
    pthread_setname_np(thread, short_name);
    return thread;
}

int thread_cpu_count(void) {
    cpu_set_t allowed;
    int count = sched_getaffinity(0, sizeof allowed, &allowed) == 0 ? CPU_COUNT(&allowed) : 1;
    return (int)fmin(count, ceil(machine_cpu_quota()));
}
