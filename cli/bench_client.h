// Sends streamed completions to an OpenAI endpoint, all at once from one thread, and notes when their tokens arrive.
#pragma once

#include "common/array.h"
#include "common/buffer.h"
#include "common/error.h"

#include <stdint.h>

typedef struct {
    double seconds; // since the requests were sent
    int tokens;     // so far
} Arrival;

typedef struct {
    Buffer body; // the request, which the caller writes
    ARRAY(Arrival) arrivals;
    double end_seconds;
    int completion_tokens, cached_tokens; // as the server reports them, else -1
    char tier[16];
} Completion;

// `url` is the server's, with or without "/v1".
bool completions_run(const char *url, const char *api_key, Completion *completions, int count, Error *error);
void completion_free(Completion *completion);
