// The Gated DeltaNet mixer, token by token as its definition has it.
#include "engine/cpu/cpu.h"

enum { MATRIX_FLOATS = GDN_HEAD_SIZE * GDN_HEAD_SIZE, HISTORY = CONV_WIDTH - 1 };

static float *conv_state(const Cpu *cpu, int state) {
    return cpu_state(cpu, state) + state_conv_offset(&cpu->model->shape, cpu->layer->mixer_index);
}

static float *head_matrix(const Cpu *cpu, int state, size_t head) {
    return cpu_state(cpu, state) + state_matrix_offset(&cpu->model->shape, cpu->layer->mixer_index) +
           head * MATRIX_FLOATS;
}

// The convolution's input for an item's token number `index`, which is negative for the tokens of earlier steps.
static const float *raw_input(const Cpu *cpu, const StepItem *item, int index) {
    const Shape *shape = &cpu->model->shape;
    if (index < 0)
        return conv_state(cpu, item->state) + (size_t)(HISTORY + index) * (size_t)gdn_conv_channels(shape);
    return cpu->projection + (size_t)(cpu->first_rows[item - cpu->items] + index) * (size_t)gdn_projection_width(shape);
}

// Leaves q, k and v in `prepared`.
static void convolve_task(void *context, size_t row, int thread) {
    (void)thread;
    const Cpu *cpu = context;
    const Shape *shape = &cpu->model->shape;
    size_t channels = (size_t)gdn_conv_channels(shape), keys = (size_t)shape->gdn_key_heads * GDN_HEAD_SIZE;
    for (size_t at = 0; at < channels; at += GDN_HEAD_SIZE) {
        const float *inputs[CONV_WIDTH];
        for (int tap = 0; tap < CONV_WIDTH; tap++)
            inputs[tap] = raw_input(cpu, cpu->rows[row].item, cpu->rows[row].index - HISTORY + tap) + at;
        float *head = cpu->prepared + row * channels + at;
        cpu->kernels->convolve(floats_of(&cpu->layer->gdn.conv) + at * CONV_WIDTH, inputs, head);
        if (at >= 2 * keys)
            continue;
        float squares = cpu->kernels->sum_of_squares(head, GDN_HEAD_SIZE) + 1e-6f;
        float scale = 1 / sqrtf(at < keys ? squares * GDN_HEAD_SIZE : squares);
        for (int i = 0; i < GDN_HEAD_SIZE; i++)
            head[i] *= scale;
    }
}

static void advance(const Cpu *cpu, size_t row, size_t head, float *matrix) {
    const Shape *shape = &cpu->model->shape;
    const Layer *layer = cpu->layer;
    size_t channels = (size_t)gdn_conv_channels(shape), heads = (size_t)shape->gdn_value_heads;
    size_t key_heads = (size_t)shape->gdn_key_heads;
    const float *prepared = cpu->prepared + row * channels;
    const float *q = prepared + head % key_heads * GDN_HEAD_SIZE, *k = q + key_heads * GDN_HEAD_SIZE;
    const float *v = prepared + (2 * key_heads + head) * GDN_HEAD_SIZE;
    const float *gates = cpu->projection + row * (size_t)gdn_projection_width(shape) + channels;
    const float *alphas = gates + heads * GDN_HEAD_SIZE, *betas = alphas + heads;

    float step = alphas[head] + floats_of(&layer->gdn.dt_bias)[head];
    float decay = expf(floats_of(&layer->gdn.a)[head] * (step > 20 ? step : log1pf(expf(step))));
    float *out = cpu->mixed + (row * heads + head) * GDN_HEAD_SIZE;
    cpu->kernels->delta(matrix, q, k, v, decay, 1 / (1 + expf(-betas[head])), out);
    cpu_norm(cpu, out, &layer->gdn.norm, out);
    cpu->kernels->silu_gate(gates + head * GDN_HEAD_SIZE, out, out, GDN_HEAD_SIZE);
}

