// What all kinds of layer use.
#include "engine/cpu/cpu.h"

#include <assert.h>

// A task's inputs stay in the second-level cache while its rows pass. Too little work is not worth a thread.
enum { TASK_TOKENS = 96, TASK_WEIGHTS = 1 << 17, LEAST_TASK_ROWS = 32, MAX_PROJECTIONS = 4 };

typedef struct {
    Cpu *cpu;
    const Product *products;
    int ends[2 * MAX_EXPERTS]; // of each product's tasks
} Multiplication;

static int task_rows(const Product *product) {
    int rows = TASK_WEIGHTS / product->columns / 16 * 16;
    return rows > LEAST_TASK_ROWS ? rows : LEAST_TASK_ROWS;
}

static int row_tasks(const Product *product) {
    return (product->rows + task_rows(product) - 1) / task_rows(product);
}

static void multiply_task(void *context, size_t task, int thread) {
    const Multiplication *job = context;
    int which = 0;
    while (job->ends[which] <= (int)task)
        which++;
    Product part = job->products[which];
    int index = (int)task - (which > 0 ? job->ends[which - 1] : 0), rows = task_rows(&part);
    int row = index % row_tasks(&part) * rows, token = index / row_tasks(&part) * TASK_TOKENS;
    part.weights += (size_t)row * quant_bytes(part.type, (size_t)part.columns);
    part.in += (size_t)token * part.in_stride;
    part.out += (size_t)token * part.out_stride + row;
    part.rows = part.rows - row < rows ? part.rows - row : rows;
    part.count = part.count - token < TASK_TOKENS ? part.count - token : TASK_TOKENS;
    job->cpu->kernels->multiply(&part, cpu_scratch(job->cpu, thread));
}

void cpu_multiply(Cpu *cpu, const Product *products, int count) {
    Multiplication job = {.cpu = cpu, .products = products};
    int tasks = 0;
    for (int i = 0; i < count; i++) {
        tasks += row_tasks(&products[i]) * ((products[i].count + TASK_TOKENS - 1) / TASK_TOKENS);
        job.ends[i] = tasks;
    }
    parallel_for(cpu->parallel, (size_t)tasks, multiply_task, &job);
}

Product product_of(const Tensor *tensor, int expert, const float *in, int count, float *out, int out_stride) {
    return (Product){
        .type = tensor->type,
        .weights = tensor->data + (size_t)expert * (size_t)tensor->rows * tensor_row_bytes(tensor),
        .rows = tensor->rows,
        .columns = tensor->columns,
        .count = count,
        .in = in,
        .out = out,
        .in_stride = (size_t)tensor->columns,
        .out_stride = (size_t)out_stride,
    };
}

int cpu_project(Cpu *cpu, const Tensor *const *tensors, int count, float *out) {
    assert(count <= MAX_PROJECTIONS);
    Product products[MAX_PROJECTIONS];
    int width = 0;
    for (int i = 0; i < count; i++)
        width += tensors[i]->rows;
    for (int i = 0; i < count; out += tensors[i++]->rows)
        products[i] = product_of(tensors[i], 0, cpu->normed, cpu->row_count, out, width);
    cpu_multiply(cpu, products, count);
    return width;
}

void cpu_norm(const Cpu *cpu, const float *in, const Tensor *weights, float *out) {
    int count = weights->columns;
    float scale = 1 / sqrtf(cpu->kernels->sum_of_squares(in, count) / (float)count + cpu->model->shape.norm_epsilon);
    for (int i = 0; i < count; i++)
        out[i] = in[i] * scale * floats_of(weights)[i];
}

void cpu_tap(Cpu *cpu, Tap tap, float *values, int rows, int columns) {
    if (cpu->engine.probe && cpu->layer != &cpu->model->mtp.layer)
        cpu->engine.probe(cpu->engine.probe_context, (int)(cpu->layer - cpu->model->layers), tap, values, rows,
                          columns);
}
