// Chooses each row's experts, a warp for each row, and groups the slots into tiles of one expert. The order within a
// tile varies from run to run, but no result depends on it. Bound by latency.
#include "engine/cuda/route.cuh"

constexpr int THREADS = MAX_EXPERTS, WARPS = THREADS / WARP;

struct RouteJob {
    Routing routing;
    int rows;
};

// By one block, a thread for each expert.
static __device__ void make_tiles(const Routing &routing, int rows, int count) {
    __shared__ int tiles_of_warp[WARPS];
    int expert = (int)threadIdx.x, tiles = divide_up(count, routing.tile_tokens), end = tiles, total = 0;
    for (int distance = 1; distance < WARP; distance *= 2) {
        int before = __shfl_up_sync(ALL_LANES, end, distance);
        end += lane_index() >= distance ? before : 0;
    }
    if (lane_index() == WARP - 1)
        tiles_of_warp[warp_index()] = end;
    __syncthreads();
    for (int warp = 0; warp < WARPS; warp++) {
        end += warp < warp_index() ? tiles_of_warp[warp] : 0;
        total += tiles_of_warp[warp];
    }
    for (int tile = 0; tile < tiles; tile++) {
        int first = tile * routing.tile_tokens;
        routing.tiles[end - tiles + tile] = {expert, expert * rows + first, min(count - first, routing.tile_tokens)};
    }
    for (int tile = total + expert; tile < routing.tile_count; tile += THREADS)
        routing.tiles[tile] = {};
}

static __global__ void __launch_bounds__(THREADS) route(KERNEL_JOB(RouteJob) job) {
    __shared__ int own_counts[MAX_EXPERTS];
    const Routing &routing = job.routing;
    release_next_kernel();
    own_counts[threadIdx.x] = 0;
    __syncthreads();
    await_earlier_kernels();
    bool alone = gridDim.x == 1;
    int row = (int)blockIdx.x * WARPS + warp_index(), lane = lane_index(), used = routing.experts_used;
    if (row < job.rows) {
        ExpertChoice choice = choose_experts(routing, row, used);
        if (lane <= used)
            routing.weights[row * (used + 1) + lane] = choice.weight;
        if (lane < used) {
            int rank = atomicAdd((alone ? own_counts : routing.counts) + choice.expert, 1);
            routing.members[choice.expert * job.rows + rank] = row * used + lane;
        }
    }
    __syncthreads();
    if (alone)
        return make_tiles(routing, job.rows, own_counts[threadIdx.x]);
    // The counts are only ever touched by atomics, and this block's have returned, so the last block sees them all.
    bool last = threadIdx.x == 0 &&
                atomicInc(reinterpret_cast<unsigned *>(routing.counts + MAX_EXPERTS), gridDim.x - 1) == gridDim.x - 1;
    if (__syncthreads_or(last))
        make_tiles(routing, job.rows, atomicExch(routing.counts + threadIdx.x, 0));
}

void launch_route(const Queue *queue, const Routing *routing, int rows) {
    launch<route>(queue, divide_up(rows, WARPS), THREADS, 0, RouteJob{*routing, rows});
}
