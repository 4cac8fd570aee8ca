// The buffers that a step works in, sized for the largest step of the plan.
#pragma once

#include "engine/cuda/arena.h"
#include "engine/cuda/batch.h"

typedef struct {
    uint8_t *batch;
    uint32_t *masks;
    float *residual, *rotations;
    Half *normed, *mixed;
    Partials projection, added, router, logits; // each with one split
    int split_rows;                             // what `added` and `router` hold, in all splits together
    unsigned *readers;                          // [GDN layer][slot][query and key heads]
    Half *convolved, *queries;
    ChunkFactors *factors;
    Half *gdn_outputs;
    float *partials, *partial_sums;
    uint8_t *unpacked_kv; // one layer of the prompts', as f16
    int unpacked_blocks;  // 0 where that is not needed
    Routing routing;      // only its buffers
    Half *shared_hidden, *expert_hidden, *expert_outputs;
    int32_t *drawn;
    Half *joined;
    int kept_rows; // of each GDN layer in the next two
    StateChange *changes;
    float *conv_inputs;
    Slice *slices;
    TokenHistory *histories;
} Workspace;

// The memory must start as zeros.
Workspace workspace_take(Arena *arena, const Shape *shape, const EnginePlan *plan, const BatchCounts *limits,
                         const Queue *queue);
