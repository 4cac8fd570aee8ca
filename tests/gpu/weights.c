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

static void vary_block(TensorType type, uint8_t *block, uint64_t *seed) {
    if (type == TYPE_Q8_0) {
        scale_half(block, (float)(check_random(seed) % 64) / 20 - 1.6f);
    } else if (type == TYPE_MXFP4) {
        block[0] = (uint8_t)(block[0] + check_random(seed) % 4 - 2);
    } else if (type == TYPE_Q6_K) {
        for (int i = 192; i < 208; i++)
            block[i] = (uint8_t)check_random(seed);
        scale_half(block + 208, (float)(1 + check_random(seed) % 3) / 20);
    } else {
        for (int i = 4; i < 16; i++)
            block[i] = (uint8_t)check_random(seed);
        float factor = (float)(1 + check_random(seed) % 3) / 8;
        scale_half(block, factor);
        scale_half(block + 2, factor);
    }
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
