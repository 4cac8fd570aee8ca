// Finds a Model's tensors under transformers' names, and refuses by name whatever does not fit.
#include "common/progress.h"
#include "common/thread.h"
#include "engine/model/convert.h"
#include "engine/model/folder.h"

#include <stdio.h>

enum { NAME_BYTES = 128 };

// A name that starts with a dot follows its layer's, or else the language model's.
static const struct Source {
    const char *ours, *theirs;
    Change change;
} sources[] = {
    {"token_embd.weight", ".embed_tokens.weight"},
    {"output_norm.weight", ".norm.weight", CHANGE_ADD_ONE},
    {"output.weight", "lm_head.weight"},
    {"attn_norm.weight", ".input_layernorm.weight", CHANGE_ADD_ONE},
    {"post_attention_norm.weight", ".post_attention_layernorm.weight", CHANGE_ADD_ONE},
    {"attn_qkv.weight", ".linear_attn.in_proj_qkv.weight", CHANGE_TILE_ROWS},
    {"attn_gate.weight", ".linear_attn.in_proj_z.weight", CHANGE_TILE_ROWS},
    {"ssm_alpha.weight", ".linear_attn.in_proj_a.weight", CHANGE_TILE_ROWS},
    {"ssm_beta.weight", ".linear_attn.in_proj_b.weight", CHANGE_TILE_ROWS},
    {"ssm_conv1d.weight", ".linear_attn.conv1d.weight", CHANGE_TILE_ROWS},
    {"ssm_a", ".linear_attn.A_log", CHANGE_TILE_COLUMNS | CHANGE_NEGATED_EXP},
    {"ssm_dt.bias", ".linear_attn.dt_bias", CHANGE_TILE_COLUMNS},
    {"ssm_norm.weight", ".linear_attn.norm.weight"},
    {"ssm_out.weight", ".linear_attn.out_proj.weight", CHANGE_TILE_COLUMNS},
    {"attn_q.weight", ".self_attn.q_proj.weight"},
    {"attn_k.weight", ".self_attn.k_proj.weight"},
    {"attn_v.weight", ".self_attn.v_proj.weight"},
    {"attn_q_norm.weight", ".self_attn.q_norm.weight", CHANGE_ADD_ONE},
    {"attn_k_norm.weight", ".self_attn.k_norm.weight", CHANGE_ADD_ONE},
    {"attn_output.weight", ".self_attn.o_proj.weight"},
    {"ffn_gate.weight", ".mlp.gate_proj.weight"},
    {"ffn_up.weight", ".mlp.up_proj.weight"},
    {"ffn_down.weight", ".mlp.down_proj.weight"},
    {"ffn_gate_shexp.weight", ".mlp.shared_expert.gate_proj.weight"},
    {"ffn_up_shexp.weight", ".mlp.shared_expert.up_proj.weight"},
    {"ffn_down_shexp.weight", ".mlp.shared_expert.down_proj.weight"},
    {"ffn_gate_inp.weight", ".mlp.gate.weight"},
    {"ffn_gate_inp_shexp.weight", ".mlp.shared_expert_gate.weight"},
    {"ffn_gate_exps.weight", "gate"}, // see find_experts()
    {"ffn_up_exps.weight", "up"},
    {"ffn_down_exps.weight", "down"},
    {"nextn.eh_proj.weight", "mtp.fc.weight"},
    {"nextn.enorm.weight", "mtp.pre_fc_norm_embedding.weight", CHANGE_ADD_ONE},
    {"nextn.hnorm.weight", "mtp.pre_fc_norm_hidden.weight", CHANGE_ADD_ONE},
    {"nextn.shared_head_norm.weight", "mtp.norm.weight", CHANGE_ADD_ONE},
};

typedef struct {
    Model *model;
    Safetensors *files;
    const char *root; // of the language model's names
} Search;

static const struct Source *source_of(const TensorEntry *entry) {
    const char *name = entry->layer < 0 ? entry->name : strchr(entry->name + strlen("blk."), '.') + 1;
    const struct Source *source = sources;
    while (strcmp(source->ours, name) != 0)
        source++;
    return source;
}

