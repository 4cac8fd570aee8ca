// The real scheduler, cache and writer on a card that computes nothing: steps and transfers only take the time that
// they take for the 35B on an H100.
#pragma once

#include "node/scheduler.h"
#include "tests/simulation/paper_store.h"
#include "tests/simulation/workload.h"

typedef struct {
    int64_t memory;       // on the card, for states and KV
    int64_t cache_ram;    // these three are as `baton node` takes them
    int64_t write_budget; // bytes a second
    int cache_min;
    double gigabits; // a second, between a node and the stores
} PaperNodeOptions;

// The 35B, with token ids enough for a workload.
typedef struct {
    Model model;
    EnginePlan plan;
} PaperModel;

typedef struct {
    uint64_t requests, prompt_tokens;
    uint64_t cached_tokens[NODE__TIER__STORE + 1]; // by tier
    double busy_seconds, first_token_seconds;
} PaperNodeCounts;

typedef struct {
    Job *job;
    double due;
} TimedJob;

// The owner may read the first part.
typedef struct {
    Engine engine;
    Scheduler scheduler;
    Candidate candidate;
    PaperNodeCounts counts;

    PaperStore *store; // or NULL
    double network_rate, now;
    bool is_hurried;
    ARRAY(TimedJob) jobs;
    double lane_free_at[JOB_KIND_COUNT];
} PaperNode;

bool paper_model_init(PaperModel *model, int vocabulary_size, int64_t memory, Error *error);

// The model and the store must outlive it, and it may not move.
void paper_node_init(PaperNode *node, const PaperModel *model, const PaperNodeOptions *options, PaperStore *store);
// It must be idle.
void paper_node_free(PaperNode *node);

// Fails as a node does, when the prompt is too long.
bool paper_node_send(PaperNode *node, const Turn *turn, double now, Error *error);
// Goes on to `until`, and to the end of the step that it is in then. Returns whether it has more to do.
bool paper_node_run(PaperNode *node, double until);
