// The end of a mixture of experts for a few tokens. A block owns 16 columns of one token's residual, with a warp for
// each of its experts and one for the shared expert. The routing is two kernels old, so the weights are on their way
// while the hidden vectors are still being made.
#include "engine/cuda/product.cuh"
#include "engine/cuda/route.cuh"

constexpr int MAX_WARPS = MAX_EXPERTS_USED + 1;

template <class U>
static __device__ __forceinline__ float2 down(const Product &product, int expert, int input_row, uint8_t *staged) {
    int columns = product.matrix.columns, lane = lane_index();
    WeightStream<U> stream(find_unit<U>(product.matrix, expert, (int)blockIdx.x, 0), 1, columns / UNIT_COLUMNS);
    float gain = U::GAIN / hidden_scale(product.reach + 2 * expert);
    await_earlier_kernels("combine");
    for (int column = lane * 8; column < columns; column += WARP * 8)
        copy_async(staged + column * sizeof(Half), product.input + input_row * columns + column);
    commit_copies();
    await_copies<0>();
    __syncwarp();
    stream.multiply(staged + lane / 8 * 16, 1, columns / UNIT_COLUMNS);
    return {stream.result().x * gain, stream.result().z * gain};
}

static __global__ void __maxnreg__(80) combine(KERNEL_JOB(CombineJob) job) {
    __shared__ float2 outputs[MAX_WARPS][UNIT_ROWS / 2];
    release_next_kernel();
    int row = (int)blockIdx.y, warp = warp_index(), used = job.routing.experts_used;
    ExpertChoice choice = choose_experts(job.routing, row, used);
    float weight = __shfl_sync(ALL_LANES, choice.weight, warp);
    int expert = __shfl_sync(ALL_LANES, choice.expert, warp);
    float *residual = job.residual + row * job.shared.matrix.rows + blockIdx.x * UNIT_ROWS + threadIdx.x;
    float sum = threadIdx.x < UNIT_ROWS ? load_fresh(residual) : 0;

    const Product &product = warp < used ? job.experts : job.shared;
    uint8_t *staged = dynamic_shared() + warp * job.experts.matrix.columns * sizeof(Half);
    float2 output;
    with_format(product.matrix.format, [&](auto tag) {
        output = down<typename decltype(tag)::Type>(product, expert, warp < used ? row * used + warp : row, staged);
    });
    if (lane_index() % 4 == 0)
        outputs[warp][lane_index() / 4] = {output.x * weight, output.y * weight};
    __syncthreads();
    if (threadIdx.x >= UNIT_ROWS)
        return;
    for (int other = 0; other <= used; other++)
        sum += reinterpret_cast<float *>(outputs[other])[threadIdx.x];
    *residual = sum;
}

void launch_combine(const Queue *queue, const CombineJob *job, int rows) {
    int used = job->routing.experts_used;
    launch<combine>(queue, dim3(job->shared.matrix.rows / UNIT_ROWS, rows), (used + 1) * WARP,
                    (used * job->experts.matrix.columns + job->shared.matrix.columns) * sizeof(Half), *job);
}
