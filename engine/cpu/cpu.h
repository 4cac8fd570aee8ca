// The CPU back end: the reference for the CUDA kernels, and what runs without a card. A token's bits depend on the
// tokens before it alone, not on batching, chunking or the number of threads. Private to this folder.
#pragma once

#include "common/parallel.h"
#include "engine/backend.h"
#include "engine/cpu/kernels.h"

// A token of the step.
typedef struct {
    const StepItem *item;
    int index; // within the item
} Row;

typedef struct {
    int expert;
    int place; // its row among all the choices, sorted by expert
    float weight;
} Choice;

typedef struct {
    Sampling sampling;
    TokenHistory *history; // or NULL
} Sampler;

typedef struct {
    Engine engine;
    const Model *model; // with every weight in memory
    Model *own_model;   // the same, if the back end had to make it
    const Kernels *kernels;
    Parallel *parallel;
    uint8_t *states, *blocks, *work; // mapped, so a page costs nothing before its first use
    size_t work_bytes;
    Sampler *samplers;
    float frequencies[ROTARY_SIZE / 2];

    // The step being run.
    const StepItem *items;
    int item_count, row_count;
    const Layer *layer;

    // Parts of `work`.
    Row *rows;
    int *first_rows; // of each item
    StepResult *results;
    int result_count;
    StepItem *extended_items; // the caller's, with their drafts among their tokens
    StepItem *drafting_items; // of the MTP block's passes, and of the replay
    int32_t *drafted;         // for each item, its token and its drafts
    float *final, *preceding; // h of each row, and the one before each item
    float *replay;            // for each GDN layer, the projections of the items that draft
    Choice *choices;
    Product *products;
    float *residual, *normed, *projection, *prepared, *mixed, *result;
    float *router, *gate_up, *hidden, *expert_rows, *logits;
    float *scratch; // scratch_floats for each thread
    size_t scratch_floats;
} Cpu;

static inline const float *floats_of(const Tensor *tensor) {
    return (const float *)tensor->data;
}

static inline float *cpu_scratch(const Cpu *cpu, int thread) {
    return cpu->scratch + (size_t)thread * cpu->scratch_floats;
}

static inline float *cpu_state(const Cpu *cpu, int state) {
    return (float *)(cpu->states + (size_t)state * cpu->engine.plan.state_bytes);
}

static inline int gdn_projection_width(const Shape *shape) {
    return gdn_conv_channels(shape) + shape->gdn_value_heads * (GDN_HEAD_SIZE + 2);
}

static inline int attention_projection_width(const Shape *shape) {
    return 2 * (shape->query_heads + shape->kv_heads) * HEAD_SIZE;
}

// operations.c. A product of one of the tensor's experts with `count` rows of `in`, which lie one after another.
Product product_of(const Tensor *tensor, int expert, const float *in, int count, float *out, int out_stride);
void cpu_multiply(Cpu *cpu, const Product *products, int count);
// The step's normed rows times each of the tensors, side by side in `out`. Returns the width of its rows.
int cpu_project(Cpu *cpu, const Tensor *const *tensors, int count, float *out);
void cpu_norm(const Cpu *cpu, const float *in, const Tensor *weights, float *out);
void cpu_tap(Cpu *cpu, Tap tap, float *values, int rows, int columns);

// step.c. The parts of a step work on the items and the layer that were last set.
void cpu_step(Cpu *cpu, const StepItem *items, int item_count);
void cpu_set_items(Cpu *cpu, const StepItem *items, int count);
void cpu_embed(const Cpu *cpu, size_t row, float *out);
void cpu_norm_residual(Cpu *cpu, const Tensor *weights, float *out);
void cpu_run_layer(Cpu *cpu);

// mtp.c. Returns the items with their drafts among their tokens. The second follows the trunk and its samples.
const StepItem *cpu_draft(Cpu *cpu, const StepItem *items, int item_count);
void cpu_mtp_follow(Cpu *cpu);

// The mixers go from `normed` to `mixed`, and the FFN from `normed` to `result`.
void cpu_gdn(Cpu *cpu);
void cpu_attention(Cpu *cpu);
void cpu_feed_forward(Cpu *cpu);
// Only writes the KV.
void cpu_attention_store(Cpu *cpu);
// cpu_gdn() leaves the state of an item with drafts as it was. This advances it by what was accepted, and ends the
// step.
void cpu_gdn_accept(Cpu *cpu);

// Chooses the token at `position`. `scratch` has room for twice the vocabulary.
Sample cpu_sample(const Kernels *kernels, const Vocabulary *vocabulary, Sampler *sampler, const float *logits,
                  const uint32_t *mask, int position, float *scratch);
