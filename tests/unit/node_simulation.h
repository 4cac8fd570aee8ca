// The real scheduler on the toy engine, with a made-up clock, workers and store. Every reply is checked against the
// tokens that it must have, and the pools are audited after every round.
#pragma once

#include "node/scheduler.h"
#include "tests/unit/toy_engine.h"

enum { SIMULATED_TOKENS_PER_SECOND = 50000 };

typedef ARRAY(int32_t) Tokens;

// What a router would send, and what comes back.
typedef struct {
    Tokens tokens;                  // the prompt; the reply is appended
    int system_end, anchor, header; // marks, or 0
    int conversation;               // 0 for a raw prompt
    const char *tenant;
    int max_tokens;
    int32_t stop_token; // or 0

    uint64_t id;
    int prompt_count;
    Outcome outcome;
    int cached_tokens;
    Node__Tier tier;
    Miss miss;
    double sent_at, first_token_at, last_token_at, longest_gap;
} Call;

typedef struct {
    Key key;
    int position;
    uint8_t *bytes; // the state, then the KV
    Digest *digests;
    bool is_corrupt;
} Stored;

typedef struct {
    ARRAY(Stored) checkpoints;
    double seconds; // that a call takes, on average
    int failure_percent;
} SimulatedStore;

typedef struct {
    Job *job;
    double due;
} PendingJob;

typedef struct {
    Engine *engine;
    Scheduler scheduler;
    SimulatedStore *store; // or NULL
    uint8_t *pages;
    ARRAY(PendingJob) jobs;
    ARRAY(Call *) calls; // by id
    int open_calls;
    double now;
    double draft_cost; // in plain steps
    uint64_t random;
    bool is_hurried;
} Simulation;

// Zeros in `plan` get roomy defaults.
Simulation *simulation_create(EnginePlan plan, SchedulerOptions options, SimulatedStore *store, uint64_t seed);
// Checks that nothing has leaked.
void simulation_destroy(Simulation *simulation);
void simulated_store_free(SimulatedStore *store);

// A call that has been sent before goes on from the tokens that it has, as after a failover.
void simulation_send(Simulation *simulation, Call *call);
void simulation_round(Simulation *simulation);
// Until every call has ended and every job has run. Fails if that takes a simulated hour.
void simulation_finish(Simulation *simulation);

// Sends the call, and finishes.
void simulation_run(Simulation *simulation, Call *call);

// Appends tokens that depend on the seed alone.
void call_append(Call *call, int count, uint64_t seed);
// A system turn, the same for all of that length, and a first message. The header ends 2 tokens before the prompt.
Call call_opening(int conversation, int system_tokens, int message_tokens);
// Makes the next turn of it, with the last reply re-rendered from the header on.
void call_next_turn(Call *call, int message_tokens);

// In node_audit.c: recounts every reference, and checks that each state, block and page has exactly one owner.
void audit_scheduler(const Scheduler *scheduler);
