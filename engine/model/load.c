// Reads a Model's shape and vocabulary from a GGUF file's keys, and refuses by name whatever does not fit.
#include "engine/model/storage.h"

#include <limits.h>
#include <math.h>
#include <stdio.h>

enum { REQUIRED = -1, MAX_MERGES = 1 << 22 };

// Keeps the first failure, so that a run of keys is read without a check after each.
typedef struct {
    const Gguf *gguf;
    const char *architecture;
    bool failed;
    Error *error;
} Keys;

// A key that starts with a dot belongs to the architecture.
static const GgufValue *find(const Keys *keys, const char *key) {
    char full[128];
    snprintf(full, sizeof full, "%s%s", key[0] == '.' ? keys->architecture : "", key);
    return gguf_value(keys->gguf, full);
}

static void refuse(Keys *keys, const char *key, const char *why) {
    if (!keys->failed)
        error_set(keys->error, ERROR_INVALID, "the key %s%s %s", key[0] == '.' ? keys->architecture : "", key, why);
    keys->failed = true;
}

static double number(Keys *keys, const char *key, double absent) {
    const GgufValue *value = find(keys, key);
    if (!value && absent != REQUIRED)
        return absent;
    double result = value && !value->is_array ? gguf_number(value, 0) : NAN;
    if (result >= 0 && result <= INT_MAX)
        return result;
    refuse(keys, key, value ? "is not a number in range" : "is missing");
    return 0;
}

static int integer(Keys *keys, const char *key, int absent) {
    return (int)number(keys, key, absent);
}

static void expect(Keys *keys, const char *key, int wanted) {
    int value = integer(keys, key, REQUIRED);
    char why[80];
    snprintf(why, sizeof why, "is %d, and Baton runs only %d", value, wanted);
    if (value != wanted)
        refuse(keys, key, why);
}

// Empty when absent.
static Text text(const Keys *keys, const char *key) {
    const GgufValue *value = find(keys, key);
    Text result = {"", 0};
    if (value && value->type == GGUF_STRING && !value->is_array)
        gguf_strings(value, &result);
    return result;
}

static bool read_architecture(Keys *keys) {
    Text name = text(keys, "general.architecture"), kind = text(keys, "general.type");
    char shown[64];
    if (text_is(name, "clip") || text_is(kind, "mmproj"))
        return error_set(keys->error, ERROR_INVALID,
                         "this is a vision projector (mmproj); name the language model's GGUF, the larger file");
    if (text_is(kind, "adapter") || text_is(kind, "imatrix"))
        return error_set(keys->error, ERROR_INVALID, "this is an %s, not a model",
                         text_printable(kind, shown, sizeof shown));
    keys->architecture = text_is(name, "qwen35moe") ? "qwen35moe" : "qwen35";
    return text_is(name, keys->architecture) ||
           error_set(keys->error, ERROR_INVALID, "its architecture is \"%s\", and Baton runs only qwen35 and qwen35moe",
                     text_printable(name, shown, sizeof shown));
}

static void read_shape(Keys *keys, Model *model) {
    Shape *shape = &model->shape;
    int mtp_layers = integer(keys, ".nextn_predict_layers", 0);
    model->has_mtp = mtp_layers > 0;
    shape->layer_count = integer(keys, ".block_count", REQUIRED) - mtp_layers;
    shape->width = integer(keys, ".embedding_length", REQUIRED);
    shape->context = integer(keys, ".context_length", REQUIRED);
    shape->query_heads = integer(keys, ".attention.head_count", REQUIRED);
    shape->kv_heads = integer(keys, ".attention.head_count_kv", REQUIRED);
    shape->gdn_key_heads = integer(keys, ".ssm.group_count", REQUIRED);
    shape->gdn_value_heads = integer(keys, ".ssm.time_step_rank", REQUIRED);
    shape->norm_epsilon = (float)number(keys, ".attention.layer_norm_rms_epsilon", REQUIRED);
    shape->rope_base = (float)number(keys, ".rope.freq_base", REQUIRED);
    if (strcmp(keys->architecture, "qwen35moe") == 0) {
        shape->expert_count = integer(keys, ".expert_count", REQUIRED);
        shape->experts_used = integer(keys, ".expert_used_count", REQUIRED);
        shape->expert_width = integer(keys, ".expert_feed_forward_length", REQUIRED);
        shape->shared_width = integer(keys, ".expert_shared_feed_forward_length", REQUIRED);
        if (shape->expert_count == 0)
            refuse(keys, ".expert_count", "is 0");
    } else {
        shape->shared_width = integer(keys, ".feed_forward_length", REQUIRED);
    }
    expect(keys, ".attention.key_length", HEAD_SIZE);
    expect(keys, ".attention.value_length", HEAD_SIZE);
    expect(keys, ".rope.dimension_count", ROTARY_SIZE);
    expect(keys, ".ssm.conv_kernel", CONV_WIDTH);
    expect(keys, ".ssm.state_size", GDN_HEAD_SIZE);
    if (find(keys, "prism.hadamard.version"))
        refuse(keys, "prism.hadamard.version", "says that the weights are rotated, which Baton does not undo");
    Text scaling = text(keys, ".rope.scaling.type");
    if (scaling.length > 0 && !text_is(scaling, "none"))
        refuse(keys, ".rope.scaling.type", "asks for RoPE scaling, which Baton does not do");
}

