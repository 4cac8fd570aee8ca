// Products with many tokens on Hopper, bound by arithmetic. A block stays on its multiprocessor and works through
// tiles of 256 rows of weights by up to 160 tokens. One group of warps fetches packed weights and gathers the tokens,
// 64 columns to a stage; two groups unpack 128 rows each into registers, as the a of their products, while their
// previous products run. Each warp turns its results round in shared memory, to store 16 bytes a lane.
#include "engine/cuda/product.cuh"
#include "engine/cuda/ring.cuh"

constexpr int TOKEN_STEP = 32;
constexpr int INPUT_ROW_BYTES = SharedTile<UNIT_COLUMNS>::ROW_BYTES;
constexpr int WARP_ROWS = BAND_ROWS / USER_WARPS, RESULT_PADDING = 16;
constexpr int RESULT_BYTES = TOKEN_STEP * (WARP_ROWS * 4 + RESULT_PADDING); // of each warp

struct HopperJob : ProductJob {
    int stages, stage_bytes; // a stage is the tokens, then the units
    int input_bytes;

    __device__ const Product &product() const { return set.products[0]; }
    __device__ uint8_t *stage(int index) const { return dynamic_shared() + index * stage_bytes; }
    __device__ uint8_t *results(int warp) const { return stage(stages) + warp * RESULT_BYTES; }
};

#ifdef HOPPER_KERNELS

template <int TOKENS>
struct TileFetch {
    static constexpr int TOGETHER = GROUP / 8, EACH = TOKENS / TOGETHER;

    __device__ __forceinline__ void run(const HopperJob &job, const BlockPart &part, const TokenTile &tokens,
                                        Ring &ring) {
        int thread = (int)threadIdx.x % GROUP;
        UnitRow weights =
            UnitRow::find(job.product().matrix, tokens.expert, part.row_block * BAND_UNITS, part.first_unit);
        uint32_t offsets[EACH];
#pragma unroll
        for (int i = 0; i < EACH; i++) {
            offsets[i] = tokens.input_offset(job, part, i * TOGETHER + thread / 8) / 8 + thread % 8;
            keep(offsets[i]);
        }
        int own = (int)(SharedTile<UNIT_COLUMNS>{dynamic_shared()}.chunk(thread / 8, thread % 8) - dynamic_shared());
        const auto *input = reinterpret_cast<const uint4 *>(job.product().input);
#pragma unroll 1
        for (int left = part.unit_count; left > 0;
             left--, input += 8, weights.first += weights.stride, ring.advance()) {
            ring.await_empty();
            uint8_t *stage = job.stage(ring.stage);
            SharedBarrier &full = ring.full[ring.stage];
            if (thread == 0) {
                full.arrive_expecting(weights.stride);
                full.copy_in(stage + job.input_bytes, weights.first, weights.stride);
            }
#pragma unroll
            for (int i = 0; i < EACH; i++)
                copy_async(stage + own + i * TOGETHER * INPUT_ROW_BYTES, input + offsets[i]);
            full.arrive_after_copies();
        }
    }
};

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

    __device__ __forceinline__ void start(int half, const uint32_t (&a)[4][4], uint32_t input) {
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

    template <OutputKind KIND>
    __device__ __forceinline__ void write(const HopperJob &job, const ResultWriter &writer, const TokenTile &tokens,
                                          int first_row) const {
        constexpr int PAIR_BYTES = ResultWriter::pair_bytes(KIND), BYTES = WARP_ROWS / 2 * PAIR_BYTES;
        constexpr int LANES = BYTES / 16, PADDED = BYTES + RESULT_PADDING; // for one token
        int lane = lane_index();
        // In 16 bytes. Tokens past the end repeat the last one, input and all, so storing them again does no harm.
        uint32_t offsets[TOKENS / TOKEN_STEP];
#pragma unroll
        for (int round = 0; round < TOKENS / TOKEN_STEP; round++)
            offsets[round] = (uint32_t)tokens.output_row(round * TOKEN_STEP + lane) * (writer.row_bytes >> 4);
        uint8_t *in = job.results(warp_index()) + lane % 4 * 2 * PADDED + lane / 4 * PAIR_BYTES;
        const uint8_t *out = job.results(warp_index()) + lane / LANES * PADDED + lane % LANES * 16;
        int row = first_row + warp_index() * WARP_ROWS + lane % LANES * WARP_ROWS / LANES;
        bool exists = row < job.product().matrix.rows;
        auto *to = reinterpret_cast<uint4 *>(writer.address(0, row));
#pragma unroll
        for (int first = 0; first < TOKENS; first += TOKEN_STEP) {
#pragma unroll
            for (int i = 0; i < TOKEN_STEP / 2; i++) {
                int token = i / 4 * 8, odd = i / 2 % 2, half = i % 2;
                const float(&four)[4] = sums[half][(first + token) / 8];
                writer.put(KIND, in + (token + odd) * PADDED + half * BYTES / 2, four[odd], four[odd + 2]);
            }
            __syncwarp();
#pragma unroll
            for (int token = 0; token < TOKEN_STEP; token += WARP / LANES) {
                uint32_t offset = __shfl_sync(ALL_LANES, offsets[first / TOKEN_STEP], token + lane / LANES);
                store_if(exists, to + offset, at<uint4>(out + token * PADDED));
            }
            __syncwarp();
        }
    }

    __device__ __forceinline__ void run(const HopperJob &job, const BlockPart &part, const TokenTile &tokens,
                                        Ring &ring) {
        ResultWriter writer(job.product(), tokens.expert, part.split);
        multiply(job, part, ring);
        int first_row = part.row_block * BAND_ROWS;
        if (writer.kind == OUTPUT_SWIGLU)
            write<OUTPUT_SWIGLU>(job, writer, tokens, first_row);
        else if (writer.kind == OUTPUT_F16)
            write<OUTPUT_F16>(job, writer, tokens, first_row);
        else if (writer.kind == OUTPUT_BF16)
            write<OUTPUT_BF16>(job, writer, tokens, first_row);
        else
            write<OUTPUT_STORE>(job, writer, tokens, first_row);
    }
};

