// What all kinds of layer use.
#include "engine/cpu/cpu.h"

#include <assert.h>
#include <sys/param.h>

// Too little work is not worth a thread. A task is slow to start, so they are as large as leaves each thread a few.
enum {
    LEAST_TASK_WEIGHTS = 1 << 17,
    MOST_TASK_WEIGHTS = 1 << 21,
    TASKS_A_THREAD = 4,
    ROW_STEP = 32,
    MAX_PROJECTIONS = 4
};

typedef struct {
    Cpu *cpu;
    const Product *products;
    size_t task_weights;
    int ends[2 * MAX_EXPERTS]; // of each product's tasks
} Multiplication;

static size_t weights_of(const Product *product) {
    return (size_t)product->rows * (size_t)product->columns;
}

static int task_rows(const Multiplication *job, const Product *product) {
    int parts = (int)howmany(weights_of(product), job->task_weights);
    return roundup(howmany(product->rows, parts), ROW_STEP);
}

static int row_tasks(const Multiplication *job, const Product *product) {
    return howmany(product->rows, task_rows(job, product));
}

static void multiply_task(void *context, size_t task, int thread) {
    const Multiplication *job = context;
    int which = 0;
    while (job->ends[which] <= (int)task)
        which++;
    Product part = job->products[which];
    int index = (int)task - (which > 0 ? job->ends[which - 1] : 0), rows = task_rows(job, &part);
    int row = index % row_tasks(job, &part) * rows, token = index / row_tasks(job, &part) * PRODUCT_TOKENS;
    part.weights += (size_t)row * quant_bytes(part.type, (size_t)part.columns);
    part.in += (size_t)token * part.in_stride;
    part.out += (size_t)token * part.out_stride + row;
    part.rows = part.rows - row < rows ? part.rows - row : rows;
    part.count = part.count - token < PRODUCT_TOKENS ? part.count - token : PRODUCT_TOKENS;
    job->cpu->kernels->multiply(&part, cpu_scratch(job->cpu, thread));
}

void cpu_multiply(Cpu *cpu, const Product *products, int count) {
    size_t share = 0;
    for (int i = 0; i < count; i++)
        share += weights_of(&products[i]) * (size_t)howmany(products[i].count, PRODUCT_TOKENS);
    share /= TASKS_A_THREAD * (size_t)parallel_thread_count(cpu->parallel);
    Multiplication job = {cpu, products, MAX(LEAST_TASK_WEIGHTS, MIN(share, MOST_TASK_WEIGHTS))};
    int tasks = 0;
    for (int i = 0; i < count; i++) {
        tasks += row_tasks(&job, &products[i]) * howmany(products[i].count, PRODUCT_TOKENS);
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
