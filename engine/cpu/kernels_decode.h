// Turns stored weights into vectors, a part of kernels_body.h. It gives exactly the values of quant_decode().
#pragma once

enum { SPAN = 256, SPAN_GROUPS = SPAN / QUANT_GROUP };
typedef uint8_t Bytes __attribute__((vector_size(LANES == 4 ? 16 : 32)));
typedef uint8_t Sixteen __attribute__((vector_size(16)));
typedef uint16_t Shorts __attribute__((vector_size(LANES * 2)));
typedef uint32_t Naturals __attribute__((vector_size(LANES * 4)));

// SPAN weights of a type of under 8 bits, with a byte for each code.
typedef struct {
    _Alignas(64) int8_t codes[SPAN];
    float scales[16], offsets[16];
} Span;

INLINE Bytes load_bytes(const uint8_t *bytes) {
    Bytes vector;
    memcpy(&vector, bytes, sizeof vector);
    return vector;
}

INLINE Sixteen load_sixteen(const void *bytes) {
    Sixteen vector;
    memcpy(&vector, bytes, sizeof vector);
    return vector;
}

INLINE void store_bytes(int8_t *codes, Bytes vector) {
    memcpy(codes, &vector, sizeof vector);
}

INLINE void scale_codes(const void *codes, int count, Vector factor, float *out) {
    for (int i = 0; i < count; i += LANES)
        store(out + i, load_codes((const int8_t *)codes + i) * factor);
}

INLINE void unpack_k(const uint8_t *block, bool five_bits, Span *span) {
    uint32_t packed[3];
    memcpy(packed, block + 4, sizeof packed);
    uint64_t small[3] = {0}; // the scales, the minima, and room for the widest load
    UNROLLED (i, 2)
        small[i] = (packed[i] & 0x3f3f3f3f) |
                   (uint64_t)((packed[2] >> 4 * i & 0x0f0f0f0f) | (packed[i] >> 2 & 0x30303030)) << 32;
    scale_codes(&small[0], SPAN_GROUPS, splat_half(block), span->scales);
    scale_codes(&small[1], SPAN_GROUPS, -splat_half(block + 2), span->offsets);
    for (size_t at = 0; at < QUANT_GROUP; at += sizeof(Bytes)) {
        Bytes fifth = load_bytes(block + 16 + at);
        UNROLLED (j, SPAN_GROUPS) {
            Bytes codes = load_bytes(block + (five_bits ? 48 : 16) + j / 2 * 32 + at) >> (j % 2 * 4) & 15;
            if (five_bits)
                codes |= (j < 4 ? fifth << (4 - j) % 8 : fifth >> (j - 4) % 8) & 16;
            store_bytes(span->codes + j * QUANT_GROUP + at, codes);
        }
    }
}

INLINE void unpack_q6_k(const uint8_t *block, Span *span) {
    scale_codes(block + 192, 16, splat_half(block + 208), span->scales);
    for (size_t at = 0; at < QUANT_GROUP; at += sizeof(Bytes))
        UNROLLED (j, SPAN_GROUPS) {
            Bytes low = load_bytes(block + j / 4 * 64 + j % 2 * 32 + at) >> (j % 4 / 2 * 4) & 15;
            Bytes high = load_bytes(block + 128 + j / 4 * 32 + at);
            high = (j % 4 == 3 ? high >> 2 : high << (4 - j % 4 * 2) % 8) & 48;
            store_bytes(span->codes + j * QUANT_GROUP + at, (low | high) - 32);
        }
}

INLINE void unpack_q3_k(const uint8_t *block, Span *span) {
    uint32_t packed[3], scales[4];
    memcpy(packed, block + 96, sizeof packed);
    UNROLLED (i, 4)
        scales[i] = (packed[i % 2] >> i / 2 * 4 & 0x0f0f0f0f) | (packed[2] >> 2 * i & 0x03030303) << 4;
    Sixteen centred = load_sixteen(scales) - 32;
    scale_codes(&centred, 16, splat_half(block + 108), span->scales);
    for (size_t at = 0; at < QUANT_GROUP; at += sizeof(Bytes))
        UNROLLED (j, SPAN_GROUPS) {
            Bytes low = load_bytes(block + 32 + j / 4 * 32 + at) >> (j % 4 * 2) & 3;
            Bytes is_negative = (Bytes)((load_bytes(block + at) & (uint8_t)(1 << j)) == 0);
            store_bytes(span->codes + j * QUANT_GROUP + at, low | (is_negative & 0xfc));
        }
}

// All ones in byte i where bit i of the two bytes is set.
INLINE Sixteen spread_bits(const uint8_t *bytes) {
    Sixteen two = {bytes[0], bytes[1]}, bits = {1, 2, 4, 8, 16, 32, 64, 128, 1, 2, 4, 8, 16, 32, 64, 128};
    return (Sixteen)((__builtin_shufflevector(two, two, 0, 0, 0, 0, 0, 0, 0, 0, 1, 1, 1, 1, 1, 1, 1, 1) & bits) ==
                     bits);
}

