// The attention mixer. New keys and values are stored first and read back like the old ones, so it does not matter
// where a prompt is cut.
#include "engine/cpu/cpu.h"
#include "engine/model/half.h"

#include <sys/param.h>

// The query heads that share each decoded tile of KV.
enum { TASK_HEADS = 128 };

// Where a position's keys start; its values follow them.
static uint8_t *kv_at(const Cpu *cpu, const StepItem *item, int position) {
    const EnginePlan *plan = &cpu->engine.plan;
    size_t token = (size_t)item->blocks[position / BLOCK_TOKENS] * BLOCK_TOKENS + (size_t)(position % BLOCK_TOKENS);
    return cpu->blocks + token * plan->token_bytes +
           kv_layer_offset(&cpu->model->shape, plan->kv_type, cpu->layer->mixer_index);
}

static float largest_of_group(const float *values) {
    float largest = 0;
    for (int i = 0; i < QUANT_GROUP; i++)
        largest = fabsf(values[i]) > largest || isnan(values[i]) ? fabsf(values[i]) : largest;
    return largest;
}

static void store_q8_group(const float *values, uint8_t *codes, uint8_t *half) {
    half_store(half, largest_of_group(values) / 127);
    float scale = half_at(half);
    for (int i = 0; i < QUANT_GROUP; i++) {
        float code = scale > 0 ? values[i] / scale : 0;
        codes[i] = (uint8_t)(int)rintf(MAX(-127, MIN(code, 127)));
    }
}

static void store_fp4_group(const float *values, uint8_t *codes, uint8_t *half) {
    float scale = kv_fp4_scale(float_bits(largest_of_group(values)));
    half_store(half, scale);
    for (int i = 0; i < QUANT_GROUP; i += 2)
        codes[i / 2] = (uint8_t)(kv_fp4_code(values[i], scale) | kv_fp4_code(values[i + 1], scale) << 4);
}

static void store_row(KvCoding coding, const float *values, uint8_t *row) {
    for (size_t i = 0; coding == CODING_F16 && i < HEAD_SIZE; i++)
        half_store(row + 2 * i, values[i]);
    for (size_t i = 0; coding == CODING_Q8 && i < HEAD_SIZE; i += QUANT_GROUP)
        store_q8_group(values + i, row + i, row + kv_scale_offset(coding, i));
    for (size_t i = 0; coding == CODING_FP4 && i < HEAD_SIZE; i += QUANT_GROUP)
        store_fp4_group(values + i, row + i / 2, row + kv_scale_offset(coding, i));
}

typedef struct {
    float cosines[ROTARY_SIZE / 2], sines[ROTARY_SIZE / 2];
} Rotation;

static void norm_and_rotate(const Cpu *cpu, const float *in, const Tensor *weights, const Rotation *by, float *out) {
    cpu_norm(cpu, in, weights, out);
    for (int i = 0; i < ROTARY_SIZE / 2; i++) {
        float first = out[i], second = out[i + ROTARY_SIZE / 2];
        out[i] = first * by->cosines[i] - second * by->sines[i];
        out[i + ROTARY_SIZE / 2] = first * by->sines[i] + second * by->cosines[i];
    }
}

// Where the queries of a row's group of heads are in `prepared`: those that a task takes lie together.
static float *queries_at(const Cpu *cpu, size_t row, size_t kv_head) {
    const Shape *shape = &cpu->model->shape;
    size_t group = (size_t)(shape->query_heads / shape->kv_heads);
    return cpu->prepared + (kv_head * (size_t)cpu->row_count + row) * group * HEAD_SIZE;
}

static Rotation rotation_of(const Cpu *cpu, size_t row) {
    float position = (float)(cpu->rows[row].item->position + cpu->rows[row].index);
    Rotation rotation;
    for (int i = 0; i < ROTARY_SIZE / 2; i++)
        sincosf(position * cpu->frequencies[i], &rotation.sines[i], &rotation.cosines[i]);
    return rotation;
}

// `in` has the row's keys, then its values.
static void store_kv(const Cpu *cpu, size_t row, const float *in, const Rotation *rotation) {
    const StepItem *item = cpu->rows[row].item;
    KvType type = cpu->engine.plan.kv_type;
    int kv_heads = cpu->model->shape.kv_heads;
    uint8_t *stored = kv_at(cpu, item, item->position + cpu->rows[row].index);
    for (int head = 0; head < kv_heads; head++, in += HEAD_SIZE) {
        float key[HEAD_SIZE];
        norm_and_rotate(cpu, in, &cpu->layer->attention.k_norm, rotation, key);
        store_row(KEY_CODING(type), key, stored + kv_row_offset(type, kv_heads, head));
        store_row(VALUE_CODING(type), in + (size_t)kv_heads * HEAD_SIZE,
                  stored + kv_row_offset(type, kv_heads, kv_heads + head));
    }
}

static void store_task(void *context, size_t row, int thread) {
    (void)thread;
    const Cpu *cpu = context;
    Rotation rotation = rotation_of(cpu, row);
    store_kv(cpu, row, cpu->projection + row * 2 * (size_t)cpu->model->shape.kv_heads * HEAD_SIZE, &rotation);
}

