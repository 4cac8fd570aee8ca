// Products with many tokens, on any card's tensor cores. A block takes 128 or 256 rows of weights and a tile of up to
// 128 tokens, 64 columns at a time, through a ring of asynchronous copies. Weights arrive still packed, and each is
// unpacked once, by the one warp that owns its row. Large tiles are bound by arithmetic, small ones by the weights.
#include "engine/cuda/product.cuh"

constexpr int WARPS = 8, THREADS = WARPS * WARP;
constexpr int LARGE_TOKENS = 128, MEDIUM_TOKENS = 64, SMALL_TOKENS = 32;

template <class U, int ROW_TILES, int TOKENS>
struct Gemm {
    static constexpr int INPUT_BYTES = TOKENS * UNIT_COLUMNS * 2, WARP_BYTES = ROW_TILES * U::BYTES;
    static constexpr int STAGE_BYTES = INPUT_BYTES + WARPS * WARP_BYTES;
    static constexpr int STAGES = PORTABLE_SHARED_BYTES / STAGE_BYTES > 8 ? 8 : PORTABLE_SHARED_BYTES / STAGE_BYTES;
    static constexpr int TOKENS_PER_THREAD = TOKENS * 8 / THREADS;
    static_assert(STAGES >= 2);

    const uint8_t *weights[ROW_TILES];
    const Half *inputs[TOKENS_PER_THREAD];
    float sums[ROW_TILES][TOKENS / 8][4] = {};

    __device__ static SharedTile<UNIT_COLUMNS> input_of(int stage) { return {dynamic_shared() + stage * INPUT_BYTES}; }

    __device__ static uint8_t *weights_of(int stage) {
        return dynamic_shared() + STAGES * INPUT_BYTES + (stage * WARPS + warp_index()) * WARP_BYTES;
    }

    __device__ void fetch_weights(int unit) {
#pragma unroll
        for (int tile = 0; tile < ROW_TILES; tile++)
#pragma unroll
            for (int offset = 0; offset < U::BYTES; offset += WARP * 16)
                if (int own = offset + lane_index() * 16; own < U::BYTES)
                    copy_async(weights_of(unit % STAGES) + tile * U::BYTES + own,
                               weights[tile] + unit * U::BYTES + own);
    }

    __device__ void fetch_input(int unit) {
#pragma unroll
        for (int i = 0; i < TOKENS_PER_THREAD; i++)
            copy_async(input_of(unit % STAGES).chunk(i * THREADS / 8 + (int)threadIdx.x / 8, (int)threadIdx.x % 8),
                       inputs[i] + unit * UNIT_COLUMNS);
    }

    __device__ void multiply(int stage) {
        U units[ROW_TILES] = {};
#pragma unroll
        for (int tile = 0; tile < ROW_TILES; tile++)
            units[tile].load_shared(weights_of(stage) + tile * U::BYTES);
#pragma unroll
        for (int pass = 0; pass < 4 * U::PLANES; pass++) {
            uint32_t a[ROW_TILES][4], b[4];
#pragma unroll
            for (int tile = 0; tile < ROW_TILES; tile++)
                units[tile].unpack(a[tile], pass % 4, pass / 4);
#pragma unroll
            for (int token = 0; token < TOKENS; token += 16) {
                input_of(stage).load_b(b, token, pass % 4 * 16);
#pragma unroll
                for (int tile = 0; tile < ROW_TILES; tile++)
                    mma_both(sums[tile][token / 8], sums[tile][token / 8 + 1], a[tile], b);
            }
        }
    }

    __device__ void write(const ResultWriter &writer, const TokenTile &tokens, int first_tile) const {
#pragma unroll
        for (int i = 0; i < TOKENS / 4; i++) {
            int token = i / 2 * 8 + lane_index() % 4 * 2 + i % 2;
            if (token >= tokens.count)
                continue;
            int output_row = tokens.output_row(token);
#pragma unroll
            for (int tile = 0; tile < ROW_TILES; tile++)
                if (int row = (first_tile + tile) * UNIT_ROWS + lane_index() / 4 * 2; row < writer.product.matrix.rows)
                    writer.write(output_row, row, sums[tile][i / 2][i % 2], sums[tile][i / 2][i % 2 + 2]);
        }
    }

