// Finds stop strings in text that comes in pieces, in time proportional to the text (Knuth, Morris and Pratt).
#pragma once

#include "engine/text/text.h"

typedef struct {
    struct StopString *strings;
    int count;
    Buffer held;
    size_t released; // bytes of `held` that the last call returned
    int met;         // the string that has been met, or -1
} StopFilter;

// The strings must outlive the filter. An empty one is never met.
void stop_filter_init(StopFilter *filter, const Text *strings, int count);
void stop_filter_free(StopFilter *filter);

// Returns the text that is now known to precede any stop string. It lasts until the next call.
Text stop_filter_feed(StopFilter *filter, Text text);
// Returns all that is held, and starts afresh.
Text stop_filter_flush(StopFilter *filter);
