// The sum and the norm between products, a block for each row. Bound by memory, or for few rows by latency.
#include "engine/cuda/device.cuh"

constexpr int NORM_THREADS = 512;

static __device__ float4 sum_of_outputs(const NormJob &job, size_t row, int column) {
    const Half *halves = reinterpret_cast<const Half *>(job.added.values) + row * job.added.stride + column;
    float4 sum = job.added_is_bf16 ? unpack_wide_four(at<uint2>(halves)) : splat(0);
#pragma unroll 4
    for (int split = job.added_is_bf16; split < job.added.splits; split++)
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
