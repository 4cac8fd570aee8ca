// A step from its tokens to its samples.
#include "engine/cpu/cpu.h"

void cpu_set_items(Cpu *cpu, const StepItem *items, int count) {
    cpu->items = items;
    cpu->item_count = count;
    cpu->row_count = 0;
    for (int i = 0; i < count; i++) {
        cpu->first_rows[i] = cpu->row_count;
        for (int index = 0; index < items[i].token_count; index++)
            cpu->rows[cpu->row_count++] = (Row){&items[i], index};
    }
}

void cpu_embed(const Cpu *cpu, size_t row, float *out) {
    const Tensor *table = &cpu->model->embedding;
    size_t token = (size_t)cpu->rows[row].item->tokens[cpu->rows[row].index];
    for (size_t group = 0; group < (size_t)table->columns / QUANT_GROUP; group++)
        quant_decode(table->type, table->data + token * tensor_row_bytes(table), group, out + group * QUANT_GROUP);
}

static void embed_task(void *context, size_t row, int thread) {
    (void)thread;
    const Cpu *cpu = context;
    cpu_embed(cpu, row, cpu->residual + row * (size_t)cpu->model->shape.width);
}

typedef struct {
    const Cpu *cpu;
    const Tensor *weights;
    float *out;
} Norm;

static void norm_task(void *context, size_t row, int thread) {
    (void)thread;
    const Norm *norm = context;
    size_t at = row * (size_t)norm->weights->columns;
    cpu_norm(norm->cpu, norm->cpu->residual + at, norm->weights, norm->out + at);
}

void cpu_norm_residual(Cpu *cpu, const Tensor *weights, float *out) {
    parallel_for(cpu->parallel, (size_t)cpu->row_count, norm_task, &(Norm){cpu, weights, out});
}

static void enter_branch(Cpu *cpu, const Tensor *weights, Tap before, Tap after) {
    cpu_tap(cpu, before, cpu->residual, cpu->row_count, weights->columns);
    cpu_norm_residual(cpu, weights, cpu->normed);
    cpu_tap(cpu, after, cpu->normed, cpu->row_count, weights->columns);
}

static void add_task(void *context, size_t row, int thread) {
    (void)thread;
    const Cpu *cpu = context;
    size_t width = (size_t)cpu->model->shape.width;
    for (size_t i = row * width; i < (row + 1) * width; i++)
        cpu->residual[i] += cpu->result[i];
}

void cpu_run_layer(Cpu *cpu) {
    const Layer *layer = cpu->layer;
    enter_branch(cpu, &layer->mixer_norm, TAP_RESIDUAL, TAP_MIXER_INPUT);
    (layer->is_attention ? cpu_attention : cpu_gdn)(cpu);
    cpu_tap(cpu, TAP_MIXED, cpu->mixed, cpu->row_count, layer->mixer_output.columns);
    Product output =
        product_of(&layer->mixer_output, 0, cpu->mixed, cpu->row_count, cpu->result, cpu->model->shape.width);
    cpu_multiply(cpu, &output, 1);
    parallel_for(cpu->parallel, (size_t)cpu->row_count, add_task, cpu);

    enter_branch(cpu, &layer->ffn_norm, TAP_FFN_RESIDUAL, TAP_FFN_INPUT);
    cpu_feed_forward(cpu);
    parallel_for(cpu->parallel, (size_t)cpu->row_count, add_task, cpu);
}

static int logit_rows(const StepItem *item) {
    return item->sampler < 0 ? 0 : 1 + item->draft_count;
}

// Samples as plain decoding would, for as long as that leads to the next draft.
static void sample_task(void *context, size_t index, int thread) {
    const Cpu *cpu = context;
    const Vocabulary *vocabulary = &cpu->model->vocabulary;
    const StepItem *item = &cpu->items[index];
    const float *logits = cpu->logits;
    for (const StepItem *earlier = cpu->items; earlier < item; earlier++)
        logits += (size_t)logit_rows(earlier) * (size_t)vocabulary->token_count;
    StepResult *result = &cpu->results[index];
    const uint32_t *mask = item->mask;
    int known = item->token_count - item->draft_count;
    const int32_t *drafts = item->tokens + known;
    for (result->count = 0; result->count < logit_rows(item); logits += vocabulary->token_count) {
        int row = result->count;
        Sample sample = cpu_sample(cpu->kernels, vocabulary, &cpu->samplers[item->sampler], logits, mask,
                                   item->position + known + row, cpu_scratch(cpu, thread));
        if (sample.token < 0 && row > 0)
            break;
        result->samples[result->count++] = sample;
        if (row == item->draft_count || sample.token != drafts[row] ||
            vocabulary->token_types[sample.token] == TOKEN_CONTROL)
            break;
        if (mask && !(mask = item->mask_after(item->mask_context, drafts, row + 1)))
            break;
    }
}

static void run_head(Cpu *cpu) {
    const Model *model = cpu->model;
    size_t width = (size_t)model->shape.width;
    int rows = 0;
    for (int i = 0; i < cpu->item_count; i++) {
        int count = logit_rows(&cpu->items[i]), first = cpu->first_rows[i] + cpu->items[i].token_count - count;
        memcpy(cpu->normed + (size_t)rows * width, cpu->final + (size_t)first * width,
               (size_t)count * width * sizeof(float));
        rows += count;
    }
    if (rows > 0) {
        Product head = product_of(&model->output, 0, cpu->normed, rows, cpu->logits, model->output.rows);
        cpu_multiply(cpu, &head, 1);
        cpu_tap(cpu, TAP_LOGITS, cpu->logits, rows, model->output.rows);
    }
    parallel_for(cpu->parallel, (size_t)cpu->item_count, sample_task, cpu);
}

void cpu_step(Cpu *cpu, const StepItem *items, int item_count) {
    const Model *model = cpu->model;
    bool has_mtp = cpu->engine.plan.drafts > 0;
    cpu->result_count = item_count;
    cpu_set_items(cpu, has_mtp ? cpu_draft(cpu, items, item_count) : items, item_count);
    parallel_for(cpu->parallel, (size_t)cpu->row_count, embed_task, cpu);
    for (cpu->layer = model->layers; cpu->layer < model->layers + model->shape.layer_count; cpu->layer++)
        cpu_run_layer(cpu);
    cpu_tap(cpu, TAP_RESIDUAL, cpu->residual, cpu->row_count, model->shape.width);
    cpu_norm_residual(cpu, &model->output_norm, cpu->final);
    run_head(cpu);
    if (has_mtp) {
        cpu_mtp_follow(cpu);
        cpu_gdn_accept(cpu);
    }
}
