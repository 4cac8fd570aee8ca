// Before attention: norms and rotates queries and keys, and stores keys and values in their blocks. After it: joins
// the pieces of a row whose keys were shared out among blocks. Both are bound by memory, or for few rows by latency.
#include "engine/cuda/attention.cuh"

constexpr int STORE_WARPS = 4, EACH = HEAD_SIZE / WARP, GROUP_LANES = QUANT_GROUP / EACH;

static __device__ void norm_and_rotate(float (&values)[EACH], const float (&weights)[EACH], const float *rotations,
                                       float epsilon) {
    constexpr int ROTARY_LANES = ROTARY_SIZE / EACH;
    float squares = 0;
#pragma unroll
    for (float value : values)
        squares += value * value;
    float scale = inverse_rms(lanes_sum(squares), HEAD_SIZE, epsilon);
    int lane = lane_index();
#pragma unroll
    for (int i = 0; i < EACH; i++) {
        float2 rotation = at<float2>(rotations + (lane % (ROTARY_LANES / 2) * EACH + i) * 2);
        float own = values[i] * scale * weights[i], partner = __shfl_xor_sync(ALL_LANES, own, ROTARY_LANES / 2);
        partner = lane < ROTARY_LANES / 2 ? -partner : partner;
        values[i] = lane < ROTARY_LANES ? own * rotation.x + partner * rotation.y : own;
    }
}

static __device__ void store_halves(void *row, const float (&v)[EACH]) {
    static_cast<uint4 *>(row)[lane_index()] = {pack_pair(v[0], v[1]), pack_pair(v[2], v[3]), pack_pair(v[4], v[5]),
                                               pack_pair(v[6], v[7])};
}

// A float's bits: magnitudes compare as integers, which puts a NaN on top.
static __device__ uint32_t largest_of_group(const float (&values)[EACH]) {
    uint32_t largest = 0;
#pragma unroll
    for (float value : values)
        largest = max(largest, __float_as_uint(fabsf(value)));
    for (int bit = 1; bit < GROUP_LANES; bit *= 2)
        largest = max(largest, __shfl_xor_sync(ALL_LANES, largest, bit));
    return largest;
}

static __device__ void store_scale(uint8_t *row, KvCoding coding, uint32_t half) {
    if (lane_index() % GROUP_LANES == 0)
        at<Half>(row + kv_scale_offset(coding, lane_index() * EACH)) = (Half)half;
}

static __device__ void store_q8(uint8_t *row, const float (&values)[EACH]) {
    uint32_t half = pack_pair(__uint_as_float(largest_of_group(values)) / 127, 0), codes[2] = {};
    float scale = unpack_pair(half).x;
#pragma unroll
    for (int i = 0; i < EACH; i++) {
        int code = scale > 0 ? __float2int_rn(fminf(fmaxf(values[i] / scale, -127), 127)) : 0;
        codes[i / 4] |= (uint32_t)(code & 255) << i % 4 * 8;
    }
    at<uint2>(row + lane_index() * EACH) = {codes[0], codes[1]};
    store_scale(row, CODING_Q8, half);
}

static __device__ void store_fp4(uint8_t *row, const float (&values)[EACH]) {
    float scale = kv_fp4_scale(largest_of_group(values));
    uint32_t codes = 0;
#pragma unroll
    for (int i = 0; i < EACH; i++)
        codes |= kv_fp4_code(values[i], scale) << i * 4;
    at<uint32_t>(row + lane_index() * EACH / 2) = codes;
    store_scale(row, CODING_FP4, pack_pair(scale, 0));
}

static __device__ void load_own(float (&values)[EACH], const Projected &from, size_t row, int column) {
    at<float4>(values) = load_projected(from, row, column + lane_index() * EACH);
    at<float4>(values + 4) = load_projected(from, row, column + lane_index() * EACH + 4);
}

