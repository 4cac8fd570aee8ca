// Reads a Model's shape from transformers' config.json, and refuses by name whatever does not fit.
#include "engine/model/folder.h"
#include "engine/text/json.h"

#include <limits.h>

enum { REQUIRED = -1 };

// Keeps the first failure, so that a run of keys is read without a check after each.
typedef struct {
    json_object *text, *rope;
    bool failed;
    Error *error;
} Config;

json_object *folder_text_config(json_object *config) {
    json_object *text = json_member(config, "text_config");
    return text ? text : config;
}

// Older files have RoPE's keys beside the others.
static json_object *find(const Config *config, const char *key) {
    json_object *value = json_member(config->rope, key);
    return value ? value : json_member(config->text, key);
}

static void refuse(Config *config, const char *key, const char *why) {
    json_object *value = find(config, key);
    if (!config->failed && value)
        error_set(config->error, ERROR_INVALID, "%s is %.80s, %s", key, json_object_to_json_string(value), why);
    else if (!config->failed)
        error_set(config->error, ERROR_INVALID, "%s is missing", key);
    config->failed = true;
}

static double number(Config *config, const char *key, double absent) {
    json_object *value = find(config, key);
    if (!value && absent != REQUIRED)
        return absent;
    double result = json_object_get_double(value);
    if (result > 0 && result <= INT_MAX)
        return result;
    refuse(config, key, "which is not a number in range");
    return 1;
}

static int integer(Config *config, const char *key) {
    return (int)number(config, key, REQUIRED);
}

static void expect_number(Config *config, const char *key, double wanted) {
    if (number(config, key, wanted) != wanted)
        refuse(config, key, "which is not the family's");
}

static void expect_word(Config *config, const char *key, const char *wanted, const char *why) {
    if (find(config, key) && !text_is(json_string(find(config, key)), wanted))
        refuse(config, key, why);
}

static bool check_unquantised(json_object *config, Error *error) {
    json_object *quantisation = json_member(config, "quantization_config");
    json_object *method = json_member(quantisation, "quant_method");
    return !quantisation ||
           error_set(error, ERROR_INVALID,
                     "the weights are quantised%s%.40s, which Baton does not read; use the BF16 model, "
                     "or a GGUF of it",
                     method ? " as " : "", method ? json_object_get_string(method) : "");
}

static void read_sizes(Config *config, bool has_experts, Shape *shape) {
    shape->layer_count = integer(config, "num_hidden_layers");
    shape->width = integer(config, "hidden_size");
    shape->vocabulary_size = integer(config, "vocab_size");
    shape->context = integer(config, "max_position_embeddings");
    shape->query_heads = integer(config, "num_attention_heads");
    shape->kv_heads = integer(config, "num_key_value_heads");
    shape->gdn_key_heads = integer(config, "linear_num_key_heads");
    shape->gdn_value_heads = integer(config, "linear_num_value_heads");
    shape->norm_epsilon = (float)number(config, "rms_norm_eps", REQUIRED);
    shape->rope_base = (float)number(config, "rope_theta", REQUIRED);
    shape->shared_width = integer(config, has_experts ? "shared_expert_intermediate_size" : "intermediate_size");
    if (!has_experts)
        return;
    shape->expert_count = integer(config, "num_experts");
    shape->experts_used = integer(config, "num_experts_per_tok");
    shape->expert_width = integer(config, "moe_intermediate_size");
}

static void check_constants(Config *config) {
    expect_number(config, "head_dim", HEAD_SIZE);
    expect_number(config, "partial_rotary_factor", (double)ROTARY_SIZE / HEAD_SIZE);
    expect_number(config, "linear_conv_kernel_dim", CONV_WIDTH);
    expect_number(config, "linear_key_head_dim", GDN_HEAD_SIZE);
    expect_number(config, "linear_value_head_dim", GDN_HEAD_SIZE);
    expect_word(config, "hidden_act", "silu", "and Baton runs only silu");
    expect_word(config, "rope_type", "default", "and Baton does no RoPE scaling");
    expect_word(config, "type", "default", "and Baton does no RoPE scaling");
}

static void read_layer_kinds(Config *config, int layer_count, bool is_attention[MAX_LAYERS]) {
    json_object *kinds = find(config, "layer_types");
    int interval = (int)number(config, "full_attention_interval", 4);
    for (int layer = 0; layer < layer_count && layer < MAX_LAYERS; layer++) {
        Text kind = json_string(json_item(kinds, (size_t)layer));
        is_attention[layer] = kinds ? text_is(kind, "full_attention") : interval > 0 && (layer + 1) % interval == 0;
        if (kinds && !is_attention[layer] && !text_is(kind, "linear_attention"))
            refuse(config, "layer_types", "and each layer must be linear_attention or full_attention");
    }
}

bool folder_read_shape(json_object *root, Shape *shape, bool is_attention[MAX_LAYERS], Error *error) {
    json_object *text = folder_text_config(root), *scaling = json_member(text, "rope_scaling");
    Config config = {text, scaling ? scaling : json_member(text, "rope_parameters"), .error = error};
    Text kind = json_string(find(&config, "model_type"));
    bool has_experts = text_is(kind, "qwen3_5_moe_text") || text_is(kind, "qwen3_5_moe");
    if (!has_experts && !text_is(kind, "qwen3_5_text") && !text_is(kind, "qwen3_5"))
        refuse(&config, "model_type", "and Baton runs only the architectures qwen3_5 and qwen3_5_moe");
    if (config.failed || !check_unquantised(root, error) || !check_unquantised(text, error))
        return false;
    check_constants(&config);
    read_sizes(&config, has_experts, shape);
    read_layer_kinds(&config, shape->layer_count, is_attention);
    return !config.failed;
}
