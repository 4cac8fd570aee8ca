// Points a Model's tensors at a GGUF file's bytes, and refuses by name whatever does not fit.
#include "common/array.h"
#include "engine/model/storage.h"

#include <stdio.h>

enum { MAX_PARTS = 3 };

// Converters may store the matrices that read one input as one tensor, the rows of each part after the last's.
static const struct {
    const char *whole, *parts[MAX_PARTS];
} fusions[] = {
    {"ffn_gate_up_exps", {"ffn_gate_exps", "ffn_up_exps"}},
    {"attn_qkv_gate", {"attn_qkv", "attn_gate"}},
    {"ssm_beta_alpha", {"ssm_beta", "ssm_alpha"}},
    {"attn_qkv", {"attn_q", "attn_k", "attn_v"}},
};

typedef ARRAY(const GgufTensor *) Bound;

// Finds the bytes of a tensor whose name and sizes are set.
static bool bind(const Model *model, Tensor *tensor, bool is_matrix, Bound *bound, Error *error) {
    const GgufTensor *stored = gguf_tensor(model->storage->gguf, tensor->name);
    if (!stored)
        return error_set(error, ERROR_INVALID, "tensor %s is missing", tensor->name);
    const uint64_t sizes[GGUF_MAX_RANK] = {(uint64_t)tensor->columns, (uint64_t)tensor->rows, (uint64_t)tensor->experts,
                                           1};
    if (memcmp(stored->sizes, sizes, sizeof sizes) != 0)
        return error_set(error, ERROR_INVALID, "tensor %s is %zu x %zu x %zu, but the model's shape needs %d x %d x %d",
                         tensor->name, (size_t)stored->sizes[0], (size_t)stored->sizes[1], (size_t)stored->sizes[2],
                         tensor->columns, tensor->rows, tensor->experts);
    const char *type_name = tensor_type_name(stored->type);
    if (quant_block((TensorType)stored->type).weights == 0)
        return error_set(error, ERROR_INVALID,
                         "tensor %s has type %s (id %u), and Baton reads only%s; choose a file such as Q4_K_M or Q8_0",
                         tensor->name, type_name ? type_name : "unknown", stored->type, tensor_types_read);
    if (!is_matrix && stored->type != TYPE_F32)
        return error_set(error, ERROR_INVALID, "tensor %s has type %s, and must be F32", tensor->name, type_name);
    array_push(bound, stored);
    tensor->type = (TensorType)stored->type;
    tensor->data = gguf_tensor_data(stored, tensor_bytes(tensor), error);
    return tensor->data != NULL;
}

static Tensor *find_matrix(const Model *model, int layer, const char *part) {
    char name[sizeof model->storage->entries->name];
    snprintf(name, sizeof name, "blk.%d.%s.weight", layer, part);
    for (int i = 0; i < model->storage->entry_count; i++)
        if (strcmp(model->storage->entries[i].name, name) == 0)
            return model->storage->entries[i].tensor;
    return NULL;
}

// Back ends want a tensor's experts to follow each other, so fused ones cost a copy.
static bool take_rows(Model *model, const Tensor *whole, int first_row, Tensor *part, Error *error) {
    size_t row_bytes = tensor_row_bytes(whole), slab = row_bytes * (size_t)part->rows;
    const uint8_t *start = whole->data + row_bytes * (size_t)first_row;
    part->type = whole->type;
    uint8_t *copy = part->experts > 1 ? model_allocate(model, tensor_bytes(part), error) : NULL;
    for (size_t expert = 0; copy && expert < (size_t)part->experts; expert++)
        memcpy(copy + expert * slab, start + expert * row_bytes * (size_t)whole->rows, slab);
    part->data = part->experts > 1 ? copy : start;
    return part->data != NULL;
}

// Does nothing if the layer is not fused in this way.
static bool bind_fused(Model *model, int layer, size_t fusion, Bound *bound, Error *error) {
    char name[sizeof model->storage->entries->name];
    snprintf(name, sizeof name, "blk.%d.%s.weight", layer, fusions[fusion].whole);
    Tensor whole = {.name = name}, *parts[MAX_PARTS];
    int count = 0;
    if (!gguf_tensor(model->storage->gguf, name))
        return true;
    for (; count < MAX_PARTS && fusions[fusion].parts[count]; count++) {
        parts[count] = find_matrix(model, layer, fusions[fusion].parts[count]);
        if (!parts[count])
            return true;
        whole.columns = parts[count]->columns;
        whole.experts = parts[count]->experts;
        whole.rows += parts[count]->rows;
    }
    bool is_bound = bind(model, &whole, true, bound, error) && whole.data;
    for (int i = 0, row = 0; is_bound && i < count; row += parts[i++]->rows)
        is_bound = take_rows(model, &whole, row, parts[i], error);
    return is_bound;
}

// A scale or a bias that went unread would give wrong answers without a sign.
static bool check_all_bound(const Model *model, const Bound *bound, Error *error) {
    const GgufTensor *stored;
    for (size_t index = 0; (stored = gguf_tensor_at(model->storage->gguf, index)); index++) {
        char name[80];
        snprintf(name, sizeof name, "%.*s",
                 (int)(stored->name.length < sizeof name ? stored->name.length : sizeof name), stored->name.bytes);
        bool matters = strncmp(name, "blk.", 4) == 0 ? strtol(name + 4, NULL, 10) < model->shape.layer_count
                                                     : strncmp(name, "output", 6) == 0;
        for (size_t i = 0; matters && i < bound->count; i++)
            matters = bound->items[i] != stored;
        if (matters)
            return error_set(error, ERROR_INVALID, "it has a tensor %s, which is no part of the models that Baton runs",
                             name);
    }
    return true;
}

bool model_bind(Model *model, Error *error) {
    Bound bound = {0};
    bool is_bound = true;
    for (int layer = 0; layer < model->shape.layer_count + model->has_mtp; layer++)
        for (size_t fusion = 0; is_bound && fusion < COUNT_OF(fusions); fusion++)
            is_bound = bind_fused(model, layer, fusion, &bound, error);
    for (int i = 0; is_bound && i < model->storage->entry_count; i++) {
        const TensorEntry *entry = &model->storage->entries[i];
        is_bound = entry->tensor->data || bind(model, entry->tensor, role_is_matrix(entry->role), &bound, error);
    }
    is_bound = is_bound && check_all_bound(model, &bound, error);
    array_free(&bound);
    return is_bound;
}
