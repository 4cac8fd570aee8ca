// Continuous batching: decides what runs in each step, and what each request holds. It has no thread, socket or clock
// of its own, so a simulation runs it as the node does. Its owner goes round:
//
//     scheduler_submit()    builds a step from the running requests, and hands it to the engine
//     scheduler_settle()    everything else, while the device works: reports, admissions, evictions, writes
//     scheduler_collect()   waits for the step, and appends the tokens
//
// The device is idle from the end of a collect to the next submit, so those two do only a constant amount of work for
// each decoding request. Settling may also come between them, and must at least once for each step.
#pragma once

#include "node/history.h"
#include "node/writer.h"

// Gets a request's new tokens (`samples` of it), or its end, after which the request is destroyed.
typedef void Reporter(void *context, const Request *request, bool is_end, double now);

typedef struct {
    bool is_caching;
    bool always_fetches; // even when recomputing looks faster
    int page_count;      // of RAM
    WriterOptions writer;
    Costs costs;
    Drafting drafting;
    Reporter *report;
    void *report_context;
} SchedulerOptions;

typedef struct {
    uint64_t steps, prefill_tokens, generated_tokens, drafted_tokens, accepted_tokens, set_aside;
    uint64_t fetched_bytes, written_bytes, checkpoints_written, writes_failed;
} SchedulerCounts;

typedef ARRAY(Request *) Requests;

typedef struct {
    SchedulerOptions options;
    Engine *engine;
    const EnginePlan *plan;
    Cache cache; // the owner starts what appears in cache.jobs
    Costs costs;
    Drafting drafting;
    Writer writer;
    History *history;
    FreeList samplers;
    Requests active; // those that have a slot, oldest first
    Requests queue;  // the rest, likewise

    // The step in flight, or the last one.
    StepItem *items;
    Request **item_requests;
    StepResult *results;
    DraftChoice *draft_choices;
    int item_count;
    int prompt_tokens, draft_length;
    double prompt_work, submitted_at;

    bool is_draining;
    double hand_over_at, give_up_at;
    SchedulerCounts counts;
} Scheduler;

void scheduler_init(Scheduler *scheduler, Engine *engine, const SchedulerOptions *options, double now);
// No step or job may be running. Requests that are left are dropped, unreported.
void scheduler_free(Scheduler *scheduler);

void scheduler_add(Scheduler *scheduler, Request *request);
// One request of an epoch, or all of them when `id` is NULL.
void scheduler_cancel(Scheduler *scheduler, uint64_t epoch, const uint64_t *id, double now);
void scheduler_finish_job(Scheduler *scheduler, Job *job, double now);
void scheduler_forget(Scheduler *scheduler, const Node__Forget *filter, double now);
// Requests that have not begun are handed over at once, and the others from `hand_over_at`, each once its checkpoint
// is stored or `give_up_at` has come.
void scheduler_drain(Scheduler *scheduler, double hand_over_at, double give_up_at);
bool scheduler_is_drained(const Scheduler *scheduler);

// False when nothing can run. If that is so straight after a settle, only a job, a request or time can change it.
bool scheduler_submit(Scheduler *scheduler, double now);
void scheduler_settle(Scheduler *scheduler, double now);
// Call with scheduler->results filled by engine_collect().
void scheduler_collect(Scheduler *scheduler, double now);
