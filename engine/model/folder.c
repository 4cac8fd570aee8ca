// Reads a Model from a folder as transformers saves it.
#include "engine/model/folder.h"

#include "common/memory.h"
#include "engine/model/file.h"
#include "engine/text/json.h"

#include <errno.h>
#include <math.h>

#define CONFIG_FILE "config.json"

// The folder's name, or the repository's in the hub's cache: .../models--OWNER--REPO/snapshots/COMMIT.
static Text name_of(const char *path) {
    Text text = text_of_string(path);
    Text cached = text_after_last(text, TEXT("/models--"));
    size_t end = text_find(cached, TEXT("/snapshots/"));
    if (cached.length < text.length && end < cached.length)
        return text_after_last(text_before(cached, end), TEXT("--"));
    return text_after_last(text, TEXT("/"));
}

static double advice(json_object *generation, const char *key) {
    json_object *value = json_member(generation, key);
    errno = 0;
    double number = json_object_get_double(value);
    return value && errno == 0 ? number : NAN;
}

static bool read_description(Model *model, const char *folder, Error *error) {
    json_object *generation = file_read_json(folder, "generation_config.json", true, error);
    char *path = realpath(folder, NULL);
    bool is_read = generation && model_describe(model, name_of(path ? path : folder), advice(generation, "temperature"),
                                                advice(generation, "top_p"), advice(generation, "top_k"), error);
    free(path);
    json_object_put(generation);
    return is_read;
}

static bool says_tied(json_object *config) {
    return json_object_get_boolean(json_member(config, "tie_word_embeddings"));
}

static bool read_model(Model *model, const char *folder, json_object *config, FolderWeights weights, Error *error) {
    bool is_attention[MAX_LAYERS];
    if (!folder_read_shape(config, &model->shape, is_attention, error))
        return error_wrap(error, CONFIG_FILE);
    Safetensors *files = safetensors_open(folder, error);
    if (!files)
        return false;
    // The tensors decide: transformers drops the MTP block when it saves, but leaves it in the config.
    model->has_mtp = safetensors_has(files, "mtp.fc.weight");
    model->storage->is_tied =
        !safetensors_has(files, "lm_head.weight") && (says_tied(config) || says_tied(folder_text_config(config)));
    bool is_read = model_lay_out(model, is_attention, error) && read_description(model, folder, error) &&
                   folder_read_vocabulary(model, folder, error) && folder_read_tensors(model, files, weights, error);
    safetensors_close(files);
    return is_read;
}

bool model_load_folder(Model *model, const char *folder, FolderWeights weights, Error *error) {
    if (file_exists(folder, "adapter_config.json") && !file_exists(folder, CONFIG_FILE))
        return error_set(error, ERROR_INVALID, "this is an adapter, not a model; merge it into its base model first");
    if (!file_exists(folder, CONFIG_FILE))
        return error_set(error, ERROR_NOT_FOUND,
                         "this folder has no " CONFIG_FILE "; name a GGUF file, or the folder of a safetensors model");
    json_object *config = file_read_json(folder, CONFIG_FILE, false, error);
    bool is_read = config && read_model(model, folder, config, weights, error);
    json_object_put(config);
    return is_read;
}

bool model_check_config(const char *folder, const char *name, Error *error) {
    json_object *config = file_read_json(folder, name, false, error);
    bool fits = config && folder_read_shape(config, &(Shape){0}, (bool[MAX_LAYERS]){0}, error);
    json_object_put(config);
    return fits;
}
