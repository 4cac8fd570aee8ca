// Structured output for one request: its grammar, and the mask for its next step.
#pragma once

#include "common/error.h"
#include "proto/node.pb-c.h"

#include <stdint.h>

typedef struct {
    struct Grammar *grammar;
    struct Matcher *matcher;
    const uint32_t *mask; // as in StepItem
    Error error;          // why the request cannot go on, if it cannot
} Constraint;

struct Lexicon;

// For a message that has a constraint. Starts after its `generated` tokens.
Constraint *constraint_create(const Node__Generate *message, const struct Lexicon *lexicon, Error *error);
void constraint_destroy(Constraint *constraint);

// Takes the reply's next tokens, and makes the mask for what follows them.
bool constraint_advance(Constraint *constraint, const int32_t *tokens, size_t count);
// A MaskAfter. It spoils `mask` until the next advance.
const uint32_t *constraint_mask_after(void *constraint, const int32_t *drafts, int count);
