#include "common/buffer.h"

#include <assert.h>
#include <stdio.h>
#include <string.h>
#include <utf8proc.h>

#include "common/array.h"

char *buffer_extend(Buffer *buffer, size_t size) {
    buffer->data = array_grow(buffer->data, &buffer->capacity, buffer->size + size + 1, 1);
    buffer->size += size;
    buffer->data[buffer->size] = '\0';
    return buffer->data + buffer->size - size;
}

void buffer_append(Buffer *buffer, const void *bytes, size_t size) {
    char *end = buffer_extend(buffer, size);
    if (size)
        memcpy(end, bytes, size);
}

void buffer_append_byte(Buffer *buffer, char byte) {
    *buffer_extend(buffer, 1) = byte;
}

void buffer_append_string(Buffer *buffer, const char *text) {
    buffer_append(buffer, text, strlen(text));
}

void buffer_vprintf(Buffer *buffer, const char *format, va_list arguments) {
    va_list measured;
    va_copy(measured, arguments);
    int length = vsnprintf(NULL, 0, format, measured);
    va_end(measured);
    if (length >= 0)
        vsnprintf(buffer_extend(buffer, (size_t)length), (size_t)length + 1, format, arguments);
}

void buffer_printf(Buffer *buffer, const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    buffer_vprintf(buffer, format, arguments);
    va_end(arguments);
}

static bool is_printable(int32_t code_point) {
    utf8proc_category_t category = utf8proc_category(code_point);
    return category != UTF8PROC_CATEGORY_CC && category != UTF8PROC_CATEGORY_ZL && category != UTF8PROC_CATEGORY_ZP;
}

void buffer_append_escaped(Buffer *buffer, const char *text, size_t size) {
    for (size_t at = 0; at < size;) {
        int32_t code_point = 0;
        ptrdiff_t length = utf8proc_iterate((const uint8_t *)text + at, (ptrdiff_t)(size - at), &code_point);
        if (length > 0 && is_printable(code_point)) {
            buffer_append(buffer, text + at, (size_t)length);
            at += (size_t)length;
        } else if (text[at++] == '\n') {
            buffer_append_string(buffer, "\\n");
        } else {
            buffer_printf(buffer, "\\x%02x", (uint8_t)text[at - 1]);
        }
    }
}

void buffer_truncate(Buffer *buffer, size_t size) {
    assert(size <= buffer->size);
    buffer->size = size;
    if (buffer->data)
        buffer->data[size] = '\0';
}

void buffer_consume(Buffer *buffer, size_t size) {
    assert(size <= buffer->size);
    if (size)
        memmove(buffer->data, buffer->data + size, buffer->size - size);
    buffer_truncate(buffer, buffer->size - size);
}

const char *buffer_string(const Buffer *buffer) {
    return buffer->data ? buffer->data : "";
}

char *buffer_take(Buffer *buffer) {
    char *data = buffer->data ? buffer->data : string_copy("");
    *buffer = (Buffer){0};
    return data;
}

void buffer_free(Buffer *buffer) {
    free(buffer->data);
    *buffer = (Buffer){0};
}
