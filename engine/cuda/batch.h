// Turns a step's items into the tables that the kernels read, packed for one copy to the card.
#pragma once

#include "engine/cuda/kernels.h"
#include "engine/engine.h"

typedef struct {
    Sampling sampling;
    bool has_history;
} SamplerSettings;

// The one-token items at a step's start are its decodes; all later items are prompts. Before the trunk runs, the MTP
// block makes a pass over the decodes for each draft, with a row and a draw for each.
typedef struct {
    int rows, decodes, prompts, chunks, tips, draws;
    int masks, draft_masks; // the items' own come first, and then those that follow their drafts
    int decode_work, prefill_work;
    int partials;
    int merged_rows;                   // the first rows, among which are all with attention in pieces
    int table_entries, decode_entries; // the decodes' come first
    int passes, pass_work;
    int draft_vocabulary;
} BatchCounts;

typedef struct {
    Row *rows;
    Draw *draws;
    AttentionWork *decode_work;
} PassTables;

// When every item decodes and samples with as many drafts, their number and that one decide the addresses, so one
// graph serves all such steps.
typedef struct {
    PassTables trunk, passes[MAX_DRAFTS];
    int32_t *tokens;
    int *drawn_rows;
    Tip *tips;
    AttentionWork *prefill_work;
    Prompt *prompts;
    Chunk *chunks;
    int32_t *tables, *filled; // the tokens in each of the prompts' blocks
    size_t bytes;
} BatchTables;

typedef struct {
    const Shape *shape;
    int multiprocessors;
    const SamplerSettings *samplers;
} BatchContext;

static inline int batch_mask_words(const BatchContext *context) {
    return (context->shape->vocabulary_size + 31) / 32;
}

// The most that a step within the plan needs.
BatchCounts batch_limits(const BatchContext *context, const EnginePlan *plan);
BatchTables batch_tables(const BatchCounts *counts, uint8_t *base);
// Fills the tables at `base`, and the items' own masks.
BatchCounts batch_build(const BatchContext *context, const StepItem *items, int item_count, uint8_t *base,
                        uint32_t *masks);
// Fills the other masks, once the tables' tokens include the drafts.
void batch_mask_drafts(const BatchContext *context, const StepItem *items, const BatchCounts *counts,
                       const BatchTables *tables, uint32_t *masks);
