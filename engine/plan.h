// Divides a device's memory between states and KV.
#pragma once

#include "engine/backend.h"

// A small model has no use for all of a large card, hence the last two.
enum { MAX_SLOTS = 1024, MAX_STATES = 4096, MAX_BLOCKS = 1 << 15 };

// engine_plan_for() with the back end given.
bool plan_memory(const Backend *backend, const Model *model, const EngineOptions *options, EnginePlan *plan,
                 Error *error);

static inline int blocks_for(int tokens) {
    return tokens / BLOCK_TOKENS + (tokens % BLOCK_TOKENS != 0);
}
