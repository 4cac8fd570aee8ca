// Questions about tools and their JSON schemas, which come from clients and may be of any shape.
#pragma once

#include "engine/text/json.h"

// The "function" object of the tool with this name, or NULL. `tools` is as in Conversation.
json_object *schema_find_tool(json_object *tools, Text name);

// Follows a "$ref" within `root`, such as "#/$defs/Item". Returns NULL if it leads nowhere.
json_object *schema_follow(json_object *root, Text reference);

// The JsonType bits that a "type" keyword allows: 0 for a name that is none.
unsigned schema_named_types(json_object *type);

// The JsonType bits that a tool's parameter may have, through $ref, anyOf, oneOf and allOf: 0 if it is not declared.
unsigned schema_parameter_types(json_object *parameters, const char *key);
