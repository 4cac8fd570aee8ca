// Products with up to 8 tokens in a tile, bound by reading the weights once, and for one token by how few instructions
// follow the wait. Each warp streams 16 rows of weights into the tensor cores; up to 16 warps share those rows'
// columns. The tokens wait in shared memory. A token's result does not depend on the others, nor, up to MATVEC_TOKENS
// rows, on how many there are.
#include "engine/cuda/block_norm.cuh"
#include "engine/cuda/product.cuh"
#include "engine/cuda/route.cuh"
#include "engine/cuda/weight_stream.cuh"

constexpr int WARPS = BlockNorm::WARPS, MAX_WARPS = 2 * WARPS;
constexpr int INPUT_BYTES = 16 * 1024; // a larger input passes through in windows of columns
constexpr int ROW_PADDING = 16;        // bytes, to spread tokens over the banks
constexpr int LARGE_WEIGHTS = 64 << 20;

enum Input {
    STORED,     // dense, or in the tiles of the routing
    NORMED_ONE, // dense, and made from one row of the residual on the way in
    NORMED_FEW,
    CHOSEN, // one slot, whose expert the block finds from the logits
};

static constexpr __host__ __device__ bool is_normed(Input input) {
    return input == NORMED_ONE || input == NORMED_FEW;
}

// What is staged of each token at a time.
struct Window {
    int columns, row_bytes;
};

struct MatvecJob : ProductJob {
    int warps;
    bool is_one_wave;
    int rounds; // CHOSEN: a block takes one or two row blocks, which then share its wait for the routing
    int tokens; // that can be staged
    Window window;

    __device__ uint8_t *staged() const { return dynamic_shared() + warps * WEIGHT_RING_BYTES; }

    // Most tiles of experts are far from full, and so need fewer windows.
    __device__ Window window_for(const TokenTile &tile) const {
        int shift = 2 * tile.count <= tokens;
        return {window.columns << shift, window.row_bytes << shift};
    }
};

// One thread's part in copying a tile's tokens to shared memory.
struct Staging {
    const Half *from;
    uint8_t *to;
    int first, step; // columns

    __device__ Staging(const MatvecJob &job, const BlockPart &part, const TokenTile &tile, Window window) {
        int shift = (job.warps == WARPS ? 8 : 9) - (tile.count > 4 ? 3 : tile.count > 2 ? 2 : tile.count - 1);
        int token = (int)threadIdx.x >> shift;
        step = 8 << shift;
        first = token < tile.count ? (int)threadIdx.x * 8 & (step - 1) : window.columns;
        from = job.set.products[part.product].input + tile.input_offset(job, part, token);
        to = job.staged() + token * window.row_bytes;
        keep(from), keep(first);
    }

    __device__ void start(int done, int columns) const {
#pragma unroll 1
        for (int column = first; column < columns; column += step)
            copy_async(to + column * sizeof(Half), from + done + column);
        commit_copies();
    }
};

static __device__ TokenTile await_chosen_tile(const MatvecJob &job, const BlockPart &part, int warp) {
    __shared__ int chosen;
    TokenTile tile = {0, part.tile, 1, nullptr};
    Staging staging(job, part, tile, job.window);
    int row = job.blocks[0].slots_per_input.into(part.tile), choice = part.tile - row * job.set.routing.experts_used;
    await_earlier_kernels("matvec_chosen");
    staging.start(0, job.window.columns);
    if (warp == 0) {
        int expert = choose_experts(job.set.routing, row, choice + 1).expert;
        if (lane_index() == choice)
            chosen = expert;
    }
    await_copies<0>();
    __syncthreads();
    // Not before the wait, as the next kernel reads the routing without one; and its loads are to queue behind these.
    if (job.set.rows == 1)
        release_next_kernel();
    tile.expert = chosen;
    return tile;
}

// The launcher has cut the size down to one block's share.
static __device__ void prefetch_share(const Bytes &bytes) {
    if (threadIdx.x == blockDim.x - 1 && bytes.size)
        prefetch_l2(bytes.start + blockIdx.x * bytes.size, (int)bytes.size);
}

