// Small operations on Text, shared by the files of this folder. None copies or allocates.
#pragma once

#include "common/buffer.h"
#include "engine/model/vocabulary.h"

#include <stdbool.h>
#include <string.h>

#define TEXT(literal) ((Text){"" literal, sizeof(literal) - 1})

static inline Text text_of_buffer(const Buffer *buffer) {
    return (Text){buffer_string(buffer), buffer->size};
}

static inline Text text_of_string(const char *string) {
    return (Text){string, strlen(string)};
}

static inline void text_append(Buffer *buffer, Text text) {
    buffer_append(buffer, text.bytes, text.length);
}

static inline Text text_before(Text text, size_t offset) {
    return (Text){text.bytes, offset};
}

static inline Text text_from(Text text, size_t offset) {
    return (Text){offset ? text.bytes + offset : text.bytes, text.length - offset};
}

static inline bool text_starts_with(Text text, Text prefix) {
    return text.length >= prefix.length && (!prefix.length || memcmp(text.bytes, prefix.bytes, prefix.length) == 0);
}

static inline bool text_equals(Text a, Text b) {
    return a.length == b.length && text_starts_with(a, b);
}

static inline bool text_is(Text text, const char *string) {
    return text_equals(text, text_of_string(string));
}

static inline bool text_ends_with(Text text, Text suffix) {
    return text.length >= suffix.length && text_equals(text_from(text, text.length - suffix.length), suffix);
}

// Moves *text past `prefix`, if it starts with that.
static inline bool text_take(Text *text, Text prefix) {
    bool found = text_starts_with(*text, prefix);
    *text = text_from(*text, found ? prefix.length : 0);
    return found;
}

// The offset of the first `needle`, or the text's length if there is none.
size_t text_find(Text text, Text needle);
bool text_contains(Text text, Text needle);
// What follows the last `needle`, or the whole text if there is none.
Text text_after_last(Text text, Text needle);

// Without the bytes of `set` at its start, or at its end.
Text text_skip(Text text, const char *set);
Text text_skip_end(Text text, const char *set);
#define ASCII_SPACE " \t\r\n"

// Without whitespace at either end, as Python's str.strip() and so Jinja's trim define it.
Text text_trim(Text text);
