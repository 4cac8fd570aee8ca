// Products with many tokens, on any card's tensor cores. A block takes 128 or 256 rows of weights and a tile of up to
// 128 tokens, 64 columns at a time, through a ring of asynchronous copies. Weights arrive still packed, and each is
// unpacked once, by the one warp that owns its row. Large tiles are bound by arithmetic, small ones by the weights.
#include "engine/cuda/product.cuh"

constexpr int WARPS = 8, THREADS = WARPS * WARP;
constexpr int SMALL_TOKENS = 32;
static_assert(GEMM_ROWS == WARPS * UNIT_ROWS);

template <class U, int ROW_TILES, int TOKENS>
struct Gemm {
    static constexpr int INPUT_BYTES = TOKENS * UNIT_COLUMNS * 2, WARP_BYTES = ROW_TILES * U::BYTES;
    static constexpr int STAGE_BYTES = INPUT_BYTES + WARPS * WARP_BYTES;
    static constexpr int STAGES = PORTABLE_SHARED_BYTES / STAGE_BYTES > 8 ? 8 : PORTABLE_SHARED_BYTES / STAGE_BYTES;
    static constexpr int TOKENS_PER_THREAD = TOKENS * 8 / THREADS;
    static_assert(STAGES >= 2);

    UnitRow weights;  // this warp's row tiles lie side by side
    int weight_bytes; // of those that exist
    const Half *inputs[TOKENS_PER_THREAD];
    float sums[ROW_TILES][TOKENS / 8][4] = {};

    __device__ static SharedTile<UNIT_COLUMNS> input_of(int stage) { return {dynamic_shared() + stage * INPUT_BYTES}; }

    __device__ static uint8_t *weights_of(int stage) {
        return dynamic_shared() + STAGES * INPUT_BYTES + (stage * WARPS + warp_index()) * WARP_BYTES;
    }

    __device__ void fetch_weights(int unit) {
#pragma unroll
        for (int offset = 0; offset < WARP_BYTES; offset += WARP * 16)
            if (int own = offset + lane_index() * 16; own < weight_bytes)
                copy_async(weights_of(unit % STAGES) + own, weights.first + unit * weights.stride + own);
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
        for (int step = 0; step < 4; step++) {
            uint32_t a[ROW_TILES * U::PLANES][4], b[4];
#pragma unroll
            for (int i = 0; i < ROW_TILES * U::PLANES; i++)
                units[i % ROW_TILES].unpack(a[i], step, i / ROW_TILES);
#pragma unroll
            for (int token = 0; token < TOKENS; token += 16) {
                input_of(stage).load_b(b, token, step * 16);
#pragma unroll
                for (int i = 0; i < ROW_TILES * U::PLANES; i++)
                    mma_both(sums[i % ROW_TILES][token / 8], sums[i % ROW_TILES][token / 8 + 1], a[i], b);
            }
        }
    }

    __device__ void write(const ResultWriter &writer, const TokenTile &tokens, int first_tile, int rows) const {
#pragma unroll
        for (int i = 0; i < TOKENS / 4; i++) {
            int token = i / 2 * 8 + lane_index() % 4 * 2 + i % 2;
            if (token >= tokens.count)
                continue;
            int output_row = tokens.output_row(token);
#pragma unroll
            for (int tile = 0; tile < ROW_TILES; tile++)
                if (int row = (first_tile + tile) * UNIT_ROWS + lane_index() / 4 * 2; row < rows)
                    writer.put(writer.kind, writer.address(output_row, row), sums[tile][i / 2][i % 2],
                               sums[tile][i / 2][i % 2 + 2]);
        }
    }

    __device__ __forceinline__ void run(const ProductJob &job, const BlockPart &part, const TokenTile &tokens) {
        const Product &product = job.set.products[part.product];
        // Tokens past the end repeat the last one, and their results are dropped.
        int first_tile = (part.row_block * WARPS + warp_index()) * ROW_TILES;
        weights = UnitRow::find(product.matrix, tokens.expert, first_tile, part.first_unit);
        weight_bytes = min(divide_up(product.matrix.rows, UNIT_ROWS) - first_tile, ROW_TILES) * U::BYTES;
        for (int unit = 0; unit < min(STAGES - 1, part.unit_count); unit++)
            fetch_weights(unit);
        if (!product.routed)
            await_input(job.set, "gemm");
        release_next_kernel();
#pragma unroll
        for (int i = 0; i < TOKENS_PER_THREAD; i++)
            inputs[i] = product.input + tokens.input_offset(job, part, i * THREADS / 8 + (int)threadIdx.x / 8) +
                        threadIdx.x % 8 * 8;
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
            if (weight_bytes > 0)
                multiply(unit % STAGES);
        }
        write(ResultWriter(product, tokens.expert, part.split), tokens, first_tile, product.matrix.rows);
    }
};

// A short last tile takes the code for a smaller one.
template <int ROW_TILES, int TOKENS>
static __global__ void __launch_bounds__(THREADS, ROW_TILES == 1 ? 2 : 1) gemm(KERNEL_JOB(ProductJob) job) {
    BlockPart part(job);
    const Product &product = job.set.products[part.product];
    if (product.routed)
        await_input(job.set, "gemm_routed");
    TokenTile tokens = TokenTile::find(job, part);
    with_format(product.matrix.format, [&](auto tag) {
        using U = typename decltype(tag)::Type;
        if constexpr (ROW_TILES * U::PLANES <= 2) {
            if (tokens.count > SMALL_TOKENS)
                Gemm<U, ROW_TILES, TOKENS>().run(job, part, tokens);
            else if (tokens.count > 0)
                Gemm<U, ROW_TILES, SMALL_TOKENS>().run(job, part, tokens);
        }
    });
    await_neighbour(job.set);
}

template <int ROW_TILES, int TOKENS>
static void launch_with_tile(const Queue *queue, const ProductSet &set) {
    ProductJob job = {set, {}, TOKENS};
    int blocks = 0;
    for (int i = 0; i < set.count; i++)
        blocks = job.add_blocks(i, ROW_TILES * WARPS * UNIT_ROWS);
    launch<gemm<ROW_TILES, TOKENS>>(queue, blocks, THREADS, PORTABLE_SHARED_BYTES, job);
}

void launch_gemm(const Queue *queue, const ProductSet *set) {
    launch_with_tile<1, GEMM_TOKENS>(queue, *set);
}

void launch_gemm_large(const Queue *queue, const ProductSet *set) {
    launch_with_tile<2, 2 * GEMM_TOKENS>(queue, *set);
}
