// The kernels' launchers and their arguments. Pointers are to device memory. A launch reports no error: CUDA keeps
// it, and the step's collect finds it.
//
// The residual stream, states and accumulators are f32. Whatever enters a tensor core is f16, converted with
// saturation. The one such value that real weights take past f16's range, an FFN's hidden vector, is scaled first.
#pragma once

#include "engine/layout.h"
#include "engine/sampling.h"

#include <cuda_runtime_api.h>

#ifdef __cplusplus
extern "C" {
#endif

typedef uint16_t Half;

// The most shared memory for a block: on every supported card, and on Hopper.
enum { PORTABLE_SHARED_BYTES = 99 * 1024, HOPPER_SHARED_BYTES = 227 * 1024 };

typedef struct {
    cudaStream_t stream;
    int multiprocessors;
    bool is_hopper;
    bool overlaps; // a kernel may start, and load its weights, while the one before it still runs
} Queue;

// The compute capability, as in 90, that the current card's kernels were compiled for; 0 if it can run none.
int kernels_architecture(void);
// See trace.cuh.
void trace_print_all(void);

// ---- Weights (pack.cu) ----

// How weights lie in VRAM: the file's codes, reordered for the tensor cores. See formats.cuh.
typedef enum { FORMAT_FP4, FORMAT_Q4, FORMAT_Q5, FORMAT_Q6, FORMAT_Q8, FORMAT_F16, FORMAT_F32 } Format;

enum { UNIT_ROWS = 16, UNIT_COLUMNS = 64, MAX_SOURCES = 4 };

typedef struct {
    uint8_t *units;
    Format format;
    int rows, columns;   // of one expert
    size_t expert_bytes; // of one expert
} Matrix;

// A matrix is made of tensors in the file's layout: one below another, or two with their rows alternating.
typedef struct {
    Matrix matrix;
    int experts;
    Tensor sources[MAX_SOURCES];
    int source_count;
    bool alternate;
    int *out_of_range; // set when a weight is not finite, or too large for the format
} PackJob;

size_t format_unit_bytes(Format format);
void launch_pack(const Queue *queue, const PackJob *job);
void launch_seed(const Queue *queue, const Tensor *tensor, uint8_t *data, size_t blocks);

// Raises reach[2 * expert] to the largest magnitude that a row of the tensor can give for a vector normed by `norm`.
void launch_reach(const Queue *queue, const Tensor *tensor, const float *norm, float *reach);

// The power of two that takes the largest possible hidden value, from the reach of gate and up, to just under 2^15.
PORTABLE float hidden_scale(const float *reach) {
    float bound = fminf(fmaxf(reach[0] * reach[1], 1e-9f), 1e30f);
    uint32_t bits;
    memcpy(&bits, &bound, sizeof bits);
    return float_from_bits((2 * 127 + 14 - (bits >> 23)) << 23);
}

// ---- A step ----

typedef struct {
    int32_t token, position;
    int table;                        // where its sequence's block numbers start
    int state, capture;               // in a one-token item; capture is -1 for none
    int first_partial, partial_count; // the pieces in which its attention is computed; none means whole
} Row;

// An item of several tokens.
typedef struct {
    int row, count, position;
    int state;
    int first_chunk, chunk_count;
} Prompt;

enum { CHUNK_TOKENS = 64 };

typedef struct {
    int row, count;
    int prompt;
    int capture; // the state that receives a copy after this chunk, or -1
} Chunk;

// Keys `begin` to `end` for one decode row, or for a tile of a prompt's (token, head of the group) pairs.
typedef struct {
    int row, count; // the item's rows
    int first_pair;
    int begin, end;
    int split;
    int table; // as in Row
} AttentionWork;

enum { ATTENTION_TILE_PAIRS = 128, ATTENTION_SPAN = 64 };

// ---- Embedding and norms (norm.cu) ----

typedef struct {
    Tensor table;
    const Row *rows;
    float *residual;
    float frequencies[ROTARY_SIZE / 2];
    float *rotations; // [row][frequency][cos, sin]
} EmbedJob;

void launch_embed(const Queue *queue, const EmbedJob *job, int rows);

// A product whose columns were shared out among blocks: the sum of `splits` arrays of [row][stride].
typedef struct {
    float *values;
    int stride, splits;
    size_t split_floats;
} Partials;

// Adds `added` and the experts' outputs to the residual, then norms it. Either half may be left out.
typedef struct {
    float *residual;
    int width;
    Partials added;
    const Half *expert_outputs;  // bf16: [row][choice][width], or NULL
    const float *expert_weights; // [row][choice, and last that of `added`]
    int experts_used;
    const float *norm;
    float epsilon;
    const int *gather; // the residual's row for each output row, or NULL
    Half *normed;
} NormJob;

void launch_norm(const Queue *queue, const NormJob *job, int rows);

// ---- Routing (route.cu) ----

// A slot is row * experts_used + choice. A tile is the slots members[first] to members[first + count - 1].
typedef struct {
    int expert, first, count;
} ExpertTile;

typedef struct {
    Partials logits; // the experts', then the shared expert's
    int expert_count, experts_used;
    int tile_tokens, tile_count; // unused tiles have no slots
    ExpertTile *tiles;           // NULL: each slot is a tile, and its blocks read the logits themselves
    int *members;
    int *counts; // zero between launches: one for each expert, then one for blocks
    float *weights;
} Routing;

void launch_route(const Queue *queue, const Routing *routing, int rows);

// ---- Matrix products (matvec.cu, gemm.cu, combine.cu) ----

typedef enum {
    OUTPUT_STORE, // f32
    OUTPUT_ADD,   // added to f32
    OUTPUT_F16,
    OUTPUT_BF16,
    OUTPUT_SWIGLU, // rows alternate gate and up; f16, times the hidden scale
} OutputKind;

typedef struct {
    Matrix matrix;
    const Half *input;
    bool routed;        // an output row for each slot; input rows are tokens for OUTPUT_SWIGLU, else slots
    const float *reach; // of the FFN, in both of its products; else NULL
    OutputKind kind;
    Partials output;
} Product;

enum {
    MAX_PRODUCTS = 4,
    ROUTER_SPLITS = 4,  // at most
    MAX_HIDDEN = 32768, // channels of all the experts of a token
    MATVEC_TOKENS = 8,  // in a tile
    FEW_TOKENS = 4,     // up to here, norms, routing and the sum over experts are fused into the products
};

// Products that are independent of each other, for one launch.
typedef struct {
    Product products[MAX_PRODUCTS];
    int count;
    int rows;
    Routing routing;
    NormJob norm;            // matvec, FEW_TOKENS: when set, the input is this norm's result, made on the way in
    const uint8_t *prefetch; // matvec: weights to bring into L2 for a later kernel
    size_t prefetch_bytes;
} ProductSet;

void launch_matvec(const Queue *queue, const ProductSet *set);
void launch_gemm(const Queue *queue, const ProductSet *set);

// For launch_gemm(): no F32 weights, no splits, no OUTPUT_ADD, and rows in whole units.
enum { HOPPER_GEMM_ROWS = 256, HOPPER_GEMM_TOKENS = 160 };
void launch_gemm_hopper(const Queue *queue, const ProductSet *set);

// How many splits of its columns let a dense product fill the card.
int matvec_splits(const Queue *queue, const Matrix *matrix);
int gemm_splits(const Queue *queue, const Matrix *matrix, int rows);
// The tile size that suits experts with this many tokens each, on average.
int gemm_tile_tokens(const Queue *queue, const Matrix *up, const Matrix *down, int tokens);

// FEW_TOKENS: both down products of a mixture, weighted and added to the residual.
typedef struct {
    Product experts, shared;
    Routing routing;
    float *residual;
} CombineJob;

void launch_combine(const Queue *queue, const CombineJob *job, int rows);

// A mixer's input. Large steps keep it as halves, since for them its traffic counts.
typedef struct {
    const void *values;
    int stride;
    bool halves;
} Projected;

// ---- Gated DeltaNet (gdn_step.cu, gdn_chunk.cu) ----

// What the chunked form needs of one head in one chunk, apart from the state.
typedef struct {
    Half solve[CHUNK_TOKENS * CHUNK_TOKENS];  // T diag(beta)
    Half scores[CHUNK_TOKENS * CHUNK_TOKENS]; // Q K' with the decays, causal
    float log_decay[CHUNK_TOKENS];            // summed from the chunk's start
} ChunkFactors;

typedef struct {
    int key_heads, value_heads;
    float epsilon;
    const float *conv, *a, *dt_bias, *norm;
    Projected projection;        // qkv | gate | alpha | beta
    float *matrices, *histories; // this layer's, in state 0
    size_t state_floats;
    Half *mixed;
    const Row *rows;
    unsigned *readers; // zero between launches: [decode row][query and key heads]
    const Prompt *prompts;
    const Chunk *chunks;
    Half *convolved;
    ChunkFactors *factors;
    Half *outputs; // bf16
} GdnJob;

void launch_gdn_step(const Queue *queue, const GdnJob *job, int rows);
void launch_gdn_chunks(const Queue *queue, const GdnJob *job, int prompts, int chunks);

// ---- Attention (attention_store.cu, attention_decode.cu, attention_prefill.cu) ----

typedef struct {
    int query_heads, kv_heads;
    float epsilon;
    KvType kv_type;
    const float *q_norm, *k_norm;
    Projected projection; // q and gate of each head | k | v
    const float *rotations;
    uint8_t *kv; // this layer's, in the first token of block 0
    size_t token_bytes;
    const Row *rows;
    const int32_t *tables;
    const AttentionWork *work;
    Half *queries;
    float *partials;     // [partial][head][HEAD_SIZE], not normalised
    float *partial_sums; // [partial][head][largest score in bits, sum]
    Half *mixed;
} AttentionJob;

void launch_attention_store(const Queue *queue, const AttentionJob *job, int rows);
void launch_attention_decode(const Queue *queue, const AttentionJob *job, int work_count);
void launch_attention_prefill(const Queue *queue, const AttentionJob *job, int work_count);
void launch_attention_hopper(const Queue *queue, const AttentionJob *job, int work_count);
void launch_attention_merge(const Queue *queue, const AttentionJob *job, int rows);

// ---- Sampling (sample.cu) ----

enum { SLICE_TOKENS = 256, MAX_SLICES = 2048 };

typedef struct {
    Sampling sampling;
    int position; // being chosen
    int history;  // its sampler's, or -1
    int mask;     // its index among the step's masks, or -1
} Draw;

typedef struct {
    float logit_max, logit_sum; // the sum of exp(logit - logit_max)
    float score_max;
    TokenValue best;
} Slice;

typedef struct {
    int vocabulary;
    const float *logits;
    int stride;
    const Draw *draws;
    const uint32_t *usable, *masks;
    TokenHistory *histories;
    Slice *slices;
    Sample *samples; // in mapped host memory
} SampleJob;

void launch_sample(const Queue *queue, const SampleJob *job, int draws);

#ifdef __cplusplus
}
#endif
