// The part of the chunked delta rule that runs chunk after chunk (gdn_chunk.cu has the formulas), bound by the latency
// of that chain. A warp keeps 16 value channels of a head's state in its accumulators, transposed, from the prompt's
// first chunk to its last; its rows g and g + 8 are channels 2g and 2g + 1. The four warps of a block share only the
// chunk's tiles, which on Hopper they multiply as a group, in the background.
#include "engine/cuda/gdn.cuh"
#include "engine/cuda/hopper.cuh"

constexpr int TOKENS = CHUNK_TOKENS, WARPS = 4, THREADS = WARPS * WARP, HEAD_BLOCKS = GDN_HEAD_SIZE / 16 / WARPS;
using Tile = SharedTile<64>;
constexpr int TILE_BYTES = 64 * Tile::ROW_BYTES;
enum { QUERIES = 0, KEYS = 2, SOLVE = 4, SCORES, VALUES, TILES }; // a head takes two tiles
constexpr int STAGE_BYTES = TILES * TILE_BYTES + 1024;            // the tiles, then the log decays

// The products of a warp's rows with tiles, by the warp alone.
struct WarpProducts {
    static constexpr int STAGES = 1; // two would not fit every card

    template <int STEPS>
    __device__ static void start(float (&c)[8][4], uint32_t (&a)[STEPS][4], uint8_t *tiles) {
#pragma unroll
        for (int i = 0; i < STEPS * 4; i++) {
            uint32_t b[4];
            Tile{tiles + i / 16 * TILE_BYTES}.load_b(b, i % 4 * 16, i / 4 % 4 * 16);
            mma_both(c[i % 4 * 2], c[i % 4 * 2 + 1], a[i / 4], b);
        }
    }

    __device__ static void start_transposed(float (&c)[16][4], uint32_t (&a)[4][4], uint8_t *tiles) {
#pragma unroll
        for (int i = 0; i < 32; i++) {
            uint32_t b[4];
            Tile{tiles + i % 8 / 4 * TILE_BYTES}.load_b_transposed(b, i / 8 * 16, i % 4 * 16);
            mma_both(c[i % 8 * 2], c[i % 8 * 2 + 1], a[i / 8], b);
        }
    }

    template <int PENDING, class Sums>
    __device__ static void finish(Sums &) {}
};

struct GroupProducts {
    static constexpr int STAGES = 2;

    template <int STEPS>
    __device__ __forceinline__ static void start(float (&c)[8][4], uint32_t (&a)[STEPS][4], uint8_t *tiles) {
        begin_products();
#pragma unroll
        for (int step = 0; step < STEPS; step++)
            group_product(c, a[step], describe_operand(tiles) + step / 4 * TILE_BYTES / 16 + step % 4 * 2);
        commit_products();
    }

    __device__ __forceinline__ static void start_transposed(float (&c)[16][4], uint32_t (&a)[4][4], uint8_t *tiles) {
        begin_products();
#pragma unroll
        for (int step = 0; step < 4; step++)
            group_product_transposed(c, a[step], describe_operand(tiles, TILE_BYTES) + step * Tile::ROW_BYTES);
        commit_products();
    }

    template <int PENDING, class Sums>
    __device__ __forceinline__ static void finish(Sums &sums) {
        await_products<PENDING>();
        pin(sums);
    }
};

// Calls visit(column, n, c) for each of a lane's columns: its two channels are sums[n][c] and sums[n][c + 2].
template <int COUNT, class Visit>
static __device__ __forceinline__ void for_own_columns(Visit visit) {
#pragma unroll
    for (int i = 0; i < COUNT / 4; i++)
        visit(i / 2 * 8 + lane_index() % 4 * 2 + i % 2, i / 2, i % 2);
}

template <int STEPS>
static __device__ __forceinline__ void to_operand(uint32_t (&a)[STEPS][4], const float (&sums)[2 * STEPS][4]) {
#pragma unroll
    for (int step = 0; step < STEPS; step++)
        results_to_a(a[step], sums[2 * step], sums[2 * step + 1]);
    pin(a);
}

struct Stage {
    int which;