// A warp for each query, key and value head of each row.
static __global__ void __launch_bounds__(STORE_WARPS *WARP) attention_store(KERNEL_JOB(AttentionJob) job) {
    release_next_kernel();
    size_t index = blockIdx.x;
    Row row = job.rows[index];
    int head = (int)blockIdx.y * STORE_WARPS + warp_index(), kv_head = head - job.query_heads;
    alignas(16) float values[EACH];
    alignas(16) float weights[EACH];
    load_own(weights, {kv_head < 0 ? job.q_norm : job.k_norm}, 0, 0);
    uint8_t *stored =
        kv_row(job, row.table, row.position, 0) + kv_row_offset(job.kv_type, job.kv_heads, max(kv_head, 0));
    KvCoding coding = kv_head < job.kv_heads ? KEY_CODING(job.kv_type) : VALUE_CODING(job.kv_type);
    await_earlier_kernels();
    if (kv_head >= 2 * job.kv_heads)
        return;
    load_own(values, job.projection, index, (head + min(head, job.query_heads)) * HEAD_SIZE);
    if (kv_head < job.kv_heads)
        norm_and_rotate(values, weights, job.rotations + index * ROTARY_SIZE, job.epsilon);
    if (kv_head < 0)
        store_halves(job.queries + head_index(job, index, head) * HEAD_SIZE, values);
    else if (coding == CODING_F16)
        store_halves(stored, values);
    else if (coding == CODING_Q8)
        store_q8(stored, values);
    else
        store_fp4(stored, values);
}

void launch_attention_store(const Queue *queue, const AttentionJob *job, int rows) {
    launch<attention_store>(queue, dim3(rows, divide_up(job->query_heads + 2 * job->kv_heads, STORE_WARPS)),
                            STORE_WARPS * WARP, 0, *job);
}

constexpr int MERGE_WARPS = 8, MERGE_COLUMNS = WARP * 4;

// A block for each half of each head of each row. Its warps share the pieces.
static __global__ void __launch_bounds__(MERGE_WARPS *WARP) attention_merge(KERNEL_JOB(AttentionJob) job) {
    constexpr int TOGETHER = 6;
    __shared__ float4 values_of_warps[MERGE_WARPS][WARP];
    __shared__ float2 sums_of_warps[MERGE_WARPS];
    release_next_kernel();
    Row row = job.rows[blockIdx.x];
    int head = (int)blockIdx.y, column = (int)blockIdx.z * MERGE_COLUMNS + lane_index() * 4;
    int warps = (int)blockDim.x / WARP;
    await_earlier_kernels();
    if (row.partial_count == 0)
        return;
    float4 gate = load_gate<4>(job, blockIdx.x, head, column);
    Merged merged;
    for (int first = warp_index(); first < row.partial_count; first += TOGETHER * warps) {
        float4 values[TOGETHER];
        float2 sums[TOGETHER];
#pragma unroll
        for (int i = 0; i < TOGETHER; i++) {
            bool present = first + i * warps < row.partial_count;
            size_t index = head_index(job, row.first_partial + first + i * warps, head);
            values[i] = present ? at<float4>(job.partials + index * HEAD_SIZE + column) : splat(0);
            sums[i] = present ? at<float2>(job.partial_sums + index * 2) : float2{NO_SCORE, 0};
        }
#pragma unroll
        for (int i = 0; i < TOGETHER; i++)
            merged.add(values[i], sums[i]);
    }
    values_of_warps[warp_index()][lane_index()] = merged.values;
    if (lane_index() == 0)
        sums_of_warps[warp_index()] = {merged.largest, merged.sum};
    __syncthreads();
    if (warp_index() != 0)
        return;
    for (int warp = 1; warp < warps; warp++)
        merged.add(values_of_warps[warp][lane_index()], sums_of_warps[warp]);
    at<uint2>(job.mixed + head_index(job, blockIdx.x, head) * HEAD_SIZE + column) =
        pack_four(merged.values * (1 / merged.sum) * sigmoid(gate));
}

void launch_attention_merge(const Queue *queue, const AttentionJob *job, int rows) {
    launch<attention_merge>(queue, dim3(rows, job->query_heads, HEAD_SIZE / MERGE_COLUMNS),
                            (rows <= 2 * MATVEC_TOKENS ? MERGE_WARPS : 2) * WARP, 0, *job);
}
