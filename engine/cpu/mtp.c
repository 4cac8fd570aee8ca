// The MTP block: it drafts before the trunk runs, and afterwards has its KV brought up to date from the trunk's h.
#include "engine/cpu/cpu.h"

#include <sys/param.h>

static size_t row_floats(const Cpu *cpu) {
    return (size_t)cpu->model->shape.width;
}

static float *saved_hidden(const Cpu *cpu, int state) {
    return cpu_state(cpu, state) + state_hidden_offset(&cpu->model->shape);
}

// Pairs a row's token with the h before it: its item's own in `final`, or at first the one in `preceding`.
static void join_task(void *context, size_t row, int thread) {
    (void)thread;
    const Cpu *cpu = context;
    size_t width = row_floats(cpu), item = (size_t)(cpu->rows[row].item - cpu->items);
    float *out = cpu->projection + row * 2 * width;
    cpu_embed(cpu, row, out);
    cpu_norm(cpu, out, &cpu->model->mtp.embedding_norm, out);
    const float *hidden = cpu->rows[row].index > 0 ? cpu->final + (row - 1) * width : cpu->preceding + item * width;
    cpu_norm(cpu, hidden, &cpu->model->mtp.hidden_norm, out + width);
}

static void enter_block(Cpu *cpu) {
    cpu->layer = &cpu->model->mtp.layer;
    parallel_for(cpu->parallel, (size_t)cpu->row_count, join_task, cpu);
    Product joined = product_of(&cpu->model->mtp.projection, 0, cpu->projection, cpu->row_count, cpu->residual,
                                cpu->model->shape.width);
    cpu_multiply(cpu, &joined, 1);
}

static void recall_hidden(const Cpu *cpu, const StepItem *item, size_t index) {
    float *hidden = cpu->preceding + index * row_floats(cpu);
    if (item->position == 0)
        memset(hidden, 0, row_floats(cpu) * sizeof(float));
    else
        memcpy(hidden, saved_hidden(cpu, item->state), row_floats(cpu) * sizeof(float));
}

static int draft_vocabulary(const Cpu *cpu, const StepItem *item) {
    int all = cpu->model->shape.vocabulary_size;
    return item->draft_vocabulary ? MIN(item->draft_vocabulary, all) : all;
}

// The draft goes after the token that it follows, in `drafted`. A lost sequence drafts anything.
static void draft_task(void *context, size_t row, int thread) {
    const Cpu *cpu = context;
    const StepItem *item = &cpu->items[row];
    Vocabulary slice = cpu->model->vocabulary;
    const float *logits = cpu->logits + row * (size_t)slice.token_count;
    slice.token_count = draft_vocabulary(cpu, item);
    Sampler *sampler = &cpu->samplers[item->sampler];
    int32_t token =
        cpu_sample(cpu->kernels, &slice, sampler, logits, item->mask, item->position + 1, cpu_scratch(cpu, thread))
            .token;
    if (token < 0 && sampler->history)
        sampler->history[0].seen += 2;
    cpu->drafted[item->tokens - cpu->drafted + 1] = MAX(token, 0);
}

// One more draft for each of the items, which then become those that want yet another. Returns their number.
static int draft_once(Cpu *cpu, StepItem *items, int count) {
    const Model *model = cpu->model;
    cpu_set_items(cpu, items, count);
    enter_block(cpu);
    cpu_run_layer(cpu);
    cpu_norm_residual(cpu, &model->mtp.output_norm, cpu->final);
    Product head = product_of(&model->output, 0, cpu->final, count, cpu->logits, model->output.rows);
    head.rows = 0;
    for (int i = 0; i < count; i++)
        head.rows = MAX(head.rows, draft_vocabulary(cpu, &items[i]));
    cpu_multiply(cpu, &head, 1);
    parallel_for(cpu->parallel, (size_t)count, draft_task, cpu);
    size_t kept = 0, width = row_floats(cpu);
    for (size_t i = 0; i < (size_t)count; i++) {
        items[i].position++;
        items[i].tokens++;
        items[i].mask = NULL;
        if (--items[i].draft_count == 0)
            continue;
        memcpy(cpu->preceding + kept * width, cpu->final + i * width, width * sizeof(float));
        items[kept++] = items[i];
    }
    return (int)kept;
}

const StepItem *cpu_draft(Cpu *cpu, const StepItem *items, int item_count) {
    int count = 0;
    for (int i = 0; i < item_count; i++) {
        StepItem *item = &cpu->extended_items[i];
        *item = items[i];
        if (item->draft_count == 0)
            continue;
        cpu->drafted[i * (MAX_DRAFTS + 1)] = item->tokens[0];
        item->tokens = &cpu->drafted[i * (MAX_DRAFTS + 1)];
        recall_hidden(cpu, item, (size_t)count);
        cpu->drafting_items[count++] = *item;
        item->token_count += item->draft_count;
    }
    while (count > 0)
        count = draft_once(cpu, cpu->drafting_items, count);
    // The drafts were counted for the penalties of the later ones only.
    for (const StepItem *item = cpu->extended_items; item < cpu->extended_items + item_count; item++)
        for (int i = 1; i <= item->draft_count && cpu->samplers[item->sampler].history; i++)
            cpu->samplers[item->sampler].history[item->tokens[i]].seen -= 2;
    return cpu->extended_items;
}

static void save_hidden(const Cpu *cpu, int item, int tokens, int state) {
    memcpy(saved_hidden(cpu, state), cpu->final + (size_t)(cpu->first_rows[item] + tokens - 1) * row_floats(cpu),
           row_floats(cpu) * sizeof(float));
}

void cpu_mtp_follow(Cpu *cpu) {
    for (int i = 0; i < cpu->item_count; i++) {
        const StepItem *item = &cpu->items[i];
        recall_hidden(cpu, item, (size_t)i);
        for (int n = 0; n < item->capture_count; n++)
            save_hidden(cpu, i, item->captures[n].tokens, item->captures[n].state);
        save_hidden(cpu, i, item->draft_count ? cpu->results[i].count : item->token_count, item->state);
    }
    enter_block(cpu);
    cpu_norm_residual(cpu, &cpu->layer->mixer_norm, cpu->normed);
    cpu_attention_store(cpu);
}
