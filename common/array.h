// A growable array of any type; all zeros is empty. The macros take its address, and evaluate that more than once.
//
//     typedef ARRAY(int32_t) Tokens;
//     Tokens tokens = {0};
//     array_push(&tokens, 7);
//     array_free(&tokens);
#pragma once

#include <stddef.h>
#include <string.h>

#include "common/memory.h"

#define ARRAY(Type)                                                                                                    \
    struct {                                                                                                           \
        Type *items; /* NOLINT(bugprone-macro-parentheses) */                                                          \
        size_t count, capacity;                                                                                        \
    }

typedef ARRAY(const char *) StringList;

// Blocks that are freed together. owned_add() returns its block, which may be NULL.
typedef ARRAY(void *) Owned;
void *owned_add(Owned *owned, void *block);
void owned_free(Owned *owned);

// Returns `items` with room for `needed` of them, growing geometrically.
void *array_grow(void *items, size_t *capacity, size_t needed, size_t item_size) MEMORY_RESULT;

// Makes room for `extra` more items.
#define array_reserve(array, extra)                                                                                    \
    ((array)->items = array_grow((array)->items, &(array)->capacity, (array)->count + (extra), array_item_size(array)))

#define array_item_size(array) sizeof(__typeof__(*(array)->items))

#define array_push(array, ...)                                                                                         \
    ({                                                                                                                 \
        __typeof__(*(array)->items) pushed_ = (__VA_ARGS__);                                                           \
        array_reserve(array, 1);                                                                                       \
        (void)((array)->items[(array)->count++] = pushed_);                                                            \
    })

// `source` must not point into the array.
#define array_append(array, source, source_count)                                                                      \
    ({                                                                                                                 \
        size_t appended_ = (source_count);                                                                             \
        array_reserve(array, appended_);                                                                               \
        if (appended_)                                                                                                 \
            memcpy((array)->items + (array)->count, (source), array_item_size(array) * appended_);                     \
        (void)((array)->count += appended_);                                                                           \
    })

// Keeps the order of the rest.
#define array_remove(array, index)                                                                                     \
    ({                                                                                                                 \
        size_t removed_ = (index);                                                                                     \
        (array)->count--;                                                                                              \
        (void)memmove((array)->items + removed_, (array)->items + removed_ + 1,                                        \
                      array_item_size(array) * ((array)->count - removed_));                                           \
    })

#define array_free(array) (free((array)->items), (void)memset((array), 0, sizeof *(array)))
