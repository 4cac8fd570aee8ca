// Which shapes Baton runs, and the name and size of each tensor that a shape implies.
#include "common/memory.h"
#include "engine/layout.h"
#include "engine/model/storage.h"

#include <stdio.h>

enum { MAX_LAYER_TENSORS = 20, TOP_TENSORS = 3 };

static bool check_size(const char *what, int value, int multiple, int most, Error *error) {
    if (value < 1 || value > most)
        return error_set(error, ERROR_INVALID, "its %s is %d, and Baton runs 1 to %d", what, value, most);
    if (value % multiple != 0)
        return error_set(error, ERROR_INVALID, "its %s is %d, which is not a multiple of %d", what, value, multiple);
    return true;
}

static bool check_shape(const Shape *shape, Error *error) {
    if (!(shape->norm_epsilon > 0 && shape->norm_epsilon < 1 && shape->rope_base > 1 && shape->rope_base < 1e30f))
        return error_set(error, ERROR_INVALID, "its norm epsilon (%g) or RoPE base (%g) is out of range",
                         shape->norm_epsilon, shape->rope_base);
    int most_used = shape->expert_count < MAX_EXPERTS_USED ? shape->expert_count : MAX_EXPERTS_USED;
    return check_size("number of layers", shape->layer_count, 1, MAX_LAYERS, error) &&
           check_size("width", shape->width, WIDTH_MULTIPLE, MAX_WIDTH, error) &&
           check_size("vocabulary size", shape->vocabulary_size, 1, MAX_VOCABULARY, error) &&
           check_size("context length", shape->context, 1, MAX_CONTEXT, error) &&
           check_size("number of KV heads", shape->kv_heads, 1, MAX_HEADS, error) &&
           check_size("number of query heads", shape->query_heads, shape->kv_heads, MAX_HEADS, error) &&
           check_size("number of GDN key heads", shape->gdn_key_heads, 1, MAX_HEADS, error) &&
           check_size("number of GDN value heads", shape->gdn_value_heads, shape->gdn_key_heads, MAX_HEADS, error) &&
           check_size("GDN width", shape->gdn_value_heads * GDN_HEAD_SIZE, WIDTH_MULTIPLE, MAX_FFN_WIDTH, error) &&
           check_size("FFN width", shape->shared_width, WIDTH_MULTIPLE, MAX_FFN_WIDTH, error) &&
           (shape->expert_count == 0 ||
            (check_size("number of experts", shape->expert_count, 1, MAX_EXPERTS, error) &&
             check_size("number of experts used", shape->experts_used, 1, most_used, error) &&
             check_size("expert width", shape->expert_width, WIDTH_MULTIPLE, MAX_WIDTH, error)));
}

static void add(Model *model, int layer, Tensor *tensor, TensorRole role, const char *name, int columns, int rows) {
    TensorEntry *entry = &model->storage->entries[model->storage->entry_count++];
    *entry = (TensorEntry){.tensor = tensor, .role = role, .layer = layer};
    const char *suffix = role == ROLE_DECAY ? "" : role == ROLE_DECAY_BIAS ? ".bias" : ".weight";
    if (layer < 0)
        snprintf(entry->name, sizeof entry->name, "%s%s", name, suffix);
    else
        snprintf(entry->name, sizeof entry->name, "blk.%d.%s%s", layer, name, suffix);
    int experts = role == ROLE_EXPERT_IN || role == ROLE_EXPERT_OUT ? model->shape.expert_count : 1;
    *tensor = (Tensor){.name = entry->name, .columns = columns, .rows = rows, .experts = experts};
}

static void add_gdn(Model *model, int index, Layer *layer) {
    const Shape *shape = &model->shape;
    int width = shape->width, heads = shape->gdn_value_heads, channels = gdn_conv_channels(shape);
    add(model, index, &layer->gdn.qkv, ROLE_MATRIX, "attn_qkv", width, channels);
    add(model, index, &layer->gdn.gate, ROLE_MATRIX, "attn_gate", width, heads * GDN_HEAD_SIZE);
    add(model, index, &layer->gdn.alpha, ROLE_GATES, "ssm_alpha", width, heads);
    add(model, index, &layer->gdn.beta, ROLE_GATES, "ssm_beta", width, heads);
    add(model, index, &layer->gdn.conv, ROLE_CONV, "ssm_conv1d", CONV_WIDTH, channels);
    add(model, index, &layer->gdn.a, ROLE_DECAY, "ssm_a", heads, 1);
    add(model, index, &layer->gdn.dt_bias, ROLE_DECAY_BIAS, "ssm_dt", heads, 1);
    add(model, index, &layer->gdn.norm, ROLE_NORM, "ssm_norm", GDN_HEAD_SIZE, 1);
    add(model, index, &layer->mixer_output, ROLE_OUTPUT, "ssm_out", heads * GDN_HEAD_SIZE, width);
}

static void add_attention(Model *model, int index, Layer *layer) {
    const Shape *shape = &model->shape;
    int width = shape->width, queries = shape->query_heads * HEAD_SIZE, keys = shape->kv_heads * HEAD_SIZE;
    add(model, index, &layer->attention.q, ROLE_MATRIX, "attn_q", width, 2 * queries);
    add(model, index, &layer->attention.k, ROLE_MATRIX, "attn_k", width, keys);
    add(model, index, &layer->attention.v, ROLE_MATRIX, "attn_v", width, keys);
    add(model, index, &layer->attention.q_norm, ROLE_NORM, "attn_q_norm", HEAD_SIZE, 1);
    add(model, index, &layer->attention.k_norm, ROLE_NORM, "attn_k_norm", HEAD_SIZE, 1);
    add(model, index, &layer->mixer_output, ROLE_OUTPUT, "attn_output", queries, width);
}

