// Workers that each have a buffer, shared in turns by all who have pieces to move.
#pragma once

#include "common/error.h"

#include <stddef.h>

typedef struct Crew Crew;
typedef bool CrewWork(void *context, int index, void *buffer, Error *error);

// `buffers` has buffer_bytes for each worker, or is NULL for work that needs none.
Crew *crew_create(const char *name, int worker_count, void *buffers, size_t buffer_bytes);
// Takes NULL.
void crew_destroy(Crew *crew);

// Runs `work` for each index below `count`, until one fails, and returns when none is running. Any thread.
bool crew_run(Crew *crew, int count, CrewWork *work, void *context, Error *error);
