// Writes IEEE halves with integer arithmetic, so that every compiler and device gives the same bytes.
#pragma once

#include "engine/model/quant.h"

PORTABLE uint32_t float_bits(float value) {
    uint32_t bits;
    memcpy(&bits, &value, sizeof bits);
    return bits;
}

// Rounds to the nearest even and saturates at 65504. A NaN stays one. `bytes` need not be aligned.
PORTABLE void half_store(uint8_t *bytes, float value) {
    uint32_t bits = float_bits(value), magnitude = bits & 0x7fffffff, exponent = magnitude >> 23, half = 0;
    if (magnitude > 0x7f800000) {
        half = 0x7e00;
    } else if (magnitude >= 0x477fe000) {
        half = 0x7bff;
    } else if (exponent >= 102) {
        uint32_t shift = exponent < 113 ? 126 - exponent : 13;
        uint32_t wide = exponent < 113 ? (magnitude & 0x7fffff) | 0x800000 : magnitude - (112u << 23);
        half = (wide + (1u << (shift - 1)) - 1 + (wide >> shift & 1)) >> shift;
    }
    bytes[0] = (uint8_t)half;
    bytes[1] = (uint8_t)(half >> 8 | (bits >> 24 & 0x80));
}
