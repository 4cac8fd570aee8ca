// Explains misses. It remembers, for the conversations seen lately, what their last prompt was, in a few bytes for
// each message; the stores keep a like record for those whose checkpoints they were given.
#pragma once

#include "node/request.h"

typedef struct History History;

History *history_create(void);
void history_destroy(History *history);

// Says why a request that starts at `cached_tokens` recomputes tokens that were seen before, if it does, and
// remembers its prompt.
Miss history_explain(History *history, Request *request);

// The words for a reply.
void miss_format(Miss miss, char *text, size_t size);
