// Causal attention for prompts on Hopper, bound by arithmetic. A block takes 128 (token, head) pairs of one KV head's
// group, 64 in each of two groups of warps. A third group copies keys and values to shared memory, 64 positions to a
// stage. While one group runs its softmax, the tensor cores work for the other. Quantised KV is unpacked beforehand,
// once: the third group could not keep up with doing so for every tile of queries.
#include "engine/cuda/attention_prefill.cuh"
#include "engine/cuda/ring.cuh"

constexpr int PAIRS = ATTENTION_TILE_PAIRS, STAGES = 5;
constexpr int PANELS = HEAD_SIZE / 64, PANEL_BYTES = 64 * SharedTile<64>::ROW_BYTES, TILE_BYTES = PANELS * PANEL_BYTES;
constexpr int QUERY_TILES = PAIRS / 64, ROW_BYTES = KvPiece<CODING_F16>::ROW_BYTES;
constexpr int SHARED_BYTES = (QUERY_TILES + STAGES) * TILE_BYTES + 2 * sizeof(SharedBarrier) + RING_BYTES;

#ifdef HOPPER_KERNELS

constexpr int POSITIONS = ATTENTION_SPAN;

// A tile is 64 rows of a head, as four panels of 64 columns. The queries' tiles come first, then the stages.
static __device__ uint8_t *tile_chunk(int tile, int row, int chunk) {
    return SharedTile<64>{dynamic_shared() + tile * TILE_BYTES + chunk / 8 * PANEL_BYTES}.chunk(row, chunk % 8);
}

// Keys and values take turns, a warp for 16 rows of each. Positions past the end repeat the last.
static __device__ __forceinline__ void fetch_all(const AttentionJob &job, const PairTile &pairs, Ring &ring) {
    constexpr int EACH = POSITIONS / (GROUP / WARP);
    const AttentionWork &work = pairs.work;
    int own = warp_index() % 4 * EACH, stride = (int)job.token_bytes;
    auto rows_at = [&](int first) {
        return kv_row(job, work.table, min(first + own, work.end - 1), pairs.kv_head) + lane_index() * 16;
    };
    const uint8_t *next = rows_at(work.begin);
    for (int first = work.begin; first < work.end; first += POSITIONS) {
        const uint8_t *rows = next;
        next = rows_at(first + POSITIONS);
        int last = max(work.end - 1 - first - own, 0);
#pragma unroll 1
        for (int which = 0; which < 2; which++, rows += job.kv_heads * ROW_BYTES, ring.advance()) {
            ring.await_empty();
#pragma unroll
            for (int i = 0; i < EACH; i++)
                copy_async(tile_chunk(QUERY_TILES + ring.stage, i, lane_index()) + own * SharedTile<64>::ROW_BYTES,
                           rows + min(i, last) * stride);
            ring.full[ring.stage].arrive_after_copies();
        }
    }
}

static __device__ __forceinline__ void start_scores(float (&scores)[POSITIONS / 8][4], uint32_t queries, int stage) {
    keep(queries);
    uint32_t keys = describe_operand(tile_chunk(QUERY_TILES + stage, 0, 0));
#pragma unroll
    for (int step = 0; step < HEAD_SIZE / 16; step++) {
        int offset = step / 4 * PANEL_BYTES / 16 + step % 4 * 2;
        group_product(scores, queries + offset, keys + offset, step > 0);
    }
    commit_products();
}

static __device__ __forceinline__ void start_outputs(PairOutputs &outputs, uint32_t (&weights)[POSITIONS / 16][4],
                                                     int stage) {
    uint32_t values = describe_operand(tile_chunk(QUERY_TILES + stage, 0, 0), PANEL_BYTES);
#pragma unroll
    for (int step = 0; step < POSITIONS / 16; step++)
        group_product_transposed(outputs, weights[step], values + step * SharedTile<64>::ROW_BYTES);
    commit_products();
}

static __device__ int take_stage(Ring &ring) {
    int stage = ring.stage;
    ring.await_full();
    ring.advance();
    return stage;
}

