// Products with many tokens on Hopper, bound by arithmetic. A block stays on its multiprocessor and works through
// tiles of 256 rows of weights by up to 160 tokens. One group of warps fetches packed weights and gathers the tokens,
// 64 columns to a stage; two groups unpack 128 rows each into registers, as the a of their products, while their
// previous products run. Results leave through shared memory, as one bulk copy for each token.
#include "engine/cuda/product.cuh"
#include "engine/cuda/ring.cuh"

constexpr int TOKEN_STEP = 32;
constexpr int INPUT_ROW_BYTES = SharedTile<UNIT_COLUMNS>::ROW_BYTES;
constexpr int RESULT_BYTES = 22 * 1024, RESULT_PADDING = 16; // of each group; after each token's row

struct HopperJob : ProductJob {
    int stages, stage_bytes; // a stage is the tokens, then the units
    int input_bytes;

    __device__ const Product &product() const { return set.products[0]; }
    __device__ uint8_t *stage(int index) const { return dynamic_shared() + index * stage_bytes; }
    __device__ uint8_t *results(int group) const { return stage(stages) + group * RESULT_BYTES; }
};

#ifdef HOPPER_KERNELS

static __device__ __forceinline__ void fetch_tile(const HopperJob &job, const BlockPart &part, const TokenTile &tokens,
                                                  Ring &ring) {
    constexpr int EACH = HOPPER_GEMM_TOKENS * 8 / GROUP, ROWS_TOGETHER = GROUP / 8;
    const Product &product = job.product();
    int thread = (int)threadIdx.x % GROUP;
    UnitRow weights = UnitRow::find(product.matrix, tokens.expert, part.row_block * BAND_UNITS, part.first_unit);
    uint32_t inputs[EACH]; // rows past the tile's tokens keep what they held, and their results are dropped
#pragma unroll
    for (int i = 0; i < EACH; i++)
        inputs[i] = tokens.input(product, min(i * ROWS_TOGETHER + thread / 8, tokens.count - 1)) - product.input;
    const Half *input = product.input + part.first_unit * UNIT_COLUMNS + thread % 8 * 8;
    for (int unit = 0; unit < part.unit_count; unit++, ring.advance()) {
        ring.await_empty();
        SharedTile<UNIT_COLUMNS> tile = {job.stage(ring.stage)};
        SharedBarrier &full = ring.full[ring.stage];
        if (thread == 0) {
            full.arrive_expecting(weights.stride);
            full.copy_in(tile.bytes + job.input_bytes, weights.first + unit * weights.stride, weights.stride);
        }
#pragma unroll
        for (int i = 0; i < EACH; i++)
            if (i * ROWS_TOGETHER < tokens.count)
                copy_async(tile.chunk(i * ROWS_TOGETHER + thread / 8, thread % 8),
                           input + inputs[i] + unit * UNIT_COLUMNS);
        full.arrive_after_copies();
    }
}

// A warp has row tiles 2 * warp and the next.
template <class U, int TOKENS>
struct HopperTile {
    float sums[2][TOKENS / 8][4] = {};

    __device__ static void unpack(uint32_t (&a)[4][4], const HopperJob &job, int stage, int half) {
        U unit = {};
        unit.load_shared(job.stage(stage) + job.input_bytes + (2 * warp_index() + half) * U::BYTES);
#pragma unroll
        for (int step = 0; step < 4; step++)
            unit.unpack(a[step], step, 0);
        pin(a);
    }

    __device__ __forceinline__ void start(int half, const uint32_t (&a)[4][4], uint64_t input) {
        begin_products();
#pragma unroll
        for (int step = 0; step < 4; step++)
            group_product(sums[half], a[step], input + 2 * step);
        commit_products();
    }

    // No product runs from one round into the next: the compiler would then keep its registers for good.
    __device__ __forceinline__ void multiply(const HopperJob &job, const BlockPart &part, Ring &ring) {
        uint32_t a[2][4][4];
        ring.await_full();
        unpack(a[0], job, ring.stage, 0);
        pin(sums[0]), pin(sums[1]);
#pragma unroll 1
        for (int left = part.unit_count; left > 0; left--) {
            int stage = ring.stage;
            start(0, a[0], describe_operand(job.stage(stage)));
            unpack(a[1], job, stage, 1);
            start(1, a[1], describe_operand(job.stage(stage)));
            ring.advance();
            if (left > 1)
                ring.await_full();
            await_products<1>();
            unpack(a[0], job, left > 1 ? ring.stage : stage, 0);
            await_products<0>();
            ring.release(stage);
        }
        pin(sums[0]), pin(sums[1]);
    }

