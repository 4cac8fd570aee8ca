// Seeded models: a real model's shapes and types, or a cut-down form of them, with weights that need no file.
#include "engine/model/seeded.h"

#include "engine/model/storage.h"

#include <stdio.h>
#include <stdlib.h>
#include <strings.h>

enum { MIXED_TYPES = -1, FULL_VOCABULARY = 248320 };

// All are ints, so that one table can set them.
typedef struct {
    int layers, width, query_heads, kv_heads, key_heads, value_heads, ffn;
    int experts, experts_used, expert_width;
    int tied, mtp;
    int vocabulary, context, type, seed;
} Recipe;

static const struct {
    const char *name;
    Recipe recipe;
} presets[] = {
    {"35b", {40, 2048, 16, 2, 16, 32, 512, 256, 8, 512, 0, 1, FULL_VOCABULARY, 262144, MIXED_TYPES, 0}},
    {"27b", {64, 5120, 24, 4, 16, 48, 17408, 0, 0, 0, 0, 1, FULL_VOCABULARY, 262144, MIXED_TYPES, 0}},
    {"4b", {32, 2560, 16, 4, 16, 32, 9216, 0, 0, 0, 1, 1, FULL_VOCABULARY, 262144, MIXED_TYPES, 0}},
    {"0.8b", {24, 1024, 8, 2, 16, 16, 3584, 0, 0, 0, 1, 1, FULL_VOCABULARY, 262144, MIXED_TYPES, 0}},
};

static bool parse_type(const char *value, int *type, Error *error) {
    for (*type = 0; *type <= TYPE_MXFP4; ++*type)
        if (quant_block((TensorType)*type).weights && strcasecmp(value, tensor_type_name((unsigned)*type)) == 0)
            return true;
    return error_set(error, ERROR_INVALID, "type \"%s\" is not one of%s", value, tensor_types_read);
}

static bool parse_override(Recipe *recipe, char *override, Error *error) {
    // clang-format off
    const struct { const char *name; int *value; } fields[] = {
        {"layers", &recipe->layers},           {"width", &recipe->width},       {"ffn", &recipe->ffn},
        {"query_heads", &recipe->query_heads}, {"kv_heads", &recipe->kv_heads}, {"key_heads", &recipe->key_heads},
        {"value_heads", &recipe->value_heads}, {"experts", &recipe->experts},   {"experts_used", &recipe->experts_used},
        {"expert_width", &recipe->expert_width}, {"tied", &recipe->tied},       {"mtp", &recipe->mtp},
        {"vocabulary", &recipe->vocabulary},   {"context", &recipe->context},   {"seed", &recipe->seed},
    };
    // clang-format on
    const char *name = strsep(&override, "="), *value = override ? override : "";
    if (strcmp(name, "type") == 0)
        return parse_type(value, &recipe->type, error);
    char names[256] = "type";
    for (size_t i = 0; i < sizeof fields / sizeof *fields; i++) {
        snprintf(names + strlen(names), sizeof names - strlen(names), ", %s", fields[i].name);
        if (strcmp(name, fields[i].name) != 0)
            continue;
        char *end;
        long number = strtol(value, &end, 10);
        if (end == value || *end || number < 0 || number > INT32_MAX)
            return error_set(error, ERROR_INVALID, "%s needs a whole number, not \"%s\"", name, value);
        *fields[i].value = (int)number;
        return true;
    }
    return error_set(error, ERROR_INVALID, "\"%s\" cannot be set; these can: %s", name, names);
}

// Cuts up `description`.
static bool parse_recipe(char *description, Recipe *recipe, Error *error) {
    const char *name = strsep(&description, ",");
    size_t preset = 0, preset_count = sizeof presets / sizeof *presets;
    while (preset < preset_count && strcasecmp(name, presets[preset].name) != 0)
        preset++;
    if (preset == preset_count)
        return error_set(error, ERROR_INVALID, "the seeded shapes are 35b, 27b, 4b and 0.8b");
    *recipe = presets[preset].recipe;
    while (description)
        if (!parse_override(recipe, strsep(&description, ","), error))
            return false;
    return true;
}

