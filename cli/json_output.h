// Building and printing the JSON of the commands.
#pragma once

#include "engine/text/json.h"

#include <json-c/json.h>

void json_add_text(json_object *object, const char *name, const char *text);
void json_add_count(json_object *object, const char *name, uint64_t count);
void json_add_real(json_object *object, const char *name, double value);
// Indented, as `--json` prints it and as files keep it. It lasts as long as the value.
const char *json_pretty(json_object *value);
// Releases it too.
void json_print(json_object *value);
// The same for the items of an array, one a line, so that a million of them are never in memory together.
void json_print_item(json_object *item, size_t index);
void json_end_items(size_t count);
