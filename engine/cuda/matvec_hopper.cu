// Products with up to 16 tokens in a tile on Hopper, bound by reading the weights once. A block stays on its
// multiprocessor and works through parts of 128 rows, 16 in each of 8 warps. A further warp fetches the weights with
// bulk copies, and another the tokens. Both run ahead into the next part, and the first also ahead of the kernel's
// wait.
#include "engine/cuda/product.cuh"
#include "engine/cuda/ring.cuh"

constexpr int THREADS = (USER_WARPS + 2) * WARP, ACROSS = STREAM_COLUMNS / UNIT_COLUMNS; // units in a stage
constexpr int TOKEN_BYTES = STREAM_COLUMNS * sizeof(Half) + 16;                          // padded, to spread the banks
static_assert(STREAM_ROWS == USER_WARPS * UNIT_ROWS);

// What the multiplying warps need to know of a part. It comes with the part's first stage.
struct PartNote {
    ResultWriter writer;
    Format format;
    int token_count; // 0 after the last part
    int unit_count, first_row, rows;
    int output_rows[STREAM_TOKENS];
};

struct alignas(128) Stage {
    uint8_t tokens[STREAM_TOKENS][TOKEN_BYTES];
    PartNote note;

    __device__ uint8_t *units() { return reinterpret_cast<uint8_t *>(this + 1); }
};

struct StreamJob : ProductJob {
    int parts, stages, stage_bytes;

    __device__ Stage &stage(int index) const { return at<Stage>(dynamic_shared() + index * stage_bytes); }
};

#ifdef HOPPER_KERNELS

// Each part's tokens are looked up while the one before it is worked on.
template <class Visit>
static __device__ __forceinline__ void for_own_parts(const StreamJob &job, Visit visit) {
    TokenTile next = TokenTile::find(job, BlockPart(job));
#pragma unroll 1
    for (int index = (int)blockIdx.x; index < job.parts; index += (int)gridDim.x) {
        TokenTile tokens = next;
        next = TokenTile::find(job, BlockPart(job, min(index + (int)gridDim.x, job.parts - 1)));
        if (tokens.count)
            visit(BlockPart(job, index), tokens);
    }
}

// By one thread.
static __device__ __forceinline__ void fetch_weights(const StreamJob &job, const BlockPart &part, int expert,
                                                     Ring &ring) {
    const Matrix &matrix = job.set.products[part.product].matrix;
    int first = part.row_block * USER_WARPS;
    int bytes = min(divide_up(matrix.rows, UNIT_ROWS) - first, USER_WARPS) * matrix.unit_bytes;
    UnitRow row = UnitRow::find(matrix, expert, first, part.first_unit);
#pragma unroll 1
    for (int left = part.unit_count; left > 0; left -= ACROSS, ring.advance()) {
        ring.await_empty();
        SharedBarrier &full = ring.full[ring.stage];
        full.arrive_expecting(ACROSS * bytes);
#pragma unroll
        for (int i = 0; i < ACROSS; i++, row.first += row.stride)
            full.stream_in(job.stage(ring.stage).units() + i * USER_WARPS * matrix.unit_bytes, row.first, bytes);
    }
}

// By one warp. The places of tokens past the tile's end keep old bytes, and their results are dropped.
static __device__ __forceinline__ void fetch_tokens(const StreamJob &job, const BlockPart &part,
                                                    const TokenTile &tokens, Ring &ring) {
    constexpr int LANES = STREAM_COLUMNS / 8, TOGETHER = WARP / LANES, EACH = STREAM_TOKENS / TOGETHER;
    const Product &product = job.set.products[part.product];
    int lane = lane_index(), first = lane / LANES, output_row = tokens.output_row(lane);
    uint32_t offsets[EACH], offset = tokens.input_offset(job, part, lane);
    ResultWriter writer(product, tokens.expert, part.split);
#pragma unroll
    for (int i = 0; i < EACH; i++)
        offsets[i] = __shfl_sync(ALL_LANES, offset, first + i * TOGETHER) + lane % LANES * 8;
#pragma unroll 1
    for (int column = 0; column < part.unit_count * UNIT_COLUMNS; column += STREAM_COLUMNS, ring.advance()) {
        ring.await_empty();
        Stage &stage = job.stage(ring.stage);
#pragma unroll
        for (int i = 0; i < EACH && i * TOGETHER < tokens.count; i++)
            copy_async(&stage.tokens[first + i * TOGETHER][lane % LANES * 16], product.input + column + offsets[i]);
        ring.full[ring.stage].arrive_after_copies();
        if (column == 0 && lane < STREAM_TOKENS) {
            PartNote &note = stage.note;
            note.writer = writer, note.format = product.matrix.format, note.token_count = tokens.count;
            note.unit_count = part.unit_count, note.first_row = part.row_block * STREAM_ROWS;
            note.rows = product.matrix.rows, note.output_rows[lane] = output_row;
        }
        __syncwarp();
        if (lane == 0)
            ring.full[ring.stage].arrive();
    }
}

