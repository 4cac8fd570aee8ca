// JSON text in and out.
#pragma once

#include "common/error.h"
#include "engine/text/text.h"

#include <json-c/json.h>

// Parses one object, strictly and within the limits of limits.h. The caller releases it with json_object_put().
json_object *json_parse_object(Text text, Error *error);

// Appends `format` with each ' turned into ", and these replaced by the next argument:
//   %s  a C string, quoted, or null for NULL      %d  an int          %b  a bool
//   %t  a Text, quoted                            %l  an int64_t      %j  a json_object, or null for NULL
//   %r  a C string, as it is                      %f  a double, with the digits that tell any two floats apart
// Quoted text is always valid UTF-8: U+FFFD stands for bytes that are not.
void json_write(Buffer *out, const char *format, ...);

// Appends a comma, unless an array or an object has just been opened.
void json_separate(Buffer *out);
