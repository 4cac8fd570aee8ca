// Shows a buffer on the card to the engine's probe as plain floats, and puts back what the probe leaves.
#pragma once

#include "engine/backend.h"
#include "engine/cuda/kernels.h"

typedef struct {
    Partials buffer;
    int rows, columns;
    bool halves;
    const float *reach;     // for hidden vectors, which are scaled
    const Partials *router; // for those of experts: the logits that chose them
} Tapped;

void probe_tap(const Engine *engine, const Queue *queue, int layer, Tap tap, const Tapped *tapped);
