// Structured output: what a reply may be, compiled from JSON schemas. It does not depend on the vocabulary, so the
// router compiles it to refuse what cannot be enforced, and the node compiles it again for a Matcher.
//
// Whatever a grammar allows is valid under its schema, but not the reverse: properties come in the schema's order,
// an object that declares properties has no others, and whitespace and the digits of a number are limited.
#pragma once

#include "common/error.h"

#include <json-c/json_object.h>

typedef struct Grammar Grammar;

// `constraint` is an object, so that it travels as text. Every member is optional:
//   "schema"    the content is JSON of this schema; without it, the content is free
//   "tools"     those that may be called, as in Conversation. A keyword that cannot be enforced is refused if the
//               function has "strict": true, and otherwise leaves its value free
//   "required"  true: the reply is calls, with no content
//   "parallel"  false: at most one call
// A refusal names the keyword. The grammar is read-only and does not refer to `constraint`.
Grammar *grammar_compile(json_object *constraint, Error *error);
void grammar_free(Grammar *grammar);