// The mix of Qwen3.6-35B-A3B-MXFP4_MOE.gguf, which keeps more bits in some of its last layers.
static TensorType mixed_type(const TensorEntry *entry, int layer_count) {
    int from_end = layer_count - entry->layer;
    switch (entry->role) {
    case ROLE_GATES:
        return TYPE_F32;
    case ROLE_ROUTER:
        return from_end == 0 ? TYPE_BF16 : TYPE_F32;
    case ROLE_EXPERT_IN:
        return from_end == 1 ? TYPE_Q5_K : TYPE_MXFP4;
    case ROLE_EXPERT_OUT:
        return from_end == 1 || from_end == 2 || from_end == 6 ? TYPE_Q6_K : TYPE_Q5_K;
    default:
        return TYPE_Q8_0;
    }
}

// Layers add little to the residual stream, so tokens stay distinct and routing stays spread.
static float deviation_of(const TensorEntry *entry, bool is_tied) {
    float unit = 1 / sqrtf((float)entry->tensor->columns);
    switch (entry->role) {
    case ROLE_EMBEDDING:
        return is_tied ? 3 * unit : 1;
    case ROLE_HEAD:
        return 3 * unit;
    case ROLE_OUTPUT:
        return 0.25f * unit;
    default:
        return unit;
    }
}

// No libm, and doubles in which every step is exact or rounded once, so that all hosts get the same fingerprint.
static float small_value(const TensorEntry *entry, size_t index) {
    const Tensor *tensor = entry->tensor;
    float normal = seeded_normal(tensor->seed, index);
    double uniform = (double)(seeded_bits(tensor->seed, index) >> 40) / (1 << 24);
    switch (entry->role) {
    case ROLE_NORM:
        return (float)(1 + (double)0.1f * normal);
    case ROLE_DECAY: { // -exp(x), x uniform in -6 to 1
        double power = 1 + (7 * uniform - 6) / (1 << 16);
        for (int i = 0; i < 16; i++)
            power *= power;
        return (float)-power;
    }
    case ROLE_DECAY_BIAS:
        return (float)(-3 * uniform);
    default:
        return normal * tensor->deviation;
    }
}

static bool seed_tensor(Model *model, const Recipe *recipe, int index, Error *error) {
    const TensorEntry *entry = &model->storage->entries[index];
    Tensor *tensor = entry->tensor;
    tensor->seed = mix_bits((uint64_t)recipe->seed << 32 | (uint32_t)(index + 1));
    tensor->deviation = deviation_of(entry, recipe->tied);
    if (role_is_matrix(entry->role)) {
        tensor->type = recipe->type == MIXED_TYPES ? mixed_type(entry, recipe->layers) : (TensorType)recipe->type;
        return true;
    }
    tensor->type = TYPE_F32;
    float *values = model_allocate(model, tensor_bytes(tensor), error);
    for (size_t i = 0; values && i < tensor_bytes(tensor) / sizeof(float); i++)
        values[i] = small_value(entry, i);
    tensor->data = (const uint8_t *)values;
    return values != NULL;
}

bool model_seed(Model *model, const char *description, Error *error) {
    size_t size = sizeof "seeded:" + strlen(description);
    char *name = model_allocate(model, size, error);
    Recipe recipe = {0};
    if (!name || !parse_recipe(memcpy(name, description, strlen(description) + 1), &recipe, error))
        return false;
    snprintf(name, size, "seeded:%s", description);
    model->name = name;
    model->shape = (Shape){
        .width = recipe.width,
        .vocabulary_size = recipe.vocabulary,
        .context = recipe.context,
        .layer_count = recipe.layers,
        .query_heads = recipe.query_heads,
        .kv_heads = recipe.kv_heads,
        .gdn_key_heads = recipe.key_heads,
        .gdn_value_heads = recipe.value_heads,
        .shared_width = recipe.ffn,
        .expert_count = recipe.experts,
        .experts_used = recipe.experts ? recipe.experts_used : 0,
        .expert_width = recipe.experts ? recipe.expert_width : 0,
        .norm_epsilon = 1e-6f,
        .rope_base = 1e7f,
    };
    model->sampling.temperature = 1;
    model->sampling.top_p = 0.95f;
    model->sampling.top_k = 20;
    model->has_mtp = recipe.mtp;
    model->storage->is_tied = recipe.tied;
    bool is_attention[MAX_LAYERS];
    for (int layer = 0; layer < MAX_LAYERS; layer++)
        is_attention[layer] = layer % 4 == 3;
    if (!model_lay_out(model, is_attention, error) || !model_seed_vocabulary(model, error))
        return false;
    for (int i = 0; i < model->storage->entry_count; i++)
        if (!seed_tensor(model, &recipe, i, error))
            return false;
    return true;
}
