// Starting threads, and counting the processors for them.
#pragma once

#include <pthread.h>

// Aborts if the system has no thread left to give. `name` is cut to 15 bytes. The caller joins the thread.
pthread_t thread_start(const char *name, void *(*body)(void *), void *argument);
// The processors that this process may run on, or fewer under a quota of processor time.
int thread_cpu_count(void);