// Experts come one by one, or all in one tensor, where each has its up rows after its gate rows.
static bool find_experts(const Search *search, const char *layer, const char *part, Conversion *job, Error *error) {
    const Tensor *tensor = job->tensor;
    bool is_down = strcmp(part, "down") == 0;
    char name[2 * NAME_BYTES];
    snprintf(name, sizeof name, "%s.mlp.experts.%s_proj", layer, is_down ? "down" : "gate_up");
    if (!safetensors_has(search->files, name)) {
        bool found = true;
        for (int expert = 0; found && expert < tensor->experts; expert++) {
            snprintf(name, sizeof name, "%s.mlp.experts.%d.%s_proj.weight", layer, expert, part);
            found = safetensors_take(search->files, name, 1, tensor->rows, tensor->columns, &job->slabs[expert], error);
        }
        return found;
    }
    int rows = is_down ? tensor->rows : 2 * tensor->rows, first_row = strcmp(part, "up") == 0 ? tensor->rows : 0;
    StoredTensor all;
    if (!safetensors_take(search->files, name, tensor->experts, rows, tensor->columns, &all, error))
        return false;
    size_t row_bytes = quant_bytes(all.type, (size_t)tensor->columns);
    for (int expert = 0; expert < tensor->experts; expert++)
        job->slabs[expert] = (StoredTensor){all.type, all.data + (size_t)(expert * rows + first_row) * row_bytes};
    return true;
}

static bool find(const Search *search, const TensorEntry *entry, Conversion *job, Error *error) {
    const struct Source *source = source_of(entry);
    const Tensor *tensor = job->tensor = entry->tensor;
    job->shape = &search->model->shape;
    job->change = source->change;
    char parent[NAME_BYTES], name[2 * NAME_BYTES];
    if (entry->layer == job->shape->layer_count)
        snprintf(parent, sizeof parent, "mtp.layers.0");
    else
        snprintf(parent, sizeof parent, entry->layer < 0 ? "%s" : "%s.layers.%d", search->root, entry->layer);
    if (entry->role == ROLE_EXPERT_IN || entry->role == ROLE_EXPERT_OUT)
        return find_experts(search, parent, source->theirs, job, error);
    snprintf(name, sizeof name, "%s%s", source->theirs[0] == '.' ? parent : "", source->theirs);
    return safetensors_take(search->files, name, 1, tensor->rows, tensor->columns, job->slabs, error);
}

// The types of llama.cpp's converter, for Q8_0.
static TensorType choose_type(const TensorEntry *entry, const Conversion *job, FolderWeights weights) {
    if (!role_is_matrix(entry->role) || entry->role == ROLE_ROUTER)
        return TYPE_F32;
    if (weights == WEIGHTS_Q8_0)
        return TYPE_Q8_0;
    for (int expert = 1; expert < entry->tensor->experts; expert++)
        if (job->slabs[expert].type != job->slabs[0].type)
            return TYPE_F32;
    return job->slabs[0].type;
}

// A scale or a bias that went unread would give wrong answers without a sign. The vision tower lies outside these.
static bool check_all_taken(const Search *search, Error *error) {
    char layers[NAME_BYTES];
    snprintf(layers, sizeof layers, "%s.layers.", search->root);
    const char *name = safetensors_untaken(search->files, layers);
    name = name ? name : safetensors_untaken(search->files, "lm_head.");
    return !name ||
           error_set(error, ERROR_INVALID, "it has a tensor %s, which is no part of the models that Baton runs", name);
}

static bool convert_all(const Search *search, Conversion *job, Error *error) {
    Model *model = search->model;
    Parallel *parallel = parallel_create(thread_cpu_count());
    Progress progress = progress_start_bytes("converting the weights", (int64_t)model_bytes(model));
    bool ok = true;
    for (int i = 0; ok && i < model->storage->entry_count; i++) {
        const TensorEntry *entry = &model->storage->entries[i];
        int64_t size = (int64_t)tensor_bytes(entry->tensor);
        entry->tensor->data = job->out = model_allocate(model, (size_t)size, error);
        ok = job->out && find(search, entry, job, error) && convert_tensor(job, parallel, error);
        progress_advance(&progress, size, progress.worked + size);
    }
    progress_clear(&progress);
    parallel_destroy(parallel);
    return ok;
}

// Everything is found and checked before the long work starts.
bool folder_read_tensors(Model *model, Safetensors *files, FolderWeights weights, Error *error) {
    bool is_nested = safetensors_has(files, "model.language_model.embed_tokens.weight");
    Search search = {model, files, is_nested ? "model.language_model" : "model"};
    Conversion job = {0};
    for (int i = 0; i < model->storage->entry_count; i++) {
        const TensorEntry *entry = &model->storage->entries[i];
        if (!find(&search, entry, &job, error))
            return false;
        entry->tensor->type = choose_type(entry, &job, weights);
    }
    return check_all_taken(&search, error) &&
           model_check_room(model, "use a GGUF of it, which is mapped and not copied", error) &&
           convert_all(&search, &job, error);
}