    // As many tokens at a time as the group's buffer holds.
    template <OutputKind KIND>
    __device__ __forceinline__ void write(const HopperJob &job, const ResultWriter &writer, const TokenTile &tokens,
                                          int first_row) const {
        constexpr int PAIR_BYTES = ResultWriter::pair_bytes(KIND), GROUP_ROWS = BAND_ROWS / 2;
        constexpr int ROW_BYTES = GROUP_ROWS / 2 * PAIR_BYTES + RESULT_PADDING * (PAIR_BYTES == 8 ? 2 : 1);
        constexpr int ROUND = RESULT_BYTES / ROW_BYTES > GROUP ? GROUP : RESULT_BYTES / ROW_BYTES / 8 * 8;
        int group = (int)threadIdx.x / GROUP, thread = (int)threadIdx.x % GROUP;
        first_row += group * GROUP_ROWS;
        int bytes = min(writer.product.matrix.rows - first_row, GROUP_ROWS) / 2 * PAIR_BYTES;
        uint8_t *buffer = job.results(group);
        uint8_t *own =
            buffer + lane_index() % 4 * 2 * ROW_BYTES + (thread / WARP * UNIT_ROWS + lane_index() / 4) * PAIR_BYTES;
#pragma unroll
        for (int first = 0; first < TOKENS; first += ROUND) {
            bool copies = thread < ROUND && first + thread < tokens.count && bytes > 0;
            int output_row = copies ? tokens.output_row(first + thread) : 0;
            await_copies_out();
            sync_threads(1 + group, GROUP);
#pragma unroll
            for (int i = 0; i < ROUND / 2; i++) {
                int token = i / 4 * 8, odd = i / 2 % 2, half = i % 2;
                if (first + token < TOKENS)
                    writer.put(KIND, own + (token + odd) * ROW_BYTES + half * UNIT_ROWS / 2 * PAIR_BYTES,
                               sums[half][(first + token) / 8][odd], sums[half][(first + token) / 8][odd + 2]);
            }
            fence_async();
            sync_threads(1 + group, GROUP);
            if (copies)
                copy_out(writer.address(output_row, first_row), buffer + thread * ROW_BYTES, bytes);
        }
    }

    __device__ __forceinline__ void run(const HopperJob &job, const BlockPart &part, const TokenTile &tokens,
                                        Ring &ring) {
        const Product &product = job.product();
        ResultWriter writer(product, tokens.expert, part.split);
        multiply(job, part, ring);
        int first_row = part.row_block * BAND_ROWS;
        if (product.kind == OUTPUT_SWIGLU)
            write<OUTPUT_SWIGLU>(job, writer, tokens, first_row);
        else if (product.kind == OUTPUT_F16)
            write<OUTPUT_F16>(job, writer, tokens, first_row);
        else if (product.kind == OUTPUT_BF16)
            write<OUTPUT_BF16>(job, writer, tokens, first_row);
        else
            write<OUTPUT_STORE>(job, writer, tokens, first_row);
    }
};

template <class U, int TOKENS = TOKEN_STEP>
static __device__ __forceinline__ void compute_tile(const HopperJob &job, const BlockPart &part,
                                                    const TokenTile &tokens, Ring &ring) {
    if (tokens.count <= TOKENS)
        HopperTile<U, TOKENS>().run(job, part, tokens, ring);
    else if constexpr (TOKENS < HOPPER_GEMM_TOKENS)
        compute_tile<U, TOKENS + TOKEN_STEP>(job, part, tokens, ring);
}

template <auto VISIT>
static __device__ __forceinline__ void for_own_tiles(const HopperJob &job, Ring &ring) {
    for (int index = (int)blockIdx.x; index < job.blocks[0].end; index += (int)gridDim.x) {
        BlockPart part(job, index);
        TokenTile tokens = TokenTile::find(job, job.product(), part.tile);
        if (tokens.count == 0) // unused tiles come last
            break;
        VISIT(job, part, tokens, ring);
    }
}

#endif

template <class U>
static __global__ void __launch_bounds__(RING_THREADS, 1) gemm_hopper(KERNEL_JOB(HopperJob) job) {
#ifdef HOPPER_KERNELS
    Ring ring(job.results(2), job.stages, GROUP + 1);
    if (BlockPart part(job); threadIdx.x == 0 && part.tile == 0 && !job.product().routed) {
        UnitRow weights = UnitRow::find(job.product().matrix, 0, part.row_block * BAND_UNITS, part.first_unit);
        prefetch_l2(weights.first, min(part.unit_count, job.stages) * weights.stride);
    }
    await_input(job.set, "gemm_hopper");
    release_next_kernel();
    if (warp_index() >= USER_WARPS) {
        shrink_registers<40>();
        for_own_tiles<fetch_tile>(job, ring);
    } else {
        grow_registers<232>();
        for_own_tiles<compute_tile<U>>(job, ring);
        await_copies_out();
        await_neighbour(job.set);
    }
#endif
}

static int plan_tiles(HopperJob &job, int tile_tokens) {
    job.tile_tokens = tile_tokens;
    return job.add_blocks(0, BAND_ROWS);
}

template <class U>
static void launch_in_format(const Queue *queue, const ProductSet *set) {
    HopperJob job = {{*set}};
    bool routed = set->products[0].routed;
    // The size of tile with which the last round over the card ends first. A tile costs about 40 tokens to start.
    auto cost = [&](int tokens) { return divide_up(plan_tiles(job, tokens), queue->multiprocessors) * (tokens + 40); };
    int best = HOPPER_GEMM_TOKENS;
    for (int tokens = best - TOKEN_STEP; tokens > 0 && !routed; tokens -= TOKEN_STEP)
        best = cost(tokens) < cost(best) ? tokens : best;
    int tiles = plan_tiles(job, best), other_bytes = 2 * RESULT_BYTES + RING_BYTES;
    job.input_bytes = min(best, divide_up(set->rows, TOKEN_STEP) * TOKEN_STEP) * INPUT_ROW_BYTES;
    job.stage_bytes = divide_up(job.input_bytes + BAND_UNITS * U::BYTES, 1024) * 1024;
    job.stages = min((HOPPER_SHARED_BYTES - other_bytes) / job.stage_bytes, MAX_STAGES);
    launch<gemm_hopper<U>>(queue, min(tiles, queue->multiprocessors), RING_THREADS,
                           job.stages * job.stage_bytes + other_bytes, job);
}

void launch_gemm_hopper(const Queue *queue, const ProductSet *set) {
    with_format(set->products[0].matrix.format, [&](auto tag) {
        if constexpr (decltype(tag)::Type::PLANES == 1)
            launch_in_format<typename decltype(tag)::Type>(queue, set);
    });
}
