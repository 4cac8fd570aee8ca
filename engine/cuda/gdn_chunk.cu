// The delta rule over prompts, in its chunked (WY / UT) form on tensor cores. With G the log decay summed from the
// chunk's start, L the strictly lower part of beta K K' under the decays, and T = (I + L)^-1:
//
//     R = T diag(beta) (V - diag(exp G) K S)
//     O = diag(exp G) Q S + (Q K' under the decays) R
//     S = exp(G_last) S + K' diag(exp(G_last - G)) R
//
// Only gdn_scan.cu runs chunk after chunk; the kernels here take all chunks at once. A chunk ends where a state is
// captured, and a short one is padded with zeros.
#include "engine/cuda/gdn.cuh"

constexpr int TOKENS = CHUNK_TOKENS;
using HeadTile = SharedTile<GDN_HEAD_SIZE>;
constexpr int HEAD_TILE_BYTES = TOKENS * HeadTile::ROW_BYTES;

// As in product.cuh. The fence drops what L1 may still hold of an earlier layer, as a wait would.
static __device__ void await_input(const ChunkRun &job, const char *name) {
    job.beside ? __threadfence() : await_earlier_kernels(name);
}

static __device__ void await_neighbour(const ChunkRun &job) {
    if (job.beside && blockIdx.x + blockIdx.y == 0)
        await_earlier_kernels("beside");
}

// The convolution's past when `tokens` of a prompt are consumed. What lies before its start, the state has.
static __device__ void load_past(Convolution &convolution, const GdnJob &job, const Prompt &prompt, int tokens,
                                 int channel) {
    convolution.load_past(job, prompt.state, channel, prompt.position > 0 && tokens < HISTORY);
#pragma unroll
    for (int token = tokens - HISTORY; token < tokens; token++)
        if (token >= 0)
            convolution.remember(load_projected(job.projection, prompt.row + token, channel));
}

// ---- Convolution: a block for each head of each chunk, 16 tokens in each warp. Bound by memory. ----

constexpr int CONV_TOKENS = 16, CONV_THREADS = TOKENS / CONV_TOKENS * WARP;

static __global__ void __launch_bounds__(CONV_THREADS) gdn_convolve(KERNEL_JOB(GdnJob) job) {
    release_next_kernel();
    Chunk chunk = job.chunks[blockIdx.y];
    Prompt prompt = job.prompts[chunk.prompt];
    int channel = (int)blockIdx.x * GDN_HEAD_SIZE + lane_index() * 4;
    int first = chunk.row - prompt.row + warp_index() * CONV_TOKENS, count = chunk.count - warp_index() * CONV_TOKENS;
    Convolution convolution;
    convolution.load_taps(job, channel);
    await_earlier_kernels();
    if (count <= 0)
        return;
    float4 inputs[CONV_TOKENS];
    load_past(convolution, job, prompt, first, channel);
#pragma unroll
    for (int i = 0; i < CONV_TOKENS; i++)
        inputs[i] = load_projected(job.projection, prompt.row + first + min(i, count - 1), channel);
#pragma unroll
    for (int i = 0; i < CONV_TOKENS; i++) {
        float4 output = convolution.advance(inputs[i], (int)blockIdx.x < 2 * job.key_heads);
        if (i < count)
            at<uint2>(job.convolved + (size_t)(prompt.row + first + i) * conv_channels(job) + channel) =
                pack_four(output);
    }
}

// A warp for each head of each prompt. The prompt's own history is written last, as the captures may need the old one.
static __global__ void __launch_bounds__(WARP) gdn_save_history(KERNEL_JOB(GdnJob) job) {
    release_next_kernel();
    Prompt prompt = job.prompts[blockIdx.y];
    int channel = (int)blockIdx.x * GDN_HEAD_SIZE + lane_index() * 4;
    auto save = [&](int state, int tokens) {
        Convolution convolution;
        load_past(convolution, job, prompt, tokens, channel);
        convolution.store_past(job, state, channel);
    };
    await_earlier_kernels();
    for (int first = 0; first < prompt.chunk_count; first += WARP) {
        const Chunk *chunks = job.chunks + prompt.first_chunk + first;
        bool captures = first + lane_index() < prompt.chunk_count && chunks[lane_index()].capture >= 0;
        for (unsigned left = __ballot_sync(ALL_LANES, captures); left; left &= left - 1) {
            Chunk chunk = chunks[__ffs((int)left) - 1];
            save(chunk.capture, chunk.row + chunk.count - prompt.row);
        }
    }
    save(prompt.state, prompt.count);
}

