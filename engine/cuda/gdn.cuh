// What the recurrent and the chunked delta rule share. A warp holds one head's 128 channels, four in each lane.
#pragma once

#include "engine/cuda/device.cuh"

constexpr int HISTORY = CONV_WIDTH - 1;
constexpr float QUERY_SCALE = 0.08838834764831845f; // 1 / sqrt(GDN_HEAD_SIZE)

__host__ __device__ inline int conv_heads(const GdnJob &job) {
    return 2 * job.key_heads + job.value_heads;
}

__host__ __device__ inline int conv_channels(const GdnJob &job) {
    return conv_heads(job) * GDN_HEAD_SIZE;
}

__device__ inline float *history_of(const GdnJob &job, int state, int age, int channel) {
    return job.histories + state * job.state_floats + age * conv_channels(job) + channel;
}

__device__ inline float *matrix_of(const GdnJob &job, int state, int head) {
    return job.matrices + state * job.state_floats + head * GDN_HEAD_SIZE * GDN_HEAD_SIZE;
}

// The causal convolution of four channels, with the inputs that it still needs.
struct Convolution {
    float4 taps[4]; // of each channel
    float4 past[HISTORY];

    __device__ void load_taps(const GdnJob &job, int channel) {
#pragma unroll
        for (int i = 0; i < 4; i++)
            taps[i] = at<float4>(job.conv + (channel + i) * CONV_WIDTH);
    }

    __device__ void load_past(const GdnJob &job, int state, int channel, bool exists) {
#pragma unroll
        for (int age = 0; age < HISTORY; age++)
            past[age] = exists ? at<float4>(history_of(job, state, age, channel)) : splat(0);
    }

    __device__ void store_past(const GdnJob &job, int state, int channel) const {
#pragma unroll
        for (int age = 0; age < HISTORY; age++)
            at<float4>(history_of(job, state, age, channel)) = past[age];
    }

    __device__ void remember(float4 input) {
        past[0] = past[1], past[1] = past[2], past[2] = input;
    }

    // Queries and keys come out with length 1.
    __device__ float4 advance(float4 input, bool normalise) {
        float4 output = silu(float4{dot(taps[0], {past[0].x, past[1].x, past[2].x, input.x}),
                                    dot(taps[1], {past[0].y, past[1].y, past[2].y, input.y}),
                                    dot(taps[2], {past[0].z, past[1].z, past[2].z, input.z}),
                                    dot(taps[3], {past[0].w, past[1].w, past[2].w, input.w})});
        remember(input);
        return normalise ? output * rsqrtf(lanes_sum(dot(output, output)) + 1e-6f) : output;
    }
};

struct Gates {
    float log_decay, beta;

    __device__ static Gates of(const GdnJob &job, size_t row, int head, float a, float dt_bias) {
        int column = conv_channels(job) + job.value_heads * GDN_HEAD_SIZE + head;
        float step = load_projected<1>(job.projection, row, column).x + dt_bias;
        float beta = load_projected<1>(job.projection, row, column + job.value_heads).x;
        return {a * (step > 20 ? step : log1pf(expf(step))), sigmoid(beta)};
    }
};

__device__ inline float4 output_gate(const GdnJob &job, size_t row, int head) {
    return load_projected(job.projection, row, conv_channels(job) + head * GDN_HEAD_SIZE + lane_index() * 4);
}

__device__ inline void write_mixed(const GdnJob &job, size_t row, int head, float4 output, float4 norm, float4 gate) {
    float scale = inverse_rms(lanes_sum(dot(output, output)), GDN_HEAD_SIZE, job.epsilon);
    at<uint2>(job.mixed + (row * job.value_heads + head) * GDN_HEAD_SIZE + lane_index() * 4) =
        pack_four(output * scale * norm * silu(gate));
}

__device__ inline const Half *convolved(const GdnJob &job, const Chunk &chunk, int conv_head) {
    return job.convolved + (size_t)chunk.row * conv_channels(job) + conv_head * GDN_HEAD_SIZE;
}

// The work on a run of the step's chunks.
struct ChunkRun : GdnJob {
    int first, end;
    bool beside; // a scan runs beside work on other chunks, which starts once the scan has waited for both
};

void launch_gdn_scan(const Queue *queue, const ChunkRun &job, int prompts);
