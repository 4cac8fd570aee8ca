// The node daemon. One thread runs the scheduler and the engine; the main thread keeps time and watches it.
#pragma once

#include "common/array.h"
#include "engine/engine.h"

typedef enum { FETCH_AUTO, FETCH_ALWAYS } FetchMode;

typedef struct {
    const char *listen, *name;
    const char *cluster_key; // a path, or NULL
    StringList stores;
    int replicas;
    int64_t cache_ram; // bytes; below 0 for what suits the machine
    int cache_min;     // tokens; below 0 for about 50 ms of prefill
    FetchMode fetch;
    int64_t write_budget; // bytes a second
    bool no_state_cache;
    int draft_vocabulary; // 0 for all of it; below 0 for what suits it
    int64_t drain_grace_ms, drain_timeout_ms, step_timeout_ms;
} NodeOptions;

// Serves until it has been told to stop and has drained; call signals_hold() first. It fails only while starting.
// If the device is lost or hangs, the process exits with status 1. `kv_type` is the name of engine_options->kv_type.
bool node_run(const Model *model, const EngineOptions *engine_options, const char *kv_type, const NodeOptions *options,
              Error *error);
