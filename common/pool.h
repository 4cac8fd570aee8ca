// Worker threads that run queued jobs, started in the order given. Any thread may submit, a job too. The queue has
// no bound of its own: the owner limits what it submits. For splitting one computation, see parallel.h.
#pragma once

typedef struct Pool Pool;
typedef void PoolJob(void *argument);

// `name` labels the threads in top and in debuggers.
Pool *pool_create(const char *name, int thread_count);
void pool_submit(Pool *pool, PoolJob *job, void *argument);
// Returns once no job is queued or running. Not from a job.
void pool_wait(Pool *pool);
// Runs what is queued first. Takes NULL.
void pool_destroy(Pool *pool);
