#include "node/constraint.h"

#include "common/memory.h"
#include "engine/text/grammar/matcher.h"

#include <json-c/json_tokener.h>

enum { MAX_DEPTH = 256 }; // more than a router lets in

static Grammar *compile(const char *text, Error *error) {
    json_tokener *tokener = json_tokener_new_ex(MAX_DEPTH);
    json_object *json = tokener ? json_tokener_parse_ex(tokener, text, -1) : NULL;
    Grammar *grammar = json ? grammar_compile(json, error) : NULL;
    if (!json)
        error_set(error, ERROR_INVALID, "the constraint is not JSON");
    json_object_put(json);
    if (tokener)
        json_tokener_free(tokener);
    return grammar;
}

Constraint *constraint_create(const Node__Generate *message, const Lexicon *lexicon, Error *error) {
    Grammar *grammar = compile(message->constraint, error);
    if (!grammar)
        return NULL;
    Constraint *constraint = memory_alloc(1, sizeof *constraint);
    *constraint = (Constraint){grammar, matcher_open(lexicon, grammar, message->in_reasoning)};
    if (constraint_advance(constraint, message->generated, message->n_generated))
        return constraint;
    error_set(error, ERROR_INVALID, "%s", constraint->error.message);
    constraint_destroy(constraint);
    return NULL;
}

void constraint_destroy(Constraint *constraint) {
    if (!constraint)
        return;
    matcher_close(constraint->matcher);
    grammar_free(constraint->grammar);
    free(constraint);
}

bool constraint_advance(Constraint *constraint, const int32_t *tokens, size_t count) {
    for (size_t i = 0; i < count; i++)
        if (!matcher_accept(constraint->matcher, tokens[i]))
            return error_set(&constraint->error, ERROR_INVALID, "the reply has a token that its schema does not allow");
    constraint->mask = matcher_mask(constraint->matcher, &constraint->error);
    return constraint->mask != NULL;
}

const uint32_t *constraint_mask_after(void *constraint, const int32_t *drafts, int count) {
    return matcher_mask_after(((Constraint *)constraint)->matcher, drafts, count);
}
