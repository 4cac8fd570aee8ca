// Products with up to 8 tokens in a tile, bound by reading the weights once. Each warp streams 16 rows of weights
// into the tensor cores; up to 8 warps share those rows' columns. The tokens wait in shared memory. A token's result
// does not depend on the others, nor, up to MATVEC_TOKENS rows, on how many there are.
#include "engine/cuda/product.cuh"
#include "engine/cuda/route.cuh"
#include "engine/cuda/weight_stream.cuh"

constexpr int WARPS = 8, THREADS = WARPS * WARP;
constexpr int RING_BYTES = 4 * UnitQ8::BYTES;
constexpr int WINDOW_HALVES = 16 * 1024; // a larger input passes through in windows of columns
constexpr int ROW_PADDING = 16;          // bytes, to spread tokens over the banks

struct MatvecJob : ProductJob {
    int window; // columns

    __host__ __device__ int row_bytes() const { return window * (int)sizeof(Half) + ROW_PADDING; }
    __device__ uint8_t *staged(int token) const { return dynamic_shared() + WARPS * RING_BYTES + token * row_bytes(); }
};

static __device__ void stage_input(const MatvecJob &job, const Product &product, const TokenTile &tile, int first,
                                   int columns) {
    int shift = tile.count > 4 ? 5 : tile.count > 2 ? 6 : 9 - tile.count; // the threads of a token are 1 << shift
    int token = (int)threadIdx.x >> shift;
    if (token >= tile.count)
        return;
    const Half *input = tile.input(product, token) + first;
#pragma unroll 1
    for (int column = ((int)threadIdx.x - (token << shift)) * 8; column < columns; column += 8 << shift)
        copy_async(job.staged(token) + column * sizeof(Half), input + column);
}

// Every block norms the residual for itself, which is quicker than waiting for a kernel that does. The first block
// also writes the result out.
template <int TOKENS>
struct BlockNorm {
    static constexpr int STRIDE = THREADS * 8;
    float4 values[TOKENS][2]; // eight adjacent columns of each token

    __device__ void load(const ProductSet &set, int column) {
#pragma unroll
        for (int i = 0; i < 2 * TOKENS; i++)
            values[i / 2][i % 2] =
                at<float4>(set.norm.residual + min(i / 2, set.rows - 1) * set.norm.width + column + i % 2 * 4);
    }

    // `weights` are those of this thread's first columns, which are its last to be summed and so stay in registers.
    __device__ __forceinline__ void run(const MatvecJob &job, float4 (&weights)[2]) {
        __shared__ __align__(16) float squares_of_warps[TOKENS][WARPS];
        const NormJob &norm = job.set.norm;
        int first = (int)threadIdx.x * 8;
        float sums[TOKENS] = {};
#pragma unroll 1
        for (int column = first + (norm.width - 1) / STRIDE * STRIDE; column >= 0; column -= STRIDE) {
            if (column >= norm.width)
                continue;
            load(job.set, column);
#pragma unroll
            for (int i = 0; i < 8 * TOKENS; i++) {
                float value = (&values[i / 8][i / 4 % 2].x)[i % 4];
                sums[i / 8] = fmaf(value, value, sums[i / 8]);
            }
        }
#pragma unroll
        for (int token = 0; token < TOKENS; token++)
            if (float sum = lanes_sum(sums[token]); lane_index() == 0)
                squares_of_warps[token][warp_index()] = sum;
        __syncthreads();
#pragma unroll 1
        for (int column = first; column < norm.width; column += STRIDE) {
            if (column != first) {
                load(job.set, column);
                weights[0] = at<float4>(norm.norm + column), weights[1] = at<float4>(norm.norm + column + 4);
            }
#pragma unroll
            for (int token = 0; token < TOKENS && token < job.set.rows; token++) {
                float4 sum = at<float4>(squares_of_warps[token]) + at<float4>(squares_of_warps[token] + 4);
                float scale = inverse_rms((sum.x + sum.y) + (sum.z + sum.w), norm.width, norm.epsilon);
                uint2 low = pack_four(values[token][0] * scale * weights[0]),
                      high = pack_four(values[token][1] * scale * weights[1]);
                uint4 normed = at<uint4>(job.staged(token) + column * sizeof(Half)) = {low.x, low.y, high.x, high.y};
                if (blockIdx.x == 0)
                    at<uint4>(norm.normed + token * norm.width + column) = normed;
            }
        }
    }
};

