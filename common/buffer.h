// A growable run of bytes; all zeros is empty. Once anything was appended, a NUL follows the last byte.
#pragma once

#include <stdarg.h>
#include <stddef.h>

typedef struct {
    char *data;
    size_t size, capacity;
} Buffer;

// `bytes` must not point into the buffer.
void buffer_append(Buffer *buffer, const void *bytes, size_t size);
void buffer_append_byte(Buffer *buffer, char byte);
void buffer_append_string(Buffer *buffer, const char *text);
void buffer_printf(Buffer *buffer, const char *format, ...) __attribute__((format(printf, 2, 3)));
void buffer_vprintf(Buffer *buffer, const char *format, va_list arguments) __attribute__((format(printf, 2, 0)));
// Appends text so that it can neither break a line nor command a terminal: control characters and bytes that are
// not UTF-8 become \n or \xNN.
void buffer_append_escaped(Buffer *buffer, const char *text, size_t size);
// Adds `size` uninitialised bytes and returns where they start.
char *buffer_extend(Buffer *buffer, size_t size);

// Keeps the first `size` bytes, and the memory.
void buffer_truncate(Buffer *buffer, size_t size);
// Drops the first `size` bytes.
void buffer_consume(Buffer *buffer, size_t size);

// The contents as a C string; never NULL.
const char *buffer_string(const Buffer *buffer);
// Hands the contents, never NULL, to the caller to free, and leaves the buffer empty.
char *buffer_take(Buffer *buffer);
void buffer_free(Buffer *buffer);
