// Turns stored weights into vectors, a part of kernels_body.h. It gives exactly the values of quant_decode().
//
// Codes of under 8 bits are first unpacked to bytes, a span at a time, and then widened and scaled. Where a vector has
// 16 lanes, a nibble needs none of that: it picks its weight from the 16 that its group can have.
#pragma once

enum { SPAN = 256, SPAN_GROUPS = SPAN / QUANT_GROUP };
typedef uint8_t Bytes __attribute__((vector_size(LANES == 4 ? 16 : 32)));
typedef uint32_t Words __attribute__((vector_size(sizeof(Bytes))));
typedef uint8_t Sixteen __attribute__((vector_size(16)));
typedef uint32_t FourWords __attribute__((vector_size(16)));
typedef uint16_t Shorts __attribute__((vector_size(LANES * 2)));
typedef uint32_t Naturals __attribute__((vector_size(LANES * 4)));

// SPAN weights, with a byte for each code. It has their scales if they are one block.
typedef struct {
    _Alignas(64) int8_t codes[SPAN];
    float scales[16], offsets[16];
} Span;

// A weight is its code times the scale of its half of the group, plus any offset.
typedef struct {
    Vector scales[2], offset;
} Scaling;

static const int8_t doubled_e2m1[16] = {0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12};

INLINE bool has_offsets(TensorType type) {
    return type == TYPE_Q4_K || type == TYPE_Q5_K || quant_has_offset(type);
}

INLINE bool is_picked(TensorType type) {
    return LANES == 16 && (type == TYPE_Q4_0 || type == TYPE_Q4_1 || type == TYPE_Q4_K || type == TYPE_MXFP4 ||
                           type == TYPE_IQ4_NL || type == TYPE_IQ4_XS);
}

INLINE Sixteen load_sixteen(const void *bytes) {
    Sixteen vector;
    memcpy(&vector, bytes, sizeof vector);
    return vector;
}

INLINE void store_bytes(int8_t *codes, Bytes vector) {
    memcpy(codes, &vector, sizeof vector);
}

// Moves `count` bits of each byte from bit `from` to bit `to`, and clears the rest.
INLINE Bytes load_bits(const uint8_t *bytes, size_t from, size_t count, size_t to) {
    Words words;
    memcpy(&words, bytes, sizeof words);
    return (Bytes)(from > to ? words >> (from - to) : words << (to - from)) & (uint8_t)(((1 << count) - 1) << to);
}

// All ones in byte i where bit i of the two bytes is set.
INLINE Sixteen spread_bits(const uint8_t *bytes) {
    Sixteen two = {bytes[0], bytes[1]}, bits = {1, 2, 4, 8, 16, 32, 64, 128, 1, 2, 4, 8, 16, 32, 64, 128};
    return (Sixteen)((__builtin_shufflevector(two, two, 0, 0, 0, 0, 0, 0, 0, 0, 1, 1, 1, 1, 1, 1, 1, 1) & bits) ==
                     bits);
}

INLINE void scale_codes(const void *codes, int count, Vector factor, float *out) {
    for (int i = 0; i < count; i += LANES)
        store(out + i, load_codes((const int8_t *)codes + i) * factor);
}

// Made in one vector: a wide load of what was stored in parts would stall.
INLINE void unpack_k_scales(const uint8_t *block, Span *span) {
    FourWords head = (FourWords)load_sixteen(block);
    FourWords lower = __builtin_shufflevector(head, head, 1, 3, 2, 3) >> (FourWords){0, 0, 0, 4};
    FourWords upper = __builtin_shufflevector(head, head, 1, 1, 2, 2) >> 2;
    FourWords scales = (lower & (FourWords){0x3f3f3f3f, 0x0f0f0f0f, 0x3f3f3f3f, 0x0f0f0f0f}) |
                       (upper & (FourWords){0, 0x30303030, 0, 0x30303030});
    FourWords minima = __builtin_shufflevector(scales, scales, 2, 3, 2, 3);
    scale_codes(&scales, SPAN_GROUPS, splat_half(block), span->scales);
    scale_codes(&minima, SPAN_GROUPS, -splat_half(block + 2), span->offsets);
}