// ---- Factors: a block for each value head of each chunk. Bound by the forward substitution. ----

constexpr int SOLVE_THREADS = TOKENS / 16 * WARP;

// By one warp, two tokens in each lane. A decay under exp(-30) is as good as zero, and would cost the sums precision.
static __device__ void sum_gates(const GdnJob &job, const Chunk &chunk, int head, float *log_decay, float *beta) {
    int token = 2 * lane_index();
    Gates gates[2] = {};
    for (int i = 0; i < 2; i++) {
        if (token + i < chunk.count)
            gates[i] = Gates::of(job, chunk.row + token + i, head, job.a[head], job.dt_bias[head]);
        gates[i].log_decay = gates[i].log_decay < -30 ? -30 : gates[i].log_decay;
        beta[token + i] = gates[i].beta;
    }
    float sum = gates[0].log_decay + gates[1].log_decay;
    for (int distance = 1; distance < WARP; distance *= 2) {
        float before = __shfl_up_sync(ALL_LANES, sum, distance);
        sum += lane_index() >= distance ? before : 0;
    }
    log_decay[token] = (sum - gates[1].log_decay) * LOG2_E;
    log_decay[token + 1] = sum * LOG2_E;
}

// Thread j finds column j of (I + L)^-1, 16 rows at this LENGTH. `rest` starts with the row that is next; each round
// shifts it, so that the rounds are a loop and the code stays small. below[m][i] is L[m + 1 + i][m].
template <int LENGTH>
static __device__ __forceinline__ void substitute(float (&rest)[TOKENS + 1], const float *below, float beta,
                                                  Half *solve) {
#pragma unroll 1
    for (int m = TOKENS - LENGTH; m < TOKENS - LENGTH + 16; m++) {
        float found = rest[0];
        solve[m * TOKENS] = (Half)pack_pair(found * beta, 0);
#pragma unroll
        for (int i = 0; i < LENGTH; i += 4) {
            float4 four = at<float4>(below + m * TOKENS + i);
#pragma unroll
            for (int j = i; j < i + 4; j++)
                rest[j] = fmaf(-(&four.x)[j - i], found, rest[j + 1]);
        }
    }
    if constexpr (LENGTH > 16)
        substitute<LENGTH - 16>(rest, below, beta, solve);
}

static __global__ void __launch_bounds__(SOLVE_THREADS, 5) gdn_solve(KERNEL_JOB(ChunkRun) job) {
    __shared__ __align__(128) uint8_t tiles[2][HEAD_TILE_BYTES];
    __shared__ float log_decay[TOKENS], beta[TOKENS];
    release_next_kernel();
    int index = job.first + (int)blockIdx.y;
    Chunk chunk = job.chunks[index];
    int head = (int)blockIdx.x, key_head = head % job.key_heads, first = warp_index() * 16;
    ChunkFactors &factors = job.factors[index * job.value_heads + head];
    HeadTile queries = {tiles[0]}, keys = {tiles[1]};
    await_input(job, "gdn_solve");
    queries.fill<TOKENS, SOLVE_THREADS>(convolved(job, chunk, key_head), conv_channels(job), chunk.count);
    keys.fill<TOKENS, SOLVE_THREADS>(convolved(job, chunk, job.key_heads + key_head), conv_channels(job), chunk.count);
    commit_copies();
    if (warp_index() == 0)
        sum_gates(job, chunk, head, log_decay, beta);
    await_copies<0>();
    __syncthreads();

    float query_dots[TOKENS / 8][4] = {}, key_dots[TOKENS / 8][4] = {};
#pragma unroll
    for (int column = 0; column < GDN_HEAD_SIZE; column += 16) {
        uint32_t query[4], key[4], others[4];
        queries.load_a(query, first, column);
        keys.load_a(key, first, column);
#pragma unroll
        for (int other = 0; other < TOKENS; other += 16) {
            keys.load_b(others, other, column);
            mma_both(query_dots[other / 8], query_dots[other / 8 + 1], query, others);
            mma_both(key_dots[other / 8], key_dots[other / 8 + 1], key, others);
        }
    }
    __syncthreads();

    auto *below = reinterpret_cast<float *>(tiles[0]);
#pragma unroll
    for (int n = 0; n < TOKENS / 4; n++) {
        int i = first + lane_index() / 4 + n % 2 * 8, j = n / 2 * 8 + lane_index() % 4 * 2, c = n % 2 * 2;
        float left = fast_exp2(log_decay[i] - log_decay[j]), right = fast_exp2(log_decay[i] - log_decay[j + 1]);
        at<uint32_t>(factors.scores + i * TOKENS + j) =
            pack_pair(j <= i ? query_dots[n / 2][c] * left : 0, j < i ? query_dots[n / 2][c + 1] * right : 0);
        if (j < i)
            below[j * TOKENS + i - j - 1] = beta[i] * key_dots[n / 2][c] * left;
        if (j + 1 < i)
            below[(j + 1) * TOKENS + i - j - 2] = beta[i] * key_dots[n / 2][c + 1] * right;
    }
    __syncthreads();
    if (threadIdx.x >= TOKENS) {
        factors.log_decay[threadIdx.x - TOKENS] = log_decay[threadIdx.x - TOKENS];
        return;
    }
    float rest[TOKENS + 1];
#pragma unroll
    for (int i = 0; i <= TOKENS; i++)
        rest[i] = i == (int)threadIdx.x ? 1 : 0;
    substitute<TOKENS>(rest, below, beta[threadIdx.x], factors.solve + threadIdx.x);
    await_neighbour(job);
}

