#include "engine/cuda/products.h"

#include <sys/param.h>

// matvec reads the weights again for each 8 tokens. For a small matrix, up to these totals, that beats filling the
// pipeline of a GEMM.
enum { SMALL_BYTES = 4 << 20 };
enum { REREAD_BYTES = 20 << 20, REREAD_F32_BYTES = 64 << 20 };
enum { MATVEC_EXPERT_TOKENS = 6, STREAM_EXPERT_TOKENS = 12, LARGE_EXPERT_TOKENS = 96 }; // on average

// In the order of their launches: no kernel follows matvec without waiting.
typedef enum { HOPPER, LARGE, MEDIUM, STREAM, MATVEC, KERNEL_COUNT } Kernel;

static const struct {
    void (*launch)(const Queue *queue, const ProductSet *set);
    int tile_rows, tile_tokens;
} kernels[KERNEL_COUNT] = {
    [HOPPER] = {launch_gemm_hopper, BAND_ROWS, HOPPER_GEMM_TOKENS},
    [LARGE] = {launch_gemm_large, 2 * GEMM_ROWS, 2 * GEMM_TOKENS},
    [MEDIUM] = {launch_gemm, GEMM_ROWS, GEMM_TOKENS},
    [STREAM] = {launch_matvec_hopper, STREAM_ROWS, STREAM_TOKENS},
    [MATVEC] = {launch_matvec, UNIT_ROWS, MATVEC_TOKENS},
};

static int tile_count(Kernel kernel, const Matrix *matrix, int rows) {
    return howmany(matrix->rows, kernels[kernel].tile_rows) * howmany(rows, kernels[kernel].tile_tokens);
}

static bool can_stream(const Queue *queue, const Matrix *matrix) {
    return queue->is_hopper && matrix->format != FORMAT_F32 && matrix->columns % STREAM_COLUMNS == 0;
}

static Kernel dense_kernel(const Queue *queue, const Matrix *matrix, int rows) {
    bool is_f32 = matrix->format == FORMAT_F32;
    size_t reread = matrix->expert_bytes * howmany(rows, MATVEC_TOKENS);
    bool is_small = is_f32 ? reread <= REREAD_F32_BYTES : reread <= REREAD_BYTES && matrix->expert_bytes <= SMALL_BYTES;
    if (rows <= MATVEC_TOKENS || is_small)
        return MATVEC;
    if (rows <= STREAM_TOKENS && can_stream(queue, matrix))
        return STREAM;
    if (is_f32)
        return MEDIUM;
    if (queue->is_hopper && matrix->rows % UNIT_ROWS == 0)
        return HOPPER;
    return rows > GEMM_TOKENS && tile_count(LARGE, matrix, rows) >= queue->multiprocessors * 2 / 3 ? LARGE : MEDIUM;
}

static Kernel routed_kernel(int tile_tokens) {
    Kernel kernel = HOPPER;
    while (kernel < MATVEC && kernels[kernel].tile_tokens != tile_tokens)
        kernel++;
    return kernel;
}

int product_splits(const Queue *queue, const Matrix *matrix, int rows, int most) {
    int tiles = tile_count(dense_kernel(queue, matrix, rows), matrix, rows), splits = 1;
    while (splits < most && tiles * splits * 2 <= queue->multiprocessors && matrix->columns % (splits * 2 * 512) == 0)
        splits *= 2;
    return splits;
}

int expert_tile_tokens(const Queue *queue, const Matrix *up, const Matrix *down, int experts, int slots) {
    if (slots <= experts * STREAM_EXPERT_TOKENS && can_stream(queue, up) && can_stream(queue, down))
        return STREAM_TOKENS;
    Kernel kernel = slots <= experts * MATVEC_EXPERT_TOKENS                  ? MATVEC
                    : up->format == FORMAT_F32 || down->format == FORMAT_F32 ? MEDIUM
                    : queue->is_hopper                                       ? HOPPER
                    : slots > experts * LARGE_EXPERT_TOKENS                  ? LARGE
                                                                             : MEDIUM;
    return kernels[kernel].tile_tokens;
}

// A routed product must wait, so it leads, and takes the others along if its kernel can.
static Kernel kernel_for(const Queue *queue, const ProductSet *set, const Product *product) {
    Kernel first = set->products[0].routed ? routed_kernel(set->routing.tile_tokens) : HOPPER;
    if (product->routed)
        return first;
    if (first == STREAM)
        return can_stream(queue, &product->matrix) ? STREAM : MATVEC;
    return MAX(dense_kernel(queue, &product->matrix, set->rows), first);
}

void launch_products(const Queue *queue, const ProductSet *set) {
    ProductSet part = *set;
    for (Kernel kernel = HOPPER; kernel < KERNEL_COUNT; kernel++) {
        part.count = 0;
        for (int i = 0; i < set->count; i++) {
            const Product *product = &set->products[i];
            if (kernel == kernel_for(queue, set, product))
                part.products[part.count++] = *product;
            if (part.count && (kernel == HOPPER || i == set->count - 1)) {
                kernels[kernel].launch(queue, &part);
                part.count = 0;
                part.beside = true;
            }
        }
    }
}
