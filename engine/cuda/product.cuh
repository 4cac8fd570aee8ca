// What the matrix kernels share: which part of which product a block computes, and what becomes of its results.
#pragma once

#include "engine/cuda/formats.cuh"

// A product's blocks are numbered [token tile][split][row block].
struct ProductBlocks {
    int end; // of its blocks in the grid
    int row_blocks;
    int column_warps; // matvec: warps that share a row's columns
};

struct ProductJob {
    ProductSet set;
    ProductBlocks blocks[MAX_PRODUCTS];
    int tile_tokens;

    // Gives the next product its blocks. Returns how many all have so far.
    int add_blocks(int index, int rows_per_block, int column_warps = 1) {
        const Product &product = set.products[index];
        int row_blocks = divide_up(product.matrix.rows, rows_per_block);
        int tiles = product.routed ? set.routing.tile_count : divide_up(set.rows, tile_tokens);
        int end = (index ? blocks[index - 1].end : 0) + row_blocks * product.output.splits * tiles;
        blocks[index] = {end, row_blocks, column_warps};
        return end;
    }
};

struct BlockPart {
    int product, row_block, split, tile;
    int first_unit, unit_count; // across

    __device__ explicit BlockPart(const ProductJob &job, int block = (int)blockIdx.x) {
        for (product = 0; block >= job.blocks[product].end;)
            product++;
        block -= product ? job.blocks[product - 1].end : 0;
        int row_blocks = job.blocks[product].row_blocks, splits = job.set.products[product].output.splits;
        row_block = block % row_blocks;
        split = block / row_blocks % splits;
        tile = block / row_blocks / splits;
        unit_count = job.set.products[product].matrix.columns / UNIT_COLUMNS / splits;
        first_unit = split * unit_count;
    }
};

// The tokens of a tile.
struct TokenTile {
    int expert, first, count;
    const int *members; // NULL when they are consecutive
    int slots_per_input;

    // For a routed product this reads what an earlier kernel wrote.
    __device__ static TokenTile find(const ProductJob &job, const Product &product, int tile) {
        const Routing &routing = job.set.routing;
        int slots_per_input = product.routed && product.kind == OUTPUT_SWIGLU ? routing.experts_used : 1;
        if (!product.routed)
            return {0, tile * job.tile_tokens, min(job.set.rows - tile * job.tile_tokens, job.tile_tokens), nullptr, 1};
        if (!routing.tiles)
            return {0, tile, 1, nullptr, slots_per_input};
        ExpertTile found = routing.tiles[tile];
        return {found.expert, found.first, found.count, routing.members, slots_per_input};
    }

    __device__ int output_row(int token) const { return members ? members[first + token] : first + token; }

    __device__ const Half *input(const Product &product, int token) const {
        return product.input + (size_t)(output_row(token) / slots_per_input) * product.matrix.columns;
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
    const Product &product;
    float *values;
    float gain, scale;

    __device__ ResultWriter(const Product &product, int expert, int split)
        : product(product), values(product.output.values + split * product.output.split_floats),
          gain(format_gain(product.matrix.format)),
          scale(product.reach ? hidden_scale(product.reach + 2 * expert) : 1) {
        if (product.kind != OUTPUT_SWIGLU)
            gain = __fdividef(gain, scale);
    }

    __device__ static constexpr int pair_bytes(OutputKind kind) {
        return kind == OUTPUT_SWIGLU ? 2 : kind <= OUTPUT_ADD ? 8 : 4;
    }

    __device__ uint8_t *address(size_t output_row, int row) const {
        size_t pairs = output_row * (product.output.stride / (product.kind == OUTPUT_SWIGLU ? 1 : 2)) + row / 2;
        return reinterpret_cast<uint8_t *>(values) + pairs * pair_bytes(product.kind);
    }

    // The sums of two adjacent rows of the matrix, for one token.
    __device__ void put(OutputKind kind, uint8_t *to, float even, float odd) const {
        even *= gain, odd *= gain;
        if (kind == OUTPUT_SWIGLU)
            at<Half>(to) = (Half)pack_pair(silu(even) * odd * scale, 0);
        else if (kind == OUTPUT_F16)
            at<uint32_t>(to) = pack_pair(even, odd);
        else if (kind == OUTPUT_BF16)
            at<uint32_t>(to) = pack_wide_pair(even, odd);
        else
            at<float2>(to) =
                kind == OUTPUT_ADD ? float2{at<float2>(to).x + even, at<float2>(to).y + odd} : float2{even, odd};
    }

    __device__ void write(size_t output_row, int row, float even, float odd) const {
        put(product.kind, address(output_row, row), even, odd);
    }
};
