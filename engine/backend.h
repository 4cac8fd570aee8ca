// What a back end gives engine.c, which checks the arguments and holds what both have in common.
#pragma once

#include "engine/engine.h"

// What a back end needs before any state or KV, and what it would choose.
typedef struct {
    size_t memory; // what it may use when the options name no size
    size_t weight_bytes, scratch_bytes;
} BackendNeeds;

typedef struct {
    int default_slots, default_step_tokens;
    // `plan` has its KV type, context, slots, step_tokens, drafts, state_bytes and token_bytes.
    bool (*needs)(const Model *model, const EngineOptions *options, const EnginePlan *plan, BackendNeeds *needs,
                  Error *error);
    // Returns the back end's own struct, which starts with an Engine. Sets only device_name in it.
    Engine *(*open)(const Model *model, const EngineOptions *options, const EnginePlan *plan, Error *error);
    void (*close)(Engine *engine);
    // `history` has an entry for each token of the vocabulary, or is NULL when there is no bias and no penalty.
    void (*start_sampler)(Engine *engine, int sampler, const Sampling *sampling, const TokenHistory *history);
    void (*submit)(Engine *engine, const StepItem *items, int item_count);
    bool (*collect)(Engine *engine, StepResult *results, Error *error);
    void (*copy)(Engine *engine, Region from, int to_index);
    bool (*read)(Engine *engine, Region region, void *bytes, Error *error);
    bool (*write)(Engine *engine, Region region, const void *bytes, Error *error);
    void *(*host_alloc)(size_t size, Error *error);
    void (*host_free)(void *bytes);
} Backend;

struct Engine {
    const Backend *backend;
    const Model *model;
    EnginePlan plan;
    char device_name[256];
    Probe *probe;
    void *probe_context;
};

extern const Backend cpu_backend;

// Only in a build with BATON_CUDA defined.
extern const Backend cuda_backend;
int cuda_device_count(void);
