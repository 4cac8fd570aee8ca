// A model's tensors as a list, for the code that treats them all alike.
#pragma once

#include "engine/model/model.h"

typedef enum {
    ROLE_NORM, // this and the next three are always F32 and in memory
    ROLE_CONV,
    ROLE_DECAY,
    ROLE_DECAY_BIAS,
    ROLE_EMBEDDING,
    ROLE_HEAD,
    ROLE_GATES,      // GDN's alpha and beta
    ROLE_ROUTER,     // of the experts and of the shared expert
    ROLE_MATRIX,     // any other that every token reads
    ROLE_OUTPUT,     // the same, when its result joins the residual stream
    ROLE_EXPERT_IN,  // gate and up
    ROLE_EXPERT_OUT, // down
} TensorRole;

typedef struct {
    Tensor *tensor;
    TensorRole role;
    int layer;     // -1 outside the layers; layer_count in the MTP block
    char name[48]; // as in a GGUF file
} TensorEntry;

static inline bool role_is_matrix(TensorRole role) {
    return role >= ROLE_EMBEDDING;
}

// Every tensor once: a tied head is not listed. Returns their number.
int model_tensors(const Model *model, const TensorEntry **entries);

// Such as "Q8_0", also for most of the GGUF types that Baton does not read; NULL for an unknown id.
const char *tensor_type_name(unsigned type);
// The names of those that it reads, each after a space.
extern const char tensor_types_read[];

// Writes `count` rows of a tensor as stored, from row `first` counted across its experts, whether it is seeded or not.
void tensor_copy_rows(const Tensor *tensor, size_t first, size_t count, uint8_t *out);

// A model with all its weights in memory of its own, where a test may change them. The original must outlive it.
Model *model_materialise(const Model *model, Error *error);
