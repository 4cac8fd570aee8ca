#include "common/text_file.h"

#include <errno.h>
#include <stdio.h>
#include <string.h>
#include <utf8proc.h>

#include "common/units.h"

enum { BYTE_ORDER_MARK = 0xfeff, HIGH_SURROGATE = 0xd800, LOW_SURROGATE = 0xdc00, SURROGATE_COUNT = 0x400 };

typedef enum { UTF8, UTF16_LITTLE, UTF16_BIG } Encoding;

static bool read_bytes(const char *path, size_t size_limit, Buffer *bytes, Error *error) {
    FILE *file = fopen(path, "rbe");
    if (!file)
        return error_set(error, errno == ENOENT ? ERROR_NOT_FOUND : ERROR_SYSTEM, "%s", strerror(errno));
    char chunk[1 << 14];
    for (size_t size; bytes->size <= size_limit && (size = fread(chunk, 1, sizeof chunk, file)) > 0;)
        buffer_append(bytes, chunk, size);
    int failure = ferror(file) ? errno : 0;
    fclose(file);
    if (failure)
        return error_set(error, ERROR_SYSTEM, "%s", strerror(failure));
    if (bytes->size > size_limit)
        return error_set(error, ERROR_LIMIT, "the file is larger than %s", units_size(size_limit).text);
    return true;
}

static Encoding detect_encoding(const uint8_t *bytes, size_t size) {
    if (size >= 2 && ((bytes[0] == 0xff && bytes[1] == 0xfe) || (bytes[0] && !bytes[1])))
        return UTF16_LITTLE;
    if (size >= 2 && ((bytes[0] == 0xfe && bytes[1] == 0xff) || (!bytes[0] && bytes[1])))
        return UTF16_BIG;
    return UTF8;
}

static int32_t read_unit(Encoding encoding, const uint8_t *bytes) {
    return encoding == UTF16_BIG ? bytes[0] << 8 | bytes[1] : bytes[1] << 8 | bytes[0];
}

// Returns the character's length in bytes, or a negative number.
static ptrdiff_t read_character(Encoding encoding, const uint8_t *bytes, size_t size, int32_t *character) {
    if (encoding == UTF8)
        return utf8proc_iterate(bytes, (ptrdiff_t)size, character);
    if (size < 2)
        return -1;
    *character = read_unit(encoding, bytes);
    if (utf8proc_codepoint_valid(*character))
        return 2;
    int32_t high = *character - HIGH_SURROGATE, low = size < 4 ? -1 : read_unit(encoding, bytes + 2) - LOW_SURROGATE;
    *character = 0x10000 + high * SURROGATE_COUNT + low;
    return high < SURROGATE_COUNT && low >= 0 && low < SURROGATE_COUNT ? 4 : -1;
}

static bool decode(const uint8_t *bytes, size_t size, Buffer *text, Error *error) {
    Encoding encoding = detect_encoding(bytes, size);
    size_t line = 1;
    int32_t character = 0, previous = 0;
    for (size_t at = 0; at < size; previous = character) {
        ptrdiff_t length = read_character(encoding, bytes + at, size - at, &character);
        if (length < 0 || character == 0)
            return error_set(error, ERROR_INVALID, "line %zu is not UTF-8 or UTF-16 text; save the file as UTF-8",
                             line);
        at += (size_t)length;
        if ((character == BYTE_ORDER_MARK && !text->size) || (character == '\n' && previous == '\r'))
            continue;
        uint8_t encoded[4];
        buffer_append(text, encoded, (size_t)utf8proc_encode_char(character == '\r' ? '\n' : character, encoded));
        line += encoded[0] == '\n';
    }
    return true;
}

bool text_file_read(const char *path, size_t size_limit, Buffer *text, Error *error) {
    Buffer bytes = {0};
    bool ok = read_bytes(path, size_limit, &bytes, error) && decode((uint8_t *)bytes.data, bytes.size, text, error);
    buffer_free(&bytes);
    if (ok)
        return true;
    buffer_free(text);
    return error_wrap(error, "%s", path);
}
