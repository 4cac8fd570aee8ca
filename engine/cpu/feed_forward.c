// The FFN: a dense one, or a shared expert and the routed ones. Rows are sorted by expert, so that each expert's
// weights are read once.
#include "engine/cpu/cpu.h"
#include "engine/ranking.h"

static void shared_gate_task(void *context, size_t row, int thread) {
    (void)thread;
    const Cpu *cpu = context;
    size_t width = (size_t)cpu->model->shape.shared_width;
    const float *gate = cpu->gate_up + row * 2 * width;
    cpu->kernels->silu_gate(gate, gate + width, cpu->hidden + row * width, (int)width);
}

static void run_shared(Cpu *cpu) {
    const FeedForward *shared = &cpu->layer->shared;
    const Tensor *tensors[] = {&shared->gate, &shared->up};
    cpu_project(cpu, tensors, 2, cpu->gate_up);
    parallel_for(cpu->parallel, (size_t)cpu->row_count, shared_gate_task, cpu);
    cpu_tap(cpu, TAP_SHARED_HIDDEN, cpu->hidden, cpu->row_count, shared->down.columns);
    Product down = product_of(&shared->down, 0, cpu->hidden, cpu->row_count, cpu->result, shared->down.rows);
    cpu_multiply(cpu, &down, 1);
}

static void choose_task(void *context, size_t row, int thread) {
    (void)thread;
    const Cpu *cpu = context;
    const Shape *shape = &cpu->model->shape;
    const float *logits = cpu->router + row * (size_t)(shape->expert_count + 1);
    Choice *choices = cpu->choices + row * (size_t)shape->experts_used;
    int chosen[MAX_EXPERTS_USED] = {0};
    rank_largest(logits, shape->expert_count, shape->experts_used, chosen);
    float total = 0;
    for (int i = 0; i < shape->experts_used; i++) {
        choices[i] = (Choice){.expert = chosen[i], .weight = expf(logits[chosen[i]] - logits[chosen[0]])};
        total += choices[i].weight;
    }
    for (int i = 0; i < shape->experts_used; i++)
        choices[i].weight /= total;
}

// Gives each choice its place. Those of expert e end at ends[e].
static void sort_choices(Cpu *cpu, int count, int *ends) {
    int sizes[MAX_EXPERTS] = {0};
    for (int i = 0; i < count; i++)
        sizes[cpu->choices[i].expert]++;
    for (int expert = 0, start = 0; expert < cpu->model->shape.expert_count; start += sizes[expert++])
        ends[expert] = start;
    for (int i = 0; i < count; i++)
        cpu->choices[i].place = ends[cpu->choices[i].expert]++;
}

// Lists the products of every expert with its sorted rows, after the `count` already there.
static int list_products(Cpu *cpu, int count, const int *ends, const Tensor *tensor, const float *in, float *out,
                         int out_stride) {
    for (int expert = 0, start = 0; expert < tensor->experts; start = ends[expert++])
        if (ends[expert] > start)
            cpu->products[count++] =
                product_of(tensor, expert, in + (size_t)start * (size_t)tensor->columns, ends[expert] - start,
                           out + (size_t)start * (size_t)out_stride, out_stride);
    return count;
}

static void sort_input_task(void *context, size_t row, int thread) {
    (void)thread;
    const Cpu *cpu = context;
    size_t width = (size_t)cpu->model->shape.width, used = (size_t)cpu->model->shape.experts_used;
    for (size_t i = row * used; i < (row + 1) * used; i++)
        memcpy(cpu->expert_rows + (size_t)cpu->choices[i].place * width, cpu->normed + row * width,
               width * sizeof(float));
}

static void expert_gate_task(void *context, size_t row, int thread) {
    (void)thread;
    const Cpu *cpu = context;
    size_t width = (size_t)cpu->model->shape.expert_width, used = (size_t)cpu->model->shape.experts_used;
    for (size_t i = row * used; i < (row + 1) * used; i++) {
        const float *gate = cpu->gate_up + (size_t)cpu->choices[i].place * 2 * width;
        cpu->kernels->silu_gate(gate, gate + width, cpu->hidden + i * width, (int)width);
    }
}

static void sort_hidden_task(void *context, size_t row, int thread) {
    (void)thread;
    const Cpu *cpu = context;
    size_t width = (size_t)cpu->model->shape.expert_width, used = (size_t)cpu->model->shape.experts_used;
    for (size_t i = row * used; i < (row + 1) * used; i++)
        memcpy(cpu->gate_up + (size_t)cpu->choices[i].place * width, cpu->hidden + i * width, width * sizeof(float));
}

static void combine_task(void *context, size_t row, int thread) {
    (void)thread;
    const Cpu *cpu = context;
    const Shape *shape = &cpu->model->shape;
    size_t width = (size_t)shape->width, used = (size_t)shape->experts_used;
    float *result = cpu->result + row * width;
    float shared_weight = 1 / (1 + expf(-cpu->router[(row + 1) * (size_t)(shape->expert_count + 1) - 1]));
    for (size_t i = 0; i < width; i++)
        result[i] *= shared_weight;
    for (size_t rank = 0; rank < used; rank++) {
        Choice choice = cpu->choices[row * used + rank];
        for (size_t i = 0; i < width; i++)
            result[i] += choice.weight * cpu->expert_rows[(size_t)choice.place * width + i];
    }
}

static void run_experts(Cpu *cpu) {
    const Shape *shape = &cpu->model->shape;
    const FeedForward *experts = &cpu->layer->experts;
    size_t rows = (size_t)cpu->row_count;
    int ends[MAX_EXPERTS] = {0}, width = shape->expert_width;
    parallel_for(cpu->parallel, rows, choose_task, cpu);
    sort_choices(cpu, cpu->row_count * shape->experts_used, ends);
    parallel_for(cpu->parallel, rows, sort_input_task, cpu);
    int count = list_products(cpu, 0, ends, &experts->gate, cpu->expert_rows, cpu->gate_up, 2 * width);
    count = list_products(cpu, count, ends, &experts->up, cpu->expert_rows, cpu->gate_up + width, 2 * width);
    cpu_multiply(cpu, cpu->products, count);
    parallel_for(cpu->parallel, rows, expert_gate_task, cpu);
    cpu_tap(cpu, TAP_EXPERT_HIDDEN, cpu->hidden, cpu->row_count, shape->experts_used * width);
    parallel_for(cpu->parallel, rows, sort_hidden_task, cpu);
    count = list_products(cpu, 0, ends, &experts->down, cpu->gate_up, cpu->expert_rows, shape->width);
    cpu_multiply(cpu, cpu->products, count);
    parallel_for(cpu->parallel, rows, combine_task, cpu);
}

void cpu_feed_forward(Cpu *cpu) {
    if (cpu->model->shape.expert_count == 0) {
        run_shared(cpu);
        return;
    }
    const Tensor *routers[] = {&cpu->layer->router, &cpu->layer->shared_router};
    int width = cpu_project(cpu, routers, 2, cpu->router);
    cpu_tap(cpu, TAP_ROUTER, cpu->router, cpu->row_count, width);
    run_shared(cpu);
    run_experts(cpu);
}