    __device__ __forceinline__ void run(const Product &product, const BlockPart &part, const TokenTile &tokens) {
        // Rows and tokens past the end repeat the last ones, and their results are dropped.
        int first_tile = (part.row_block * WARPS + warp_index()) * ROW_TILES;
#pragma unroll
        for (int tile = 0; tile < ROW_TILES; tile++)
            weights[tile] =
                find_unit<U>(product.matrix, tokens.expert,
                             min(first_tile + tile, (product.matrix.rows - 1) / UNIT_ROWS), part.first_unit);
        for (int unit = 0; unit < min(STAGES - 1, part.unit_count); unit++)
            fetch_weights(unit);
        if (!product.routed)
            await_earlier_kernels("gemm");
#pragma unroll
        for (int i = 0; i < TOKENS_PER_THREAD; i++)
            inputs[i] = tokens.input(product, min(i * THREADS / 8 + (int)threadIdx.x / 8, tokens.count - 1)) +
                        part.first_unit * UNIT_COLUMNS + threadIdx.x % 8 * 8;
        for (int unit = 0; unit < STAGES - 1; unit++) {
            if (unit < part.unit_count)
                fetch_input(unit);
            commit_copies();
        }
        for (int unit = 0; unit < part.unit_count; unit++) {
            await_copies<STAGES - 2>();
            __syncthreads();
            if (int ahead = unit + STAGES - 1; ahead < part.unit_count) {
                fetch_weights(ahead);
                fetch_input(ahead);
            }
            commit_copies();
            multiply(unit % STAGES);
        }
        write(ResultWriter(product, tokens.expert, part.split, U::GAIN), tokens, first_tile);
    }
};

// A short last tile takes the code for a smaller one.
template <int ROW_TILES, int TOKENS>
static __global__ void __launch_bounds__(THREADS, ROW_TILES == 1 ? 2 : 1) gemm(KERNEL_JOB(ProductJob) job) {
    release_next_kernel();
    BlockPart part(job);
    const Product &product = job.set.products[part.product];
    if (product.routed)
        await_earlier_kernels("gemm_routed");
    TokenTile tokens = TokenTile::find(job, product, part.tile);
    with_format(product.matrix.format, [&](auto tag) {
        using U = typename decltype(tag)::Type;
        if constexpr (ROW_TILES * U::PLANES <= 2) {
            if (tokens.count > SMALL_TOKENS)
                Gemm<U, ROW_TILES, TOKENS>().run(product, part, tokens);
            else if (tokens.count > 0)
                Gemm<U, ROW_TILES, SMALL_TOKENS>().run(product, part, tokens);
        }
    });
}

// F32 weights are too bulky for the large tiles.
int gemm_tile_tokens(const Queue *queue, const Matrix *up, const Matrix *down, int tokens) {
    if (up->format == FORMAT_F32 || down->format == FORMAT_F32)
        return MEDIUM_TOKENS;
    return queue->is_hopper ? HOPPER_GEMM_TOKENS : tokens > 96 ? LARGE_TOKENS : MEDIUM_TOKENS;
}

// A product that cannot fill the card with large tiles gains nothing from them.
static bool takes_large_tiles(const Queue *queue, const ProductSet *set, const Product &product) {
    const Matrix &matrix = product.matrix;
    if (product.routed)
        return set->routing.tile_tokens > MEDIUM_TOKENS;
    int tiles = divide_up(matrix.rows, 2 * WARPS * UNIT_ROWS) *
                divide_up(set->rows, queue->is_hopper ? MEDIUM_TOKENS : LARGE_TOKENS);
    return matrix.format != FORMAT_F32 && matrix.rows % UNIT_ROWS == 0 && product.output.splits == 1 &&
           set->rows > MEDIUM_TOKENS && tiles >= queue->multiprocessors * 2 / 3;
}

int gemm_splits(const Queue *queue, const Matrix *matrix, int rows) {
    int blocks = divide_up(matrix->rows, WARPS * UNIT_ROWS) * divide_up(rows, MEDIUM_TOKENS), splits = 1;
    while (blocks * splits * 2 <= queue->multiprocessors && splits < 8 && matrix->columns % (splits * 2 * 256) == 0)
        splits *= 2;
    return splits;
}

template <int ROW_TILES, int TOKENS>
static void launch_with_tile(const Queue *queue, const ProductSet &set) {
    ProductJob job = {set, {}, TOKENS};
    int blocks = 0;
    for (int i = 0; i < set.count; i++)
        blocks = job.add_blocks(i, ROW_TILES * WARPS * UNIT_ROWS);
    if (blocks)
        launch<gemm<ROW_TILES, TOKENS>>(queue, blocks, THREADS, PORTABLE_SHARED_BYTES, job);
}

void launch_gemm(const Queue *queue, const ProductSet *set) {
    ProductSet large = *set, medium = *set;
    large.count = medium.count = 0;
    for (int i = 0; i < set->count; i++) {
        const Product &product = set->products[i];
        ProductSet &chosen = takes_large_tiles(queue, set, product) ? large : medium;
        chosen.products[chosen.count++] = product;
    }
    launch_with_tile<1, MEDIUM_TOKENS>(queue, medium);
    if (queue->is_hopper && large.count)
        launch_gemm_hopper(queue, &large);
    else
        launch_with_tile<2, LARGE_TOKENS>(queue, large);
}