static void add_feed_forward(Model *model, int index, Layer *layer) {
    const Shape *shape = &model->shape;
    int width = shape->width, shared = shape->shared_width, expert = shape->expert_width;
    bool dense = shape->expert_count == 0;
    add(model, index, &layer->shared.gate, ROLE_MATRIX, dense ? "ffn_gate" : "ffn_gate_shexp", width, shared);
    add(model, index, &layer->shared.up, ROLE_MATRIX, dense ? "ffn_up" : "ffn_up_shexp", width, shared);
    add(model, index, &layer->shared.down, ROLE_OUTPUT, dense ? "ffn_down" : "ffn_down_shexp", shared, width);
    if (dense)
        return;
    add(model, index, &layer->router, ROLE_ROUTER, "ffn_gate_inp", width, shape->expert_count);
    add(model, index, &layer->shared_router, ROLE_ROUTER, "ffn_gate_inp_shexp", width, 1);
    add(model, index, &layer->experts.gate, ROLE_EXPERT_IN, "ffn_gate_exps", width, expert);
    add(model, index, &layer->experts.up, ROLE_EXPERT_IN, "ffn_up_exps", width, expert);
    add(model, index, &layer->experts.down, ROLE_EXPERT_OUT, "ffn_down_exps", expert, width);
}

static void add_layer(Model *model, int index, Layer *layer) {
    add(model, index, &layer->mixer_norm, ROLE_NORM, "attn_norm", model->shape.width, 1);
    add(model, index, &layer->ffn_norm, ROLE_NORM, "post_attention_norm", model->shape.width, 1);
    (layer->is_attention ? add_attention : add_gdn)(model, index, layer);
    add_feed_forward(model, index, layer);
}

static void add_mtp(Model *model) {
    int index = model->shape.layer_count, width = model->shape.width;
    model->mtp.layer.is_attention = true;
    model->mtp.layer.mixer_index = model->shape.attention_layer_count;
    add_layer(model, index, &model->mtp.layer);
    add(model, index, &model->mtp.projection, ROLE_MATRIX, "nextn.eh_proj", 2 * width, width);
    add(model, index, &model->mtp.embedding_norm, ROLE_NORM, "nextn.enorm", width, 1);
    add(model, index, &model->mtp.hidden_norm, ROLE_NORM, "nextn.hnorm", width, 1);
    add(model, index, &model->mtp.output_norm, ROLE_NORM, "nextn.shared_head_norm", width, 1);
}

bool model_lay_out(Model *model, const bool *is_attention, Error *error) {
    Shape *shape = &model->shape;
    if (!check_shape(shape, error))
        return false;
    size_t layer_count = (size_t)shape->layer_count;
    model->layers = memory_zeroed(layer_count, sizeof(Layer));
    model->storage->entries = memory_zeroed((layer_count + 1) * MAX_LAYER_TENSORS + TOP_TENSORS, sizeof(TensorEntry));
    add(model, -1, &model->embedding, ROLE_EMBEDDING, "token_embd", shape->width, shape->vocabulary_size);
    add(model, -1, &model->output_norm, ROLE_NORM, "output_norm", shape->width, 1);
    if (!model->storage->is_tied)
        add(model, -1, &model->output, ROLE_HEAD, "output", shape->width, shape->vocabulary_size);
    shape->attention_layer_count = shape->gdn_layer_count = 0;
    for (int index = 0; index < shape->layer_count; index++) {
        Layer *layer = &model->layers[index];
        layer->is_attention = is_attention[index];
        layer->mixer_index = layer->is_attention ? shape->attention_layer_count++ : shape->gdn_layer_count++;
        add_layer(model, index, layer);
    }
    if (shape->attention_layer_count == 0 || shape->gdn_layer_count == 0)
        return error_set(error, ERROR_INVALID, "it has %d attention and %d GDN layers, and Baton needs both kinds",
                         shape->attention_layer_count, shape->gdn_layer_count);
    if (model->has_mtp)
        add_mtp(model);
    return true;
}

int model_tensors(const Model *model, const TensorEntry **entries) {
    *entries = model->storage->entries;
    return model->storage->entry_count;
}

#define SPACED_NAME(name, ...) " " #name
const char tensor_types_read[] = FOR_EACH_TENSOR_TYPE(SPACED_NAME);

const char *tensor_type_name(unsigned type) {
    static const char *const names[] = {
        [0] = "F32",     [1] = "F16",    [2] = "Q4_0",     [3] = "Q4_1",    [6] = "Q5_0",     [7] = "Q5_1",
        [8] = "Q8_0",    [9] = "Q8_1",   [10] = "Q2_K",    [11] = "Q3_K",   [12] = "Q4_K",    [13] = "Q5_K",
        [14] = "Q6_K",   [15] = "Q8_K",  [16] = "IQ2_XXS", [17] = "IQ2_XS", [18] = "IQ3_XXS", [19] = "IQ1_S",
        [20] = "IQ4_NL", [21] = "IQ3_S", [22] = "IQ2_S",   [23] = "IQ4_XS", [29] = "IQ1_M",   [30] = "BF16",
        [34] = "TQ1_0",  [35] = "TQ2_0", [39] = "MXFP4",   [40] = "NVFP4",
    };
    return type < sizeof names / sizeof *names ? names[type] : NULL;
}
