// The bytes of a recurrent state and of KV. Both back ends use them, so a checkpoint of one resumes on the other.
//
// State, all f32: [GDN layer][value head][key index][value index], then [GDN layer][3, oldest first][conv channel].
// KV block: [token][attention layer][keys, values][KV head][row], so a partly filled block is a prefix of its bytes.
// An f16 row is 256 halves. A q8 row is 256 signed codes, then a half scale for each 32: the largest magnitude over
// 127, rounded to a half; a code is the value over that rounded scale, to the nearest even, within -127 and 127.
// Halves saturate at 65504; a NaN stays one.
//
// With MTP, the state ends with h, the last token's residual after output_norm, and the KV has one more layer. Its row
// p is made from token p and the trunk's h at p - 1 (zeros at 0), so it depends on the prefix alone, like the others.
#pragma once

#include "engine/model/model.h"

typedef enum { KV_F16, KV_Q8 } KvType;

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

PORTABLE size_t kv_row_bytes(KvType type) {
    return type == KV_F16 ? HEAD_SIZE * 2 : HEAD_SIZE + HEAD_SIZE / QUANT_GROUP * 2;
}

// Where a layer's keys start within a token's bytes. Its values follow them.
PORTABLE size_t kv_layer_offset(const Shape *shape, KvType type, int attention_layer) {
    return (size_t)attention_layer * 2 * shape->kv_heads * kv_row_bytes(type);
}

PORTABLE size_t kv_token_bytes(const Shape *shape, KvType type, bool with_mtp) {
    return kv_layer_offset(shape, type, shape->attention_layer_count + with_mtp);
}
