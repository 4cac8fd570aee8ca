// Causal attention for prompts on Hopper, bound by arithmetic. A block takes 128 (token, head) pairs of one KV head's
// group, 64 in each of two groups of warps. While one group runs its softmax, the tensor cores work for the other. KV
// is unpacked beforehand, once, into tiles of 64 positions just as shared memory holds them, so a stage is one copy.
#include "engine/cuda/attention_prefill.cuh"
#include "engine/cuda/ring.cuh"

constexpr int PAIRS = ATTENTION_TILE_PAIRS, STAGES = 5;
constexpr int PANELS = HEAD_SIZE / 64, PANEL_BYTES = 64 * SharedTile<64>::ROW_BYTES, TILE_BYTES = PANELS * PANEL_BYTES;
constexpr int QUERY_TILES = PAIRS / 64, POSITIONS = ATTENTION_SPAN;
constexpr int SHARED_BYTES = (QUERY_TILES + STAGES) * TILE_BYTES + 2 * sizeof(SharedBarrier) + RING_BYTES;

// A tile is 64 rows of a head, as four panels of 64 columns.
static __device__ uint8_t *chunk_of(uint8_t *tile, int row, int chunk) {
    return SharedTile<64>{tile + chunk / 8 * PANEL_BYTES}.chunk(row, chunk % 8);
}

// The tile of a head's keys, which that of its values follows.
static __device__ uint8_t *unpacked_tile(const AttentionJob &job, int table, int position, int head) {
    size_t span = ((table - job.first_entry) * BLOCK_TOKENS + position) / POSITIONS;
    return job.unpacked + (span * job.kv_heads + head) * 2 * TILE_BYTES;
}

#ifdef HOPPER_KERNELS

// The queries' tiles come first, then the stages.
static __device__ uint8_t *shared_tile(int index) {
    return dynamic_shared() + index * TILE_BYTES;
}

// By one thread. Keys and values take turns.
static __device__ void fetch_all(const AttentionJob &job, const PairTile &pairs, Ring &ring) {
    for (int first = pairs.work.begin; first < pairs.work.end; first += POSITIONS) {
        const uint8_t *tiles = unpacked_tile(job, pairs.work.table, first, pairs.kv_head);
        for (int which = 0; which < 2; which++, ring.advance()) {
            ring.await_empty();
            ring.full[ring.stage].arrive_expecting(TILE_BYTES);
            ring.full[ring.stage].copy_in(shared_tile(QUERY_TILES + ring.stage), tiles + which * TILE_BYTES,
                                          TILE_BYTES);
        }
    }
}

static __device__ __forceinline__ void start_scores(float (&scores)[POSITIONS / 8][4], uint32_t queries, int stage) {
    keep(queries);
    uint32_t keys = describe_operand(shared_tile(QUERY_TILES + stage));
#pragma unroll
    for (int step = 0; step < HEAD_SIZE / 16; step++) {
        int offset = step / 4 * PANEL_BYTES / 16 + step % 4 * 2;
        group_product(scores, queries + offset, keys + offset, step > 0);
    }
    commit_products();
}

static __device__ __forceinline__ void start_outputs(PairOutputs &outputs, uint32_t (&weights)[POSITIONS / 16][4],
                                                     int stage) {
    uint32_t values = describe_operand(shared_tile(QUERY_TILES + stage), PANEL_BYTES);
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
        copy_async(chunk_of(shared_tile(group), i / WARP, i % WARP), pairs.query(group * 64 + i / WARP) + i % WARP * 8);
    commit_copies();
    PairOutputs outputs = {};
    float scores[POSITIONS / 8][4] = {}, largest[2] = {NO_SCORE, NO_SCORE}, sums[2] = {};
    uint32_t weights[POSITIONS / 16][4];
    const int ends[2] = {pairs.end_of(own_pair), pairs.end_of(own_pair + 8)};
    uint32_t queries = describe_operand(shared_tile(group));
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
    Ring ring(dynamic_shared() + SHARED_BYTES - RING_BYTES, STAGES, 1);
    await_earlier_kernels();
    if (uniform_warp_index() >= USER_WARPS) {
        shrink_registers<40>();
        if (threadIdx.x % GROUP == 0)
            fetch_all(job, pairs, ring);
    } else {
        grow_registers<232>();
        attend(pairs, ring, turns);
    }
#endif
}

constexpr int UNPACK_THREADS = 256, UNPACK_TOKENS = 16;

// Bound by memory. Past a sequence's end come zeros: what the block has there could be a NaN.
template <KvType TYPE>
static __global__ void __launch_bounds__(UNPACK_THREADS) attention_unpack(KERNEL_JOB(AttentionJob) job) {
    constexpr int PIECES = HEAD_SIZE / 16;
    static_assert(UNPACK_THREADS == UNPACK_TOKENS * PIECES);
    release_next_kernel();
    int position = (int)blockIdx.x * UNPACK_TOKENS + (int)threadIdx.x / PIECES, index = (int)threadIdx.x % PIECES;
    bool exists = position % BLOCK_TOKENS < job.filled[position / BLOCK_TOKENS];
    const uint8_t *from = kv_row(job, job.first_entry, position, 0);
    await_earlier_kernels();
    for (int head = 0; head < job.kv_heads; head++, from += KeyPiece<TYPE>::ROW_BYTES) {
        KeyPiece<TYPE> keys = {};
        ValuePiece<TYPE> values = {};
        if (exists) {
            keys.load(from, index);
            values.load(from + values_offset<TYPE>(job, head), index);
        }
#pragma unroll
        for (int i = 0; i < 2; i++) {
            uint8_t *to =
                chunk_of(unpacked_tile(job, job.first_entry, position, head), position % POSITIONS, 2 * index + i);
            at<uint4>(to) = keys.eight(i), at<uint4>(to + TILE_BYTES) = values.eight(i);
        }
    }
}

void launch_attention_hopper(const Queue *queue, const AttentionJob *job, int blocks, int work_count) {
    with_kv_type(job->kv_type, [&](auto type) {
        launch<attention_unpack<type()>>(queue, blocks * BLOCK_TOKENS / UNPACK_TOKENS, UNPACK_THREADS, 0, *job);
    });
    launch<attention_hopper>(queue, dim3(job->kv_heads, work_count), RING_THREADS, SHARED_BYTES, *job);
}
