// Shares a pool's threads between owners, who take turns: however many jobs one has queued, another's next job waits
// for at most one of them to start. Any thread may submit.
#pragma once

#include "common/pool.h"

typedef struct Turns Turns;

Turns *turns_create(Pool *pool);
// Once the pool has run all the jobs.
void turns_destroy(Turns *turns);

// One owner's jobs start in the order given.
void turns_submit(Turns *turns, const void *owner, PoolJob *job, void *argument);
