#include "engine/text/unicode.h"

#include "common/memory.h"

#include <utf8proc.h>

enum { MAX_DECOMPOSITION = 4 }; // code points, for a canonical decomposition
static const utf8proc_option_t nfc_options = UTF8PROC_STABLE | UTF8PROC_COMPOSE;

// Common characters that NFC keeps and that never join what precedes them, so that text can be cut before one.
// U+11A7 is here because utf8proc 2.8 drops it after a Hangul syllable.
static bool is_stable(int32_t code) {
    static const int32_t ranges[][2] = {
        {0x0000, 0x02ff}, {0x4e00, 0x9fff}, {0x0400, 0x0482}, {0x2010, 0x20cf}, {0x3000, 0x3029},   {0x3041, 0x3096},
        {0x30a0, 0x30ff}, {0xac00, 0xd7a3}, {0xff00, 0xffef}, {0x2500, 0x27bf}, {0x1f300, 0x1faff}, {0x11a7, 0x11a7},
    };
    for (size_t i = 0; i < COUNT_OF(ranges); i++)
        if (code >= ranges[i][0] && code <= ranges[i][1])
            return true;
    return false;
}

static int combining_class(int32_t code) {
    return utf8proc_get_property(code)->combining_class;
}

// A stable counting sort by combining class. utf8proc's own sort is quadratic: 80 KB of marks take it seconds.
static void sort_marks(int32_t *marks, size_t count) {
    size_t starts[257] = {0};
    for (size_t i = 0; i < count; i++)
        starts[combining_class(marks[i]) + 1]++;
    for (int i = 1; i < 256; i++)
        starts[i] += starts[i - 1];
    int32_t *sorted = memory_alloc(count, sizeof *sorted);
    for (size_t i = 0; i < count; i++)
        sorted[starts[combining_class(marks[i])]++] = marks[i];
    memcpy(marks, sorted, count * sizeof *sorted);
    free(sorted);
}

static void order_marks(int32_t *codes, size_t count) {
    for (size_t start = 0; start < count; start++) {
        size_t end = start;
        bool in_order = true;
        for (int last = 0, next; end < count && (next = combining_class(codes[end])); last = next, end++)
            in_order = in_order && last <= next;
        if (!in_order)
            sort_marks(codes + start, end - start);
        start = end;
    }
}

static void append_normalized(Buffer *out, Text span) {
    // No character decomposes into more code points than twice its bytes; the rest is room for the last one.
    int32_t *codes = memory_alloc(2 * span.length + MAX_DECOMPOSITION, sizeof *codes);
    utf8proc_ssize_t count = 0;
    for (size_t at = 0; at < span.length;) {
        int32_t code;
        at += (size_t)utf8proc_iterate((const uint8_t *)span.bytes + at, (utf8proc_ssize_t)(span.length - at), &code);
        count += utf8proc_decompose_char(code, codes + count, MAX_DECOMPOSITION, nfc_options, NULL);
    }
    order_marks(codes, (size_t)count);
    buffer_append(out, codes, (size_t)utf8proc_reencode(codes, count, nfc_options));
    free(codes);
}

static size_t skip_ascii(Text text, size_t at) {
    for (uint64_t word; at + sizeof word <= text.length; at += sizeof word) {
        memcpy(&word, text.bytes + at, sizeof word);
        if (word & 0x8080808080808080U)
            break;
    }
    while (at < text.length && (uint8_t)text.bytes[at] < 0x80)
        at++;
    return at;
}

// Moves *at over the characters that are stable, or over those that are not. Returns false at one that is not UTF-8.
static bool skip_characters(Text text, size_t *at, bool stable) {
    while ((*at = stable ? skip_ascii(text, *at) : *at) < text.length) {
        int32_t code;
        utf8proc_ssize_t length =
            utf8proc_iterate((const uint8_t *)text.bytes + *at, (utf8proc_ssize_t)(text.length - *at), &code);
        if (length < 0)
            return false;
        if (is_stable(code) != stable)
            break;
        *at += (size_t)length;
    }
    return true;
}

bool unicode_normalize(Text *text, Buffer *scratch) {
    buffer_truncate(scratch, 0);
    size_t done = 0;
    for (size_t at = 0;; done = at) {
        if (!skip_characters(*text, &at, true))
            return false;
        if (at == text->length)
            break;
        size_t start = at; // moves back to the last stable character, which what follows may join
        while (start > done && (text->bytes[--start] & 0xc0) == 0x80) {
        }
        if (!skip_characters(*text, &at, false))
            return false;
        buffer_append(scratch, text->bytes + done, start - done);
        append_normalized(scratch, (Text){text->bytes + start, at - start});
    }
    if (done) {
        text_append(scratch, text_from(*text, done));
        *text = text_of_buffer(scratch);
    }
    return true;
}

void utf8_stream_end(Utf8Stream *stream, Buffer *out) {
    if (stream->count)
        text_append(out, TEXT("\xef\xbf\xbd"));
    stream->count = 0;
}

void utf8_stream_feed(Utf8Stream *stream, Text bytes, Buffer *out) {
    for (size_t i = 0; i < bytes.length; i++) {
        uint8_t byte = (uint8_t)bytes.bytes[i];
        if (stream->count && !utf8_continues(stream->bytes[0], stream->count, byte))
            utf8_stream_end(stream, out);
        stream->bytes[stream->count++] = byte;
        int length = utf8_length(stream->bytes[0]);
        if (!length) {
            utf8_stream_end(stream, out);
        } else if (stream->count == length) {
            buffer_append(out, stream->bytes, (size_t)length);
            stream->count = 0;
        }
    }
}
