// Allocation that cannot fail: out of memory, the process says so and aborts. Check sizes that come from outside
// against a limit first. Everything here is released with free(), and is never NULL, even for zero bytes.
#pragma once

#include <stddef.h>
#include <stdlib.h>

#define COUNT_OF(array) (sizeof(array) / sizeof((array)[0]))
#define MEMORY_RESULT __attribute__((returns_nonnull, warn_unused_result))

void *memory_alloc(size_t count, size_t size) MEMORY_RESULT;  // uninitialised
void *memory_zeroed(size_t count, size_t size) MEMORY_RESULT; // like calloc
void *memory_resize(void *block, size_t count, size_t size) MEMORY_RESULT;
void *memory_copy(const void *source, size_t count, size_t size) MEMORY_RESULT;

char *string_copy(const char *text) MEMORY_RESULT;
char *string_format(const char *format, ...) MEMORY_RESULT __attribute__((format(printf, 1, 2)));
