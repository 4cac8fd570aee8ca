// Causal attention for prompts, on any card's tensor cores, bound by arithmetic. A block takes 128 (token, head) pairs
// of one KV head's group, 16 in each warp, so every KV tile is read and unpacked once for the whole group. Tiles of 32
// positions pass through registers into shared memory as halves: the values while the scores are computed, and the
// next keys while the values are used.
#include "engine/cuda/attention_prefill.cuh"

constexpr int PAIRS = ATTENTION_TILE_PAIRS, THREADS = PAIRS / 16 * WARP, POSITIONS = 32;
using Tile = SharedTile<HEAD_SIZE>;
constexpr int SHARED_BYTES = (PAIRS + 2 * POSITIONS) * Tile::ROW_BYTES;

template <class Piece>
struct TileLoader {
    static constexpr int PIECES = HEAD_SIZE / 16, EACH = POSITIONS * PIECES / THREADS;
    Piece pieces[EACH];

    // `rows` is that of position `first`. Positions past the end repeat the last.
    __device__ void load(const AttentionJob &job, const uint8_t *rows, int first, int end) {
#pragma unroll
        for (int i = 0; i < EACH; i++) {
            int index = i * THREADS + (int)threadIdx.x;
            pieces[i].load(rows + min(index / PIECES, end - 1 - first) * (int)job.token_bytes, index % PIECES);
        }
    }

    __device__ void store(const Tile &tile) const {
#pragma unroll
        for (int i = 0; i < 2 * EACH; i++) {
            int index = i / 2 * THREADS + (int)threadIdx.x;
            at<uint4>(tile.chunk(index / PIECES, index % PIECES * 2 + i % 2)) = pieces[i / 2].eight(i % 2);
        }
    }
};

// A warp's 16 pairs; a lane has pairs g and g + 8.
struct PrefillWarp {
    float outputs[HEAD_SIZE / 8][4] = {}, scores[POSITIONS / 8][4];
    float largest[2] = {NO_SCORE, NO_SCORE}, sums[2] = {};
    int ends[2]; // the first position that each pair may not see

    __device__ __forceinline__ void score(const Tile &queries, const Tile &keys) {
#pragma unroll
        for (auto &four : scores)
            four[0] = four[1] = four[2] = four[3] = 0;
#pragma unroll
        for (int column = 0; column < HEAD_SIZE; column += 16) {
            uint32_t a[4], b[4];
            queries.load_a(a, warp_index() * 16, column);
#pragma unroll
            for (int position = 0; position < POSITIONS; position += 16) {
                keys.load_b(b, position, column);
                mma_both(scores[position / 8], scores[position / 8 + 1], a, b);
            }
        }
    }

    __device__ __forceinline__ void accumulate(const Tile &values, int first) {
        update_softmax(scores, outputs, largest, sums, ends, first);
#pragma unroll
        for (int position = 0; position < POSITIONS; position += 16) {
            uint32_t a[4], b[4];
            results_to_a(a, scores[position / 8], scores[position / 8 + 1]);
#pragma unroll
            for (int column = 0; column < HEAD_SIZE; column += 16) {
                values.load_b_transposed(b, position, column);
                mma_both(outputs[column / 8], outputs[column / 8 + 1], a, b);
            }
        }
    }
};

template <KvType TYPE>
static __global__ void __launch_bounds__(THREADS) attention_prefill(KERNEL_JOB(AttentionJob) job) {
    release_next_kernel();
    PairTile pairs(job, job.work[blockIdx.y], (int)blockIdx.x);
    const AttentionWork &work = pairs.work;
    Tile queries = {dynamic_shared()}, keys = {queries.bytes + PAIRS * Tile::ROW_BYTES};
    Tile values = {keys.bytes + POSITIONS * Tile::ROW_BYTES};
    int own_pair = warp_index() * 16 + lane_index() / 4, to_values = values_offset<TYPE>(job, pairs.kv_head);
    PrefillWarp warp;
    warp.ends[0] = pairs.end_of(own_pair), warp.ends[1] = pairs.end_of(own_pair + 8);
    const uint8_t *rows = kv_row(job, work.table, work.begin, pairs.kv_head);
    await_earlier_kernels();

    for (int i = (int)threadIdx.x; i < PAIRS * Tile::CHUNKS; i += THREADS)
        copy_async(queries.chunk(i / Tile::CHUNKS, i % Tile::CHUNKS),
                   pairs.query(i / Tile::CHUNKS) + i % Tile::CHUNKS * 8);
    commit_copies();
    TileLoader<KeyPiece<TYPE>> next_keys;
    TileLoader<ValuePiece<TYPE>> next_values;
    next_keys.load(job, rows, work.begin, work.end);
    next_values.load(job, rows + to_values, work.begin, work.end);
    await_copies<0>();
    for (int first = work.begin; first < work.end; first += POSITIONS) {
        int next = min(first + POSITIONS, work.end - 1);
        rows = kv_row(job, work.table, next, pairs.kv_head);
        next_keys.store(keys);
        __syncthreads();
        next_keys.load(job, rows, next, work.end);
        warp.score(queries, keys);
        next_values.store(values);
        __syncthreads();
        next_values.load(job, rows + to_values, next, work.end);
        warp.accumulate(values, first);
    }
    pairs.write(own_pair, warp.outputs, warp.largest, warp.sums);
}

void launch_attention_prefill(const Queue *queue, const AttentionJob *job, int work_count) {
    dim3 grid(job->kv_heads, work_count);
    with_kv_type(job->kv_type,
                 [&](auto type) { launch<attention_prefill<type()>>(queue, grid, THREADS, SHARED_BYTES, *job); });
}
