// The residual stream: its start from the embedding, and the sum and norm between products. A block for each row.
#include "engine/cuda/device.cuh"

constexpr int EMBED_THREADS = 128, NORM_THREADS = 512;

static __global__ void __launch_bounds__(EMBED_THREADS) embed(KERNEL_JOB(EmbedJob) job) {
    release_next_kernel();
    Row row = job.rows[blockIdx.x];
    int width = job.table.columns, thread = (int)threadIdx.x;
    const uint8_t *bytes = job.table.data + row.token * quant_bytes(job.table.type, width);
    await_earlier_kernels();
    for (int group = thread; group < width / QUANT_GROUP; group += EMBED_THREADS) {
        float values[QUANT_GROUP];
        quant_decode(job.table.type, bytes, group, values);
#pragma unroll
        for (int i = 0; i < QUANT_GROUP; i += 4)
            at<float4>(job.residual + (size_t)blockIdx.x * width + group * QUANT_GROUP +
                       i) = {values[i], values[i + 1], values[i + 2], values[i + 3]};
    }
    int frequency = EMBED_THREADS - 1 - thread;
    if (frequency < ROTARY_SIZE / 2) {
        float *rotation = job.rotations + blockIdx.x * ROTARY_SIZE + 2 * frequency;
        sincosf((float)row.position * job.frequencies[frequency], rotation + 1, rotation);
    }
}

void launch_embed(const Queue *queue, const EmbedJob *job, int rows) {
    launch<embed>(queue, rows, EMBED_THREADS, 0, *job);
}

static __device__ float4 sum_of_outputs(const NormJob &job, size_t row, int column) {
    float4 sum = splat(0);
#pragma unroll 4
    for (int split = 0; split < job.added.splits; split++)
        sum = sum + at<float4>(job.added.values + split * job.added.split_floats + row * job.added.stride + column);
    if (!job.expert_outputs)
        return sum;
    const float *weights = job.expert_weights + row * (job.experts_used + 1);
    float4 routed = splat(0);
#pragma unroll 8
    for (int choice = 0; choice < job.experts_used; choice++)
        routed = routed + unpack_wide_four(
                              at<uint2>(job.expert_outputs + (row * job.experts_used + choice) * job.width + column)) *
                              weights[choice];
    return routed + sum * weights[job.experts_used];
}

static __global__ void __launch_bounds__(NORM_THREADS, 2) add_and_norm(KERNEL_JOB(NormJob) job) {
    release_next_kernel();
    size_t row = job.gather ? job.gather[blockIdx.x] : blockIdx.x;
    float *residual = job.residual + row * job.width;
    int first = (int)threadIdx.x * 4;
    float4 first_weights = job.norm && first < job.width ? at<float4>(job.norm + first) : splat(0), first_values = {};
    await_earlier_kernels();
    float squares = 0;
    for (int column = first; column < job.width; column += NORM_THREADS * 4) {
        float4 values = at<float4>(residual + column);
        if (job.added.splits)
            at<float4>(residual + column) = values = values + sum_of_outputs(job, row, column);
        squares += dot(values, values);
        first_values = column == first ? values : first_values;
    }
    if (!job.norm)
        return;
    float scale = inverse_rms(block_sum(squares), job.width, job.epsilon);
    for (int column = first; column < job.width; column += NORM_THREADS * 4) {
        float4 values = column == first ? first_values : at<float4>(residual + column);
        float4 weights = column == first ? first_weights : at<float4>(job.norm + column);
        at<uint2>(job.normed + (size_t)blockIdx.x * job.width + column) = pack_four(values * scale * weights);
    }
}

void launch_norm(const Queue *queue, const NormJob *job, int rows) {
    launch<add_and_norm>(queue, rows, NORM_THREADS, 0, *job);
}