static __device__ void await_and_norm(const MatvecJob &job) {
    const float *own = job.set.norm.norm + min((int)threadIdx.x * 8, job.set.norm.width - 8);
    float4 weights[2] = {at<float4>(own), at<float4>(own + 4)};
    await_earlier_kernels("matvec_normed");
    if (job.set.rows == 1)
        BlockNorm<1>().run(job, weights);
    else
        BlockNorm<FEW_TOKENS>().run(job, weights);
}

static __device__ void prefetch_share(Bytes bytes) {
    unsigned share = (unsigned)bytes.size / gridDim.x & ~127u;
    if (threadIdx.x == THREADS - 1 && share)
        prefetch_l2(bytes.start + blockIdx.x * share, (int)share);
}

static __device__ TokenTile await_routed_tile(const MatvecJob &job, const Product &product, int index) {
    __shared__ int chosen;
    const Routing &routing = job.set.routing;
    int row = index / routing.experts_used, choice = index % routing.experts_used;
    await_earlier_kernels("matvec_routed");
    release_next_kernel(); // only now: the next kernel reads the routing without waiting
    TokenTile tile = TokenTile::find(job, product, index);
    if (routing.tiles)
        return tile;
    if (warp_index() == 0) {
        int expert = choose_experts(routing, row, choice + 1).expert;
        if (lane_index() == choice)
            chosen = expert;
    }
    __syncthreads();
    tile.expert = chosen;
    return tile;
}

static __global__ void __launch_bounds__(THREADS, 4) matvec(KERNEL_JOB(MatvecJob) job) {
    BlockPart part(job);
    const Product &product = job.set.products[part.product];
    int warp = uniform_warp_index();
    int sharing = job.blocks[part.product].column_warps, shift = __ffs(sharing) - 1, lane = lane_index();
    int share = warp & (sharing - 1), row_tile = (part.row_block * WARPS + warp) >> shift;
    bool present = row_tile * UNIT_ROWS < product.matrix.rows, normed = job.set.norm.norm;
    if (!product.routed)
        release_next_kernel();
    TokenTile tile =
        product.routed ? await_routed_tile(job, product, part.tile) : TokenTile::find(job, product, part.tile);
    if (tile.count == 0)
        return;
    uint8_t *ring = dynamic_shared() + warp * RING_BYTES;
    WeightStream<RING_BYTES> stream(ring, product.matrix,
                                    UnitRow::find(product.matrix, tile.expert, row_tile, part.first_unit + share),
                                    sharing, present ? part.unit_count >> shift : 0);
    ResultWriter writer(product, tile.expert, part.split);
    int first = part.first_unit * UNIT_COLUMNS, columns = part.unit_count * UNIT_COLUMNS;
    if (normed)
        await_and_norm(job);
    else if (!product.routed)
        await_input(job.set, "matvec");

    const uint8_t *input = job.staged(min(lane % 8, tile.count - 1)) +
                           ((normed ? first : 0) + share * UNIT_COLUMNS + lane / 8 * 8) * sizeof(Half);
    for (int done = 0; done < columns; done += job.window) {
        int window = min(columns - done, job.window);
        if (done)
            __syncthreads();
        if (!normed)
            stage_input(job, product, tile, first + done, window);
        commit_copies();
        await_copies<0>();
        __syncthreads();
        stream.multiply(product.matrix.format, input, sharing, present ? window / UNIT_COLUMNS >> shift : 0);
    }
    prefetch_share(job.set.prefetch);

    int row = row_tile * UNIT_ROWS + lane / 4 * 2, token = lane % 4 * 2;
    float4 sum = at<float4>(ring + lane * sizeof(float4)) = stream.result();
    __syncthreads();
    if (share == 0 && row < product.matrix.rows) {
        for (int other = 1; other < sharing; other++)
            sum = sum + at<float4>(ring + other * RING_BYTES + lane * sizeof(float4));
#pragma unroll 1
        for (int i = 0; i < 2 && token + i < tile.count; i++)
            writer.write(tile.output_row(token + i), row, i ? sum.y : sum.x, i ? sum.w : sum.z);
    }
    await_neighbour(job.set);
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
        job.window = max(job.window, product.matrix.columns / product.output.splits);
        if (!product.routed || set->routing.tiles)
            tokens = min(set->rows, (int)MATVEC_TOKENS);
    }
    constexpr int ROUND = WARPS * UNIT_COLUMNS;
    job.window = set->norm.norm ? set->norm.width : min(job.window, WINDOW_HALVES / tokens / ROUND * ROUND);
    launch<matvec>(queue, blocks, THREADS, WARPS * RING_BYTES + (size_t)tokens * job.row_bytes(), job);
}