INLINE void unpack_q3_k_scales(const uint8_t *block, Span *span) {
    uint32_t packed[3], scales[4];
    memcpy(packed, block + 96, sizeof packed);
    UNROLLED (i, 4)
        scales[i] = (packed[i % 2] >> i / 2 * 4 & 0x0f0f0f0f) | (packed[2] >> 2 * i & 0x03030303) << 4;
    Sixteen centred = load_sixteen(scales) - 32;
    scale_codes(&centred, 16, splat_half(block + 108), span->scales);
}

INLINE void unpack_scales(TensorType type, const uint8_t *block, Span *span) {
    if (type == TYPE_Q4_K || type == TYPE_Q5_K)
        unpack_k_scales(block, span);
    else if (type == TYPE_Q6_K)
        scale_codes(block + 192, 16, splat_half(block + 208), span->scales);
    else if (type == TYPE_Q3_K)
        unpack_q3_k_scales(block, span);
    else if (type == TYPE_IQ3_S || type == TYPE_IQ4_XS)
        UNROLLED (j, SPAN_GROUPS)
            span->scales[j] = splat_half(block)[0] * (float)(type == TYPE_IQ3_S ? quant_iq3_s_scale(block, (int)j)
                                                                                : quant_iq4_xs_scale(block, (int)j));
}

// The codes of group `j` from number `at` on, for the K types.
INLINE Bytes k_codes(TensorType type, const uint8_t *block, size_t j, size_t at) {
    const uint8_t *bytes = block + at;
    if (type == TYPE_Q4_K)
        return load_bits(bytes + 16 + j / 2 * 32, j % 2 * 4, 4, 0);
    if (type == TYPE_Q5_K)
        return load_bits(bytes + 48 + j / 2 * 32, j % 2 * 4, 4, 0) | load_bits(bytes + 16, j, 1, 4);
    if (type == TYPE_Q3_K)
        return (load_bits(bytes + 32 + j / 4 * 32, j % 4 * 2, 2, 0) | load_bits(bytes, j, 1, 2)) - 4;
    Bytes low = load_bits(bytes + j / 4 * 64 + j % 2 * 32, j % 4 / 2 * 4, 4, 0);
    return (low | load_bits(bytes + 128 + j / 4 * 32, j % 4 * 2, 2, 4)) - 32;
}

INLINE Sixteen iq3_s_codes(const uint8_t *block, size_t j, size_t half) {
    FourWords sizes = {0};
    UNROLLED (k, 4)
        sizes[k] = quant_iq3_s_sizes(block, (int)j, (int)(4 * half + k));
    Sixteen signs = spread_bits(block + 74 + 4 * j + 2 * half);
    return ((Sixteen)sizes ^ signs) - signs;
}

// The signed codes that stored ones stand for.
INLINE Sixteen signed_codes(TensorType type, Sixteen codes) {
    const uint64_t iq4_codes[2] = {quant_iq4_codes(0), quant_iq4_codes(1)};
    if (type == TYPE_MXFP4 || type == TYPE_IQ4_NL || type == TYPE_IQ4_XS)
        look_up(type == TYPE_MXFP4 ? (const void *)doubled_e2m1 : iq4_codes, &codes, &codes);
    return codes - (uint8_t)(type == TYPE_Q4_0 ? 8 : type == TYPE_Q5_0 ? 16 : 0);
}

// The 16 bytes with group `j`'s first half in their lower bits and its second in the upper.
INLINE const uint8_t *nibbles_of(TensorType type, const uint8_t *stored, size_t j) {
    return type == TYPE_IQ4_XS ? stored + 8 + 16 * j : stored + quant_bytes(type, (j + 1) * QUANT_GROUP) - 16;
}

