// Products with up to 8 tokens in a tile, bound by reading the weights once. Each warp streams 16 rows of weights
// into the tensor cores; up to 8 warps share those rows' columns. The tokens wait in shared memory. A token's result
// does not depend on the others, nor, up to MATVEC_TOKENS rows, on how many there are.
#include "engine/cuda/product.cuh"
#include "engine/cuda/route.cuh"

constexpr int WARPS = 8, THREADS = WARPS * WARP;
constexpr int INPUT_BYTES = 64 * 1024; // a longer input passes through in windows
constexpr int WINDOW_STEP = 4096;      // columns that all warps finish in whole rounds of WeightStream::DEPTH
constexpr int ROW_PADDING = 16;        // bytes, to spread tokens over the banks

struct MatvecJob : ProductJob {
    int window; // columns
    __host__ __device__ int row_bytes() const { return window * (int)sizeof(Half) + ROW_PADDING; }
};

static __device__ void stage_input(const MatvecJob &job, const Product &product, const TokenTile &tile, int first,
                                   int columns) {
    // With several tokens, a warp for each finds its row without waiting for the others.
    int together = tile.count > WARPS / 2 ? WARP : tile.count > 2 ? 2 * WARP : THREADS / tile.count;
    int token = (int)threadIdx.x / together;
    if (token < tile.count) {
        const Half *input = tile.input(product, token) + first;
        for (int column = (int)threadIdx.x % together * 8; column < columns; column += together * 8)
            copy_async(dynamic_shared() + token * job.row_bytes() + column * sizeof(Half), input + column);
    }
    commit_copies();
    await_copies<0>();
}

// Every block norms the residual for itself, which is quicker than waiting for a kernel that does. The first block
// also writes the result out.
static __device__ void stage_normed(const MatvecJob &job) {
    __shared__ float squares_of_warps[FEW_TOKENS][WARPS];
    const NormJob &norm = job.set.norm;
    int first = (int)threadIdx.x * 4;
    for (int token = 0; token < job.set.rows; token++) {
        float squares = 0;
#pragma unroll 2
        for (int column = first; column < norm.width; column += THREADS * 4) {
            float4 values = at<float4>(norm.residual + token * norm.width + column);
            squares += dot(values, values);
        }
        squares = lanes_sum(squares);
        if (lane_index() == 0)
            squares_of_warps[token][warp_index()] = squares;
    }
    __syncthreads();
    for (int token = 0; token < job.set.rows; token++) {
        float squares = dot(at<float4>(squares_of_warps[token]) + at<float4>(squares_of_warps[token] + 4), splat(1));
        float scale = inverse_rms(squares, norm.width, norm.epsilon);
        const float *weights = reinterpret_cast<float *>(dynamic_shared() + job.set.rows * job.row_bytes());
#pragma unroll 2
        for (int column = first; column < norm.width; column += THREADS * 4) {
            uint2 normed = pack_four(at<float4>(norm.residual + token * norm.width + column) * scale *
                                     at<float4>(weights + column));
            at<uint2>(dynamic_shared() + token * job.row_bytes() + column * sizeof(Half)) = normed;
            if (blockIdx.x == 0)
                at<uint2>(norm.normed + token * norm.width + column) = normed;
        }
    }
}

// Each thread fetches the norm's weights that it will use.
static __device__ void stage_norm_weights(const MatvecJob &job) {
    float *weights = reinterpret_cast<float *>(dynamic_shared() + job.set.rows * job.row_bytes());
    for (int column = (int)threadIdx.x * 4; column < job.set.norm.width; column += THREADS * 4)
        copy_async(weights + column, job.set.norm.norm + column);
    commit_copies();
}

static __device__ void prefetch_for_later(const ProductSet &set) {
    constexpr int PIECE = 4096;
    if (warp_index() != WARPS - 1)
        return;
    for (size_t at = ((size_t)lane_index() * gridDim.x + blockIdx.x) * PIECE; at + PIECE <= set.prefetch_bytes;
         at += (size_t)WARP * gridDim.x * PIECE)
        prefetch_l2(set.prefetch + at, PIECE);
}

static __device__ TokenTile await_routed_tile(const MatvecJob &job, const Product &product, int index) {
    __shared__ int chosen;
    const Routing &routing = job.set.routing;
    await_earlier_kernels("matvec_routed");
    release_next_kernel(); // only now: the next kernel reads the routing without waiting
    TokenTile tile = TokenTile::find(job, product, index);
    if (routing.tiles)
        return tile;
    int choice = index % routing.experts_used;
    if (warp_index() == 0) {
        int expert = choose_experts(routing, index / routing.experts_used, choice + 1).expert;
        if (lane_index() == choice)
            chosen = expert;
    }
    __syncthreads();
    tile.expert = chosen;
    return tile;
}

__shared__ float4 sums[WARPS][WARP];