// Warps that share rows add their sums up through their rings.
static __device__ float4 sum_of_shares(float4 sum, uint8_t *ring, int share, int sharing) {
    if (sharing == 1)
        return sum;
    uint8_t *own = ring + lane_index() * sizeof(float4);
    at<float4>(own) = sum;
    __syncthreads();
#pragma unroll 3
    for (int other = 1; other < sharing && share == 0; other++)
        sum = sum + at<float4>(own + other * WEIGHT_RING_BYTES);
    return sum;
}

template <Input INPUT, class U>
static __device__ __forceinline__ void multiply(const MatvecJob &job, const BlockPart &part, const TokenTile &tile,
                                                int warp) {
    const Product &product = job.set.products[part.product];
    int shift = job.blocks[part.product].sharing_shift, sharing = 1 << shift, share = warp & (sharing - 1);
    int row_tile = (part.row_block * job.warps + warp) >> shift, lane = lane_index(), token = lane % 4 * 2;
    int units = row_tile * UNIT_ROWS < product.matrix.rows ? part.unit_count >> shift : 0;
    bool is_early = INPUT != CHOSEN && !product.routed && job.is_one_wave;
    uint8_t *ring = dynamic_shared() + warp * WEIGHT_RING_BYTES;
    WeightStream<U> stream(ring, UnitRow::find(product.matrix, tile.expert, row_tile, part.first_unit + share), sharing,
                           units, is_early);
    if (INPUT == STORED && product.routed && !is_first_of_experts(product))
        await_earlier_kernels("matvec_routed");

    int row = row_tile * UNIT_ROWS + lane / 4 * 2,
        results = share == 0 && row < product.matrix.rows ? tile.count - token : 0;
    ResultWriter writer(product, tile.expert, part.split);
    uint8_t *even = writer.address(tile.output_row(token), row), *odd = writer.address(tile.output_row(token + 1), row);
    Window window = INPUT == STORED ? job.window_for(tile) : job.window;
    const uint8_t *input = job.staged() + min(lane % 8, tile.count - 1) * window.row_bytes +
                           ((is_normed(INPUT) ? part.first_unit : 0) + share) * UNIT_COLUMNS * sizeof(Half) +
                           lane / 8 * 16;
    if (is_normed(INPUT) || (INPUT == STORED && !product.routed))
        keep(even), keep(odd), keep(results), keep(writer.kind), keep(writer.gain), keep(writer.scale);

    if constexpr (is_normed(INPUT)) {
        BlockNorm norm(job.set.norm);
        await_earlier_kernels("matvec_normed");
        release_next_kernel();
        norm.run<INPUT == NORMED_ONE ? 1 : FEW_TOKENS>(job.set.rows, job.staged(), window.row_bytes);
        __syncthreads();
    }
    if constexpr (INPUT == STORED) {
        Staging staging(job, part, tile, window);
        if (!product.routed)
            await_input(job.set, "matvec");
        release_next_kernel();
        for (int done = 0, columns = part.unit_count * UNIT_COLUMNS; done < columns; done += window.columns) {
            int staged = min(columns - done, window.columns);
            if (done)
                __syncthreads();
            staging.start(done, staged);
            await_copies<0>();
            __syncthreads();
            if (done == 0)
                prefetch_share(job.set.prefetch);
            stream.multiply(input, sharing, min(staged / UNIT_COLUMNS >> shift, units));
        }
    } else {
        if (INPUT == CHOSEN && job.set.rows > 1)
            release_next_kernel();
        prefetch_share(job.set.prefetch);
        stream.multiply(input, sharing, units);
    }

    float4 sum = sum_of_shares(stream.sums.total(), ring, share, sharing);
    if (results > 0)
        writer.put(writer.kind, even, sum.x, sum.z);
    if (results > 1)
        writer.put(writer.kind, odd, sum.y, sum.w);
}

template <Input INPUT>
static __global__ void __maxnreg__(INPUT == NORMED_FEW ? 80 : 64) matvec(KERNEL_JOB(MatvecJob) job) {
    BlockPart part(job);
    int warp = uniform_warp_index();
    const Product &product = job.set.products[part.product];
    if (INPUT == STORED && is_first_of_experts(product))
        await_earlier_kernels("matvec_routed");
    TokenTile tile = INPUT == CHOSEN ? await_chosen_tile(job, part, warp) : TokenTile::find(job, part);
    with_format(product.matrix.format, [&](auto tag) {
        using U = typename decltype(tag)::Type;
        if (INPUT == CHOSEN && job.rounds == 2) {
#pragma unroll 1
            for (int first = 2 * part.row_block, round = 0; round < 2; round++) {
                part.row_block = first + round;
                multiply<INPUT, U>(job, part, tile, warp);
                __syncthreads();
            }
        } else if (tile.count) {
            multiply<INPUT, U>(job, part, tile, warp);
        }
    });
    await_neighbour(job.set);
}

