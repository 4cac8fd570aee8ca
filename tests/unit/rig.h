// An engine for tests, with short ways to run it. A failure fails the test.
#pragma once

#include "engine/engine.h"

// One that neither filters nor penalises, at temperature 0.
#define GREEDY ((Sampling){.top_p = 1, .repetition_penalty = 1})

Model *rig_model(const char *source);
Engine *rig_engine(const Model *model, EngineOptions options);
void rig_start_sampler(Engine *engine, int sampler, Sampling sampling);
void rig_round(Engine *engine, const StepItem *items, int item_count, StepResult *results);
// The same for a step without drafts.
void rig_step(Engine *engine, const StepItem *items, int item_count, Sample *samples);

// Runs one item, in as many steps as it needs. Its captures must lie in the first.
Sample rig_run(Engine *engine, StepItem item);

// The bytes of a state, or of a sequence's KV from token `first` up to `end`, for the caller to free.
void *rig_read_state(Engine *engine, int state);
void *rig_read_kv(Engine *engine, const int32_t *blocks, int first, int end);

// Tokens that every vocabulary has a use for, and the numbers from `first` up, for the caller to free.
int32_t *rig_tokens(const Model *model, int count, uint64_t seed);
int32_t *rig_blocks(int first, int count);

bool samples_are_equal(const Sample *a, const Sample *b, int top_count);

enum { REPLY_TOKENS = 160, REPLY_BLOCKS = 2 };

// A sequence that answers one message. Number i uses state i, sampler i and the blocks from REPLY_BLOCKS * i on.
typedef struct {
    int drafts, draft_vocabulary;
    int mask_period;    // if not 0, each token after the first has a mask without 1 in so many, set by the token before
    int refusal_period; // if not 0, a draft that is a multiple of it gets no mask
    uint32_t *mask;
    int vocabulary_size;
    int32_t blocks[REPLY_BLOCKS];
    int position, length;
    Sample samples[REPLY_TOKENS];
    int counts[REPLY_TOKENS], rounds, drafted; // the tokens that each round gave
} Reply;

// Reads the prompt, which gives the first sample. `reply` has its drafts set, and the rest zero.
void rig_ask(Engine *engine, const Model *model, int number, const char *message, Sampling sampling, Reply *reply);
// Decodes until each reply has exactly `length` samples. `beside`, if not NULL, also runs in every other step.
void rig_reply(Engine *engine, Reply *replies, int count, int length, const StepItem *beside);
