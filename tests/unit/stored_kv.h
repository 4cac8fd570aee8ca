// Reads stored KV by the words of engine/layout.h, with none of either back end's code.
#pragma once

#include "engine/layout.h"

// Rows are counted from the start of a token, through its layers and on into the next tokens.
static inline KvCoding stored_coding(KvType type, int kv_heads, size_t row) {
    return row / (size_t)kv_heads % 2 ? VALUE_CODING(type) : KEY_CODING(type);
}

static inline float stored_value(KvCoding coding, const uint8_t *row, size_t index) {
    static const float e2m1[] = {0, 0.5f, 1, 1.5f, 2, 3, 4, 6};
    if (coding == CODING_F16)
        return half_at(row + 2 * index);
    float scale = half_at(row + kv_scale_offset(coding, index));
    if (coding == CODING_Q8)
        return (float)(int8_t)row[index] * scale;
    int code = row[index / 2] >> index % 2 * 4 & 15;
    return e2m1[code & 7] * (code & 8 ? -scale : scale);
}