static void recur_task(void *context, size_t task, int thread) {
    const Cpu *cpu = context;
    size_t heads = (size_t)cpu->model->shape.gdn_value_heads, head = task % heads;
    const StepItem *item = &cpu->items[task / heads];
    float *matrix = head_matrix(cpu, item->state, head);
    if (item->draft_count > 0)
        matrix = memcpy(cpu_scratch(cpu, thread), matrix, MATRIX_FLOATS * sizeof(float));
    if (item->position == 0)
        memset(matrix, 0, MATRIX_FLOATS * sizeof(float));
    for (int index = 0, capture = 0; index < item->token_count; index++) {
        advance(cpu, (size_t)cpu->first_rows[task / heads] + (size_t)index, head, matrix);
        if (capture < item->capture_count && item->captures[capture].tokens == index + 1)
            memcpy(head_matrix(cpu, item->captures[capture++].state, head), matrix, MATRIX_FLOATS * sizeof(float));
    }
}

// Going oldest first, no input is overwritten before it is read, even when `state` is the item's own.
static void save_inputs(const Cpu *cpu, const StepItem *item, int tokens, int state) {
    size_t channels = (size_t)gdn_conv_channels(&cpu->model->shape);
    for (int age = 0; age < HISTORY; age++)
        memcpy(conv_state(cpu, state) + (size_t)age * channels, raw_input(cpu, item, tokens - HISTORY + age),
               channels * sizeof(float));
}

static void mix(Cpu *cpu) {
    const Shape *shape = &cpu->model->shape;
    const StepItem *end = cpu->items + cpu->item_count;
    for (const StepItem *item = cpu->items; item < end; item++)
        if (item->position == 0)
            memset(conv_state(cpu, item->state), 0, HISTORY * (size_t)gdn_conv_channels(shape) * sizeof(float));
    parallel_for(cpu->parallel, (size_t)cpu->row_count, convolve_task, cpu);
    parallel_for(cpu->parallel, (size_t)cpu->item_count * (size_t)shape->gdn_value_heads, recur_task, cpu);
    for (const StepItem *item = cpu->items; item < end; item++) {
        for (int i = 0; i < item->capture_count; i++)
            save_inputs(cpu, item, item->captures[i].tokens, item->captures[i].state);
        if (item->draft_count == 0)
            save_inputs(cpu, item, item->token_count, item->state);
    }
}

// Moves the projections of the items with drafts to the layer's log, or those of the replayed items back.
static void move_log(const Cpu *cpu, bool is_replay) {
    size_t width = (size_t)gdn_projection_width(&cpu->model->shape), entry = (MAX_DRAFTS + 1) * width;
    float *log = cpu->replay + (size_t)cpu->layer->mixer_index * (size_t)cpu->engine.plan.slots * entry;
    for (int i = 0; i < cpu->item_count; i++) {
        if (!is_replay && cpu->items[i].draft_count == 0)
            continue;
        float *rows = cpu->projection + (size_t)cpu->first_rows[i] * width;
        memcpy(is_replay ? rows : log, is_replay ? log : rows,
               (size_t)cpu->items[i].token_count * width * sizeof(float));
        log += entry;
    }
}

void cpu_gdn(Cpu *cpu) {
    const Layer *layer = cpu->layer;
    const Tensor *tensors[] = {&layer->gdn.qkv, &layer->gdn.gate, &layer->gdn.alpha, &layer->gdn.beta};
    int width = cpu_project(cpu, tensors, 4, cpu->projection);
    cpu_tap(cpu, TAP_PROJECTION, cpu->projection, cpu->row_count, width);
    move_log(cpu, false);
    mix(cpu);
}

// The same operations on the same inputs as plain decoding, so the same bits.
void cpu_gdn_accept(Cpu *cpu) {
    const Model *model = cpu->model;
    int count = 0;
    for (int i = 0; i < cpu->item_count; i++)
        if (cpu->items[i].draft_count > 0)
            cpu->drafting_items[count++] =
                (StepItem){cpu->items[i].state, cpu->items[i].position, .token_count = cpu->results[i].count};
    cpu_set_items(cpu, cpu->drafting_items, count);
    for (cpu->layer = model->layers; count > 0 && cpu->layer < model->layers + model->shape.layer_count; cpu->layer++)
        if (!cpu->layer->is_attention) {
            move_log(cpu, true);
            mix(cpu);
        }
}
