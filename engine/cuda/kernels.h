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
    int shared_bytes; // the most for a block
    bool is_hopper;
    bool overlaps; // a kernel may start, and load its weights, while the one before it still runs
} Queue;

// The compute capability, as in 90, that the current card's kernels were compiled for; 0 if it can run none.
int kernels_architecture(void);
// See trace.cuh.
void trace_print_all(void);

// ---- Weights (pack.cu) ----

// How weights lie in VRAM: the file's codes, reordered for the tensor cores. See formats.cuh.
typedef enum {
    FORMAT_FP4,
    FORMAT_IQ4,
    FORMAT_Q4,
    FORMAT_Q5,
    FORMAT_Q3,
    FORMAT_Q6,
    FORMAT_Q8,
    FORMAT_MIXED,
    FORMAT_F16,
    FORMAT_F32
} Format;

enum { UNIT_ROWS = 16, UNIT_COLUMNS = 64, BAND_ROWS = 256, MAX_SOURCES = 4 };

typedef struct {
    uint8_t *units;
    Format format;
    int rows, columns; // of one expert
    int unit_bytes;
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

int format_unit_bytes(Format format);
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
    int position;
    int table;                        // where its sequence's block numbers start
    int token;                        // its index among the step's tokens, where drafts appear as they are made
    int state;                        // the state that has the h before it, or -1 if an earlier row has
    int first_partial, partial_count; // the pieces in which its attention is computed; none means whole
} Row;

// Where a state stands after the step: past `row`, and past the drafts in the next rows that are accepted.
// The first ones are the step's one-token items; the rest are the ends and captures of its prompts.
typedef struct {
    int row, drafts, position;
    int state, capture; // capture is -1 for none
    int draw;           // of `row`, if it has drafts
} Tip;

// The step's tokens, and what was drawn after them.
typedef struct {
    int32_t *tokens, *drawn;
} Tokens;

PORTABLE int accepted_drafts(const Tip *tip, const Tokens *step) {
    const int32_t *drafts = step->tokens + tip->row + 1, *drawn = step->drawn + tip->draw;
    int count = 0;
    while (count < tip->drafts && drafts[count] == drawn[count] && drawn[count + 1] >= 0)
        count++;
    return count;
}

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

// ---- Embedding and norms (embed.cu, norm.cu) ----

typedef struct {
    Tensor table;
    const Row *rows;
    const int32_t *tokens;
    float *residual;
    float frequencies[ROTARY_SIZE / 2];
    float *rotations; // [row][frequency][cos, sin]
} EmbedJob;

void launch_embed(const Queue *queue, const EmbedJob *job, int rows);

// What the MTP block keeps in the states: h, a row of the residual under `output_norm`.
typedef struct {
    const float *output_norm;
    float epsilon;
    float *saved; // in state 0
    size_t state_floats;
} HiddenJob;

// The MTP block's input: each row's embedding and the h before it, normed, side by side.
typedef struct {
    EmbedJob embed;
    HiddenJob hidden;
    int lag; // how many rows earlier the residual has that h
    const float *embedding_norm, *hidden_norm;
    Half *joined;
} JoinJob;

void launch_join(const Queue *queue, const JoinJob *job, int rows);

typedef struct {
    HiddenJob hidden;
    const float *residual;
    int width;
    const Tip *tips;
    Tokens step;
} SaveJob;

void launch_save_hidden(const Queue *queue, const SaveJob *job, int tips);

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
    bool added_is_bf16;          // and then in one split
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
    ROUTER_SPLITS = 4, // at most
    MATVEC_TOKENS = 8, // in a tile
    FEW_TOKENS = 4,    // up to here, norms, routing and the sum over experts are fused into the products
};

typedef struct {
    const uint8_t *start;
    size_t size;
} Bytes;

// Products that are independent of each other. A routed one comes first.
typedef struct {
    Product products[MAX_PRODUCTS];
    int count;
    int rows;
    Routing routing;
    NormJob norm;   // matvec, FEW_TOKENS: when set, the input is this norm's result, made on the way in
    Bytes prefetch; // matvec: weights to bring into L2 for a later kernel
    bool beside;    // runs beside the kernel before it, which has seen to it that their inputs are ready
} ProductSet;

void launch_matvec(const Queue *queue, const ProductSet *set);

// Takes neither F32 weights nor OUTPUT_ADD, and only splits of a multiple of STREAM_COLUMNS.
enum { STREAM_ROWS = 128, STREAM_COLUMNS = 128, STREAM_TOKENS = 16 };
void launch_matvec_hopper(const Queue *queue, const ProductSet *set);