INLINE void unpack_iq3_s(const uint8_t *block, Span *span) {
    UNROLLED (j, SPAN_GROUPS) {
        span->scales[j] = splat_half(block)[0] * (float)quant_iq3_s_scale(block, (int)j);
        UNROLLED (half, 2) {
            uint32_t sizes __attribute__((vector_size(16))) = {0};
            UNROLLED (k, 4)
                sizes[k] = quant_iq3_s_sizes(block, (int)j, (int)(4 * half + k));
            Sixteen signs = spread_bits(block + 74 + 4 * j + 2 * half), codes = ((Sixteen)sizes ^ signs) - signs;
            memcpy(span->codes + j * QUANT_GROUP + 16 * half, &codes, sizeof codes);
        }
    }
}

INLINE void unpack_plain(TensorType type, const uint8_t *block, size_t j, Span *span) {
    const uint8_t *fifth = block + (quant_has_offset(type) ? 4 : 2);
    bool five_bits = quant_has_fifth_bits(type);
    span->scales[j] = splat_half(block)[0];
    if (quant_has_offset(type))
        span->offsets[j] = splat_half(block + 2)[0];
    UNROLLED (half, 2) {
        Sixteen codes = load_sixteen(fifth + (five_bits ? 4 : 0)) >> (4 * half) & 15;
        if (five_bits)
            codes |= spread_bits(fifth + 2 * half) & 16;
        codes -= (uint8_t)(quant_has_offset(type) ? 0 : five_bits ? 16 : 8);
        memcpy(span->codes + j * QUANT_GROUP + 16 * half, &codes, sizeof codes);
    }
}

static const int8_t doubled_e2m1[16] = {0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12};

INLINE void look_up_group(const void *table, const uint8_t *nibbles, int8_t *codes) {
    Sixteen low = load_sixteen(nibbles) & 15, high = load_sixteen(nibbles) >> 4;
    look_up(table, &low, codes);
    look_up(table, &high, codes + 16);
}

// The types whose groups lie each in one run of bytes.
INLINE void unpack_group(TensorType type, const uint8_t *stored, size_t j, Span *span) {
    const uint8_t *block = stored + quant_bytes(type, j * QUANT_GROUP);
    const uint64_t iq4_codes[2] = {quant_iq4_codes(0), quant_iq4_codes(1)};
    if (type == TYPE_MXFP4) {
        look_up_group(doubled_e2m1, block + 1, span->codes + j * QUANT_GROUP);
        span->scales[j] = quant_mxfp4_scale(block[0]);
    } else if (type == TYPE_IQ4_NL || type == TYPE_IQ4_XS) {
        bool is_xs = type == TYPE_IQ4_XS;
        look_up_group(iq4_codes, block + (is_xs ? 8 + 16 * j : 2), span->codes + j * QUANT_GROUP);
        span->scales[j] = splat_half(block)[0] * (is_xs ? (float)quant_iq4_xs_scale(block, (int)j) : 1);
    } else {
        unpack_plain(type, block, j, span);
    }
}

INLINE void unpack_span(TensorType type, const uint8_t *stored, Span *span) {
    if (type == TYPE_Q4_K || type == TYPE_Q5_K)
        unpack_k(stored, type == TYPE_Q5_K, span);
    else if (type == TYPE_Q6_K)
        unpack_q6_k(stored, span);
    else if (type == TYPE_Q3_K)
        unpack_q3_k(stored, span);
    else if (type == TYPE_IQ3_S)
        unpack_iq3_s(stored, span);
    else if (type != TYPE_Q8_0 && !quant_is_float(type))
        UNROLLED (j, SPAN_GROUPS)
            unpack_group(type, stored, j, span);
}

// Vector number `v` of a group of the span at `stored`, which unpack_span() has been given.
INLINE Vector decode(TensorType type, const uint8_t *stored, const Span *span, size_t group, size_t v) {
    const uint8_t *block = stored + quant_bytes(type, group * QUANT_GROUP);
    if (type == TYPE_F32)
        return load(block + v * sizeof(Vector));
    if (type == TYPE_F16)
        return load_halves(block + v * sizeof(Shorts));
    if (type == TYPE_BF16) {
        Shorts upper;
        memcpy(&upper, block + v * sizeof upper, sizeof upper);
        return (Vector)(__builtin_convertvector(upper, Naturals) << 16);
    }
    if (type == TYPE_Q8_0)
        return load_codes(block + 2 + v * LANES) * splat_half(block);
    Vector codes = load_codes(span->codes + group * QUANT_GROUP + v * LANES);
    if (type == TYPE_Q4_K || type == TYPE_Q5_K || quant_has_offset(type))
        return multiply_add(codes, splat(span->scales[group]), splat(span->offsets[group]));
    return codes * splat(span->scales[type == TYPE_Q6_K || type == TYPE_Q3_K ? 2 * group + v * LANES / 16 : group]);
}
