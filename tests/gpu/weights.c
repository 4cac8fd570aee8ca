#include "tests/gpu/weights.h"

#include "common/memory.h"
#include "engine/model/half.h"
#include "engine/model/tensors.h"
#include "tests/unit/check.h"

static const int loud_channels[] = {7, 200, 1029};

static uint8_t *row_of(const Tensor *tensor, size_t row) {
    return (uint8_t *)tensor->data + row * tensor_row_bytes(tensor);
}

static float *floats_of(const Tensor *tensor) {
    return (float *)tensor->data;
}

static void scale_half(uint8_t *half, float factor) {
    half_store(half, half_at(half) * factor);
}

// Where a type's sub-scales and its halves lie, and by how much random sub-scales exceed seeded ones.
static const struct {
    int first, end, half, halves;
    float growth;
} scale_layouts[] = {
    [TYPE_Q8_0] = {.halves = 1},          [TYPE_Q4_0] = {.halves = 1},     [TYPE_Q5_0] = {.halves = 1},
    [TYPE_IQ4_NL] = {.halves = 1},        [TYPE_Q4_1] = {.halves = 2},     [TYPE_Q5_1] = {.halves = 2},
    [TYPE_Q3_K] = {96, 108, 108, 1, 5},   [TYPE_Q4_K] = {4, 16, 0, 2, 8},  [TYPE_Q5_K] = {4, 16, 0, 2, 8},
    [TYPE_Q6_K] = {192, 208, 208, 1, 20}, [TYPE_IQ4_XS] = {2, 8, 0, 1, 5}, [TYPE_IQ3_S] = {106, 110, 0, 1, 40},
};

static void vary_block(TensorType type, uint8_t *block, uint64_t *seed) {
    if (type == TYPE_MXFP4) {
        block[0] = (uint8_t)(block[0] + check_random(seed) % 4 - 2);
        return;
    }
    for (int i = scale_layouts[type].first; i < scale_layouts[type].end; i++)
        block[i] = (uint8_t)check_random(seed);
    float factor = scale_layouts[type].end ? (float)(1 + check_random(seed) % 3) / scale_layouts[type].growth
                                           : (float)(check_random(seed) % 64) / 20 - 1.6f;
    for (int i = 0; i < scale_layouts[type].halves; i++)
        scale_half(block + scale_layouts[type].half + 2 * i, factor);
}

void weights_vary_scales(Model *model) {
    const TensorEntry *entries;
    uint64_t seed = 1;
    for (int i = model_tensors(model, &entries) - 1; i >= 0; i--) {
        const Tensor *tensor = entries[i].tensor;
        for (size_t at = 0; !quant_is_float(tensor->type) && at < tensor_bytes(tensor);
             at += quant_block(tensor->type).bytes)
            vary_block(tensor->type, row_of(tensor, 0) + at, &seed);
    }
}

static void reseed_as(Tensor *tensor, TensorType type) {
    tensor->type = type;
    Tensor seeded = *tensor;
    seeded.data = NULL;
    tensor_copy_rows(&seeded, 0, (size_t)tensor->rows * (size_t)tensor->experts, row_of(tensor, 0));
}

void weights_mix_types(Model *model) {
    static const TensorType pairs[][2] = {
        {TYPE_Q4_K, TYPE_IQ4_XS}, {TYPE_Q3_K, TYPE_Q4_1}, {TYPE_Q6_K, TYPE_Q3_K},  {TYPE_IQ3_S, TYPE_Q5_0},
        {TYPE_MXFP4, TYPE_Q8_0},  {TYPE_Q5_K, TYPE_Q6_K}, {TYPE_IQ3_S, TYPE_Q3_K}, {TYPE_IQ4_NL, TYPE_IQ4_XS},
    };
    CHECK(2 * model->shape.layer_count == COUNT_OF(pairs));
    for (size_t i = 0; i < COUNT_OF(pairs); i++) {
        FeedForward *ffn = i % 2 ? &model->layers[i / 2].shared : &model->layers[i / 2].experts;
        reseed_as(&ffn->gate, pairs[i][0]);
        reseed_as(&ffn->up, pairs[i][1]);
    }
    for (size_t i = 0; i < COUNT_OF(pairs) / 2; i++) {
        Layer *layer = &model->layers[i];
        Tensor *gdn[] = {&layer->gdn.qkv, &layer->gdn.gate, &layer->gdn.alpha, &layer->gdn.beta};
        Tensor *attention[] = {&layer->attention.q, &layer->attention.k, &layer->attention.v, &layer->mixer_output};
        for (size_t which = 0; which < COUNT_OF(gdn); which++)
            reseed_as((layer->is_attention ? attention : gdn)[which], pairs[2 * i + which / 2][which % 2]);
    }
    weights_vary_scales(model);
}

