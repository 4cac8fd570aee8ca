// The delta rule for one token and its drafts, in f32, with its convolution, gates and norm. A block holds one head's
// 128x128 state in registers, 16 keys in each warp, and loads it before its input exists. Bound by reading and writing
// the state. With drafts the changes are only noted, and the commit repeats the accepted ones, to the bit.
#include "engine/cuda/gdn.cuh"

constexpr int WARPS = 8, THREADS = WARPS * WARP, KEYS = GDN_HEAD_SIZE / WARPS, TOKENS = MAX_DRAFTS + 1;
enum { QUERY, KEY, VALUE, GATES, FIRST_WRITER }; // what the warps do besides; a writer finishes one token
static_assert(FIRST_WRITER + TOKENS <= WARPS);

// A thread's part of a head's state: four value channels of its warp's keys.
struct StatePart {
    float4 values[KEYS];

    __device__ static float4 *address(float *matrix, int key) {
        return reinterpret_cast<float4 *>(matrix + (warp_index() * KEYS + key) * GDN_HEAD_SIZE) + lane_index();
    }

    __device__ void load(float *matrix, bool exists) {
#pragma unroll
        for (int key = 0; key < KEYS; key++)
            values[key] = exists ? load_streaming(address(matrix, key)) : splat(0);
    }

    __device__ void store(float *matrix) const {
#pragma unroll
        for (int key = 0; key < KEYS; key++)
            store_streaming(address(matrix, key), values[key]);
    }

    __device__ float4 read_with(const float *vector) const {
        float4 sum = splat(0);
#pragma unroll
        for (int key = 0; key < KEYS; key++)
            sum = sum + values[key] * vector[warp_index() * KEYS + key];
        return sum;
    }

    __device__ void change(float decay, const float *keys, float4 delta) {
#pragma unroll
        for (int key = 0; key < KEYS; key++) {
            float k = keys[warp_index() * KEYS + key];
            float4 old = values[key] * decay;
            values[key] = {fmaf(delta.x, k, old.x), fmaf(delta.y, k, old.y), fmaf(delta.z, k, old.z),
                           fmaf(delta.w, k, old.w)};
        }
    }
};

// For the warps up to VALUE.
static __device__ int own_conv_head(const GdnJob &job, int head) {
    return warp_index() == VALUE ? 2 * job.key_heads + head : warp_index() * job.key_heads + head % job.key_heads;
}

// Value heads that share a key head all read its history. The last of them to have done so writes the new one.
static __device__ bool is_last_reader(const GdnJob &job, int conv_head) {
    unsigned others = job.value_heads / job.key_heads - 1, arrived = others;
    __threadfence();
    __syncwarp();
    if (lane_index() == 0 && conv_head < 2 * job.key_heads)
        arrived = atomicInc(job.readers + blockIdx.y * 2 * job.key_heads + conv_head, others);
    return arrived == others;
}

struct StepInputs {
    float4 vectors[TOKENS][3][WARP];
    float decay[TOKENS], beta[TOKENS];

    __device__ void convolve(const GdnJob &job, const Tip &tip, Convolution &convolution, int channel, bool writes) {
        float4 input = load_projected(job.projection, tip.row, channel);
#pragma unroll 1
        for (int token = 0; token <= tip.drafts; token++) {
            float4 next = load_projected(job.projection, tip.row + min(token + 1, tip.drafts), channel);
            vectors[token][warp_index()][lane_index()] = convolution.advance(input, warp_index() != VALUE);
            if (writes && tip.drafts)
                at<float4>(job.conv_inputs + (tip.row + token) * conv_channels(job) + channel) = input;
            input = next;
        }
        if (writes && !tip.drafts) {
            convolution.store_past(job, tip.state, channel);
            if (tip.capture >= 0)
                convolution.store_past(job, tip.capture, channel);
        }
    }
};

static __device__ float4 sum_of_warps(const float4 (&parts)[WARPS][WARP]) {
    float4 sum = parts[0][lane_index()];
#pragma unroll
    for (int warp = 1; warp < WARPS; warp++)
        sum = sum + parts[warp][lane_index()];
    return sum;
}