template <class U>
struct InFormat {
    template <int TOKENS>
    using Tile = HopperTile<U, TOKENS>;
};

// Runs the code for the smallest size that holds the tile.
template <template <int> class Role, int TOKENS = TOKEN_STEP>
static __device__ __forceinline__ void run_tile(const HopperJob &job, const BlockPart &part, const TokenTile &tokens,
                                                Ring &ring) {
    if (tokens.count <= TOKENS)
        Role<TOKENS>().run(job, part, tokens, ring);
    else if constexpr (TOKENS < HOPPER_GEMM_TOKENS)
        run_tile<Role, TOKENS + TOKEN_STEP>(job, part, tokens, ring);
}

template <template <int> class Role>
static __device__ __forceinline__ void run_own_tiles(const HopperJob &job, Ring &ring) {
    for (int index = (int)blockIdx.x; index < job.blocks[0].end; index += (int)gridDim.x) {
        BlockPart part(job, index);
        part.product = 0;
        TokenTile tokens = TokenTile::find(job, part);
        if (tokens.count == 0) // unused tiles come last
            break;
        run_tile<Role>(job, part, tokens, ring);
    }
}

#endif

template <class U>
static __global__ void __launch_bounds__(RING_THREADS, 1) gemm_hopper(KERNEL_JOB(HopperJob) job) {
#ifdef HOPPER_KERNELS
    Ring ring(job.results(USER_WARPS), job.stages, GROUP + 1);
    if (BlockPart part(job); threadIdx.x == 0 && part.tile == 0 && !job.product().routed) {
        UnitRow weights = UnitRow::find(job.product().matrix, 0, part.row_block * BAND_UNITS, part.first_unit);
        prefetch_l2(weights.first, min(part.unit_count, job.stages) * weights.stride);
    }
    await_input(job.set, "gemm_hopper");
    release_next_kernel();
    if (uniform_warp_index() >= USER_WARPS) {
        shrink_registers<40>();
        run_own_tiles<TileFetch>(job, ring);
    } else {
        grow_registers<232>();
        run_own_tiles<InFormat<U>::template Tile>(job, ring);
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
    int tiles = plan_tiles(job, best), other_bytes = USER_WARPS * RESULT_BYTES + RING_BYTES;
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
