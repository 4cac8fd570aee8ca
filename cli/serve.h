// A whole cluster on this machine, for `baton serve` and `baton chat`.
#pragma once

#include "cli/supervisor.h"
#include "common/options.h"

typedef struct {
    const char *cache_directory;
    int node_count;
} ServeSettings;

extern const Option serve_options[];

// Starts a store, the nodes and a router, and returns once they serve or were told to stop. `passed` holds the daemons'
// options as "--NAME=VALUE". *url becomes the router's; the caller frees it, also after a failure.
Supervisor *serve_start(const ServeSettings *settings, const StringList *passed, char **url, Error *error);
// What `passed` gives for one of the daemons' options, else its preset, else NULL.
const char *serve_passed_value(const StringList *passed, const char *name);
