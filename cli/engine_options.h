// The options of every command that runs a model: put `{"Model", engine_options, offsetof(Settings, engine)}` among
// its groups.
#pragma once

#include "common/options.h"
#include "engine/engine.h"

typedef struct {
    const char *model;
    const char *device;
    FolderWeights weights;
    EngineOptions options; // engine_options_open_model() sets its device
} EngineSettings;

extern const Option engine_options[];

#define NO_MODEL_MESSAGE "name a model with -m: a GGUF file, a safetensors folder, or hf:OWNER/REPO[:FILE]"

// Works out the device and opens the model, ready for engine_open(model, &settings->options, error).
Model *engine_options_open_model(EngineSettings *settings, Error *error);

// As --kv spells it.
const char *kv_type_name(KvType type);