static void scale_row(const Tensor *tensor, size_t row, float factor) {
    CHECK(tensor->type == TYPE_Q8_0 || tensor->type == TYPE_Q5_K);
    for (size_t at = 0; at < tensor_row_bytes(tensor); at += quant_block(tensor->type).bytes) {
        scale_half(row_of(tensor, row) + at, factor);
        if (tensor->type == TYPE_Q5_K)
            scale_half(row_of(tensor, row) + at + 2, factor);
    }
}

// As a quantiser would: the block's scale grows, and its other codes shrink.
static void scale_q8_weight(uint8_t *row, int column, int factor) {
    uint8_t *block = row + quant_bytes(TYPE_Q8_0, (size_t)column);
    scale_half(block, (float)factor);
    for (int i = 0; i < QUANT_GROUP; i++)
        if (i != column % QUANT_GROUP)
            block[2 + i] = (uint8_t)((int8_t)block[2 + i] / factor);
}

void weights_add_loud_channels(Model *model) {
    for (size_t i = 0; i < COUNT_OF(loud_channels); i++) {
        for (int token = 0; token < model->embedding.rows; token++)
            scale_q8_weight(row_of(&model->embedding, (size_t)token), loud_channels[i], 100);
        for (int layer = 0; layer < model->shape.layer_count; layer++) {
            scale_row(&model->layers[layer].mixer_output, (size_t)loud_channels[i], 100);
            scale_row(&model->layers[layer].shared.down, (size_t)loud_channels[i], 100);
        }
    }
}

// As in a trained model, the huge unit writes to a few channels only; else it would drown all that is to be compared.
static void make_first_unit_huge(const FeedForward *ffn, size_t expert) {
    scale_row(&ffn->gate, expert * ffn->gate.rows, 300);
    scale_row(&ffn->up, expert * ffn->up.rows, 1000);
    CHECK(ffn->down.type == TYPE_Q8_0 || ffn->down.type == TYPE_Q6_K);
    size_t first_weight = ffn->down.type == TYPE_Q8_0 ? 2 : 192; // its code, or the scale of the first 16
    for (int row = 0; row < ffn->down.rows; row++)
        row_of(&ffn->down, expert * ffn->down.rows + row)[first_weight] =
            row == loud_channels[0] || row == loud_channels[1];
}

void weights_add_huge_activations(Model *model) {
    make_first_unit_huge(&model->layers[1].shared, 0);
    for (int expert = 0; expert < model->shape.expert_count; expert += 4)
        make_first_unit_huge(&model->layers[model->shape.layer_count - 1].experts, (size_t)expert);
}

void weights_add_sharp_attention(Model *model) {
    for (Layer *layer = model->layers; layer < model->layers + model->shape.layer_count; layer++)
        for (int i = 0; layer->is_attention && i < HEAD_SIZE; i++) {
            floats_of(&layer->attention.q_norm)[i] *= 6;
            floats_of(&layer->attention.k_norm)[i] *= 6;
        }
}

void weights_add_extreme_decay(Model *model) {
    for (Layer *layer = model->layers; layer < model->layers + model->shape.layer_count; layer++)
        for (int head = 0; !layer->is_attention && head + 2 < model->shape.gdn_value_heads; head += 4) {
            float *a = floats_of(&layer->gdn.a) + head, *bias = floats_of(&layer->gdn.dt_bias) + head;
            a[0] = -1e-7f;
            a[1] = -40; // always forgets
            bias[1] = 25;
            a[2] = -60; // forgets at some tokens only
        }
}
