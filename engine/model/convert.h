// Turns a tensor as transformers stores it into one as a GGUF does. Private to this folder.
#pragma once

#include "common/parallel.h"
#include "engine/model/model.h"
#include "engine/model/safetensors.h"

// Bits. Tiling reorders GDN's value heads: transformers keeps those of one key head together, and GGUF deals them out.
typedef enum {
    CHANGE_ADD_ONE = 1,     // norms are stored centred on 0
    CHANGE_NEGATED_EXP = 2, // A_log
    CHANGE_TILE_ROWS = 4,
    CHANGE_TILE_COLUMNS = 8,
} Change;

typedef struct {
    const Shape *shape;
    const Tensor *tensor; // its type is Q8_0, F32 or that of every slab
    Change change;
    StoredTensor slabs[MAX_EXPERTS]; // one for each of the tensor's experts
    uint8_t *out;                    // tensor_bytes() of them
} Conversion;

// Releases the pages that it read. Fails on a weight that is not finite, or too large for Q8_0.
bool convert_tensor(const Conversion *job, Parallel *parallel, Error *error);