// Tiles of 128 rows by 64 tokens, or of 256 by 128; the large ones take no F32 weights.
enum { GEMM_ROWS = 128, GEMM_TOKENS = 64 };
void launch_gemm(const Queue *queue, const ProductSet *set);
void launch_gemm_large(const Queue *queue, const ProductSet *set);

// One product, with rows in whole units, and neither F32 weights nor OUTPUT_ADD.
enum { HOPPER_GEMM_TOKENS = 160 };
void launch_gemm_hopper(const Queue *queue, const ProductSet *set);

// FEW_TOKENS: both down products of a mixture, weighted and added to the residual.
typedef struct {
    Product experts, shared;
    Routing routing;
    float *residual;
} CombineJob;

bool combine_fits(const Queue *queue, const Shape *model);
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

// One token's change to one head's state, kept until it is known which drafts are accepted.
typedef struct {
    float key[GDN_HEAD_SIZE], delta[GDN_HEAD_SIZE];
    float decay, padding[3];
} StateChange;

typedef struct {
    int key_heads, value_heads;
    float epsilon;
    const float *conv, *a, *dt_bias, *norm;
    Projected projection;        // qkv | gate | alpha | beta
    float *matrices, *histories; // this layer's, in state 0
    size_t state_floats;
    Half *mixed;
    const Tip *tips;
    unsigned *readers;    // zero between launches: [tip][query and key heads]
    StateChange *changes; // [row][value head]
    float *conv_inputs;   // [row][channel], kept like the changes
    const Prompt *prompts;
    const Chunk *chunks;
    Half *convolved;
    ChunkFactors *factors;
    Half *outputs; // bf16
} GdnJob;

// Leaves the state of a tip with drafts as it was.
void launch_gdn_step(const Queue *queue, const GdnJob *job, int tips);

// Advances those states, in all layers. `first` is the first layer's job.
typedef struct {
    GdnJob first;
    int layers, kept_rows; // that each layer has room for in `changes` and `conv_inputs`
    Tokens step;
} CommitJob;

void launch_gdn_commit(const Queue *queue, const CommitJob *job, int tips);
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
    int first_entry;       // of the prompts' blocks
    const int32_t *filled; // the tokens in each of those
    uint8_t *unpacked;     // room for them as halves
    const AttentionWork *work;
    Half *queries;
    float *partials;     // [partial][head][HEAD_SIZE], not normalised
    float *partial_sums; // [partial][head][largest score in bits, sum]
    Half *mixed;
} AttentionJob;

void launch_attention_store(const Queue *queue, const AttentionJob *job, int rows);
void launch_attention_decode(const Queue *queue, const AttentionJob *job, int work_count);
void launch_attention_prefill(const Queue *queue, const AttentionJob *job, int work_count);
void launch_attention_hopper(const Queue *queue, const AttentionJob *job, int blocks, int work_count);
void launch_attention_merge(const Queue *queue, const AttentionJob *job, int rows);

// ---- Sampling (sample.cu) ----

enum { SLICE_TOKENS = 256, MAX_SLICES = 2048 };

typedef struct {
    Sampling sampling;
    int position;   // being chosen
    int history;    // its sampler's, or -1
    int mask;       // where it starts among the words of the step's masks, or -1
    int token;      // the index of the token that it follows
    int drafts;     // how many tokens, up to that one, are drafts, which the history lacks
    bool is_wanted; // of a draft: it becomes the next token. Of the trunk: it enters the history at once
} Draw;

typedef struct {
    float logit_max, logit_sum; // the sum of exp(logit - logit_max)
    float score_max;
    TokenValue best;
} Slice;

typedef struct {
    int vocabulary, history_stride;
    const float *logits;
    int stride;
    const Draw *draws;
    const uint32_t *usable, *masks;
    TokenHistory *histories;
    Slice *slices;
    Tokens step;
    Sample *samples; // in mapped host memory; NULL when drafting
} SampleJob;

void launch_sample(const Queue *queue, const SampleJob *job, int draws);

// For tips with drafts: reports how many are accepted, and enters what was drawn up to there in the histories.
typedef struct {
    SampleJob sample;
    const Tip *tips;
    int count;
    int *accepted; // in mapped host memory
} AcceptJob;

void launch_accept(const Queue *queue, const AcceptJob *job);

#ifdef __cplusplus
}
#endif
