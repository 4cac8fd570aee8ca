// Where rows enter the trunk and the MTP block: embeddings, rotations, and the h that joins the two. A block for each
// row, a thread for each 32 columns. Bound by latency.
#include "engine/cuda/device.cuh"

constexpr int THREADS = MAX_WIDTH / (int)QUANT_GROUP, FOURS = QUANT_GROUP / 4;

// A thread's columns of a vector; zeros past its end.
struct Columns {
    int width;
    float4 values[FOURS] = {};

    __device__ static int first() { return (int)threadIdx.x * QUANT_GROUP; }

    template <class Visit>
    __device__ void for_each(Visit visit) {
#pragma unroll
        for (int i = 0; i < FOURS && first() < width; i++)
            visit(values[i], first() + 4 * i);
    }

    __device__ void load(const float *vector) {
        for_each([=](float4 &four, int column) { four = at<float4>(vector + column); });
    }

    __device__ void store(float *vector) {
        for_each([=](float4 &four, int column) { at<float4>(vector + column) = four; });
    }

    __device__ void store(Half *vector) {
        for_each([=](float4 &four, int column) { at<uint2>(vector + column) = pack_four(four); });
    }

    __device__ void norm(const float *weights, float epsilon) {
        float squares = 0;
        for_each([&](float4 &four, int) { squares += dot(four, four); });
        float scale = inverse_rms(block_sum(squares), width, epsilon);
        for_each([=](float4 &four, int column) { four = four * scale * at<float4>(weights + column); });
    }
};

// Also writes the row's rotations.
static __device__ Columns await_embedding(const EmbedJob &job, const Row &row, const char *name) {
    int frequency = (int)(blockDim.x - 1 - threadIdx.x);
    float2 rotation = {};
    if (frequency < ROTARY_SIZE / 2)
        sincosf((float)row.position * job.frequencies[frequency], &rotation.y, &rotation.x);
    await_earlier_kernels(name);
    if (frequency < ROTARY_SIZE / 2)
        at<float2>(job.rotations + blockIdx.x * ROTARY_SIZE + 2 * frequency) = rotation;
    Columns embedding = {job.table.columns};
    if (Columns::first() < embedding.width)
        quant_decode(job.table.type,
                     job.table.data + job.tokens[row.token] * quant_bytes(job.table.type, embedding.width), threadIdx.x,
                     &embedding.values[0].x);
    return embedding;
}

static int threads_for(int width) {
    return divide_up(width / QUANT_GROUP, WARP) * WARP;
}

static __global__ void __launch_bounds__(THREADS) embed(KERNEL_JOB(EmbedJob) job) {
    release_next_kernel();
    await_embedding(job, job.rows[blockIdx.x], "embed").store(job.residual + (size_t)blockIdx.x * job.table.columns);
}

void launch_embed(const Queue *queue, const EmbedJob *job, int rows) {
    launch<embed>(queue, rows, threads_for(job->table.columns), 0, *job);
}

static __global__ void __launch_bounds__(THREADS) join(KERNEL_JOB(JoinJob) job) {
    release_next_kernel();
    Row row = job.embed.rows[blockIdx.x];
    Columns embedding = await_embedding(job.embed, row, "join"), hidden = {embedding.width};
    size_t width = embedding.width;
    if (row.state < 0) {
        hidden.load(job.embed.residual + (blockIdx.x - job.lag) * width);
        hidden.norm(job.hidden.output_norm, job.hidden.epsilon);
    } else if (row.position) {
        hidden.load(job.hidden.saved + row.state * job.hidden.state_floats);
    }
    embedding.norm(job.embedding_norm, job.hidden.epsilon);
    hidden.norm(job.hidden_norm, job.hidden.epsilon);
    embedding.store(job.joined + 2 * blockIdx.x * width);
    hidden.store(job.joined + (2 * blockIdx.x + 1) * width);
}

void launch_join(const Queue *queue, const JoinJob *job, int rows) {
    launch<join>(queue, rows, threads_for(job->embed.table.columns), 0, *job);
}

static __global__ void __launch_bounds__(THREADS) save_hidden(KERNEL_JOB(SaveJob) job) {
    release_next_kernel();
    Tip tip = job.tips[blockIdx.x];
    await_earlier_kernels();
    Columns hidden = {job.width};
    hidden.load(job.residual + (size_t)(tip.row + accepted_drafts(&tip, &job.step)) * job.width);
    hidden.norm(job.hidden.output_norm, job.hidden.epsilon);
    hidden.store(job.hidden.saved + tip.state * job.hidden.state_floats);
    if (tip.capture >= 0)
        hidden.store(job.hidden.saved + tip.capture * job.hidden.state_floats);
}

void launch_save_hidden(const Queue *queue, const SaveJob *job, int tips) {
    launch<save_hidden>(queue, tips, threads_for(job->width), 0, *job);
}
