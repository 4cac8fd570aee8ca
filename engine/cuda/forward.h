// The order of a step's kernels.
#pragma once

#include "engine/backend.h"
#include "engine/cuda/weights.h"
#include "engine/cuda/workspace.h"

// All that is on the card.
typedef struct {
    Queue queue;
    Weights weights;
    Workspace space;
    float *states;
    uint8_t *kv;
    Sample *samples; // one for each draw, in mapped host memory
    int *accepted;   // one for each decode with drafts, likewise
} Device;

// The MTP block drafts; the trunk runs all rows, up to their logits; tokens are drawn, and drafts accepted.
enum { STAGE_DRAFTS = 1, STAGE_TRUNK = 2, STAGE_DRAWS = 4, ALL_STAGES = 7 };

// Both launch a part of the step whose tables are in the workspace, and only queue work unless the engine has a probe.
// The stages, in their order, give the step's results.
void forward(const Engine *engine, const Device *device, const BatchCounts *counts, int stages);
// Accepted drafts are committed to the states, and the MTP block's KV and h catch up with the trunk.
void forward_finish(const Engine *engine, const Device *device, const BatchCounts *counts);
