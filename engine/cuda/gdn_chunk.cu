// The delta rule over prompts, in its chunked (WY / UT) form on tensor cores. With G the log decay summed from the
// chunk's start, L the strictly lower part of beta K K' under the decays, and T = (I + L)^-1:
//
//     R = T diag(beta) (V - diag(exp G) K S)
//     O = diag(exp G) Q S + (Q K' under the decays) R
//     S = exp(G_last) S + K' diag(exp(G_last - G)) R
//
// Only the scan runs chunk after chunk; the other kernels take all chunks at once. A chunk ends where a state is
// captured, and a short one is padded with zeros.
#include "engine/cuda/gdn.cuh"

constexpr int TOKENS = CHUNK_TOKENS;
using HeadTile = SharedTile<GDN_HEAD_SIZE>;
using SquareTile = SharedTile<TOKENS>;
constexpr int HEAD_TILE_BYTES = TOKENS * HeadTile::ROW_BYTES, SQUARE_BYTES = TOKENS * SquareTile::ROW_BYTES;

// The convolution's input `token` tokens into a prompt; before its start, the state has it.
static __device__ float4 conv_input(const GdnJob &job, const Prompt &prompt, int token, int channel) {
    if (token >= 0)
        return load_projected(job.projection, prompt.row + token, channel);
    return prompt.position ? at<float4>(history_of(job, prompt.state, HISTORY + token, channel)) : splat(0);
}

