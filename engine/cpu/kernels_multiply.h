// The matrix product, a part of kernels_body.h.
#pragma once

// The 32 weights of a group.
INLINE void decode_group(TensorType type, const uint8_t *row, size_t group, Vector out[GROUP_VECTORS]) {
    const uint8_t *block = row + quant_bytes(type, group * QUANT_GROUP);
    if (type == TYPE_F32) {
        UNROLL for (size_t v = 0; v < GROUP_VECTORS; v++) out[v] = load(block + v * sizeof(Vector));
    } else if (type == TYPE_F16) {
        UNROLL for (size_t v = 0; v < GROUP_VECTORS; v++) out[v] = load_halves(block + v * LANES * 2);
    } else if (type == TYPE_Q8_0) {
        UNROLL for (size_t v = 0; v < GROUP_VECTORS; v++) out[v] =
            load_codes(block + 2 + v * LANES) * splat_half(block);
    } else if (quant_is_float(type)) {
        float weights[QUANT_GROUP];
        quant_decode(type, row, group, weights);
        memcpy(out, weights, sizeof weights);
    } else {
        QuantGroup unpacked;
        quant_unpack(type, row, group, &unpacked);
        UNROLL for (size_t v = 0; v < GROUP_VECTORS; v++) out[v] = multiply_add(
            load_codes(unpacked.codes + v * LANES), splat(unpacked.scales[v * LANES / 16]), splat(-unpacked.minimum));
    }
}

INLINE void store_sums(const Vector sums[TILE_ROWS], int rows, bool adds, float *out) {
    Quad quad = sum_lanes_of_four(sums);
    if (rows >= TILE_ROWS) {
        Quad before = {0};
        if (adds)
            memcpy(&before, out, sizeof before);
        quad += before;
        memcpy(out, &quad, sizeof quad);
        return;
    }
    for (int row = 0; row < rows; row++)
        out[row] = quad[row] + (adds ? out[row] : 0);
}

INLINE void multiply_tokens(const Product *product, int tokens, const float *tile, size_t tile_stride, size_t columns,
                            const float *in, float *out, bool adds) {
    Vector sums[TILE_TOKENS][TILE_ROWS] = {0};
    for (size_t i = 0; i < columns; i += LANES) {
        Vector inputs[TILE_TOKENS];
        UNROLL for (int t = 0; t < tokens; t++) inputs[t] = load(in + t * product->in_stride + i);
        UNROLL for (size_t row = 0; row < TILE_ROWS; row++) {
            Vector weights = load(tile + row * tile_stride + i);
            UNROLL for (int t = 0; t < tokens; t++) sums[t][row] = multiply_add(weights, inputs[t], sums[t][row]);
        }
    }
    UNROLL for (int t = 0; t < tokens; t++) store_sums(sums[t], product->rows, adds, out + t * product->out_stride);
}

// TILE_ROWS decoded rows, of which the first product->rows are real, times all the tokens.
INLINE void multiply_tile(const Product *product, const float *tile, size_t tile_stride, size_t columns,
                          const float *in, float *out, bool adds) {
    for (int left = product->count, tokens; left > 0; left -= tokens) {
        tokens = left >= TILE_TOKENS ? TILE_TOKENS : left >= 2 ? 2 : 1;
        if (tokens == TILE_TOKENS)
            multiply_tokens(product, TILE_TOKENS, tile, tile_stride, columns, in, out, adds);
        else if (tokens == 2)
            multiply_tokens(product, 2, tile, tile_stride, columns, in, out, adds);
        else
            multiply_tokens(product, 1, tile, tile_stride, columns, in, out, adds);
        in += tokens * product->in_stride;
        out += tokens * product->out_stride;
    }
}

// The rows from `first` on. The last row stands in for those past the end.
INLINE void find_rows(TensorType type, const Product *product, int first, const uint8_t *rows[TILE_ROWS]) {
    UNROLL for (int row = 0; row < TILE_ROWS; row++) rows[row] =
        product->weights +
        (size_t)(first + row < product->rows ? first + row : product->rows - 1) * quant_bytes(type, product->columns);
}

INLINE size_t chunk_end(const Product *product, size_t start) {
    return start + CHUNK < (size_t)product->columns ? start + CHUNK : (size_t)product->columns;
}

INLINE void multiply_one(TensorType type, const Product *product) {
    for (int first = 0; first < product->rows; first += TILE_ROWS) {
        const uint8_t *rows[TILE_ROWS];
        find_rows(type, product, first, rows);
        for (size_t start = 0; start < (size_t)product->columns; start += CHUNK) {
            Vector sums[TILE_ROWS] = {0}, weights[GROUP_VECTORS];
            for (size_t at = start; at < chunk_end(product, start); at += QUANT_GROUP)
                UNROLL for (int row = 0; row < TILE_ROWS; row++) {
                    decode_group(type, rows[row], at / QUANT_GROUP, weights);
                    UNROLL for (size_t v = 0; v < GROUP_VECTORS; v++) sums[row] =
                        multiply_add(weights[v], load(product->in + at + v * LANES), sums[row]);
                }
            store_sums(sums, product->rows - first, start > 0, product->out + first);
        }
    }
}

TARGET __attribute__((noinline)) static void multiply_chunk(Product product, const float *tile, int first,
                                                            size_t start) {
    product.rows -= first;
    multiply_tile(&product, tile, CHUNK, chunk_end(&product, start) - start, product.in + start, product.out + first,
                  start > 0);
}

INLINE void multiply_many(TensorType type, const Product *product, float *tile) {
    for (size_t start = 0; start < (size_t)product->columns; start += CHUNK)
        for (int first = 0; first < product->rows; first += TILE_ROWS) {
            const uint8_t *rows[TILE_ROWS];
            find_rows(type, product, first, rows);
            for (size_t row = 0; row < TILE_ROWS; row++)
                for (size_t at = start, end = chunk_end(product, start); at < end; at += QUANT_GROUP) {
                    Vector weights[GROUP_VECTORS];
                    decode_group(type, rows[row], at / QUANT_GROUP, weights);
                    UNROLL for (size_t v = 0; v < GROUP_VECTORS; v++)
                        store(tile + row * CHUNK + (at - start) + v * LANES, weights[v]);
                }
            multiply_chunk(*product, tile, first, start);
        }
}

INLINE void multiply_as(TensorType type, const Product *product, float *scratch) {
    if (product->count == 1)
        multiply_one(type, product);
    else
        multiply_many(type, product, scratch);
}

// The common types each get a copy of the loops with the type known.
TARGET static void multiply(const Product *product, float *scratch) {
    switch (product->type) {
    case TYPE_F32:
        return multiply_as(TYPE_F32, product, scratch);
    case TYPE_F16:
        return multiply_as(TYPE_F16, product, scratch);
    case TYPE_Q8_0:
        return multiply_as(TYPE_Q8_0, product, scratch);
    default:
        return multiply_as(product->type, product, scratch);
    }
}