// As many warps to a row as keep all blocks on the card at once, so that all load their weights early. A large matrix
// gains more from several rounds of smaller blocks, which end evenly.
static int sharing_shift(const Queue *queue, const ProductSet *set, const Product &product, int warps) {
    if (set->routing.tiles && !product.routed) // the experts beside it fill the card
        return 0;
    int units = product.matrix.columns / UNIT_COLUMNS / product.output.splits, shift = __builtin_ctz(warps | units);
    int tiles = !product.routed      ? divide_up(set->rows, MATVEC_TOKENS)
                : set->routing.tiles ? set->routing.tile_count
                                     : set->routing.experts_used;
    int64_t row_tiles = (int64_t)divide_up(product.matrix.rows, UNIT_ROWS) * product.output.splits * tiles;
    bool is_large = !product.routed && (int64_t)product.matrix.rows * product.matrix.columns > LARGE_WEIGHTS;
    int blocks_each = is_large ? 12 : 3;
    while (shift > 0 && row_tiles << shift > blocks_each * WARPS * queue->multiprocessors)
        shift--;
    return shift;
}

void launch_matvec(const Queue *queue, const ProductSet *set) {
    const Product &first = set->products[0];
    Input input = set->norm.norm                        ? (set->rows == 1 ? NORMED_ONE : NORMED_FEW)
                  : first.routed && !set->routing.tiles ? CHOSEN
                                                        : STORED;
    // A product with few, long rows takes larger blocks, so that all its weights fit in the rings.
    bool is_long = input == STORED && set->count == 1 && !first.routed && first.matrix.columns >= 4096 &&
                   queue->shared_bytes > PORTABLE_SHARED_BYTES && set->rows <= MATVEC_TOKENS &&
                   first.matrix.rows <= queue->multiprocessors * UNIT_ROWS;
    MatvecJob job = {{*set, {}, MATVEC_TOKENS}, is_long ? MAX_WARPS : WARPS};
    job.rounds = input == CHOSEN && set->rows > 2 ? 2 : 1;
    job.tokens = input == CHOSEN ? 1 : min(set->rows, (int)MATVEC_TOKENS);
    int blocks = 0, columns = 0, round = job.warps * UNIT_COLUMNS;
    for (int i = 0; i < set->count; i++) {
        int shift = sharing_shift(queue, set, set->products[i], job.warps);
        blocks = job.add_blocks(i, (job.warps >> shift) * UNIT_ROWS * job.rounds, shift);
        columns = max(columns, job.blocks[i].unit_count * UNIT_COLUMNS);
    }
    int input_bytes = (is_long ? 4 : input == CHOSEN ? 2 : 1) * INPUT_BYTES;
    int most = input_bytes / (int)sizeof(Half) / job.tokens / round * round;
    columns = is_normed(input) ? set->norm.width : min(columns, most);
    job.window = {columns, columns * (int)sizeof(Half) + ROW_PADDING};
    job.set.prefetch.size = set->prefetch.size / blocks / 32 * 32;
    size_t shared_bytes = (size_t)job.warps * WEIGHT_RING_BYTES + (size_t)job.tokens * job.window.row_bytes;
    // A block goes wherever there is room first. Asking for more keeps blocks from crowding on some multiprocessors.
    int each = divide_up(blocks, queue->multiprocessors);
    job.is_one_wave = each <= 3;
    if (is_long || (is_normed(input) && each == 3))
        shared_bytes = max(shared_bytes, (size_t)queue->shared_bytes / (each + 1) + 1024);
    constexpr decltype(&launch<matvec<STORED>, MatvecJob>) launchers[] = {
        launch<matvec<STORED>>, launch<matvec<NORMED_ONE>>, launch<matvec<NORMED_FEW>>, launch<matvec<CHOSEN>>};
    launchers[input](queue, blocks, job.warps * WARP, shared_bytes, job);
}
