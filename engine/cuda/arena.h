// Hands out pieces of one allocation. Without memory it only counts, so the code that lays things out also sizes them.
#pragma once

#include <stddef.h>
#include <stdint.h>

typedef struct {
    uint8_t *base; // NULL while counting
    size_t used;
} Arena;

static inline void *arena_take(Arena *arena, size_t count, size_t size) {
    size_t start = arena->used;
    arena->used += (count * size + 255) / 256 * 256;
    return arena->base ? arena->base + start : NULL;
}

#define ARENA_TAKE(arena, pointer, count) ((pointer) = arena_take(arena, count, sizeof *(pointer)))
