// The workers that run jobs (job.h), the RAM tier's memory, and the node's link to the stores.
#pragma once

#include "node/inbox.h"

typedef struct Mover Mover;

// Takes `page_count` pages of host memory. `stores` may name none; its buffers are provided here.
Mover *mover_open(Engine *engine, int page_count, const StoreClientOptions *stores, Inbox *inbox, Error *error);
// The job comes back to the inbox when it has run.
void mover_start(Mover *mover, Job *job);
// Runs the jobs that are left first. Takes NULL.
void mover_close(Mover *mover);
