// A step from its tokens to its samples: the loop over the layers.
#include "engine/cpu/cpu.h"

static void list_rows(Cpu *cpu) {
    cpu->row_count = cpu->sampled_count = 0;
    for (int i = 0; i < cpu->item_count; i++) {
        const StepItem *item = &cpu->items[i];
        cpu->first_rows[i] = cpu->row_count;
        for (int index = 0; index < item->token_count; index++)
            cpu->rows[cpu->row_count++] = (Row){item, index};
        if (item->sampler >= 0)
            cpu->sampled[cpu->sampled_count++] = i;
    }
}

static void embed_task(void *context, size_t row, int thread) {
    (void)thread;
    const Cpu *cpu = context;
    const Tensor *table = &cpu->model->embedding;
    size_t token = (size_t)cpu->rows[row].item->tokens[cpu->rows[row].index], width = (size_t)table->columns;
    for (size_t group = 0; group < width / QUANT_GROUP; group++)
        quant_decode(table->type, table->data + token * tensor_row_bytes(table), group,
                     cpu->residual + row * width + group * QUANT_GROUP);
}

typedef struct {
    const Cpu *cpu;
    const Tensor *weights;
} Norm;

static void norm_task(void *context, size_t row, int thread) {
    (void)thread;
    const Norm *norm = context;
    size_t at = row * (size_t)norm->weights->columns;
    cpu_norm(norm->cpu, norm->cpu->residual + at, norm->weights, norm->cpu->normed + at);
}

static void enter_branch(Cpu *cpu, const Tensor *weights, Tap before, Tap after) {
    cpu_tap(cpu, before, cpu->residual, cpu->row_count, weights->columns);
    parallel_for(cpu->parallel, (size_t)cpu->row_count, norm_task, &(Norm){cpu, weights});
    cpu_tap(cpu, after, cpu->normed, cpu->row_count, weights->columns);
}

static void add_task(void *context, size_t row, int thread) {
    (void)thread;
    const Cpu *cpu = context;
    size_t width = (size_t)cpu->model->shape.width;
    for (size_t i = row * width; i < (row + 1) * width; i++)
        cpu->residual[i] += cpu->result[i];
}

static void run_layer(Cpu *cpu) {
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

static void sample_task(void *context, size_t row, int thread) {
    const Cpu *cpu = context;
    const Vocabulary *vocabulary = &cpu->model->vocabulary;
    const StepItem *item = &cpu->items[cpu->sampled[row]];
    cpu->samples[row] =
        cpu_sample(vocabulary, &cpu->samplers[item->sampler], cpu->logits + row * (size_t)vocabulary->token_count,
                   item->mask, item->position + item->token_count, cpu_scratch(cpu, thread));
}

static void run_head(Cpu *cpu) {
    const Model *model = cpu->model;
    size_t width = (size_t)model->shape.width;
    for (int row = 0; row < cpu->sampled_count; row++) {
        int item = cpu->sampled[row], last = cpu->first_rows[item] + cpu->items[item].token_count - 1;
        cpu_norm(cpu, cpu->residual + (size_t)last * width, &model->output_norm, cpu->normed + (size_t)row * width);
    }
    Product head = product_of(&model->output, 0, cpu->normed, cpu->sampled_count, cpu->logits, model->output.rows);
    cpu_multiply(cpu, &head, 1);
    cpu_tap(cpu, TAP_LOGITS, cpu->logits, cpu->sampled_count, model->output.rows);
    parallel_for(cpu->parallel, (size_t)cpu->sampled_count, sample_task, cpu);
}

void cpu_step(Cpu *cpu) {
    const Model *model = cpu->model;
    list_rows(cpu);
    parallel_for(cpu->parallel, (size_t)cpu->row_count, embed_task, cpu);
    for (cpu->layer = model->layers; cpu->layer < model->layers + model->shape.layer_count; cpu->layer++)
        run_layer(cpu);
    cpu_tap(cpu, TAP_RESIDUAL, cpu->residual, cpu->row_count, model->shape.width);
    if (cpu->sampled_count > 0)
        run_head(cpu);
}
