// Typed reading of a request's JSON. A value of the wrong type or out of range sets the fault, which names its path,
// and reads as absent; so a reader runs straight through and looks at the fault once. A null counts as absent.
#pragma once

#include "router/fault.h"
#include "router/json.h"

// A field must not outlive its parent.
typedef struct Field {
    json_object *value; // NULL when absent
    Fault *fault;
    const struct Field *parent;
    const char *key; // NULL in an array
    int index;
} Field;

// The root, whose value the caller releases. It is absent if the text is not a JSON object.
Field field_parse_body(Text text, Fault *fault);

Field field_get(const Field *object, const char *key);
// The same, and its absence is a fault.
Field field_need(const Field *object, const char *key);
// The first of two spellings that is present.
Field field_either(const Field *object, const char *key, const char *other_key);
// The length of an array; 0 when it is absent or longer than `limit`.
int field_count(Field array, int limit);
Field field_at(const Field *array, int index);

static inline bool field_is(Field field, json_type type) {
    return field.value && json_object_is_type(field.value, type);
}

// Points into the JSON, and is followed by a NUL. Its bytes are NULL when it is absent.
Text field_text(Field field);
// A short text with no NUL in it, or `absent`.
const char *field_name(Field field, const char *absent);
// The position of the text in `choices`, which reads like "auto|none".
int field_choice(Field field, const char *choices, int absent);
bool field_bool(Field field, bool absent);
int64_t field_integer(Field field, int64_t min, int64_t max, int64_t absent);
double field_number(Field field, double min, double max, double absent);
json_object *field_object(Field field);

// Sets the fault to the field's path, a space and the message. Returns false.
bool field_fail(Field field, const char *format, ...) __attribute__((format(printf, 2, 3)));
