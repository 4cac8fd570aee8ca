#include "common/array.h"

enum { FIRST_CAPACITY = 8 };

void *array_grow(void *items, size_t *capacity, size_t needed, size_t item_size) {
    if (items && needed <= *capacity)
        return items;
    size_t doubled = *capacity ? 2 * *capacity : FIRST_CAPACITY;
    *capacity = needed > doubled ? needed : doubled;
    return memory_resize(items, *capacity, item_size);
}

void *owned_add(Owned *owned, void *block) {
    array_push(owned, block);
    return block;
}

void owned_free(Owned *owned) {
    for (size_t i = 0; i < owned->count; i++)
        free(owned->items[i]);
    array_free(owned);
}
