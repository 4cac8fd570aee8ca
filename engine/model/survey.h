// What a model's weights add up to, and whether they decode to numbers.
#pragma once

#include "engine/model/tensors.h"

enum { TYPE_ID_COUNT = TYPE_MXFP4 + 1 };

typedef struct {
    int tensors;
    size_t weights, bytes;
    size_t checked; // weights decoded
    double squares; // of those
} TypeSurvey;

typedef struct {
    TypeSurvey types[TYPE_ID_COUNT];
    size_t weights, bytes, mtp_bytes;
    size_t shared_bytes, expert_bytes, head_bytes; // read to decode one token
    const Tensor *damaged;                         // the first with a weight that is not finite, or NULL
} Survey;

// Decodes every row, or else a few that are spread over each tensor.
Survey model_survey(const Model *model, bool every_row);
