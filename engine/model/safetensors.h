// The safetensors files of a folder, mapped into memory: model.safetensors, or the shards that its index names. Opening
// checks that every tensor lies within its file, so a damaged or hostile one gives an error. What the names mean is
// folder_tensors.c's business.
#pragma once

#include "common/error.h"
#include "engine/model/quant.h"

typedef struct Safetensors Safetensors;

typedef struct {
    TensorType type;     // F32, F16 or BF16
    const uint8_t *data; // not aligned
} StoredTensor;

Safetensors *safetensors_open(const char *folder, Error *error);
// Takes NULL.
void safetensors_close(Safetensors *files);

bool safetensors_has(const Safetensors *files, const char *name);
// Fails unless the tensor is there, holds floats, and is `experts` x `rows` x `columns`, give or take sizes of 1.
bool safetensors_take(Safetensors *files, const char *name, int experts, int rows, int columns, StoredTensor *tensor,
                      Error *error);
// The name of a tensor that starts with `prefix` and was never taken, or NULL.
const char *safetensors_untaken(const Safetensors *files, const char *prefix);