template <class U, int EIGHTS>
static __device__ __forceinline__ void multiply(const StreamJob &job, const PartNote &note, int warp, int lane,
                                                Ring &ring) {
    ResultWriter writer = note.writer;
    if (writer.kind == OUTPUT_ADD)
        __builtin_unreachable();
    int row = note.first_row + warp * UNIT_ROWS + lane / 4 * 2, token = lane % 4 * 2, output_rows[2 * EIGHTS];
    int results = row < note.rows ? note.token_count - token : 0;
#pragma unroll
    for (int i = 0; i < 2 * EIGHTS; i++)
        output_rows[i] = note.output_rows[token + i / 2 * 8 + i % 2];
    UnitSums sums[EIGHTS] = {};
#pragma unroll 1
    for (int left = note.unit_count; left > 0; left -= ACROSS, ring.advance()) {
        Stage &stage = job.stage(ring.stage);
        ring.await_full();
#pragma unroll
        for (int i = 0; i < ACROSS; i++)
            multiply_unit<U, EIGHTS, 8 * TOKEN_BYTES>(
                sums, stage.units() + (i * USER_WARPS + warp) * U::BYTES,
                &stage.tokens[lane % 8][i * UNIT_COLUMNS * sizeof(Half) + lane / 8 * 16], lane);
        __syncwarp();
        if (lane == 0)
            ring.empty[ring.stage].arrive();
    }
#pragma unroll
    for (int i = 0; i < 2 * EIGHTS; i++) {
        float4 sum = sums[i / 2].total();
        if (i / 2 * 8 + i % 2 < results)
            writer.put(writer.kind, writer.address(output_rows[i], row), i % 2 ? sum.y : sum.x, i % 2 ? sum.w : sum.z);
    }
}

static __device__ __forceinline__ void multiply_all(const StreamJob &job, int warp, Ring &ring) {
    auto lane = (unsigned)__shfl_xor_sync(ALL_LANES, lane_index(), 0) % WARP; // or it is read again in each round
    for (ring.await_full(); job.stage(ring.stage).note.token_count; ring.await_full()) {
        const PartNote &note = job.stage(ring.stage).note;
        with_format(note.format, [&](auto tag) {
            using U = typename decltype(tag)::Type;
            if constexpr (U::PLANES == 1)
                note.token_count <= 8 ? multiply<U, 1>(job, note, warp, lane, ring)
                                      : multiply<U, 2>(job, note, warp, lane, ring);
        });
    }
}

#endif

static __global__ void __maxnreg__(80) matvec_hopper(KERNEL_JOB(StreamJob) job) {
#ifdef HOPPER_KERNELS
    // A stage is full after the weights' arrival, one for each lane's copies of tokens, and one for the note.
    Ring ring(dynamic_shared() + job.stages * job.stage_bytes, job.stages, WARP + 2);
    int warp = uniform_warp_index();
    if (warp != USER_WARPS || is_first_of_experts(job.set.products[0])) {
        await_input(job.set, "matvec_hopper");
        release_next_kernel();
    }
    if (warp < USER_WARPS) {
        multiply_all(job, warp, ring);
        await_neighbour(job.set);
    } else if (warp > USER_WARPS) {
        for_own_parts(job,
                      [&](const BlockPart &part, const TokenTile &tokens) { fetch_tokens(job, part, tokens, ring); });
        ring.await_empty();
        job.stage(ring.stage).note.token_count = 0;
        for (int i = 0; i < (lane_index() ? 1 : 3); i++)
            ring.full[ring.stage].arrive();
    } else if (lane_index() == 0) {
        for_own_parts(job, [&](const BlockPart &part, const TokenTile &tokens) {
            fetch_weights(job, part, tokens.expert, ring);
        });
    }
#endif
}

void launch_matvec_hopper(const Queue *queue, const ProductSet *set) {
    StreamJob job = {{*set, {}, STREAM_TOKENS}};
    int unit_bytes = 0;
    for (int i = 0; i < set->count; i++) {
        job.parts = job.add_blocks(i, STREAM_ROWS);
        unit_bytes = max(unit_bytes, set->products[i].matrix.unit_bytes);
    }
    job.stage_bytes = (int)sizeof(Stage) + ACROSS * USER_WARPS * unit_bytes;
    // With few parts, a block has its multiprocessor to itself, and room for more weights before the wait.
    int each = job.parts <= queue->multiprocessors ? 1 : 2, shared_bytes = HOPPER_SHARED_BYTES / each - 2048;
    job.stages = min((shared_bytes - RING_BYTES) / job.stage_bytes, MAX_STAGES);
    launch<matvec_hopper>(queue, min(job.parts, each * queue->multiprocessors), THREADS, shared_bytes, job);
}