static __device__ const Half *convolved(const GdnJob &job, const Chunk &chunk, int conv_head) {
    return job.convolved + (size_t)chunk.row * conv_channels(job) + conv_head * GDN_HEAD_SIZE;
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
#pragma unroll
    for (int age = 0; age < HISTORY; age++)
        convolution.past[age] = conv_input(job, prompt, first - HISTORY + age, channel);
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
        float4 past[HISTORY];
#pragma unroll
        for (int age = 0; age < HISTORY; age++)
            past[age] = conv_input(job, prompt, tokens - HISTORY + age, channel);
#pragma unroll
        for (int age = 0; age < HISTORY; age++)
            at<float4>(history_of(job, state, age, channel)) = past[age];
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

// Thread j finds column j of (I + L)^-1.
static __device__ void substitute(const float *lower, float beta, Half *solve) {
    float column[TOKENS] = {};
#pragma unroll
    for (int i = 0; i < TOKENS; i++) {
        float4 sum = splat(0);
#pragma unroll
        for (int m = 0; m < i; m += 4)
            sum = sum +
                  at<float4>(lower + i * TOKENS + m) * float4{column[m], column[m + 1], column[m + 2], column[m + 3]};
        column[i] = (i == (int)threadIdx.x ? 1.0f : 0.0f) - ((sum.x + sum.y) + (sum.z + sum.w));
        solve[i * TOKENS + threadIdx.x] = (Half)pack_pair(column[i] * beta, 0);
    }
}

static __global__ void __launch_bounds__(SOLVE_THREADS) gdn_solve(KERNEL_JOB(GdnJob) job) {
    __shared__ __align__(128) uint8_t tiles[2][HEAD_TILE_BYTES];
    __shared__ float log_decay[TOKENS], beta[TOKENS];
    release_next_kernel();
    Chunk chunk = job.chunks[blockIdx.y];
    int head = (int)blockIdx.x, key_head = head % job.key_heads, first = warp_index() * 16;
    ChunkFactors &factors = job.factors[blockIdx.y * job.value_heads + head];
    HeadTile queries = {tiles[0]}, keys = {tiles[1]};
    await_earlier_kernels();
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

    auto *lower = reinterpret_cast<float *>(tiles[0]);
#pragma unroll
    for (int n = 0; n < TOKENS / 4; n++) {
        int i = first + lane_index() / 4 + n % 2 * 8, j = n / 2 * 8 + lane_index() % 4 * 2, c = n % 2 * 2;
        float left = fast_exp2(log_decay[i] - log_decay[j]), right = fast_exp2(log_decay[i] - log_decay[j + 1]);
        at<uint32_t>(factors.scores + i * TOKENS + j) =
            pack_pair(j <= i ? query_dots[n / 2][c] * left : 0, j < i ? query_dots[n / 2][c + 1] * right : 0);
        at<float2>(lower + i * TOKENS + j) = {j < i ? beta[i] * key_dots[n / 2][c] * left : 0,
                                              j + 1 < i ? beta[i] * key_dots[n / 2][c + 1] * right : 0};
    }
    __syncthreads();
    if (threadIdx.x < TOKENS)
        substitute(lower, beta[threadIdx.x], factors.solve);
    else
        factors.log_decay[threadIdx.x - TOKENS] = log_decay[threadIdx.x - TOKENS];
}

// ---- Scan: a warp keeps 16 value channels of a head's state in its accumulators, transposed, from the prompt's first
// chunk to its last, and needs nothing from other warps. Its rows g and g + 8 are channels 2g and 2g + 1. ----

constexpr int SCAN_WARPS = 4, SCAN_THREADS = SCAN_WARPS * WARP, SCAN_BLOCKS = GDN_HEAD_SIZE / 16 / SCAN_WARPS;

struct ScanStage {
    static constexpr int BYTES = 2 * HEAD_TILE_BYTES + 2 * SQUARE_BYTES + TOKENS * sizeof(float);
    HeadTile queries, keys;
    SquareTile solve, scores;
    float *log_decay;

    __device__ explicit ScanStage(int chunk)
        : queries{dynamic_shared() + chunk % 2 * BYTES}, keys{queries.bytes + HEAD_TILE_BYTES},
          solve{keys.bytes + HEAD_TILE_BYTES}, scores{solve.bytes + SQUARE_BYTES},
          log_decay(reinterpret_cast<float *>(scores.bytes + SQUARE_BYTES)) {}

    __device__ void fetch(const GdnJob &job, const Chunk &chunk, const ChunkFactors &factors, int key_head) const {
        queries.fill<TOKENS, SCAN_THREADS>(convolved(job, chunk, key_head), conv_channels(job), chunk.count);
        keys.fill<TOKENS, SCAN_THREADS>(convolved(job, chunk, job.key_heads + key_head), conv_channels(job),
                                        chunk.count);
        solve.fill<TOKENS, SCAN_THREADS>(factors.solve, TOKENS, TOKENS);
        scores.fill<TOKENS, SCAN_THREADS>(factors.scores, TOKENS, TOKENS);
        if (threadIdx.x < TOKENS / 4)
            copy_async(log_decay + threadIdx.x * 4, factors.log_decay + threadIdx.x * 4);
        commit_copies();
    }
};

using PerToken = float[TOKENS / 8][4];

// Calls visit(token, index) for each token of a lane: its channels are [index / 2][index % 2] and that plus 2.
template <int COUNT, class Visit>
static __device__ __forceinline__ void for_own_columns(Visit visit) {
#pragma unroll
    for (int i = 0; i < COUNT / 4; i++)
        visit(i / 2 * 8 + lane_index() % 4 * 2 + i % 2, i / 2, i % 2);
}

// out += in (lower triangular factor)'
static __device__ __forceinline__ void multiply_lower(PerToken &out, const PerToken &in, const SquareTile &factor) {
#pragma unroll
    for (int j = 0; j < TOKENS; j += 16) {
        uint32_t a[4], b[4];
        results_to_a(a, in[j / 8], in[j / 8 + 1]);
#pragma unroll
        for (int i = j; i < TOKENS; i += 16) {
            factor.load_b(b, i, j);
            mma_both(out[i / 8], out[i / 8 + 1], a, b);
        }
    }
}

struct ScanState {
    float values[GDN_HEAD_SIZE / 8][4] = {};

    __device__ void load(const float *matrix) {
        for_own_columns<GDN_HEAD_SIZE>([&](int key, int n, int c) {
            float2 pair = at<float2>(matrix + key * GDN_HEAD_SIZE);
            values[n][c] = pair.x, values[n][c + 2] = pair.y;
        });
    }

    __device__ void store(float *matrix) const {
        for_own_columns<GDN_HEAD_SIZE>([&](int key, int n, int c) {
            at<float2>(matrix + key * GDN_HEAD_SIZE) = {values[n][c], values[n][c + 2]};
        });
    }

    __device__ __forceinline__ void read_with(const ScanStage &stage, PerToken &recalled, PerToken &answered) const {
#pragma unroll
        for (int key = 0; key < GDN_HEAD_SIZE; key += 16) {
            uint32_t a[4], b[4];
            results_to_a(a, values[key / 8], values[key / 8 + 1]);
#pragma unroll
            for (int token = 0; token < TOKENS; token += 16) {
                stage.keys.load_b(b, token, key);
                mma_both(recalled[token / 8], recalled[token / 8 + 1], a, b);
                stage.queries.load_b(b, token, key);
                mma_both(answered[token / 8], answered[token / 8 + 1], a, b);
            }
        }
    }

    __device__ __forceinline__ void update(const ScanStage &stage, PerToken &deltas) {
        float last = stage.log_decay[TOKENS - 1], decay = fast_exp2(last);
        for_own_columns<TOKENS>([&](int token, int n, int c) {
            float remaining = fast_exp2(last - stage.log_decay[token]);
            deltas[n][c] *= remaining, deltas[n][c + 2] *= remaining;
        });
        for_own_columns<GDN_HEAD_SIZE>([&](int, int n, int c) { values[n][c] *= decay, values[n][c + 2] *= decay; });
#pragma unroll
        for (int token = 0; token < TOKENS; token += 16) {
            uint32_t a[4], b[4];
            results_to_a(a, deltas[token / 8], deltas[token / 8 + 1]);
#pragma unroll
            for (int key = 0; key < GDN_HEAD_SIZE; key += 16) {
                stage.keys.load_b_transposed(b, token, key);
                mma_both(values[key / 8], values[key / 8 + 1], a, b);
            }
        }
    }
};

static __device__ __forceinline__ void scan_chunk(const GdnJob &job, const Chunk &chunk, const ScanStage &stage,
                                                  int channel, ScanState &state) {
    uint32_t values[TOKENS / 8][2];
    const Half *own_values = convolved(job, chunk, 2 * job.key_heads) + channel;
    for_own_columns<TOKENS>([&](int token, int n, int c) {
        values[n][c] = token < chunk.count ? at<uint32_t>(own_values + token * conv_channels(job)) : 0;
    });
    PerToken errors = {}, outputs = {}, deltas = {};
    state.read_with(stage, errors, outputs);
    for_own_columns<TOKENS>([&](int token, int n, int c) {
        float decay = fast_exp2(stage.log_decay[token]);
        float2 value = unpack_pair(values[n][c]);
        errors[n][c] = value.x - decay * errors[n][c], errors[n][c + 2] = value.y - decay * errors[n][c + 2];
        outputs[n][c] *= decay, outputs[n][c + 2] *= decay;
    });
    multiply_lower(deltas, errors, stage.solve);
    multiply_lower(outputs, deltas, stage.scores);
    int stride = job.value_heads * GDN_HEAD_SIZE;
    Half *own_outputs = job.outputs + (size_t)chunk.row * stride + channel;
    for_own_columns<TOKENS>([&](int token, int n, int c) {
        if (token < chunk.count)
            at<uint32_t>(own_outputs + token * stride) = pack_wide_pair(outputs[n][c], outputs[n][c + 2]);
    });
    state.update(stage, deltas);
}

static __global__ void __launch_bounds__(SCAN_THREADS) gdn_scan(KERNEL_JOB(GdnJob) job) {
    release_next_kernel();
    Prompt prompt = job.prompts[blockIdx.y];
    int head = (int)blockIdx.x / SCAN_BLOCKS, key_head = head % job.key_heads;
    int channel = ((int)blockIdx.x % SCAN_BLOCKS * SCAN_WARPS + warp_index()) * 16 + lane_index() / 4 * 2;
    const Chunk *chunks = job.chunks + prompt.first_chunk;
    const ChunkFactors *factors = job.factors + prompt.first_chunk * job.value_heads + head;
    ScanState state;
    if (prompt.position)
        state.load(matrix_of(job, prompt.state, head) + channel);
    Chunk next = chunks[0], after_next = chunks[min(1, prompt.chunk_count - 1)];
    await_earlier_kernels();
    ScanStage(0).fetch(job, next, *factors, key_head);
    for (int index = 0; index < prompt.chunk_count; index++) {
        Chunk chunk = next;
        next = after_next, after_next = chunks[min(index + 2, prompt.chunk_count - 1)];
        await_copies<0>();
        __syncthreads();
        if (index + 1 < prompt.chunk_count)
            ScanStage(index + 1).fetch(job, next, factors[(index + 1) * job.value_heads], key_head);
        scan_chunk(job, chunk, ScanStage(index), head * GDN_HEAD_SIZE + channel, state);
        if (chunk.capture >= 0)
            state.store(matrix_of(job, chunk.capture, head) + channel);
    }
    state.store(matrix_of(job, prompt.state, head) + channel);
}

// ---- Norm and gate: a block for each value head of each chunk. Bound by memory. ----

constexpr int FINISH_WARPS = 8;

static __global__ void __launch_bounds__(FINISH_WARPS *WARP) gdn_finish(KERNEL_JOB(GdnJob) job) {
    constexpr int EACH = TOKENS / FINISH_WARPS;
    release_next_kernel();
    Chunk chunk = job.chunks[blockIdx.y];
    int head = (int)blockIdx.x, first = warp_index() * EACH;
    float4 norm = at<float4>(job.norm + lane_index() * 4), outputs[EACH], gates[EACH];
    await_earlier_kernels();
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
}

void launch_gdn_chunks(const Queue *queue, const GdnJob *job, int prompts, int chunks) {
    launch<gdn_convolve>(queue, dim3(conv_heads(*job), chunks), CONV_THREADS, 0, *job);
    launch<gdn_save_history>(queue, dim3(conv_heads(*job), prompts), WARP, 0, *job);
    launch<gdn_solve>(queue, dim3(job->value_heads, chunks), SOLVE_THREADS, 0, *job);
    launch<gdn_scan>(queue, dim3(job->value_heads * SCAN_BLOCKS, prompts), SCAN_THREADS, 2 * ScanStage::BYTES, *job);
    launch<gdn_finish>(queue, dim3(job->value_heads, chunks), FINISH_WARPS * WARP, 0, *job);
}