// Half of the codes of group `j`, for the other types.
INLINE Sixteen half_codes(TensorType type, const uint8_t *stored, size_t j, size_t half) {
    if (type == TYPE_IQ3_S)
        return iq3_s_codes(stored, j, half);
    const uint8_t *nibbles = nibbles_of(type, stored, j);
    Sixteen codes = load_sixteen(nibbles) >> (4 * half) & 15;
    if (quant_has_fifth_bits(type))
        codes |= spread_bits(nibbles - 4 + 2 * half) & 16;
    return signed_codes(type, codes);
}

INLINE void unpack_codes(TensorType type, const uint8_t *stored, int8_t *codes) {
    bool is_k = type == TYPE_Q3_K || type == TYPE_Q4_K || type == TYPE_Q5_K || type == TYPE_Q6_K;
    UNROLLED (j, SPAN_GROUPS)
        if (is_k)
            UNROLLED (part, QUANT_GROUP / sizeof(Bytes))
                store_bytes(codes + j * QUANT_GROUP + part * sizeof(Bytes),
                            k_codes(type, stored, j, part * sizeof(Bytes)));
        else
            UNROLLED (half, 2) {
                Sixteen some = half_codes(type, stored, j, half);
                memcpy(codes + j * QUANT_GROUP + 16 * half, &some, sizeof some);
            }
}

INLINE void unpack_span(TensorType type, const uint8_t *stored, Span *span) {
    unpack_scales(type, stored, span);
    if (type != TYPE_Q8_0 && !quant_is_float(type) && !is_picked(type))
        unpack_codes(type, stored, span->codes);
}

INLINE Scaling scaling_of(TensorType type, const uint8_t *block, const Span *span, size_t group) {
    if (type == TYPE_Q6_K || type == TYPE_Q3_K)
        return (Scaling){{splat(span->scales[2 * group]), splat(span->scales[2 * group + 1])}};
    bool is_one_block = quant_block(type).weights == SPAN;
    Vector scale = is_one_block         ? splat(span->scales[group])
                   : type == TYPE_MXFP4 ? splat(quant_mxfp4_scale(block[0]))
                                        : splat_half(block);
    if (!has_offsets(type))
        return (Scaling){{scale, scale}};
    return (Scaling){{scale, scale}, is_one_block ? splat(span->offsets[group]) : splat_half(block + 2)};
}

INLINE Vector load_scaled(TensorType type, const void *codes, Vector scale, Vector offset) {
    return has_offsets(type) ? multiply_add(load_codes(codes), scale, offset) : load_codes(codes) * scale;
}

INLINE Vector load_floats(TensorType type, const uint8_t *stored) {
    if (type != TYPE_BF16)
        return type == TYPE_F32 ? load(stored) : load_halves(stored);
    Shorts upper;
    memcpy(&upper, stored, sizeof upper);
    return (Vector)(__builtin_convertvector(upper, Naturals) << 16);
}

// A group of the span at `stored`, which unpack_span() has been given.
INLINE void decode(TensorType type, const uint8_t *stored, const Span *span, size_t group, Vector out[GROUP_VECTORS]) {
    const uint8_t *block = stored + quant_bytes(type, group * QUANT_GROUP);
    if (quant_is_float(type)) {
        UNROLLED (v, GROUP_VECTORS)
            out[v] = load_floats(type, block + quant_bytes(type, v * LANES));
        return;
    }
    Scaling scaling = scaling_of(type, block, span, group);
#ifdef PICKS_NIBBLES
    if (is_picked(type)) {
        Sixteen all = signed_codes(type, (Sixteen){0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15});
        Vector weights = load_scaled(type, &all, scaling.scales[0], scaling.offset);
        UNROLLED (half, 2)
            out[half] = type == TYPE_Q4_K ? pick(weights, stored + 16 + group / 2 * 32 + 16 * half, group % 2 * 4)
                                          : pick(weights, nibbles_of(type, stored, group), 4 * half);
        return;
    }
#endif
    const int8_t *codes = type == TYPE_Q8_0 ? (const int8_t *)block + 2 : span->codes + group * QUANT_GROUP;
    UNROLLED (v, GROUP_VECTORS)
        out[v] = load_scaled(type, codes + v * LANES, scaling.scales[v * LANES / 16], scaling.offset);
}
