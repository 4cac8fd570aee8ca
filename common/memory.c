#include "common/memory.h"

#include <stdarg.h>
#include <stdio.h>
#include <string.h>

static _Noreturn void out_of_memory(void) {
    fputs("baton: out of memory\n", stderr);
    abort();
}

static void *checked(void *block) {
    if (!block)
        out_of_memory();
    return block;
}

static size_t byte_count(size_t count, size_t size) {
    size_t bytes = 0;
    if (__builtin_mul_overflow(count, size, &bytes))
        out_of_memory();
    return bytes ? bytes : 1;
}

void *memory_alloc(size_t count, size_t size) {
    return checked(malloc(byte_count(count, size)));
}

void *memory_zeroed(size_t count, size_t size) {
    return checked(calloc(1, byte_count(count, size)));
}

void *memory_resize(void *block, size_t count, size_t size) {
    return checked(realloc(block, byte_count(count, size)));
}

void *memory_copy(const void *source, size_t count, size_t size) {
    void *block = memory_alloc(count, size);
    if (count && size)
        memcpy(block, source, count * size);
    return block;
}

char *string_copy(const char *text) {
    return checked(strdup(text));
}

char *string_format(const char *format, ...) {
    char *text = NULL;
    va_list arguments;
    va_start(arguments, format);
    int length = vasprintf(&text, format, arguments);
    va_end(arguments);
    if (length < 0)
        out_of_memory();
    return text;
}
