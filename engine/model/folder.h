// The steps of reading a Hugging Face folder: folder.c takes them in order. Private to this folder.
#pragma once

#include "engine/model/safetensors.h"
#include "engine/model/storage.h"

#include <json-c/json_object.h>

// Sets the shape from config.json. `is_attention` gets an entry for each layer.
bool folder_read_shape(json_object *config, Shape *shape, bool is_attention[MAX_LAYERS], Error *error);
// What config.json says of the language model, which may be one part of several.
json_object *folder_text_config(json_object *config);

// The shape must have been checked.
bool folder_read_vocabulary(Model *model, const char *folder, Error *error);

// Gives every tensor of a model that is laid out its type and its weights, in the model's own memory.
bool folder_read_tensors(Model *model, Safetensors *files, FolderWeights weights, Error *error);
