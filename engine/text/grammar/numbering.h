// Numbers distinct lists of integers, from 0, in the order in which they are first seen. Starts as {0}.
#pragma once

#include "common/array.h"

#include <stdint.h>

typedef struct {
    ARRAY(int32_t) values;
    ARRAY(uint32_t) ends; // of each list in `values`
    int32_t *slots;       // a list's number plus one
    size_t slot_count;
} Numbering;

int32_t numbering_number(Numbering *numbering, const int32_t *list, size_t count);
// Lasts until the next list is numbered.
const int32_t *numbering_list(const Numbering *numbering, int32_t number, size_t *count);
void numbering_free(Numbering *numbering);
