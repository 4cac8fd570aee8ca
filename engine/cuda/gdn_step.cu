// One token of the delta rule, in f32, with its convolution, gates and norm. A block holds one head's 128x128 state in
// registers, 16 keys in each warp, and loads it before its input exists. Bound by reading and writing the state.
#include "engine/cuda/gdn.cuh"

constexpr int WARPS = 8, THREADS = WARPS * WARP, KEYS = GDN_HEAD_SIZE / WARPS;
enum { QUERY, KEY, VALUE, GATES }; // what the first warps prepare

// Value heads that share a key head all read its history. The last of them to have done so writes the new one.
static __device__ bool is_last_reader(const GdnJob &job, int conv_head) {
    unsigned others = job.value_heads / job.key_heads - 1, arrived = others;
    __threadfence();
    __syncwarp();
    if (lane_index() == 0 && conv_head < 2 * job.key_heads)
        arrived = atomicInc(job.readers + blockIdx.y * 2 * job.key_heads + conv_head, others);
    return arrived == others;
}

static __global__ void __launch_bounds__(THREADS, 2) gdn_step(KERNEL_JOB(GdnJob) job) {
    __shared__ float4 vectors[3][WARP], recalled[WARPS][WARP], answered[WARPS][WARP];
    __shared__ Gates gates;
    release_next_kernel();
    int head = (int)blockIdx.x, warp = warp_index(), lane = lane_index();
    size_t index = blockIdx.y;
    Row row = job.rows[index];
    int conv_head = warp == VALUE ? 2 * job.key_heads + head : warp * job.key_heads + head % job.key_heads;
    int channel = conv_head * GDN_HEAD_SIZE + lane * 4, own = warp * KEYS * GDN_HEAD_SIZE + lane * 4;

    Convolution convolution = {};
    bool writes_history = false;
    if (warp <= VALUE) {
        convolution.load_taps(job, channel);
#pragma unroll
        for (int age = 0; age < HISTORY; age++)
            convolution.past[age] = row.position ? at<float4>(history_of(job, row.state, age, channel)) : splat(0);
        writes_history = is_last_reader(job, conv_head);
    }
    float4 state[KEYS];
#pragma unroll
    for (int key = 0; key < KEYS; key++) {
        const float *from = matrix_of(job, row.state, head) + own + key * GDN_HEAD_SIZE;
        state[key] = row.position ? load_streaming(reinterpret_cast<const float4 *>(from)) : splat(0);
    }
    float4 norm = at<float4>(job.norm + lane * 4);
    float a = job.a[head], dt_bias = job.dt_bias[head];
    await_earlier_kernels();

    float4 gate = output_gate(job, index, head);
    if (warp <= VALUE) {
        vectors[warp][lane] = convolution.advance(load_projected(job.projection, index, channel), warp != VALUE);
        writes_history = __shfl_sync(ALL_LANES, writes_history, 0);
#pragma unroll
        for (int age = 0; age < HISTORY && writes_history; age++) {
            at<float4>(history_of(job, row.state, age, channel)) = convolution.past[age];
            if (row.capture >= 0)
                at<float4>(history_of(job, row.capture, age, channel)) = convolution.past[age];
        }
    } else if (warp == GATES && lane == 0) {
        gates = Gates::of(job, index, head, a, dt_bias);
    }
    __syncthreads();

    // The new state is decay * S + k delta', so its answer to q follows from the old state's.
    const float *queries = &vectors[QUERY][0].x + warp * KEYS, *keys = &vectors[KEY][0].x + warp * KEYS;
    float4 recall = splat(0), answer = splat(0);
#pragma unroll
    for (int key = 0; key < KEYS; key++) {
        recall = recall + state[key] * keys[key];
        answer = answer + state[key] * queries[key];
    }
    recalled[warp][lane] = recall, answered[warp][lane] = answer;
    float decay = expf(gates.log_decay);
    __syncthreads();

    recall = answer = splat(0);
#pragma unroll
    for (int other = 0; other < WARPS; other++)
        recall = recall + recalled[other][lane];
    float4 delta = (vectors[VALUE][lane] + recall * -decay) * gates.beta;
#pragma unroll
    for (int key = 0; key < KEYS; key++) {
        float4 updated = state[key] * decay + delta * keys[key];
        at<float4>(matrix_of(job, row.state, head) + own + key * GDN_HEAD_SIZE) = updated;
        if (row.capture >= 0)
            at<float4>(matrix_of(job, row.capture, head) + own + key * GDN_HEAD_SIZE) = updated;
    }
    if (warp != WARPS - 1)
        return;
#pragma unroll
    for (int other = 0; other < WARPS; other++)
        answer = answer + answered[other][lane];
    float overlap = lanes_sum(dot(vectors[QUERY][lane], vectors[KEY][lane]));
    write_mixed(job, index, head, (answer * decay + delta * overlap) * QUERY_SCALE, norm, gate);
}

void launch_gdn_step(const Queue *queue, const GdnJob *job, int rows) {
    launch<gdn_step>(queue, dim3(job->value_heads, rows), THREADS, 0, *job);
}
