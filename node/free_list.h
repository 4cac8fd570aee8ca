// Hands out the numbers below a count: states, KV blocks, samplers, pages of RAM.
#pragma once

#include "common/memory.h"

#include <assert.h>

typedef struct {
    int *free;
    int free_count, count;
} FreeList;

static inline FreeList free_list_create(int count) {
    FreeList list = {memory_alloc((size_t)count, sizeof(int)), count, count};
    for (int i = 0; i < count; i++)
        list.free[i] = count - 1 - i;
    return list;
}

static inline void free_list_destroy(FreeList *list) {
    free(list->free);
}

static inline int free_list_take(FreeList *list) {
    assert(list->free_count > 0);
    return list->free[--list->free_count];
}

static inline void free_list_give(FreeList *list, int number) {
    assert(list->free_count < list->count);
    list->free[list->free_count++] = number;
}
