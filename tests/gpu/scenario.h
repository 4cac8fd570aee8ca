// A scenario is a few steps over sequences that start at given depths. A cast is one made concrete for a model: it can
// be loaded into any engine and stepped there, always with the same tokens and the same bytes to start from.
#pragma once

#include "engine/engine.h"

enum { MAX_PARTS = 6, MAX_SEQUENCES = 80, STEP_COUNT = 3, SNAPSHOTS = MAX_CAPTURES };

typedef struct {
    int depth, tokens;          // of the first step; each later step has one token
    int captures[MAX_CAPTURES]; // in the first step
    bool is_silent;             // does not sample in the first step
    bool is_poisoned;           // starts from a state of NaNs
} Part;

// What a scenario is run for, beyond the main models.
enum { FOR_QUICK = 1, FOR_KV = 2, FOR_WEIGHTS = 4 };

typedef struct {
    const char *name;
    int uses;
    int decodes; // one-token sequences at mixed depths, which come before the parts
    Part parts[MAX_PARTS];
    int steps;
    bool moves; // when running free, the middle step is on the other back end
} Scenario;

// Real states and KV, of which the sequences' pasts are made.
typedef struct {
    void *states[SNAPSHOTS];
    uint8_t *kv;
    int length, kv_heads;
} Stock;

typedef struct {
    Part part;
    int32_t *tokens;
    int first_block, block_count;
    int first_capture; // among the states
} Sequence;

typedef struct {
    const Scenario *scenario;
    Sequence sequences[MAX_SEQUENCES];
    int count, state_count, block_count, step_tokens;
    int32_t *blocks[2]; // two shuffles
} Cast;

// An engine, and which of two ways the cast's states, blocks and samplers are numbered in it.
typedef struct {
    Engine *engine;
    int numbering;
} Stage;

// Everything that an item of a step leaves behind. The KV is from the start of the first block that it writes.
typedef struct {
    Sample sample;
    float *state, *captures[MAX_CAPTURES];
    uint8_t *kv;
    int kv_tokens;
} Result;

Stock stock_make(Engine *engine, const Model *model);
void stock_free(Stock *stock);

Cast cast_make(const Scenario *scenario, const Model *model);
void cast_free(Cast *cast);

// What the sequences have no right to read is filled with NaNs.
void cast_load(const Cast *cast, const Stock *stock, Stage stage);
StepItem cast_item(const Cast *cast, int step, int index, int numbering);
Sampling cast_sampling(int sequence);
// Fills a result for each sequence.
void cast_step(const Cast *cast, int step, Stage stage, Result *results);
// Puts the states and KV that a step left elsewhere into this engine.
void cast_restore(const Cast *cast, int step, Stage stage, const Result *results);
void results_free(Result *results, int count);
