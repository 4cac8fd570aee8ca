// The bytes of a recurrent state and of KV. Both back ends use them, so a checkpoint of one resumes on the other.
//
// State, all f32: [GDN layer][value head][key index][value index], then [GDN layer][3, oldest first][conv channel].
// KV block: [token][attention layer][keys, values][KV head][row], so a partly filled block is a prefix of its bytes.
// An f16 row is 256 halves. A q8 row is 256 signed codes, then a half scale for each 32: the largest magnitude over
// 127, rounded to a half; a code is the value over that rounded scale, to the nearest even, within -127 and 127.
// An FP4 row is MXFP4: 256 E2M1 codes, two to a byte with the earlier in the low bits, then a power of two for each 32.
// That is kept as a half, not as MXFP4's byte, so that every row is a multiple of 16 bytes.
// Halves saturate at 65504, and FP4 at 49152. A NaN stays one, and takes with it all that share its scale.
//
// With MTP, the state ends with h, the last token's residual after output_norm, and the KV has one more layer. Its row
// p is made from token p and the trunk's h at p - 1 (zeros at 0), so it depends on the prefix alone, like the others.
#pragma once

#include "engine/model/model.h"

typedef enum { KV_F16, KV_Q8, KV_Q8Q4 } KvType;
typedef enum { CODING_F16, CODING_Q8, CODING_FP4 } KvCoding; // of a row

// Macros, so that templates can take them.
#define KEY_CODING(type) ((type) == KV_F16 ? CODING_F16 : CODING_Q8)
#define VALUE_CODING(type) ((type) == KV_Q8Q4 ? CODING_FP4 : KEY_CODING(type))

enum { BLOCK_TOKENS = 256 };

PORTABLE int gdn_conv_channels(const Shape *shape) {
    return (2 * shape->gdn_key_heads + shape->gdn_value_heads) * GDN_HEAD_SIZE;
}

// Offsets into a state, in floats.
PORTABLE size_t state_matrix_offset(const Shape *shape, int gdn_layer) {
    return (size_t)gdn_layer * shape->gdn_value_heads * GDN_HEAD_SIZE * GDN_HEAD_SIZE;
}

PORTABLE size_t state_conv_offset(const Shape *shape, int gdn_layer) {
    return state_matrix_offset(shape, shape->gdn_layer_count) +
           (size_t)gdn_layer * (CONV_WIDTH - 1) * gdn_conv_channels(shape);
}

PORTABLE size_t state_hidden_offset(const Shape *shape) {
    return state_conv_offset(shape, shape->gdn_layer_count);
}

PORTABLE size_t state_bytes(const Shape *shape, bool with_mtp) {
    return (state_hidden_offset(shape) + (with_mtp ? shape->width : 0)) * sizeof(float);
}

// Where a row keeps the scale of its value `index`.
PORTABLE size_t kv_scale_offset(KvCoding coding, size_t index) {
    return (coding == CODING_FP4 ? HEAD_SIZE / 2 : HEAD_SIZE) + index / QUANT_GROUP * 2;
}

PORTABLE size_t kv_row_bytes(KvCoding coding) {
    return coding == CODING_F16 ? (size_t)HEAD_SIZE * 2 : kv_scale_offset(coding, HEAD_SIZE);
}

// Where a row starts within a layer's bytes. Rows from `kv_heads` on are values.
PORTABLE size_t kv_row_offset(KvType type, int kv_heads, int row) {
    int keys = row < kv_heads ? row : kv_heads;
    return keys * kv_row_bytes(KEY_CODING(type)) + (row - keys) * kv_row_bytes(VALUE_CODING(type));
}

// Where a layer starts within a token's bytes.
PORTABLE size_t kv_layer_offset(const Shape *shape, KvType type, int attention_layer) {
    return attention_layer * kv_row_offset(type, shape->kv_heads, 2 * shape->kv_heads);
}

PORTABLE size_t kv_token_bytes(const Shape *shape, KvType type, bool with_mtp) {
    return kv_layer_offset(shape, type, shape->attention_layer_count + with_mtp);
}

// The least power of two that brings a group's largest magnitude, given as a float's bits, to 7 or less. It stays
// within 2^-14 and 2^13, where every code times it is a half.
PORTABLE float kv_fp4_scale(uint32_t largest) {
    if (largest > 0x7f800000)
        return float_from_bits(largest);
    int exponent = (int)((largest + 0x1fffff) >> 23) - 127 - 2;
    exponent = exponent < -14 ? -14 : exponent;
    return float_from_bits((uint32_t)((exponent > 13 ? 13 : exponent) + 127) << 23);
}

// A sign over the index of the nearest of 0, 0.5, 1, 1.5, 2, 3, 4 and 6. Ties go to the even index.
PORTABLE uint32_t kv_fp4_code(float value, float scale) {
    float size = (value < 0 ? -value : value) * (1 / scale);
    return (value < 0 ? 8 : 0) + (size > 0.25f) + (size >= 0.75f) + (size > 1.25f) + (size >= 1.75f) + (size > 2.5f) +
           (size >= 3.5f) + (size > 5);
}
