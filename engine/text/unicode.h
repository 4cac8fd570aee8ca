// UTF-8 and normalisation, in time proportional to the text.
#pragma once

#include "engine/text/text.h"

// Replaces *text by its NFC form, which is put in `scratch` if it may differ. Returns false if it is not UTF-8.
bool unicode_normalize(Text *text, Buffer *scratch);

// Whether `byte` may follow the `count` bytes of an unfinished character that began with `lead`.
static inline bool utf8_continues(uint8_t lead, int count, uint8_t byte) {
    uint8_t low = 0x80, high = 0xbf;
    if (count == 1) { // no overlong form, no surrogate, nothing past U+10FFFF
        low = lead == 0xe0 ? 0xa0 : lead == 0xf0 ? 0x90 : low;
        high = lead == 0xed ? 0x9f : lead == 0xf4 ? 0x8f : high;
    }
    return byte >= low && byte <= high;
}

// The length of the character that begins with `lead`, or 0 if none does.
static inline int utf8_length(uint8_t lead) {
    return lead < 0x80 ? 1 : lead < 0xc2 ? 0 : lead < 0xe0 ? 2 : lead < 0xf0 ? 3 : lead < 0xf5 ? 4 : 0;
}

// Makes valid UTF-8 of bytes that come in pieces, as Python's "replace" does. Starts as {0}.
typedef struct {
    uint8_t bytes[4];
    int count;
} Utf8Stream;

// Appends the characters that are now whole.
void utf8_stream_feed(Utf8Stream *stream, Text bytes, Buffer *out);
// Appends U+FFFD if a character is unfinished.
void utf8_stream_end(Utf8Stream *stream, Buffer *out);
