// The operations that the x86 sets share.
#pragma once

// Keeps a value in a register. The compiler would rather load it again for each use, and loads are the limit.
TARGET static inline Vector held(Vector vector) {
    __asm__("" : "+v"(vector));
    return vector;
}

// Writes the table's entry for each of 16 indexes below 16.
TARGET static inline void look_up(const void *table, const void *indexes, void *out) {
    _mm_storeu_si128(out, _mm_shuffle_epi8(_mm_loadu_si128(table), _mm_loadu_si128(indexes)));
}

static inline int16_t half_bits(const uint8_t *half) {
    int16_t bits;
    memcpy(&bits, half, sizeof bits);
    return bits;
}
