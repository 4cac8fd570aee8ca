// Causal attention for prompts on Hopper, bound by arithmetic. A block takes 128 (token, head) pairs of one KV head's
// group, 64 in each of two groups of warps. A third group reads keys and values, 64 positions to a stage, and leaves
// them in shared memory as halves. While one group runs its softmax, the tensor cores work for the other.
#include "engine/cuda/attention_prefill.cuh"
#include "engine/cuda/ring.cuh"

constexpr int PAIRS = ATTENTION_TILE_PAIRS, POSITIONS = ATTENTION_SPAN, STAGES = 4;
constexpr int PANELS = HEAD_SIZE / 64, PANEL_BYTES = 64 * SharedTile<64>::ROW_BYTES, TILE_BYTES = PANELS * PANEL_BYTES;
constexpr int QUERY_TILES = PAIRS / 64, WARP_ROWS = POSITIONS / (GROUP / WARP); // that a fetching warp handles
constexpr int RAW_BYTES = POSITIONS * KvPiece<KV_Q8>::ROW_BYTES;
constexpr int SHARED_BYTES = (QUERY_TILES + STAGES) * TILE_BYTES + 2 * RAW_BYTES + RING_BYTES;

#ifdef HOPPER_KERNELS

// A tile is 64 rows of a head, as four panels of 64 columns. The queries' tiles come first, then the stages.
static __device__ uint8_t *tile_chunk(int tile, int row, int chunk) {
    return SharedTile<64>{dynamic_shared() + tile * TILE_BYTES + chunk / 8 * PANEL_BYTES}.chunk(row, chunk % 8);
}

// A warp's rows of keys or values for one stage. Positions past the end repeat the last.
template <KvType TYPE>
struct WarpRows {
    static constexpr int ROW_BYTES = KvPiece<TYPE>::ROW_BYTES;
    const uint8_t *first_row;
    int last, stride;

    __device__ static int row(int index) { return warp_index() % 4 * WARP_ROWS + index; }
    __device__ const uint8_t *from(int index) const { return first_row + min(row(index), last) * stride; }

    __device__ void copy_to_stage(int stage) const {
#pragma unroll
        for (int i = 0; i < WARP_ROWS; i++)
            copy_async(tile_chunk(QUERY_TILES + stage, row(i), lane_index()), from(i) + lane_index() * 16);
    }

    // Codes wait in one of two raw buffers, keys in the first.
    __device__ static uint8_t *raw(int which, int index) {
        return dynamic_shared() + (QUERY_TILES + STAGES) * TILE_BYTES + which * RAW_BYTES + row(index) * ROW_BYTES;
    }

    __device__ void copy_to_raw(int which) const {
        int lane = lane_index();
#pragma unroll
        for (int i = 0; i < WARP_ROWS; i += 2)
            copy_async(raw(which, i + lane / 16) + lane % 16 * 16, from(i + lane / 16) + lane % 16 * 16);
        if (lane < WARP_ROWS)
            copy_async(raw(which, lane) + HEAD_SIZE, from(lane) + HEAD_SIZE);
        commit_copies();
    }

    // Adjacent lanes take adjacent rows, which spreads both the loads and the stores over the banks.
    __device__ static void unpack(int which, int stage) {
        constexpr int EACH = HEAD_SIZE / 16 / 2;
        int index = lane_index() % WARP_ROWS, first = lane_index() / WARP_ROWS * EACH;
        KvPiece<TYPE> pieces[EACH];
#pragma unroll
        for (int i = 0; i < EACH; i++)
            pieces[i].load(raw(which, index) + first * 16, i, HEAD_SIZE - first * 15);
#pragma unroll
        for (int i = 0; i < 2 * EACH; i++)
            at<uint4>(tile_chunk(QUERY_TILES + stage, row(index), i) + first / 4 * PANEL_BYTES) =
                pieces[i / 2].eight(i % 2);
    }
};