    __device__ uint8_t *tile(int index) const { return dynamic_shared() + which * STAGE_BYTES + index * TILE_BYTES; }
    __device__ float *log_decay() const { return reinterpret_cast<float *>(tile(TILES)); }

    __device__ __forceinline__ void fetch(const GdnJob &job, const Chunk &chunk, const ChunkFactors &factors, int head,
                                          int key_head) const {
        Tile{tile(VALUES)}.fill<TOKENS, THREADS>(convolved(job, chunk, 2 * job.key_heads + head) +
                                                     blockIdx.x % HEAD_BLOCKS * 64,
                                                 conv_channels(job), chunk.count);
#pragma unroll
        for (int i = 0; i < 4; i++)
            Tile{tile(i)}.fill<TOKENS, THREADS>(convolved(job, chunk, i / 2 * job.key_heads + key_head) + i % 2 * 64,
                                                conv_channels(job), chunk.count);
        Tile{tile(SOLVE)}.fill<TOKENS, THREADS>(factors.solve, TOKENS, TOKENS);
        Tile{tile(SCORES)}.fill<TOKENS, THREADS>(factors.scores, TOKENS, TOKENS);
        if (threadIdx.x < TOKENS / 4)
            copy_async(log_decay() + threadIdx.x * 4, factors.log_decay + threadIdx.x * 4);
        commit_copies();
    }
};

template <class Products>
struct Scan {
    const ChunkRun &job;
    int head, key_head, channel;
    float state[GDN_HEAD_SIZE / 8][4] = {};

    __device__ void load_state(int index) {
        const float *matrix = matrix_of(job, index, head) + channel;
        for_own_columns<GDN_HEAD_SIZE>([&](int key, int n, int c) {
            float2 pair = at<float2>(matrix + key * GDN_HEAD_SIZE);
            state[n][c] = pair.x, state[n][c + 2] = pair.y;
        });
    }

    __device__ void store_state(int index) const {
        float *matrix = matrix_of(job, index, head) + channel;
        for_own_columns<GDN_HEAD_SIZE>([&](int key, int n, int c) {
            at<float2>(matrix + key * GDN_HEAD_SIZE) = {state[n][c], state[n][c + 2]};
        });
    }

    __device__ void store_outputs(const Chunk &chunk, const float (&outputs)[TOKENS / 8][4]) const {
        int stride = job.value_heads * GDN_HEAD_SIZE, first = lane_index() % 4 * 2;
        Half *own = job.outputs + (size_t)(chunk.row + first) * stride + head * GDN_HEAD_SIZE + channel;
#pragma unroll
        for (int i = 0; i < TOKENS / 4; i++, own += i % 2 ? stride : 7 * stride) {
            uint32_t pair = pack_wide_pair(outputs[i / 2][i % 2], outputs[i / 2][i % 2 + 2]);
            if (i / 2 * 8 + i % 2 < chunk.count - first)
                at<uint32_t>(own) = pair;
        }
    }

