// A prompt of token ids, read without json-c, which spends 200 ns on each number.
#pragma once

#include "engine/text/tokenizer.h"

#include <json-c/json_object.h>

// Does what json_parse_object() does, if the member `key` is an array of ids and nothing is wrong. Else it returns
// NULL, and leaves the text to that function. The member seems empty: its ids come from id_array_tokens().
json_object *id_array_parse(Text text, const char *key);

// NULL for any other value. They last as long as the array.
const TokenList *id_array_tokens(json_object *array);
