// A block of 8 warps norms a few rows of the residual for itself, which is quicker than waiting for a kernel that does.
// The first block also writes the result out.
#pragma once

#include "engine/cuda/device.cuh"

struct BlockNorm {
    static constexpr int WARPS = 8, STRIDE = WARPS * WARP * 8;
    const NormJob &job;
    int first; // a thread has 8 adjacent columns in every STRIDE
    float4 weights[2];

    // Before the wait.
    __device__ explicit BlockNorm(const NormJob &job) : job(job), first((int)threadIdx.x * 8) {
        load(weights, job.norm + min(first, job.width - 8));
    }

    __device__ static void load(float4 (&eight)[2], const float *from) {
        eight[0] = at<float4>(from), eight[1] = at<float4>(from + 4);
    }

    // Leaves halves in shared memory, for the caller's barrier. The sum runs backwards, so that the first columns are
    // still in registers afterwards.
    template <int ROWS>
    __device__ __forceinline__ void run(int rows, uint8_t *staged, int row_bytes) {
        __shared__ __align__(16) float squares_of_warps[ROWS][WARPS];
        float4 values[ROWS][2] = {};
        float sums[ROWS] = {};
#pragma unroll 1
        for (int column = first + ((job.width - 1 - first) & -STRIDE); column >= 0; column -= STRIDE) {
#pragma unroll
            for (int row = 0; row < ROWS; row++)
                load(values[row], job.residual + min(row, rows - 1) * job.width + column);
#pragma unroll
            for (int i = 0; i < 8 * ROWS; i++) {
                float value = (&values[i / 8][i / 4 % 2].x)[i % 4];
                sums[i / 8] = fmaf(value, value, sums[i / 8]);
            }
        }
#pragma unroll
        for (int row = 0; row < ROWS; row++)
            if (float sum = lanes_sum(sums[row]); lane_index() == 0)
                squares_of_warps[row][warp_index()] = sum;
        __syncthreads();
#pragma unroll 1
        for (int column = first; column < job.width; column += STRIDE) {
            if (column != first)
                load(weights, job.norm + column);
#pragma unroll
            for (int row = 0; row < ROWS && row < rows; row++) {
                if (column != first)
                    load(values[row], job.residual + row * job.width + column);
                float4 sum = at<float4>(squares_of_warps[row]) + at<float4>(squares_of_warps[row] + 4);
                float scale = inverse_rms((sum.x + sum.y) + (sum.z + sum.w), job.width, job.epsilon);
                uint2 low = pack_four(values[row][0] * scale * weights[0]),
                      high = pack_four(values[row][1] * scale * weights[1]);
                uint4 normed =
                    at<uint4>(staged + row * row_bytes + column * sizeof(Half)) = {low.x, low.y, high.x, high.y};
                if (blockIdx.x == 0)
                    at<uint4>(job.normed + row * job.width + column) = normed;
            }
        }
    }
};