void cpu_attention_store(Cpu *cpu) {
    cpu_project(cpu, (const Tensor *[]){&cpu->layer->attention.k, &cpu->layer->attention.v}, 2, cpu->projection);
    parallel_for(cpu->parallel, (size_t)cpu->row_count, store_task, cpu);
}

static void prepare_task(void *context, size_t row, int thread) {
    (void)thread;
    const Cpu *cpu = context;
    const Shape *shape = &cpu->model->shape;
    Rotation rotation = rotation_of(cpu, row);
    size_t group = (size_t)(shape->query_heads / shape->kv_heads);
    const float *in = cpu->projection + row * (size_t)attention_projection_width(shape);
    for (size_t head = 0; head < (size_t)shape->query_heads; head++, in += (size_t)2 * HEAD_SIZE) {
        float *query = queries_at(cpu, row, head / group) + head % group * HEAD_SIZE;
        norm_and_rotate(cpu, in, &cpu->layer->attention.q_norm, &rotation, query);
        for (int i = 0; i < HEAD_SIZE; i++)
            query[i] /= sqrtf(HEAD_SIZE);
    }
    store_kv(cpu, row, in, &rotation);
}

// A step of few tokens would leave threads idle, so its groups of heads are cut into parts, though each part then
// decodes the KV anew.
static int parts_of_a_group(const Cpu *cpu) {
    const Shape *shape = &cpu->model->shape;
    int parts = parallel_thread_count(cpu->parallel) / (cpu->item_count * shape->kv_heads);
    int group = shape->query_heads / shape->kv_heads;
    return cpu->row_count * group > TASK_HEADS ? 1 : MAX(1, MIN(parts, group));
}

// The query heads from `first` up to `end`, counted through one KV head's group and then through the rows from `row`.
static void attend_heads(const Cpu *cpu, size_t row, size_t kv_head, int first, int end, float *scratch) {
    const Shape *shape = &cpu->model->shape;
    const StepItem *item = cpu->rows[row].item;
    int group = shape->query_heads / shape->kv_heads, position = item->position + cpu->rows[row].index;
    Attention heads[TASK_HEADS];
    for (int i = first; i < end; i++)
        heads[i] = (Attention){.largest = -INFINITY, .length = position + i / group + 1};

    KvTile tile = {.type = cpu->engine.plan.kv_type, .stride = cpu->engine.plan.token_bytes};
    const float *queries = queries_at(cpu, row, kv_head) + (size_t)first * HEAD_SIZE;
    for (int length = position + (end - 1) / group + 1; tile.position < length; tile.position += KV_TILE) {
        const uint8_t *stored = kv_at(cpu, item, tile.position);
        tile.keys = stored + kv_row_offset(tile.type, shape->kv_heads, (int)kv_head);
        tile.values = stored + kv_row_offset(tile.type, shape->kv_heads, shape->kv_heads + (int)kv_head);
        tile.count = MIN(length - tile.position, KV_TILE);
        cpu->kernels->attend(&tile, queries, heads + first, end - first, scratch);
    }
    for (int i = first; i < end; i++) {
        size_t token = row + (size_t)(i / group), head = kv_head * (size_t)group + (size_t)(i % group);
        const float *gate =
            cpu->projection + token * (size_t)attention_projection_width(shape) + (2 * head + 1) * HEAD_SIZE;
        for (int n = 0; n < HEAD_SIZE; n++)
            heads[i].sum[n] /= heads[i].total;
        float *out = cpu->mixed + (token * (size_t)shape->query_heads + head) * HEAD_SIZE;
        cpu->kernels->sigmoid_gate(gate, heads[i].sum, out, HEAD_SIZE);
    }
}

// A task starts at every few tokens of an item and takes them all; the tasks of the rows between do nothing.
static void attend_task(void *context, size_t task, int thread) {
    const Cpu *cpu = context;
    const Shape *shape = &cpu->model->shape;
    int parts = parts_of_a_group(cpu), part = (int)task % parts, kv_head = (int)task / parts % shape->kv_heads;
    int row = cpu->row_count - 1 - (int)task / parts / shape->kv_heads; // the longest first
    int group = shape->query_heads / shape->kv_heads, index = cpu->rows[row].index, tokens = TASK_HEADS / group;
    int count = MIN(cpu->rows[row].item->token_count - index, tokens) * group;
    if (index % tokens == 0)
        attend_heads(cpu, (size_t)row, (size_t)kv_head, count * part / parts, count * (part + 1) / parts,
                     cpu_scratch(cpu, thread));
}

void cpu_attention(Cpu *cpu) {
    const Layer *layer = cpu->layer;
    const Tensor *tensors[] = {&layer->attention.q, &layer->attention.k, &layer->attention.v};
    int width = cpu_project(cpu, tensors, 3, cpu->projection);
    cpu_tap(cpu, TAP_PROJECTION, cpu->projection, cpu->row_count, width);
    parallel_for(cpu->parallel, (size_t)cpu->row_count, prepare_task, cpu);
    parallel_for(cpu->parallel,
                 (size_t)cpu->row_count * (size_t)cpu->model->shape.kv_heads * (size_t)parts_of_a_group(cpu),
                 attend_task, cpu);
}
