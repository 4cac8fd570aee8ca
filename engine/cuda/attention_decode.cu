// Attention for one new token, bound by reading KV once for up to 8 query heads of a group. A block takes a range of
// positions of one KV head; each of its warps takes 16 positions at a time, straight from global memory into the
// tensor cores, with the heads as the 8 columns: scores = K Q', then output' += V' P.
// A sum's order is free, so each lane loads runs of 16 channels, and the queries are arranged to match.
#include "engine/cuda/attention.cuh"

constexpr int WARPS = ATTENTION_SPAN / 16, THREADS = WARPS * WARP, HEADS = 8;

template <KvType TYPE>
struct DecodeWarp {
    const AttentionJob &job;
    const AttentionWork &work;
    int kv_head;
    uint32_t queries[4][8];        // of head g: pieces t, t + 4, ...
    KeyPiece<TYPE> keys[2][4];     // at positions g and g + 8: the same pieces
    ValuePiece<TYPE> values[4][2]; // at positions 2t, 2t + 1, 2t + 8, 2t + 9: pieces g and g + 8
    float outputs[2][8][4] = {};   // channels 2j and 2j + 1 of those pieces, for heads 2t and 2t + 1
    float largest[2] = {NO_SCORE, NO_SCORE}, sums[2] = {};

    // Sixteen positions never straddle blocks. Those past the end repeat the last.
    __device__ const uint8_t *row(const uint8_t *rows, int first, int offset) const {
        return rows + min(offset, work.end - 1 - first) * (int)job.token_bytes;
    }

    __device__ void load_keys(const uint8_t *rows, int first) {
#pragma unroll
        for (int i = 0; i < 8; i++)
            keys[i / 4][i % 4].load(row(rows, first, lane_index() / 4 + i / 4 * 8), lane_index() % 4 + i % 4 * 4);
    }

    __device__ void load_values(const uint8_t *rows, int first) {
        rows += values_offset<TYPE>(job, kv_head);
#pragma unroll
        for (int i = 0; i < 8; i++)
            values[i / 2][i % 2].load(row(rows, first, lane_index() % 4 * 2 + i / 2 % 2 + i / 4 * 8),
                                      lane_index() / 4 + i % 2 * 8);
    }

    // Loads must wait for their registers to come free; these need not.
    __device__ void prefetch(const uint8_t *rows, int first) const {
        bool is_values = lane_index() >= 16;
        const uint8_t *own = row(rows, first, lane_index() % 16) + is_values * values_offset<TYPE>(job, kv_head);
#pragma unroll
        for (int offset = 0; offset < KeyPiece<TYPE>::ROW_BYTES; offset += 128)
            prefetch_line(own + min(offset, (is_values ? ValuePiece<TYPE>::ROW_BYTES : KeyPiece<TYPE>::ROW_BYTES) - 1));
    }

    __device__ void load_queries(int head) {
        const Half *query = job.queries + head_index(job, work.row, head) * HEAD_SIZE + lane_index() % 4 * 16;
#pragma unroll
        for (int i = 0; i < 8; i++) {
            uint4 words = at<uint4>(query + i / 2 * 64 + i % 2 * 8);
            uint32_t *to = queries[i / 2] + i % 2 * 4;
            to[0] = words.x, to[1] = words.y, to[2] = words.z, to[3] = words.w;
        }
    }

    __device__ void score(float (&scores)[4], int first) const {
        float parts[4][4] = {};
#pragma unroll
        for (int i = 0; i < 16; i++) {
            const KeyPiece<TYPE> &upper = keys[0][i % 4], &lower = keys[1][i % 4];
            int pair = i / 4 * 2;
            mma(parts[i % 4], {upper.pair(pair), lower.pair(pair), upper.pair(pair + 1), lower.pair(pair + 1)},
                queries[i % 4][pair], queries[i % 4][pair + 1]);
        }
#pragma unroll
        for (int c = 0; c < 4; c++)
            scores[c] = first + lane_index() / 4 + c / 2 * 8 < work.end
                            ? (parts[0][c] + parts[1][c] + parts[2][c] + parts[3][c]) * SCORE_SCALE
                            : -INFINITY;
    }

