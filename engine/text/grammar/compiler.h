// Compiles JSON schemas into rules. Shared by value.c (references, unions and scalars) and container.c.
#pragma once

#include "engine/text/call.h"
#include "engine/text/grammar/program.h"
#include "engine/text/schema.h"

// Where a value stands.
typedef enum {
    FORM_JSON,
    FORM_PARAMETER, // in a tool call, where a string has no quotes or escapes
    FORM_ARGUMENTS, // all of a call's <parameter> tags, for an object
} Form;

typedef struct {
    json_object *schema;
    unsigned types;
    Form form;
    Label rule;
} Compiled;

typedef struct {
    Grammar *grammar;
    json_object *root; // of references
    bool is_lenient;   // what would be refused is left free
    ARRAY(Compiled) compiled;
    int depth, effort;
    Label tag_name, gap, integer, number, characters[RUN_KIND_COUNT], any_value; // rules
    Error *error; // its status is ERROR_NONE until something fails
} Compiler;

void compiler_init(Compiler *compiler, Grammar *grammar, Error *error);
// Starts on a schema that is the root of its own references.
Label compile_root(Compiler *compiler, json_object *schema, Form form, bool is_lenient);

// Each returns a rule. A NULL schema allows anything; `types` are JsonType bits that narrow it.
Label compile_value(Compiler *compiler, json_object *schema, unsigned types, Form form);
Label compile_array(Compiler *compiler, json_object *schema);
Label compile_object(Compiler *compiler, json_object *schema, Form form);
Label compile_constant(Compiler *compiler, json_object *value, Form form);

// Keeps the first failure, and returns LABEL_FAIL.
Label compiler_refuse(Compiler *compiler, const char *keyword, const char *why);
// The value of a keyword such as minItems.
int32_t compiler_count(Compiler *compiler, json_object *schema, const char *keyword, int32_t absent);
// The first keyword that restricts a value, other than "type" and `except`; else NULL.
const char *schema_other_keyword(json_object *schema, const char *except);
// Whether an object of this schema is always written with the property.
bool schema_always_has(json_object *schema, const char *key);
