// A model's weights in VRAM. Those that every token reads lie in one run, in the order of their use, and the head
// comes after the trunk's; so what follows any of them is what to fetch ahead.
#pragma once

#include "engine/cuda/arena.h"
#include "engine/cuda/kernels.h"

// Tensors that read the same input, and whose outputs lie side by side. Neighbours of one format are one matrix.
typedef struct {
    Matrix matrices[MAX_SOURCES];
    int count;
} Projection;

typedef struct {
    Matrix up; // gate and up, in alternate rows
    Matrix down;
    float *reach; // [expert][gate, up]
} DeviceFeedForward;

typedef struct {
    float *mixer_norm, *ffn_norm;
    Projection mixer_input, router;
    Matrix mixer_output;
    float *conv, *a, *dt_bias, *gdn_norm;
    float *q_norm, *k_norm;
    DeviceFeedForward shared, experts;
} DeviceLayer;

typedef struct {
    DeviceLayer *layers;
    Tensor embedding; // in the file's layout
    float *output_norm;
    Matrix output;
    uint32_t *usable; // a bit for each token that may be sampled
    struct {
        DeviceLayer layer; // the first matrix of its mixer_input is q alone
        Matrix projection;
        float *embedding_norm, *hidden_norm, *output_norm;
        uint32_t *usable; // no control tokens: as drafts they would never be accepted
    } mtp;
} Weights;

size_t weights_bytes(const Model *model, bool with_mtp);
// Takes weights_bytes() from the arena, and for a while as much more of the card as the largest matrix has.
bool weights_load(Weights *weights, const Model *model, bool with_mtp, Arena *arena, const Queue *queue, Error *error);
// After a failed load too.
void weights_free(Weights *weights);
