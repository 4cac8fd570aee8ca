// Causal attention for prompts on Hopper, bound by arithmetic. A block takes 128 (token, head) pairs of one KV head's
// group, 64 in each of two groups of warps. A third group reads keys and values, 64 positions to a stage, and leaves
// them in shared memory as halves. While one group runs its softmax, the tensor cores work for the other.
#include "engine/cuda/attention_prefill.cuh"
#include "engine/cuda/ring.cuh"

constexpr int PAIRS = ATTENTION_TILE_PAIRS, POSITIONS = ATTENTION_SPAN, STAGES = 5;
constexpr int PANELS = HEAD_SIZE / 64, PANEL_BYTES = 64 * SharedTile<64>::ROW_BYTES, TILE_BYTES = PANELS * PANEL_BYTES;
constexpr int QUERY_TILES = PAIRS / 64, SHARED_BYTES = (QUERY_TILES + STAGES) * TILE_BYTES + RING_BYTES;

#ifdef HOPPER_KERNELS

// A tile is 64 rows of a head, as four panels of 64 columns. The queries' tiles come first, then the stages.
static __device__ uint8_t *tile_chunk(int tile, int row, int chunk) {
    return SharedTile<64>{dynamic_shared() + tile * TILE_BYTES + chunk / 8 * PANEL_BYTES}.chunk(row, chunk % 8);
}

// Half of a stage, on its way through the registers. Eight adjacent lanes take a panel's width of two rows, so that
// their stores spread over the banks.
template <KvType TYPE>
struct HalfStage {
    static constexpr int EACH = POSITIONS / 2 * (HEAD_SIZE / 16) / GROUP;
    static_assert(EACH == PANELS);
    KvPiece<TYPE> pieces[EACH];

    __device__ static int row(int half) { return half * POSITIONS / 2 + (int)threadIdx.x % GROUP / 4; }
    __device__ static int piece(int i) { return i * 4 + (int)threadIdx.x % 4; }

    // `rows` is that of the stage's first position. Those past `last` repeat it.
    __device__ void load(const AttentionJob &job, const uint8_t *rows, int half, int last) {
        rows += min(row(half), last) * (int)job.token_bytes;
#pragma unroll
        for (int i = 0; i < EACH; i++)
            pieces[i].load(rows, piece(i));
    }

    __device__ void store(int stage, int half) const {
#pragma unroll
        for (int i = 0; i < 2 * EACH; i++)
            at<uint4>(tile_chunk(QUERY_TILES + stage, row(half), 2 * piece(i / 2) + i % 2)) =
                pieces[i / 2].eight(i % 2);
    }
};

// Keys and values take turns. The users fence what is stored here: this group's fence would wait for its loads.
template <KvType TYPE>
static __device__ __forceinline__ void fetch_all(const AttentionJob &job, const PairTile &pairs, Ring &ring) {
    const AttentionWork &work = pairs.work;
    const uint8_t *rows = kv_row(job, work.table, work.begin, pairs.kv_head);
    HalfStage<TYPE> halves[2];
    halves[0].load(job, rows, 0, work.end - 1 - work.begin);
    halves[1].load(job, rows, 1, work.end - 1 - work.begin);
    auto pass_on = [&](const uint8_t *next_rows, int next_first) {
        ring.await_empty();
#pragma unroll
        for (int half = 0; half < 2; half++) {
            halves[half].store(ring.stage, half);
            if (half == 1)
                ring.full[ring.stage].arrive();
            halves[half].load(job, next_rows, half, work.end - 1 - next_first);
        }
        ring.advance();
    };
    for (int first = work.begin; first < work.end; first += POSITIONS) {
        int next = min(first + POSITIONS, work.end - 1);
        const uint8_t *next_rows = kv_row(job, work.table, next, pairs.kv_head);
        pass_on(rows + job.kv_heads * KvPiece<TYPE>::ROW_BYTES, first);
        pass_on(rows = next_rows, next);
    }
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
