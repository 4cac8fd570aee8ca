#include "engine/text/grammar/numbering.h"

#include <xxhash.h>

const int32_t *numbering_list(const Numbering *numbering, int32_t number, size_t *count) {
    uint32_t start = number ? numbering->ends.items[number - 1] : 0;
    *count = numbering->ends.items[number] - start;
    return numbering->values.items + start;
}

static int32_t *find_slot(const Numbering *numbering, const int32_t *list, size_t count) {
    for (size_t at = XXH3_64bits(list, count * sizeof *list);; at++) {
        int32_t *slot = &numbering->slots[at & (numbering->slot_count - 1)];
        size_t known_count = 0;
        const int32_t *known = *slot ? numbering_list(numbering, *slot - 1, &known_count) : NULL;
        if (!known || (known_count == count && memcmp(known, list, count * sizeof *list) == 0))
            return slot;
    }
}

int32_t numbering_number(Numbering *numbering, const int32_t *list, size_t count) {
    if (2 * numbering->ends.count >= numbering->slot_count) {
        free(numbering->slots);
        numbering->slot_count = numbering->slot_count ? 4 * numbering->slot_count : 256;
        numbering->slots = memory_zeroed(numbering->slot_count, sizeof *numbering->slots);
        for (int32_t number = 0; number < (int32_t)numbering->ends.count; number++) {
            size_t known_count;
            const int32_t *known = numbering_list(numbering, number, &known_count);
            *find_slot(numbering, known, known_count) = number + 1;
        }
    }
    int32_t *slot = find_slot(numbering, list, count);
    if (!*slot) {
        array_append(&numbering->values, list, count);
        array_push(&numbering->ends, (uint32_t)numbering->values.count);
        *slot = (int32_t)numbering->ends.count;
    }
    return *slot - 1;
}

void numbering_free(Numbering *numbering) {
    array_free(&numbering->values);
    array_free(&numbering->ends);
    free(numbering->slots);
}