static void read_layer_kinds(Keys *keys, bool is_attention[MAX_LAYERS]) {
    const GgufValue *recurrent = find(keys, ".attention.recurrent_layers");
    int interval = integer(keys, ".full_attention_interval", 4);
    for (int layer = 0; layer < MAX_LAYERS; layer++)
        is_attention[layer] =
            recurrent ? gguf_number(recurrent, (size_t)layer) == 0 : interval > 0 && (layer + 1) % interval == 0;
}

static const Text *read_strings(Keys *keys, Model *model, const char *key, size_t most, int *count) {
    const GgufValue *value = find(keys, key);
    if (!value || value->type != GGUF_STRING || value->count > most) {
        refuse(keys, key, value ? "is not a list of strings of a length that Baton reads" : "is missing");
        return NULL;
    }
    Text *texts = model_allocate(model, value->count * sizeof *texts, keys->error);
    keys->failed |= !texts;
    if (texts)
        gguf_strings(value, texts);
    *count = (int)value->count;
    return texts;
}

static const int32_t *read_token_types(Keys *keys, Model *model) {
    const char *key = "tokenizer.ggml.token_type";
    const GgufValue *value = find(keys, key);
    if (!value || value->type != GGUF_I32 || value->count != (size_t)model->vocabulary.token_count) {
        refuse(keys, key, "does not have a 32-bit integer for each token");
        return NULL;
    }
    int32_t *types = model_allocate(model, value->count * sizeof *types, keys->error);
    keys->failed |= !types;
    return types ? memcpy(types, value->data, value->count * sizeof *types) : NULL;
}

static void read_vocabulary(Keys *keys, Model *model) {
    Vocabulary *vocabulary = &model->vocabulary;
    if (!text_is(text(keys, "tokenizer.ggml.model"), "gpt2"))
        refuse(keys, "tokenizer.ggml.model", "is not \"gpt2\", the family's kind of tokenizer");
    if (!text_is(text(keys, "tokenizer.ggml.pre"), "qwen35"))
        refuse(keys, "tokenizer.ggml.pre", "is not \"qwen35\", the family's way to split text");
    vocabulary->tokens = read_strings(keys, model, "tokenizer.ggml.tokens", MAX_VOCABULARY, &vocabulary->token_count);
    vocabulary->merges = read_strings(keys, model, "tokenizer.ggml.merges", MAX_MERGES, &vocabulary->merge_count);
    vocabulary->token_types = read_token_types(keys, model);
    vocabulary->chat_template = text(keys, "tokenizer.chat_template");
    vocabulary->eos_token = integer(keys, "tokenizer.ggml.eos_token_id", REQUIRED);
    if (vocabulary->eos_token >= vocabulary->token_count)
        refuse(keys, "tokenizer.ggml.eos_token_id", "is past the end of the vocabulary");
    model->shape.vocabulary_size = vocabulary->token_count;
}

static double advice(const Keys *keys, const char *key) {
    const GgufValue *value = find(keys, key);
    return value ? gguf_number(value, 0) : NAN;
}

static bool read_description(const Keys *keys, Model *model) {
    return model_describe(model, text(keys, "general.name"), advice(keys, "general.sampling.temp"),
                          advice(keys, "general.sampling.top_p"), advice(keys, "general.sampling.top_k"), keys->error);
}

bool model_load(Model *model, const char *path, Error *error) {
    struct ModelStorage *storage = model->storage;
    storage->gguf = gguf_open(path, error);
    Keys keys = {.gguf = storage->gguf, .architecture = "", .error = error};
    if (!storage->gguf || !read_architecture(&keys))
        return false;
    bool is_attention[MAX_LAYERS];
    read_shape(&keys, model);
    read_layer_kinds(&keys, is_attention);
    read_vocabulary(&keys, model);
    storage->is_tied = !gguf_tensor(storage->gguf, "output.weight");
    return !keys.failed && read_description(&keys, model) && model_lay_out(model, is_attention, error) &&
           model_bind(model, error);
}
