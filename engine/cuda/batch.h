// Turns a step's items into the tables that the kernels read, packed for one copy to the card.
#pragma once

#include "engine/cuda/kernels.h"
#include "engine/engine.h"

enum { MAX_PARTIALS = 4096 }; // pieces of attention in one step

typedef struct {
    Sampling sampling;
    bool has_history;
} SamplerSettings;

// The one-token items at a step's start are its decodes; all later items are prompts.
typedef struct {
    int rows, decodes, prompts, chunks, draws, masks;
    int decode_work, prefill_work;
    int merged_rows; // the first rows, among which are all with attention in pieces
    int table_entries;
} BatchCounts;

// When every item decodes and samples, only the number of rows decides the addresses, so one graph serves them all.
typedef struct {
    Row *rows;
    Draw *draws;
    int *drawn_rows;
    AttentionWork *decode_work, *prefill_work;
    Prompt *prompts;
    Chunk *chunks;
    int32_t *tables;
    size_t bytes;
} BatchTables;

typedef struct {
    const Shape *shape;
    int multiprocessors;
    const SamplerSettings *samplers;
} BatchContext;

// The most that a step within the plan needs.
BatchCounts batch_limits(const BatchContext *context, const EnginePlan *plan);
BatchTables batch_tables(const BatchCounts *counts, uint8_t *base);
// Fills the tables at `base`.
BatchCounts batch_build(const BatchContext *context, const StepItem *items, int item_count, uint8_t *base);