static __global__ void __launch_bounds__(THREADS, 2) gdn_step(KERNEL_JOB(GdnJob) job) {
    __shared__ StepInputs inputs;
    __shared__ float4 recalled[2][WARPS][WARP], answered[2][WARPS][WARP];
    release_next_kernel();
    int head = (int)blockIdx.x, warp = warp_index(), lane = lane_index();
    Tip tip = job.tips[blockIdx.y];
    int channel = own_conv_head(job, head) * GDN_HEAD_SIZE + lane * 4;
    Convolution convolution = {};
    bool writes = false;
    if (warp <= VALUE) {
        convolution.load_taps(job, channel);
        convolution.load_past(job, tip.state, channel, tip.position > 0);
        writes = is_last_reader(job, own_conv_head(job, head));
    }
    StatePart state;
    state.load(matrix_of(job, tip.state, head), tip.position > 0);
    float4 norm = splat(0), gate = splat(0);
    if (warp <= VALUE) {
        await_earlier_kernels();
        inputs.convolve(job, tip, convolution, channel, __shfl_sync(ALL_LANES, writes, 0));
    } else if (warp == GATES) {
        float a = job.a[head], dt_bias = job.dt_bias[head];
        await_earlier_kernels();
        Gates gates = Gates::of(job, tip.row + min(lane, tip.drafts), head, a, dt_bias);
        if (lane < TOKENS)
            inputs.decay[lane] = expf(gates.log_decay), inputs.beta[lane] = gates.beta;
    } else {
        norm = at<float4>(job.norm + lane * 4);
        await_earlier_kernels();
        gate = output_gate(job, tip.row + min(warp - FIRST_WRITER, tip.drafts), head);
    }
    __syncthreads();

#pragma unroll 1
    for (int token = 0; token <= tip.drafts; token++) {
        const auto &vectors = inputs.vectors[token];
        float decay = inputs.decay[token];
        recalled[token % 2][warp][lane] = state.read_with(&vectors[KEY][0].x);
        answered[token % 2][warp][lane] = state.read_with(&vectors[QUERY][0].x);
        __syncthreads();
        float4 delta = (vectors[VALUE][lane] + sum_of_warps(recalled[token % 2]) * -decay) * inputs.beta[token];
        if (warp == FIRST_WRITER + token) {
            // The new state is decay * S + k delta', so its answer to q follows from the old state's.
            float overlap = lanes_sum(dot(vectors[QUERY][lane], vectors[KEY][lane]));
            float4 output = sum_of_warps(answered[token % 2]) * decay + delta * overlap;
            write_mixed(job, tip.row + token, head, output * QUERY_SCALE, norm, gate);
        } else if (warp == 0 && tip.drafts) {
            StateChange &change = job.changes[(tip.row + token) * job.value_heads + head];
            at<float4>(change.key + lane * 4) = vectors[KEY][lane];
            at<float4>(change.delta + lane * 4) = delta;
            change.decay = decay;
        }
        state.change(decay, &vectors[KEY][0].x, delta);
    }
#pragma unroll 1
    for (int to = tip.drafts ? -1 : tip.state; to >= 0; to = to == tip.state ? tip.capture : -1)
        state.store(matrix_of(job, to, head));
}

void launch_gdn_step(const Queue *queue, const GdnJob *job, int tips) {
    launch<gdn_step>(queue, dim3(job->value_heads, tips), THREADS, 0, *job);
}

static __global__ void __launch_bounds__(THREADS, 2) gdn_commit(KERNEL_JOB(CommitJob) commit) {
    release_next_kernel();
    int head = (int)blockIdx.x;
    size_t layer = blockIdx.z;
    GdnJob job = commit.first;
    job.matrices += layer * job.value_heads * GDN_HEAD_SIZE * GDN_HEAD_SIZE;
    job.histories += layer * HISTORY * conv_channels(job);
    Tip tip = job.tips[blockIdx.y];
    StatePart state;
    state.load(matrix_of(job, tip.state, head), tip.drafts && tip.position);
    await_earlier_kernels();
    if (tip.drafts == 0)
        return;
    size_t first = layer * commit.kept_rows + tip.row, end = first + accepted_drafts(&tip, &commit.step) + 1;
    for (size_t row = first; row < end; row++) {
        const StateChange &change = job.changes[row * job.value_heads + head];
        state.change(change.decay, change.key, at<float4>(change.delta + lane_index() * 4));
    }
    state.store(matrix_of(job, tip.state, head));
    if (warp_index() > VALUE || (warp_index() < VALUE && head >= job.key_heads))
        return;
    int channel = own_conv_head(job, head) * GDN_HEAD_SIZE + lane_index() * 4;
    Convolution convolution;
    convolution.load_past(job, tip.state, channel, tip.position > 0);
    for (size_t row = first; row < end; row++)
        convolution.remember(at<float4>(job.conv_inputs + row * conv_channels(job) + channel));
    convolution.store_past(job, tip.state, channel);
}

void launch_gdn_commit(const Queue *queue, const CommitJob *job, int tips) {
    launch<gdn_commit>(queue, dim3(job->first.value_heads, tips, job->layers), THREADS, 0, *job);
}
