// The end of a mixture of experts for a few tokens. A block owns 16 columns of one token's residual, with a warp for
// each of its experts and one for the shared expert. The routing is two kernels old, so the weights are on their way
// while the hidden vectors are still being made.
#include "engine/cuda/route.cuh"
#include "engine/cuda/weight_stream.cuh"

constexpr int RING_BYTES = 8 * UnitNarrow<5>::BYTES;

static size_t shared_bytes(int experts_used, int expert_width, int shared_width) {
    return (experts_used + 1) * RING_BYTES + (experts_used * expert_width + shared_width) * sizeof(Half);
}

static __global__ void __maxnreg__(64) combine(KERNEL_JOB(CombineJob) job) {
    release_next_kernel();
    int row = (int)blockIdx.y, warp = uniform_warp_index(), lane = lane_index(), used = job.routing.experts_used;
    ExpertChoice choice = choose_experts(job.routing, row, used);
    int expert = __shfl_sync(ALL_LANES, choice.expert, warp);
    const Product &product = warp < used ? job.experts : job.shared;
    int columns = product.matrix.columns;
    uint8_t *ring = dynamic_shared() + warp * RING_BYTES;
    uint8_t *staged = dynamic_shared() + (used + 1) * RING_BYTES + warp * job.experts.matrix.columns * sizeof(Half);
    WeightStream<RING_BYTES> stream(ring, product.matrix, UnitRow::find(product.matrix, expert, (int)blockIdx.x, 0), 1,
                                    columns / UNIT_COLUMNS);
    float weight = __shfl_sync(ALL_LANES, choice.weight, warp) * format_gain(product.matrix.format) /
                   hidden_scale(product.reach + 2 * expert);
    float *residual = job.residual + row * product.matrix.rows + blockIdx.x * UNIT_ROWS + lane % UNIT_ROWS;
    float sum = load_fresh(residual);
    const Half *input = product.input + (warp < used ? row * used + warp : row) * columns;
    await_earlier_kernels();

#pragma unroll 1
    for (int column = lane * 8; column < columns; column += WARP * 8)
        copy_async(staged + column * sizeof(Half), input + column);
    commit_copies();
    await_copies<0>();
    stream.multiply(product.matrix.format, staged + lane / 8 * 16, 1, columns / UNIT_COLUMNS);
    if (lane % 4 == 0)
        at<float2>(ring + lane / 4 * sizeof(float2)) = {stream.result().x * weight, stream.result().z * weight};
    __syncthreads();
    if (threadIdx.x >= UNIT_ROWS)
        return;
    for (int other = 0; other <= used; other++)
        sum += at<float>(ring + other * RING_BYTES + lane * sizeof(float));
    *residual = sum;
}

bool combine_fits(const Shape *shape) {
    return shared_bytes(shape->experts_used, shape->expert_width, shape->shared_width) <= PORTABLE_SHARED_BYTES;
}

void launch_combine(const Queue *queue, const CombineJob *job, int rows) {
    int used = job->routing.experts_used;
    launch<combine>(queue, dim3(job->shared.matrix.rows / UNIT_ROWS, rows), (used + 1) * WARP,
                    shared_bytes(used, job->experts.matrix.columns, job->shared.matrix.columns), *job);
}