template <class U>
static __device__ __forceinline__ void multiply(const MatvecJob &job, const BlockPart &part, const TokenTile &tile) {
    const Product &product = job.set.products[part.product];
    int sharing = job.blocks[part.product].column_warps, share = warp_index() & (sharing - 1), lane = lane_index();
    int row_tile = (part.row_block * WARPS + warp_index()) / sharing, row = row_tile * UNIT_ROWS + lane / 4 * 2;
    bool present = row_tile * UNIT_ROWS < product.matrix.rows, normed = job.set.norm.norm;
    WeightStream<U> stream(find_unit<U>(product.matrix, tile.expert, row_tile, part.first_unit + share), sharing,
                           present ? part.unit_count / sharing : 0);
    ResultWriter writer(product, tile.expert, part.split, U::GAIN);
    if (normed)
        stage_norm_weights(job);
    if (!product.routed)
        await_earlier_kernels("matvec");
    prefetch_for_later(job.set);

    int first = part.first_unit * UNIT_COLUMNS, columns = part.unit_count * UNIT_COLUMNS;
    const uint8_t *input = dynamic_shared() + min(lane % 8, tile.count - 1) * job.row_bytes() +
                           ((normed ? first : 0) + share * UNIT_COLUMNS + lane / 8 * 8) * sizeof(Half);
    for (int done = 0; done < columns; done += job.window) {
        int window = min(columns - done, job.window);
        if (done)
            __syncthreads();
        if (normed) {
            await_copies<0>();
            stage_normed(job);
        } else {
            stage_input(job, product, tile, first + done, window);
        }
        __syncthreads();
        stream.multiply(input, sharing, window / UNIT_COLUMNS / sharing);
    }

    float4 sum = sums[warp_index()][lane] = stream.result();
    if (sharing > 1)
        __syncthreads();
    int token = lane % 4 * 2;
    if (share != 0 || row >= product.matrix.rows || token >= tile.count)
        return;
    for (int other = 1; other < sharing; other++)
        sum = sum + sums[warp_index() + other][lane];
    writer.write(tile.output_row(token), row, sum.x, sum.z);
    if (token + 1 < tile.count)
        writer.write(tile.output_row(token + 1), row, sum.y, sum.w);
}

static __global__ void __launch_bounds__(THREADS, 3) matvec(KERNEL_JOB(MatvecJob) job) {
    BlockPart part(job);
    const Product &product = job.set.products[part.product];
    if (!product.routed)
        release_next_kernel();
    TokenTile tile =
        product.routed ? await_routed_tile(job, product, part.tile) : TokenTile::find(job, product, part.tile);
    if (tile.count)
        with_format(product.matrix.format, [&](auto tag) { multiply<typename decltype(tag)::Type>(job, part, tile); });
}

// As many warps to a row as keep all blocks on the card at once, so that all load their weights early.
static int column_warps(const Queue *queue, const ProductSet *set, const Product &product) {
    int units = product.matrix.columns / UNIT_COLUMNS / product.output.splits, warps = WARPS;
    int tiles = !product.routed      ? divide_up(set->rows, MATVEC_TOKENS)
                : set->routing.tiles ? set->routing.tile_count
                                     : set->routing.experts_used;
    int row_tiles = divide_up(product.matrix.rows, UNIT_ROWS) * product.output.splits * tiles;
    while (warps > 1 && (units % warps || row_tiles * warps > 3 * WARPS * queue->multiprocessors))
        warps /= 2;
    return warps;
}

void launch_matvec(const Queue *queue, const ProductSet *set) {
    MatvecJob job = {{*set, {}, MATVEC_TOKENS}, 0};
    int blocks = 0, tokens = 1;
    for (int i = 0; i < set->count; i++) {
        const Product &product = set->products[i];
        int warps = column_warps(queue, set, product);
        blocks = job.add_blocks(i, WARPS / warps * UNIT_ROWS, warps);
        job.window = max(job.window, product.matrix.columns / (set->norm.norm ? 1 : product.output.splits));
        if (!product.routed || set->routing.tiles)
            tokens = min(set->rows, (int)MATVEC_TOKENS);
    }
    job.window = min(job.window, INPUT_BYTES / (int)sizeof(Half) / tokens / WINDOW_STEP * WINDOW_STEP);
    size_t norm_bytes = set->norm.norm ? set->norm.width * sizeof(float) : 0;
    launch<matvec>(queue, blocks, THREADS, (size_t)tokens * job.row_bytes() + norm_bytes, job);
}

int matvec_splits(const Queue *queue, const Matrix *matrix) {
    bool few_rows = divide_up(matrix->rows, UNIT_ROWS) * ROUTER_SPLITS <= queue->multiprocessors;
    return few_rows && matrix->columns % (ROUTER_SPLITS * WARPS * UNIT_COLUMNS) == 0 ? ROUTER_SPLITS : 1;
}
