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

// Launches the step whose tables are in the workspace. It only queues work, unless the engine has a probe.
void forward(const Engine *engine, const Device *device, const BatchCounts *counts);
