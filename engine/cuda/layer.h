// One pass of a step's rows through layers: the trunk's, or the MTP block's.
#pragma once

#include "engine/cuda/forward.h"
#include "engine/cuda/probe.h"

typedef struct {
    const Engine *engine;
    const Shape *shape;
    const Device *device;
    const Queue *queue;
    const Workspace *space;
    BatchCounts counts;
    BatchTables tables;   // `trunk` has the rows of this pass
    bool few;             // see FEW_TOKENS
    int layer;            // for the probe; -1 hides the pass from it
    NormJob pending;      // the residual, and what is still to be added to it
    const uint8_t *ahead; // how far the trunk's weights have been fetched into L2
} Pass;

Pass pass_start(const Engine *engine, const Device *device, const BatchCounts *counts, const BatchTables *tables);
void pass_layer(Pass *pass, const Layer *layer, const DeviceLayer *weights);
// Of an attention layer whose first input matrix is q: only what fills its KV.
void pass_store_kv(Pass *pass, const Layer *layer, const DeviceLayer *weights);
// Brings the residual up to date.
void pass_settle(Pass *pass, Tap which);
void pass_tap(const Pass *pass, Tap which, Tapped values);
GdnJob pass_gdn_job(const Pass *pass, const DeviceLayer *weights, int index);

static inline Partials unsplit(void *values, int stride) {
    return (Partials){values, stride, 1, 0};
}
