// Which files of a Hugging Face repository make up the model that was asked for.
#pragma once

#include <stdint.h>

#include "common/array.h"
#include "common/error.h"

typedef struct {
    char *path;   // within the repository
    char *digest; // NULL in a listing of the cache
    int64_t size;
    bool chosen;
} HubFile;

typedef ARRAY(HubFile) HubFiles;

// `wanted` is a file's path, a quantisation such as "Q4_K_M", or NULL for the usual one. Marks the chosen files: a
// GGUF, all parts of a split one, or safetensors with their JSON. Returns the path to open: "" is the folder itself.
const char *hub_choose(HubFiles *files, const char *wanted, Error *error);

// Whether the files hold all that a safetensors model needs. Other tools may have cached only a part of one.
bool hub_has_whole_folder(const HubFiles *files);
