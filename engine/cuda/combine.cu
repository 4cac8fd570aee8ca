// The end of a mixture of experts for a few tokens. A block owns 16 columns of one token's residual, with two warps
// for each of its experts and for the shared expert. The routing is two kernels old, so the weights are on their way
// while the hidden vectors are still being made.
#include "engine/cuda/route.cuh"
#include "engine/cuda/weight_stream.cuh"

constexpr int SHARES = 2, MAX_WARPS = 22;

struct CombineShape {
    int warps, staged_bytes; // of each warp

    __host__ __device__ CombineShape(int experts_used, int expert_width, int shared_width)
        : warps(SHARES * (experts_used + 1)),
          staged_bytes(max(expert_width, shared_width) / SHARES * (int)sizeof(Half)) {}
    int shared_bytes() const { return warps * (WEIGHT_RING_BYTES + staged_bytes); }
};

static __host__ __device__ CombineShape shape_of(const CombineJob &job) {
    return {job.routing.experts_used, job.experts.matrix.columns, job.shared.matrix.columns};
}

// This warp's half of one down product.
template <class U>
static __device__ __forceinline__ float2 down(const Product &product, ExpertChoice choice, int input_row, int share,
                                              uint8_t *ring, uint8_t *staged) {
    int columns = product.matrix.columns / SHARES, units = columns / UNIT_COLUMNS, lane = lane_index();
    WeightStream<U> stream(ring, UnitRow::find(product.matrix, choice.expert, (int)blockIdx.x, share * units), 1, units,
                           false);
    float weight =
        __fdividef(choice.weight * format_gain(product.matrix.format), hidden_scale(product.reach + 2 * choice.expert));
    const Half *input = product.input + (input_row * SHARES + share) * columns;
    keep(weight), keep(input), keep(columns);
    await_earlier_kernels("combine");
#pragma unroll 1
    for (int column = lane * 8; column < columns; column += WARP * 8)
        copy_async(staged + column * sizeof(Half), input + column);
    commit_copies();
    await_copies<0>();
    stream.multiply(staged + lane / 8 * 16, 1, units);
    return {stream.sums.total().x * weight, stream.sums.total().z * weight};
}

static __device__ __forceinline__ void combine_row(const CombineJob &job, int row, const ExpertChoice *choices,
                                                   int warp) {
    __shared__ __align__(8) float outputs[MAX_WARPS][UNIT_ROWS];
    CombineShape shape = shape_of(job);
    int lane = lane_index(), used = job.routing.experts_used, index = warp / SHARES;
    const Product &product = index < used ? job.experts : job.shared;
    uint8_t *ring = dynamic_shared() + warp * (WEIGHT_RING_BYTES + shape.staged_bytes);
    float2 output;
    with_format(product.matrix.format, [&](auto tag) {
        output = down<typename decltype(tag)::Type>(product, choices[index], index < used ? row * used + index : row,
                                                    warp % SHARES, ring, ring + WEIGHT_RING_BYTES);
    });
    if (lane % 4 == 0)
        at<float2>(&outputs[warp][lane / 2]) = output;
    __syncthreads();
    if (warp != 0)
        return;
    float sum = 0;
#pragma unroll
    for (int first = 0; first < MAX_WARPS; first += SHARES)
        sum += first < shape.warps ? outputs[first + lane / UNIT_ROWS][lane % UNIT_ROWS] : 0;
    sum = lanes_sum<UNIT_ROWS>(sum);
    if (lane < UNIT_ROWS) // no other thread adds there
        atomicAdd(job.residual + row * job.shared.matrix.rows + blockIdx.x * UNIT_ROWS + lane, sum);
}

struct CombineRows : CombineJob {
    int rows;
};

// Two blocks fit on a multiprocessor, so with more rows than that a block takes a second.
static __global__ void __maxnreg__(48) combine(KERNEL_JOB(CombineRows) job) {
    __shared__ ExpertChoice choices[FEW_TOKENS / 2][WARP];
    release_next_kernel();
    int warp = uniform_warp_index();
    if (int row = (int)blockIdx.y + 2 * warp; row < job.rows)
        choices[warp][lane_index()] = choose_experts(job.routing, row, job.routing.experts_used);
#pragma unroll 1
    for (int row = (int)blockIdx.y; row < job.rows; row += 2) {
        __syncthreads();
        combine_row(job, row, choices[row / 2], warp);
    }
}

bool combine_fits(const Queue *queue, const Shape *model) {
    CombineShape shape(model->experts_used, model->expert_width, model->shared_width);
    return shape.warps <= MAX_WARPS && shape.shared_bytes() + 2048 <= queue->shared_bytes;
}

void launch_combine(const Queue *queue, const CombineJob *job, int rows) {
    CombineShape shape = shape_of(*job);
    launch<combine>(queue, dim3(job->shared.matrix.rows / UNIT_ROWS, min(rows, 2)), shape.warps * WARP,
                    shape.shared_bytes(), CombineRows{*job, rows});
}
