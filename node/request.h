// One request, from its arrival to its Finish. It is made on the thread that received it; from then on it is the
// scheduler's.
#pragma once

#include "node/constraint.h"
#include "node/drafting.h"
#include "node/job.h"
#include "proto/node.pb-c.h"

enum { MAX_STOP_IDS = 256, MAX_TENANT_BYTES = 256, MAX_SALT_BYTES = 4096 };

typedef enum {
    PHASE_WAITING,   // for a slot, for memory, for the stores' answer, or for another request to read a shared prefix
    PHASE_RESTORING, // has its memory; its checkpoint is on the way
    PHASE_RUNNING,
    PHASE_LEAVING, // handed over, once its checkpoint is written
} Phase;

typedef enum {
    OUTCOME_NONE,
    OUTCOME_STOP = NODE__FINISH__REASON__STOP,
    OUTCOME_LENGTH = NODE__FINISH__REASON__LENGTH,
    OUTCOME_CANCELLED = NODE__FINISH__REASON__CANCELLED,
    OUTCOME_FAILED = NODE__FINISH__REASON__FAILED,
    OUTCOME_HANDED_OVER = NODE__FINISH__REASON__HANDED_OVER,
} Outcome;

typedef struct {
    Node__Miss__Reason reason; // 0 for none
    int message;               // HISTORY_CHANGED: where, or -1
} Miss;

// A checkpoint to take on the way through the prompt.
typedef struct {
    int position;
    CheckpointKind kind;
    int state; // these two are set for the step that captures it
    Block *tail;
} Stop;

typedef struct Request {
    uint64_t epoch, id;
    Sequence sequence; // the prompt, then the reply
    int prompt_count;
    int token_limit; // of the sequence
    Sampling sampling;
    TokenValue *biases;
    int bias_count;
    int32_t *stop_tokens;
    int stop_token_count;
    bool wants_logprobs;
    Constraint *constraint;         // or NULL
    int system_end, anchor, header; // positions, or 0: the SYSTEM, QUERY and REPLY marks
    uint64_t *message_keys;         // the short key at each of the origin's message ends

    Phase phase;
    Outcome outcome;
    bool is_yielding; // to be set aside

    // Finding where to start.
    Job *find;
    int findings_tried;
    Job *fetch;
    double deadline; // for the stores
    bool is_impatient;
    struct Request *leader; // will soon take a checkpoint that this one can use
    Checkpoint *checkpoint; // pinned: where it starts, until its first step is over; or what it leaves behind
    int stored;             // the position of a checkpoint that the stores have
    int turns;

    // Running.
    int sampler, state;
    int position; // tokens consumed
    Block **blocks;
    int32_t *block_table; // their indexes in VRAM
    int block_count;
    Stop stops[MAX_CAPTURES]; // those ahead, rising
    int stop_count;
    int last_checkpoint;
    bool can_checkpoint; // it has run since it got its memory, and its state is of its tokens
    bool is_decoding;    // its sampler is started
    int step_tokens;     // in the step in flight
    Stop captures[MAX_CAPTURES];
    int capture_count;
    const Sample *samples; // not reported yet
    int sample_count;
    DraftHistory drafts;

    // For the report.
    int cached_tokens;
    Node__Tier tier;
    Miss miss;
    double arrived_at, admitted_at, started_at, first_token_at; // 0 until then
} Request;

typedef struct {
    KeyModel model;
    int vocabulary_size, context;
    const struct Lexicon *lexicon;
} RequestLimits;

// Checks every field, and hashes the prompt.
Request *request_create(const Node__Generate *message, const RequestLimits *limits, double now, Error *error);
// It must hold nothing of the cache's.
void request_destroy(Request *request);
