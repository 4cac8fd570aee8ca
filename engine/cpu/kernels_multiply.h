// The matrix product, a part of kernels_body.h.
#pragma once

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

INLINE void multiply_tokens(const Product *product, size_t tokens, const float *tile, size_t tile_stride,
                            size_t columns, const float *in, float *out, bool adds) {
    Vector sums[TILE_TOKENS][TILE_ROWS];
    UNROLLED (t, tokens)
        UNROLLED (row, TILE_ROWS)
            sums[t][row] = splat(0);
    for (size_t i = 0; i < columns; i += LANES) {
        Vector inputs[TILE_TOKENS];
        UNROLLED (t, tokens)
            inputs[t] = held(load(in + t * product->in_stride + i));
        UNROLLED (row, TILE_ROWS) {
            Vector weights = held(load(tile + row * tile_stride + i));
            UNROLLED (t, tokens)
                sums[t][row] = multiply_add(weights, inputs[t], sums[t][row]);
        }
    }
    UNROLLED (t, tokens)
        store_sums(sums[t], product->rows, adds, out + t * product->out_stride);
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

// The span at column `at` of a row. The last row stands in for those past the end.
INLINE const uint8_t *open_span(TensorType type, const Product *product, int row, size_t at, Span *span) {
    size_t real_row = (size_t)(row < product->rows ? row : product->rows - 1);
    const uint8_t *stored = product->weights + quant_bytes(type, real_row * (size_t)product->columns + at);
    unpack_span(type, stored, span);
    return stored;
}

// Rows are too short for the processor to see the next ones coming, and asking in bursts stalls it. So for each group
// of a tile, as many bytes of the next tile are asked for, in the order in which they lie.
INLINE void fetch_ahead(TensorType type, const Product *product, int first, size_t at, size_t group) {
    size_t pace = quant_bytes(type, SPAN) * TILE_ROWS / SPAN_GROUPS;
    size_t start = quant_bytes(type, (size_t)(first + TILE_ROWS) * (size_t)product->columns + at * TILE_ROWS);
    UNROLLED (line, (pace + 63) / 64)
        __builtin_prefetch(product->weights + start + group * pace + line * 64, 0, LANES == 16 ? 3 : 2);
}

INLINE size_t chunk_end(const Product *product, size_t start) {
    return start + CHUNK < (size_t)product->columns ? start + CHUNK : (size_t)product->columns;
}

INLINE void add_span(TensorType type, const Product *product, int first, size_t at, Vector sums[TILE_ROWS]) {
    Span spans[TILE_ROWS];
    const uint8_t *stored[TILE_ROWS];
    UNROLLED (row, TILE_ROWS)
        stored[row] = open_span(type, product, first + (int)row, at, &spans[row]);
    const float *in = product->in + at;
    size_t together = is_picked(type) && type == TYPE_Q4_K ? 2 : 1; // groups that share their bytes
    for (size_t turn = 0; turn < SPAN_GROUPS / together; turn++)
        UNROLLED (which, together) {
            size_t group = turn * together + which;
            fetch_ahead(type, product, first, at, group);
            UNROLLED (row, TILE_ROWS) {
                Vector weights[GROUP_VECTORS];
                decode(type, stored[row], &spans[row], group, weights);
                UNROLLED (v, GROUP_VECTORS)
                    sums[row] = multiply_add(weights[v], load(in + group * QUANT_GROUP + v * LANES), sums[row]);
            }
        }
}

INLINE void multiply_one(TensorType type, const Product *product) {
    for (int first = 0; first < product->rows; first += TILE_ROWS)
        for (size_t start = 0; start < (size_t)product->columns; start += CHUNK) {
            Vector sums[TILE_ROWS] = {0};
            for (size_t at = start; at < chunk_end(product, start); at += SPAN)
                add_span(type, product, first, at, sums);
            store_sums(sums, product->rows - first, start > 0, product->out + first);
        }
}

TARGET __attribute__((noinline)) static void multiply_chunk(Product product, const float *tile, int first,
                                                            size_t start) {
    product.rows -= first;
    multiply_tile(&product, tile, TILE_STRIDE, chunk_end(&product, start) - start, product.in + start,
                  product.out + first, start > 0);
}

INLINE void decode_span(TensorType type, const Product *product, int row, size_t at, float *out) {
    Span span;
    const uint8_t *stored = open_span(type, product, row, at, &span);
    for (size_t group = 0; group < SPAN_GROUPS; group++) {
        // Rows are read a chunk at a time, so here each asks for its own part of the next tile.
        __builtin_prefetch(stored + quant_bytes(type, TILE_ROWS * (size_t)product->columns) +
                               group * quant_bytes(type, SPAN) / SPAN_GROUPS,
                           0, 2);
        Vector weights[GROUP_VECTORS];
        decode(type, stored, &span, group, weights);
        UNROLLED (v, GROUP_VECTORS)
            store(out + group * QUANT_GROUP + v * LANES, weights[v]);
    }
}

INLINE void multiply_many(TensorType type, const Product *product, float *tile) {
    for (size_t start = 0; start < (size_t)product->columns; start += CHUNK)
        for (int first = 0; first < product->rows; first += TILE_ROWS) {
            for (int row = 0; row < TILE_ROWS; row++)
                for (size_t at = start; at < chunk_end(product, start); at += SPAN)
                    decode_span(type, product, first + row, at, tile + (size_t)row * TILE_STRIDE + (at - start));
            multiply_chunk(*product, tile, first, start);
        }
}

INLINE void multiply_as(TensorType type, const Product *product, float *scratch) {
    if (product->count == 1)
        multiply_one(type, product);
    else
        multiply_many(type, product, scratch);
}

// Each type gets a copy of the loops in which it is a constant.
TARGET static void multiply(const Product *product, float *scratch) {
    switch (product->type) {
#define MULTIPLY_AS(name, ...)                                                                                         \
    case TYPE_##name:                                                                                                  \
        multiply_as(TYPE_##name, product, scratch);                                                                    \
        break;
        FOR_EACH_TENSOR_TYPE(MULTIPLY_AS)
    }
}