    __device__ void accumulate(float (&scores)[4]) {
        float shrink[2];
#pragma unroll
        for (int head = 0; head < 2; head++) {
            float joint = fmaxf(largest[head], lanes_max<4>(fmaxf(scores[head], scores[head + 2])));
            shrink[head] = fast_exp2(largest[head] - joint);
            largest[head] = joint;
            scores[head] = fast_exp2(scores[head] - joint), scores[head + 2] = fast_exp2(scores[head + 2] - joint);
            sums[head] = sums[head] * shrink[head] + scores[head] + scores[head + 2];
        }
        uint32_t early = transpose_matrix(pack_pair(scores[0], scores[1]));
        uint32_t late = transpose_matrix(pack_pair(scores[2], scores[3]));
#pragma unroll
        for (int i = 0; i < 16; i++) {
            uint32_t v[4];
#pragma unroll
            for (int c = 0; c < 4; c++) {
                v[c] = values[c][i / 8].pair(i % 8);
                outputs[i / 8][i % 8][c] *= shrink[c % 2];
            }
            mma(outputs[i / 8][i % 8],
                {__byte_perm(v[0], v[1], 0x5410), __byte_perm(v[0], v[1], 0x7632), __byte_perm(v[2], v[3], 0x5410),
                 __byte_perm(v[2], v[3], 0x7632)},
                early, late);
        }
    }

    __device__ __forceinline__ void run(int head) {
        int first = work.begin + warp_index() * 16;
        const uint8_t *rows = kv_row(job, work.table, min(first, work.end - 1), kv_head);
        bool is_old = first + 16 + MAX_DRAFTS < work.end; // this step wrote none of these positions
        if (!is_old)
            await_earlier_kernels("attention_decode");
        if (first >= work.end)
            return;
        load_keys(rows, first);
        load_values(rows, first);
        if (is_old)
            await_earlier_kernels("attention_decode");
        load_queries(head);
        for (; first < work.end; first += ATTENTION_SPAN) {
            int next = first + ATTENTION_SPAN;
            rows = kv_row(job, work.table, min(next, work.end - 1), kv_head);
            if (next < work.end)
                prefetch(rows, next);
            float scores[4];
            score(scores, first);
            if (next < work.end)
                load_keys(rows, next);
            accumulate(scores);
            if (next < work.end)
                load_values(rows, next);
        }
    }
};

template <KvType TYPE>
static __global__ void __launch_bounds__(THREADS, 2) attention_decode(KERNEL_JOB(AttentionJob) job) {
    constexpr int PADDED = HEAD_SIZE + 4;
    __shared__ __align__(16) float outputs[WARPS][HEADS][PADDED];
    __shared__ float2 sums[WARPS][HEADS];
    release_next_kernel();
    AttentionWork work = job.work[blockIdx.y];
    if (work.begin == work.end)
        return;
    int group = job.query_heads / job.kv_heads, kv_head = (int)blockIdx.x % job.kv_heads;
    int first_head = kv_head * group + (int)blockIdx.x / job.kv_heads * HEADS;
    int heads = min((kv_head + 1) * group - first_head, HEADS), g = lane_index() / 4, t = lane_index() % 4;
    int partial = job.rows[work.row].first_partial + work.split;
    DecodeWarp<TYPE> warp = {job, work, kv_head};
    warp.run(first_head + min(g, heads - 1));

#pragma unroll
    for (int head = 0; head < 2; head++) {
        float sum = lanes_sum<4>(warp.sums[head]);
        if (g == 0)
            sums[warp_index()][2 * t + head] = {warp.largest[head], sum};
#pragma unroll
        for (int i = 0; i < 8; i++) {
            const float(&left)[4] = warp.outputs[i / 4][i % 4 * 2], (&right)[4] = warp.outputs[i / 4][i % 4 * 2 + 1];
            at<float4>(&outputs[warp_index()][2 * t + head][(g + i / 4 * 8) * 16 + i % 4 * 4]) = {
                left[head], left[head + 2], right[head], right[head + 2]};
        }
    }
    __syncthreads();
    for (int i = (int)threadIdx.x; i < heads * HEAD_SIZE / 4; i += THREADS) {
        int head = i / (HEAD_SIZE / 4), column = i % (HEAD_SIZE / 4) * 4;
        Merged merged;
#pragma unroll
        for (int other = 0; other < WARPS; other++)
            merged.add(at<float4>(&outputs[other][head][column]), sums[other][head]);
        size_t index = head_index(job, partial, first_head + head);
        at<float4>(job.partials + index * HEAD_SIZE + column) = merged.values;
        if (column == 0)
            at<float2>(job.partial_sums + index * 2) = {merged.largest, merged.sum};
    }
}

void launch_attention_decode(const Queue *queue, const AttentionJob *job, int work_count) {
    dim3 grid(job->kv_heads * divide_up(job->query_heads / job->kv_heads, HEADS), work_count);
    with_kv_type(job->kv_type, [&](auto type) { launch<attention_decode<type()>>(queue, grid, THREADS, 0, *job); });
}
