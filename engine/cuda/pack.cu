// Load-time kernels: seeded tensors, tensors from the file's layout into units, and the reach of an FFN's rows.
#include "engine/cuda/formats.cuh"
#include "engine/model/seeded.h"

constexpr int THREADS = 128;

static __device__ size_t thread_in_grid() {
    return (size_t)blockIdx.x * THREADS + threadIdx.x;
}

static dim3 grid_for(size_t threads) {
    return {(unsigned)((threads + THREADS - 1) / THREADS)};
}

static __device__ const uint8_t *tensor_row(const Tensor &tensor, size_t row) {
    return tensor.data + row * quant_bytes(tensor.type, tensor.columns);
}

// Rows past the matrix's end are zeros.
static __device__ void read_row(const PackJob &job, int expert, int row, int column, RowPair &pair, int which) {
    const Tensor *source = job.sources + (job.alternate ? row % 2 : 0), *end = job.sources + job.source_count;
    row = job.alternate ? row / 2 : row;
    for (; source < end && row >= source->rows; source++)
        row -= source->rows;
#pragma unroll
    for (int half = 0; half < 2; half++) {
        pair.groups[which][half] = {};
#pragma unroll
        for (int i = 0; i < QUANT_GROUP; i++)
            pair.weights[which][half * QUANT_GROUP + i] = 0;
        if (source == end)
            continue;
        const uint8_t *bytes = tensor_row(*source, (size_t)expert * source->rows + row);
        quant_decode(source->type, bytes, column / QUANT_GROUP + half, pair.weights[which] + half * QUANT_GROUP);
        if (!quant_is_float(source->type))
            quant_unpack(source->type, bytes, column / QUANT_GROUP + half, &pair.groups[which][half]);
    }
}

// A thread packs two rows of a unit, for the four lanes that hold them.
template <class U>
static __global__ void __launch_bounds__(THREADS) pack(KERNEL_JOB(PackJob) job) {
    await_earlier_kernels();
    int across = job.matrix.columns / UNIT_COLUMNS, down = divide_up(job.matrix.rows, UNIT_ROWS);
    size_t index = thread_in_grid() / 8;
    int g = (int)threadIdx.x % 8, expert = (int)(index / across / down);
    if (expert >= job.experts)
        return;
    RowPair rows;
#pragma unroll
    for (int which = 0; which < 2; which++) {
        read_row(job, expert, (int)(index / across % down) * UNIT_ROWS + 2 * g + which,
                 (int)(index % across) * UNIT_COLUMNS, rows, which);
#pragma unroll
        for (float weight : rows.weights[which])
            if (!(fabsf(weight) <= U::LARGEST))
                *job.out_of_range = 1;
    }
#pragma unroll
    for (int t = 0; t < 4; t++) {
        U unit = {};
#pragma unroll
        for (int i = 0; i < 32; i++)
            unit.pack(rows, t, i / 8, i / 2 % 4, i % 2);
        unit.store(UnitRow::find(job.matrix, expert, (int)(index / across % down), (int)(index % across)).first,
                   4 * g + t);
    }
}

int format_unit_bytes(Format format) {
    int bytes = 0;
    with_format(format, [&](auto tag) { bytes = decltype(tag)::Type::BYTES; });
    return bytes;
}

void launch_pack(const Queue *queue, const PackJob *job) {
    with_format(job->matrix.format, [&](auto tag) {
        using U = typename decltype(tag)::Type;
        launch<pack<U>>(queue, grid_for(job->matrix.expert_bytes * job->experts / U::BYTES * 8), THREADS, 0, *job);
    });
}

struct SeedJob {
    Tensor tensor;
    uint8_t *data;
    size_t blocks;
};

static __global__ void seed(KERNEL_JOB(SeedJob) job) {
    await_earlier_kernels();
    size_t block = thread_in_grid();
    if (block < job.blocks)
        seeded_block(job.tensor.type, job.tensor.seed, job.tensor.deviation, block,
                     job.data + block * quant_block(job.tensor.type).bytes);
}

void launch_seed(const Queue *queue, const Tensor *tensor, uint8_t *data, size_t blocks) {
    launch<seed>(queue, grid_for(blocks), THREADS, 0, SeedJob{*tensor, data, blocks});
}

int kernels_architecture() {
    cudaFuncAttributes attributes = {};
    cudaFuncGetAttributes(&attributes, reinterpret_cast<const void *>(seed));
    return cudaGetLastError() == cudaSuccess ? attributes.ptxVersion : 0;
}

void trace_print_all() {
    for (auto print : trace_printers)
        print();
}

struct ReachJob {
    Tensor tensor;
    const float *norm;
    float *reach;
};

// A warp for each row. A normed vector has length sqrt(columns) before its weights, which bounds the dot product.
static __global__ void reach(KERNEL_JOB(ReachJob) job) {
    await_earlier_kernels();
    size_t row = thread_in_grid() / WARP;
    float squares = 0;
    for (int group = lane_index(); group < job.tensor.columns / QUANT_GROUP; group += WARP) {
        float weights[QUANT_GROUP];
        quant_decode(job.tensor.type, tensor_row(job.tensor, row), group, weights);
#pragma unroll
        for (int i = 0; i < QUANT_GROUP; i += 4) {
            float4 weighted = float4{weights[i], weights[i + 1], weights[i + 2], weights[i + 3]} *
                              at<float4>(job.norm + group * QUANT_GROUP + i);
            squares += dot(weighted, weighted);
        }
    }
    float bound = sqrtf(lanes_sum(squares) * (float)job.tensor.columns);
    if (lane_index() == 0)
        atomicMax(reinterpret_cast<uint32_t *>(job.reach + row / job.tensor.rows * 2), __float_as_uint(bound));
}

void launch_reach(const Queue *queue, const Tensor *tensor, const float *norm, float *reach_of_experts) {
    launch<reach>(queue, grid_for((size_t)tensor->rows * tensor->experts * WARP), THREADS, 0,
                  ReachJob{*tensor, norm, reach_of_experts});
}
