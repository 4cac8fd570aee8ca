// JSON as the model reads and writes it.
#pragma once

#include "engine/text/text.h"

#include <json-c/json_object.h>
#include <json-c/linkhash.h>

// Bits, so that a schema's types are a set. A number with no fraction or exponent is an integer.
typedef enum {
    JSON_NULL = 1,
    JSON_BOOLEAN = 2,
    JSON_INTEGER = 4,
    JSON_FRACTION = 8,
    JSON_STRING = 16,
    JSON_ARRAY = 32,
    JSON_OBJECT = 64,
    JSON_ANY = 127,
} JsonType;

// Appends the value as Python's json.dumps(value, ensure_ascii=False) spells it, which is what the model was taught.
void json_spell(Buffer *out, json_object *value);
// Python's own spelling of null, true or false.
Text json_python_word(json_object *value);
// Appends the inside of a JSON string.
void json_escape(Buffer *out, Text text);

// The type of the one value that the UTF-8 text is, or 0 if it is not strictly JSON. json-c takes more than that.
JsonType json_classify(Text text);
JsonType json_type_of(json_object *value);

// These take any value, NULL included, and give nothing if it is of another type.
json_object *json_member(json_object *object, const char *key);
json_object *json_at(json_object *root, const char *pointer);     // such as "/choices/0/delta"
const char *json_text_at(json_object *root, const char *pointer); // "" for nothing
json_object *json_item(json_object *array, size_t index);
struct lh_entry *json_first_member(json_object *object);
bool json_is_false(json_object *boolean);
size_t json_item_count(json_object *array);
Text json_string(json_object *string);