    // With two stages, the next chunk is fetched while the first products run.
    __device__ __forceinline__ void advance(const Chunk &chunk, Stage stage, const Chunk &next,
                                            const ChunkFactors &next_factors) {
        float errors[TOKENS / 8][4] = {}, outputs[TOKENS / 8][4] = {}, deltas[TOKENS / 8][4] = {};
        uint32_t old_state[GDN_HEAD_SIZE / 16][4], per_token[TOKENS / 16][4], fading[TOKENS / 16][4];
        const float *log_decay = stage.log_decay();
        float last = log_decay[TOKENS - 1], whole = fast_exp2(last);
        to_operand(old_state, state);
        pin(errors), pin(outputs);
        Products::start(errors, old_state, stage.tile(KEYS));
        Products::start(outputs, old_state, stage.tile(QUERIES));
        if (Products::STAGES == 2)
            Stage{stage.which ^ 1}.fetch(job, next, next_factors, head, key_head);
        for_own_columns<GDN_HEAD_SIZE>([&](int, int n, int c) { state[n][c] *= whole, state[n][c + 2] *= whole; });
        Products::template finish<1>(errors);
        for_own_columns<TOKENS>([&](int token, int n, int c) {
            float decay = fast_exp2(log_decay[token]);
            float2 value =
                unpack_pair(at<uint32_t>(Tile{stage.tile(VALUES)}.chunk(token, channel % 64 / 8) + channel % 8 * 2));
            errors[n][c] = value.x - decay * errors[n][c], errors[n][c + 2] = value.y - decay * errors[n][c + 2];
        });
        to_operand(per_token, errors);
        Products::template finish<0>(outputs);
        pin(deltas), pin(state);
        Products::start(deltas, per_token, stage.tile(SOLVE));
        for_own_columns<TOKENS>([&](int token, int n, int c) {
            float decay = fast_exp2(log_decay[token]);
            outputs[n][c] *= decay, outputs[n][c + 2] *= decay;
        });
        Products::template finish<0>(deltas);
        to_operand(per_token, deltas);
        pin(outputs);
        Products::start(outputs, per_token, stage.tile(SCORES));
        for_own_columns<TOKENS>([&](int token, int n, int c) {
            float remaining = fast_exp2(last - log_decay[token]);
            deltas[n][c] *= remaining, deltas[n][c + 2] *= remaining;
        });
        to_operand(fading, deltas);
        Products::start_transposed(state, fading, stage.tile(KEYS));
        Products::template finish<1>(outputs);
        store_outputs(chunk, outputs);
        Products::template finish<0>(state);
    }

    __device__ __forceinline__ void run(const Prompt &prompt) {
        int first = max(prompt.first_chunk, job.first);
        int last = min(prompt.first_chunk + prompt.chunk_count, job.end) - first - 1;
        const Chunk *chunks = job.chunks + first;
        const ChunkFactors *factors = job.factors + first * job.value_heads + head;
        if (job.first) // the scan before this one writes the state
            await_earlier_kernels("gdn_scan");
        if (prompt.position || job.first)
            load_state(prompt.state);
        Chunk next = chunks[0], after_next = chunks[min(1, last)];
        await_earlier_kernels("gdn_scan");
        release_next_kernel();
        Stage{0}.fetch(job, next, *factors, head, key_head);
        for (int index = 0; index <= last; index++) {
            Chunk chunk = next;
            next = after_next, after_next = chunks[min(index + 2, last)];
            await_copies<0>();
            __syncthreads();
            const ChunkFactors &next_factors = factors[min(index + 1, last) * job.value_heads];
            advance(chunk, Stage{index % Products::STAGES}, next, next_factors);
            if (Products::STAGES == 1) {
                __syncthreads();
                Stage{0}.fetch(job, next, next_factors, head, key_head);
            }
            if (chunk.capture >= 0)
                store_state(chunk.capture);
        }
        store_state(prompt.state);
        await_copies<0>();
    }
};

template <bool HOPPER>
static __global__ void __launch_bounds__(THREADS) gdn_scan(KERNEL_JOB(ChunkRun) job) {
    Prompt prompt = job.prompts[blockIdx.y];
    int head = (int)blockIdx.x / HEAD_BLOCKS;
    int channel = ((int)blockIdx.x % HEAD_BLOCKS * WARPS + warp_index()) * 16 + lane_index() / 4 * 2;
    if constexpr (!HOPPER)
        Scan<WarpProducts>{job, head, head % job.key_heads, channel}.run(prompt);
#ifdef HOPPER_KERNELS
    else
        Scan<GroupProducts>{job, head, head % job.key_heads, channel}.run(prompt);
#endif
}

// Taking all of the shared memory keeps the work beside it on other multiprocessors.
void launch_gdn_scan(const Queue *queue, const ChunkRun &job, int prompts) {
    dim3 grid(job.value_heads * HEAD_BLOCKS, prompts);
    if (queue->is_hopper)
        launch<gdn_scan<true>>(queue, grid, THREADS,
                               job.beside ? HOPPER_SHARED_BYTES : GroupProducts::STAGES * STAGE_BYTES, job);
    else
        launch<gdn_scan<false>>(queue, grid, THREADS, STAGE_BYTES, job);
}