// Keys and values take turns. The users fence what is stored here: this group's fence would wait for its copies.
template <KvType TYPE>
static __device__ __forceinline__ void fetch_all(const AttentionJob &job, const PairTile &pairs, Ring &ring) {
    const AttentionWork &work = pairs.work;
    auto keys_at = [&](int first) {
        first = min(first, work.end - 1);
        return WarpRows<TYPE>{kv_row(job, work.table, first, pairs.kv_head), work.end - 1 - first,
                              (int)job.token_bytes};
    };
    int values_offset = job.kv_heads * KvPiece<TYPE>::ROW_BYTES;
    // Codes are copied one tile ahead of their unpacking.
    int ahead = TYPE == KV_Q8 ? POSITIONS : 0;
    WarpRows<TYPE> next = keys_at(work.begin);
    for (int first = work.begin - ahead; first < work.end; first += POSITIONS) {
        WarpRows<TYPE> rows = next;
        next = keys_at(first + ahead + POSITIONS);
#pragma unroll 1
        for (int which = 0; which < 2; which++, rows.first_row += values_offset) {
            if constexpr (TYPE == KV_F16) {
                ring.await_empty();
                rows.copy_to_stage(ring.stage);
                ring.full[ring.stage].arrive_after_copies();
                ring.advance();
            } else {
                if (first >= work.begin) {
                    await_copies<1>();
                    ring.await_empty();
                    __syncwarp();
                    rows.unpack(which, ring.stage);
                    ring.full[ring.stage].arrive();
                    ring.advance();
                    __syncwarp();
                }
                rows.copy_to_raw(which);
            }
        }
    }
    commit_copies();
    await_copies<0>();
}

static __device__ __forceinline__ void attend(const PairTile &pairs, Ring &ring) {
    int group = (int)threadIdx.x / GROUP, own_pair = warp_index() * 16 + lane_index() / 4;
    for (int i = (int)threadIdx.x % GROUP; i < 64 * HEAD_SIZE / 8; i += GROUP)
        copy_async(tile_chunk(group, i / WARP, i % WARP), pairs.query(group * 64 + i / WARP) + i % WARP * 8);
    commit_copies();
    PairOutputs outputs = {};
    float scores[POSITIONS / 8][4] = {}, largest[2] = {NO_SCORE, NO_SCORE}, sums[2] = {};
    uint32_t weights[POSITIONS / 16][4];
    const int ends[2] = {pairs.end_of(own_pair), pairs.end_of(own_pair + 8)};
    uint64_t queries = describe_operand(tile_chunk(group, 0, 0));
    await_copies<0>();
    fence_async();
    sync_threads(1 + group, GROUP);

    for (int first = pairs.work.begin; first < pairs.work.end; first += POSITIONS) {
        ring.await_full();
        fence_async();
        uint64_t keys = describe_operand(tile_chunk(QUERY_TILES + ring.stage, 0, 0));
        begin_products();
#pragma unroll
        for (int step = 0; step < HEAD_SIZE / 16; step++) {
            int offset = step / 4 * PANEL_BYTES / 16 + step % 4 * 2;
            group_product(scores, queries + offset, keys + offset, step > 0);
        }
        commit_products();
        await_products<0>();
        pin(scores);
        ring.release(ring.stage);
        ring.advance();

        update_softmax(scores, outputs, largest, sums, ends, first);
#pragma unroll
        for (int step = 0; step < POSITIONS / 16; step++)
            results_to_a(weights[step], scores[2 * step], scores[2 * step + 1]);
        ring.await_full();
        fence_async();
        uint64_t values = describe_operand(tile_chunk(QUERY_TILES + ring.stage, 0, 0), PANEL_BYTES);
        pin(weights), pin(outputs);
        begin_products();
#pragma unroll
        for (int step = 0; step < POSITIONS / 16; step++)
            group_product_transposed(outputs, weights[step], values + step * SharedTile<64>::ROW_BYTES);
        commit_products();
        await_products<0>();
        pin(outputs);
        ring.release(ring.stage);
        ring.advance();
    }
    pairs.write(own_pair, outputs, largest, sums);
}

#endif

template <KvType TYPE>
static __global__ void __launch_bounds__(RING_THREADS, 1) attention_hopper(KERNEL_JOB(AttentionJob) job) {
#ifdef HOPPER_KERNELS
    release_next_kernel();
    PairTile pairs(job, job.work[blockIdx.y], (int)blockIdx.x);
    Ring ring(dynamic_shared() + SHARED_BYTES - RING_BYTES, STAGES, GROUP);
    await_earlier_kernels();
    if (warp_index() >= USER_WARPS) {
        shrink_registers<88>();
        fetch_all<TYPE>(job, pairs, ring);
    } else {
        grow_registers<208>();
        attend(pairs, ring);
    }
#endif
}

void launch_attention_hopper(const Queue *queue, const AttentionJob *job, int work_count) {
    dim3 grid(job->kv_heads, work_count);
    if (job->kv_type == KV_F16)
        launch<attention_hopper<KV_F16>>(queue, grid, RING_THREADS, SHARED_BYTES, *job);
    else
        launch<attention_hopper<KV_Q8>>(queue, grid, RING_THREADS, SHARED_BYTES, *job);
}