// The groups take turns with the tensor cores: a turn is one tile's outputs and the next one's scores.
static __device__ __forceinline__ void attend(const PairTile &pairs, Ring &ring, SharedBarrier *turns) {
    int group = uniform_warp_index() / 4, own_pair = warp_index() * 16 + lane_index() / 4;
    for (int i = (int)threadIdx.x % GROUP; i < 64 * HEAD_SIZE / 8; i += GROUP)
        copy_async(tile_chunk(group, i / WARP, i % WARP), pairs.query(group * 64 + i / WARP) + i % WARP * 8);
    commit_copies();
    PairOutputs outputs = {};
    float scores[POSITIONS / 8][4] = {}, largest[2] = {NO_SCORE, NO_SCORE}, sums[2] = {};
    uint32_t weights[POSITIONS / 16][4];
    const int ends[2] = {pairs.end_of(own_pair), pairs.end_of(own_pair + 8)};
    uint32_t queries = describe_operand(tile_chunk(group, 0, 0));
    await_copies<0>();
    fence_async();
    sync_threads(1 + group, GROUP);

    int keys = take_stage(ring), turn = group ^ 1;
    begin_products();
    start_scores(scores, queries, keys);
    await_products<0>();
    ring.release(keys);
    for (int first = pairs.work.begin;; first += POSITIONS, turn ^= 1) {
        pin(scores), pin(outputs);
        update_softmax(scores, outputs, largest, sums, ends, first);
#pragma unroll
        for (int step = 0; step < POSITIONS / 16; step++)
            results_to_a(weights[step], scores[2 * step], scores[2 * step + 1]);
        pin(weights), pin(outputs);
        if (first + POSITIONS >= pairs.work.end)
            break;
        int values = take_stage(ring);
        keys = take_stage(ring);
        turns[group].await(turn);
        begin_products();
        start_outputs(outputs, weights, values);
        start_scores(scores, queries, keys);
        turns[group ^ 1].arrive();
        await_products<1>();
        ring.release(values);
        await_products<0>();
        ring.release(keys);
    }
    int values = take_stage(ring);
    begin_products();
    start_outputs(outputs, weights, values);
    await_products<0>();
    pin(outputs);
    pairs.write(own_pair, outputs, largest, sums);
}

#endif

static __global__ void __launch_bounds__(RING_THREADS, 1) attention_hopper(KERNEL_JOB(AttentionJob) job) {
#ifdef HOPPER_KERNELS
    release_next_kernel();
    PairTile pairs(job, job.work[blockIdx.y], (int)blockIdx.x);
    auto *turns = reinterpret_cast<SharedBarrier *>(dynamic_shared() + SHARED_BYTES - RING_BYTES) - 2;
    if (threadIdx.x < 2)
        turns[threadIdx.x].init(GROUP);
    Ring ring(dynamic_shared() + SHARED_BYTES - RING_BYTES, STAGES, GROUP);
    await_earlier_kernels();
    if (uniform_warp_index() >= USER_WARPS) {
        shrink_registers<72>();
        fetch_all(job, pairs, ring);
    } else {
        grow_registers<216>();
        attend(pairs, ring, turns);
    }
#endif
}

void launch_attention_hopper(const Queue *queue, const AttentionJob *job, int work_count) {
    launch<attention_hopper>(queue, dim3(job->kv_heads, work_count), RING_THREADS, SHARED_BYTES, *job);
}

constexpr int UNPACK_THREADS = 256, UNPACK_TOKENS = 16;

struct UnpackJob {
    AttentionJob from, to;
};

// Bound by memory. What lies past a sequence's end in its last block is copied too, and never read.
template <KvType TYPE>
static __global__ void __launch_bounds__(UNPACK_THREADS) attention_unpack(KERNEL_JOB(UnpackJob) job) {
    constexpr int PIECES = HEAD_SIZE / 16;
    static_assert(UNPACK_THREADS == UNPACK_TOKENS * PIECES);
    release_next_kernel();
    int position = (int)blockIdx.x * UNPACK_TOKENS + (int)threadIdx.x / PIECES, index = (int)threadIdx.x % PIECES;
    const uint8_t *from = kv_row(job.from, job.to.first_entry, position, 0);
    auto *to = reinterpret_cast<uint4 *>(kv_row(job.to, job.to.first_entry, position, 0)) + 2 * index;
    await_earlier_kernels();
    for (int head = 0; head < job.from.kv_heads; head++, from += KeyPiece<TYPE>::ROW_BYTES, to += 2 * PIECES) {
        KeyPiece<TYPE> keys;
        ValuePiece<TYPE> values;
        keys.load(from, index);
        values.load(from + values_offset<TYPE>(job.from, head), index);
#pragma unroll
        for (int i = 0; i < 2; i++)
            to[i] = keys.eight(i), to[job.from.kv_heads * 2 * PIECES + i] = values.eight(i);
    }
}

AttentionJob launch_attention_unpack(const Queue *queue, const AttentionJob *job, int first, int count, uint8_t *copy) {
    AttentionJob to = *job;
    to.kv_type = KV_F16, to.kv = copy, to.token_bytes = (size_t)2 * job->kv_heads * ROW_BYTES;
    to.tables = nullptr, to.first_entry = first;
    int grid = count * BLOCK_TOKENS / UNPACK_TOKENS;
    if (job->kv_type == KV_Q8)
        launch<attention_unpack<KV_Q8>>(queue, grid, UNPACK_THREADS, 0, UnpackJob{*job, to});
    else
        launch<attention_unpack<KV_Q8Q4>>(queue, grid, UNPACK_THREADS, 0, UnpackJob{*job, to});
    return to;
}
