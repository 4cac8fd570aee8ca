// Reads the files that models come in, and names what a failed download leaves in their place. Private to this folder.
#pragma once

#include "common/buffer.h"
#include "common/error.h"

#include <json-c/json_object.h>
#include <stdint.h>

typedef struct {
    const uint8_t *bytes; // read-only
    size_t size;          // never 0
} Mapping;

// The message does not name the path.
bool mapping_open(Mapping *mapping, const char *path, Error *error);
// Takes one that is all zeros.
void mapping_close(Mapping *mapping);
bool mapping_has_at(const Mapping *mapping, size_t offset, const char *text);
// Gives back the memory that reading a part of a mapping took. It can still be read.
void mapping_release(const uint8_t *bytes, size_t size);

bool file_exists(const char *folder, const char *name);
// Fills the empty `text` as text_file_read() does, with up to 64 MiB.
bool file_read_text(const char *folder, const char *name, Buffer *text, Error *error);
// The JSON object in a folder's file, which the caller releases. An optional file that is absent gives an empty one.
json_object *file_read_json(const char *folder, const char *name, bool is_optional, Error *error);
// The JSON object that a string is.
json_object *file_parse_json(const char *text, Error *error);