// ---- Norm and gate: a block for each value head of each chunk. Bound by memory. ----

constexpr int FINISH_WARPS = 8;

static __global__ void __launch_bounds__(FINISH_WARPS *WARP) gdn_finish(KERNEL_JOB(ChunkRun) job) {
    constexpr int EACH = TOKENS / FINISH_WARPS;
    release_next_kernel();
    Chunk chunk = job.chunks[job.first + blockIdx.y];
    int head = (int)blockIdx.x, first = warp_index() * EACH;
    float4 norm = at<float4>(job.norm + lane_index() * 4), outputs[EACH], gates[EACH];
    await_input(job, "gdn_finish");
#pragma unroll
    for (int i = 0; i < EACH; i++) {
        size_t row = chunk.row + min(first + i, chunk.count - 1);
        outputs[i] = unpack_wide_four(
            at<uint2>(job.outputs + (row * job.value_heads + head) * GDN_HEAD_SIZE + lane_index() * 4));
        gates[i] = output_gate(job, row, head);
    }
#pragma unroll
    for (int i = 0; i < EACH; i++)
        if (first + i < chunk.count)
            write_mixed(job, chunk.row + first + i, head, outputs[i] * QUERY_SCALE, norm, gates[i]);
    await_neighbour(job);
}

constexpr int OVERLAPPED_CHUNKS = 16; // at least

void launch_gdn_chunks(const Queue *queue, const GdnJob *job, int prompts, int chunks) {
    auto solve = [&](ChunkRun run) {
        launch<gdn_solve>(queue, dim3(job->value_heads, run.end - run.first), SOLVE_THREADS, 0, run);
    };
    auto finish = [&](ChunkRun run) {
        launch<gdn_finish>(queue, dim3(job->value_heads, run.end - run.first), FINISH_WARPS * WARP, 0, run);
    };
    launch<gdn_convolve>(queue, dim3(conv_heads(*job), chunks), CONV_THREADS, 0, *job);
    launch<gdn_save_history>(queue, dim3(conv_heads(*job), prompts), WARP, 0, *job);
    // One prompt's scan, at two blocks a head, may leave half of the card idle.
    bool overlaps = queue->is_hopper && prompts == 1 && chunks >= OVERLAPPED_CHUNKS &&
                    4 * job->value_heads <= queue->multiprocessors;
    int middle = overlaps ? chunks / 2 : 0;
    if (overlaps) {
        solve({*job, 0, middle});
        launch_gdn_scan(queue, {*job, 0, middle, true}, prompts);
    }
    solve({*job, middle, chunks, overlaps});
    launch_gdn_scan(queue, {*job, middle, chunks, overlaps}, prompts);
    if (overlaps)
        finish({*job, 0, middle, true});
    finish({*job, middle, chunks});
}
