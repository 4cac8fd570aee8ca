// What the matrix kernels share: which part of which product a block computes, and what becomes of its results.
#pragma once

#include "engine/cuda/formats.cuh"

// The first waits for the routing before it lets the second start, which can therefore load its weights early.
static __host__ __device__ inline bool is_first_of_experts(const Product &product) {
    return product.routed && product.kind == OUTPUT_SWIGLU;
}

// A product's blocks are numbered [token tile][split][row block].
struct ProductBlocks {
    int first, end; // in the grid
    Divisor row_blocks, slots_per_input;
    int split_shift, unit_count; // of one split
    int sharing_shift;           // matvec: 1 << this many warps share a row's columns
};

struct ProductJob {
    ProductSet set;
    ProductBlocks blocks[MAX_PRODUCTS];
    int tile_tokens;

    // Gives the next product its blocks. Returns how many all have so far.
    int add_blocks(int index, int rows_per_block, int sharing_shift = 0) {
        const Product &product = set.products[index];
        int row_blocks = divide_up(product.matrix.rows, rows_per_block), splits = product.output.splits;
        int tiles = product.routed ? set.routing.tile_count : divide_up(set.rows, tile_tokens);
        int first = index ? blocks[index - 1].end : 0;
        blocks[index] = {first,
                         first + row_blocks * splits * tiles,
                         row_blocks,
                         is_first_of_experts(product) ? set.routing.experts_used : 1,
                         __builtin_ctz(splits),
                         product.matrix.columns / UNIT_COLUMNS / splits,
                         sharing_shift};
        return blocks[index].end;
    }
};

struct BlockPart {
    int product = 0, row_block, split, tile;
    int first_unit, unit_count; // across

    __device__ explicit BlockPart(const ProductJob &job, int block = (int)blockIdx.x) {
#pragma unroll 1
        while (block >= job.blocks[product].end)
            product++;
        const ProductBlocks &blocks = job.blocks[product];
        int outer = blocks.row_blocks.into(block - blocks.first);
        row_block = block - blocks.first - outer * blocks.row_blocks.value;
        tile = outer >> blocks.split_shift;
        split = outer - (tile << blocks.split_shift);
        unit_count = blocks.unit_count;
        first_unit = split * unit_count;
    }
};

// The tokens of a tile.
struct TokenTile {
    int expert, first, count;
    const int *members; // NULL when they are consecutive

    // For a routed product this reads what an earlier kernel wrote.
    __device__ static TokenTile find(const ProductJob &job, const BlockPart &part) {
        int first = part.tile * job.tile_tokens;
        if (!job.set.products[part.product].routed)
            return {0, first, min(job.set.rows - first, job.tile_tokens), nullptr};
        const ExpertTile &found = job.set.routing.tiles[part.tile];
        return {load_fresh(&found.expert), load_fresh(&found.first), load_fresh(&found.count), job.set.routing.members};
    }

    // Tokens past the end repeat the last one.
    __device__ int output_row(int token) const {
        int index = first + min(token, count - 1);
        return members ? members[index] : index;
    }

    // Where the token's columns of this split start in the input, in halves.
    __device__ uint32_t input_offset(const ProductJob &job, const BlockPart &part, int token) const {
        return (uint32_t)job.blocks[part.product].slots_per_input.into(output_row(token)) *
                   job.set.products[part.product].matrix.columns +
               part.first_unit * UNIT_COLUMNS;
    }
};

// A kernel beside another need not wait to start, but must not end first: later kernels wait only for it.
static __device__ inline void await_input(const ProductSet &set, const char *name) {
    if (!set.beside)
        await_earlier_kernels(name);
}

static __device__ inline void await_neighbour(const ProductSet &set) {
    if (set.beside && blockIdx.x == 0)
        await_earlier_kernels("beside");
}

struct ResultWriter {
    OutputKind kind;
    uint8_t *values;
    int row_bytes;
    float gain, scale;

    __device__ ResultWriter(const Product &product, int expert, int split)
        : kind(product.kind),
          values(reinterpret_cast<uint8_t *>(product.output.values + split * product.output.split_floats)),
          row_bytes(product.output.stride * (kind <= OUTPUT_ADD ? 4 : 2)), gain(format_gain(product.matrix.format)),
          scale(product.reach ? hidden_scale(product.reach + 2 * expert) : 1) {
        if (kind != OUTPUT_SWIGLU)
            gain = __fdividef(gain, scale);
    }

    __device__ static constexpr int pair_bytes(OutputKind kind) {
        return kind == OUTPUT_SWIGLU ? 2 : kind <= OUTPUT_ADD ? 8 : 4;
    }

    __device__ uint8_t *address(int output_row, int row) const {
        return values + (size_t)output_row * row_bytes + (row >> 1) * pair_bytes(kind);
    }

    // The sums of two adjacent rows of the matrix, for one token.
    __device__ void put(OutputKind as, uint8_t *to, float even, float odd) const {
        even *= gain, odd *= gain;
        if (as == OUTPUT_SWIGLU)
            at<Half>(to) = (Half)pack_pair(silu(even) * odd * scale, 0);
        else if (as == OUTPUT_F16)
            at<uint32_t>(to) = pack_pair(even, odd);
        else if (as == OUTPUT_BF16)
            at<uint32_t>(to) = pack_wide_pair(even, odd);
        else if (as == OUTPUT_ADD)
            add_once(to, {even, odd});
        else
            at<float2>(to) = {even, odd};
    }
};
