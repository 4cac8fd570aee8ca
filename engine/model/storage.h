// What the sources of a Model share: GGUF files (load.c), safetensors folders (folder.c) and seeds (seeded.c). Private
// to this folder.
#pragma once

#include "engine/model/gguf.h"
#include "engine/model/tensors.h"

enum { MAX_LAYERS = 256, MAX_HEADS = 128, MAX_FFN_WIDTH = 1 << 16, MAX_VOCABULARY = 1 << 20, MAX_CONTEXT = 1 << 24 };

struct ModelStorage {
    Gguf *gguf;
    TensorEntry *entries;
    int entry_count;
    bool is_tied;
    void **owned;
    int owned_count;
};

// Zeroed memory that is freed with the model, or NULL if there is not that much.
void *model_allocate(Model *model, size_t size, Error *error);

// Of all its tensors, whose types must be set.
size_t model_bytes(const Model *model);
// Fails, with the remedy, if they would not fit in memory.
bool model_check_room(const Model *model, const char *remedy, Error *error);

// A file's text for a message or a label: short, and without control characters.
const char *text_printable(Text text, char *out, size_t size);
// Sets the name, which may be empty, and the recommended sampling, which is NaN where there is none. Needs the shape.
bool model_describe(Model *model, Text name, double temperature, double top_p, double top_k, Error *error);

// Checks the shape, then makes the layers and gives every tensor its name and sizes. The caller has set the shape
// (but for the counts of layers by kind), has_mtp and is_tied. `is_attention` has an entry for each layer of the trunk.
bool model_lay_out(Model *model, const bool *is_attention, Error *error);

bool model_load(Model *model, const char *path, Error *error);
bool model_bind(Model *model, Error *error);

bool model_load_folder(Model *model, const char *folder, FolderWeights weights, Error *error);

// `description` is what follows "seeded:".
bool model_seed(Model *model, const char *description, Error *error);
bool model_seed_vocabulary(Model *model, Error *error);
