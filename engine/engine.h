// The engine runs steps of a model on one device. It owns numbered recurrent states, KV blocks and samplers; the
// caller decides what each holds. One thread drives it; only engine_read() and engine_write() may come from others.
#pragma once

#include "engine/layout.h"
#include "engine/sampling.h"

typedef struct Engine Engine;

enum { DEVICE_CPU = -1, MAX_CAPTURES = 4 };

// A zero asks for a default that suits the device.
typedef struct {
    int device; // DEVICE_CPU or a CUDA device's number
    KvType kv_type;
    int context;     // the longest sequence
    int slots;       // sequences in one step, and samplers
    int step_tokens; // tokens in one step
    size_t memory;   // everything on the device; on the CPU, states and KV only
    int threads;     // CPU only
    int drafts;      // the most that an item may ask for; 0 is off, and the MTP block is then ignored
} EngineOptions;

// How the memory is divided. There are more states than slots, the rest being for checkpoints, and there are blocks
// for at least one sequence of `context` tokens and a spare.
typedef struct {
    KvType kv_type;
    int context, slots, step_tokens;
    int drafts; // 0 too when the model has no MTP block; states and KV have its parts only when above 0
    int state_count, block_count;
    size_t state_bytes, token_bytes; // a block has BLOCK_TOKENS * token_bytes
    size_t weight_bytes, scratch_bytes, total_bytes;
} EnginePlan;

// Saves the state as it is after the item's first `tokens` tokens into another state.
typedef struct {
    int tokens; // 1 to token_count, rising
    int state;
} Capture;

// The mask for the token that follows an item's first `count` drafts, or NULL to refuse the last of them. It is called
// within engine_submit(), on any thread, with a rising count; the item's earlier masks are then no longer needed.
typedef const uint32_t *MaskAfter(void *context, const int32_t *drafts, int count);

// One sequence's part of a step.
typedef struct {
    int state;    // holds the sequence at `position` (anything, at position 0) and is advanced in place
    int position; // tokens consumed so far
    const int32_t *tokens;
    int token_count;
    const int32_t *blocks; // covers position + token_count tokens; the new tokens' KV is written there
    Capture captures[MAX_CAPTURES];
    int capture_count;
    int sampler;          // chooses the token that follows, or -1 for none
    const uint32_t *mask; // NULL, or a bit for each token that may be chosen
    int draft_count;      // 0 to EnginePlan.drafts
    int draft_vocabulary; // drafts are among the ids below this multiple of 256 (or a larger one of the step); 0 is all
    MaskAfter *mask_after; // for an item with both a mask and drafts
    void *mask_context;
} StepItem;

// Only the leading one-token items may draft, and they need a sampler and have no capture. Blocks, context and
// step_tokens must cover 1 + draft_count tokens. The MTP block drafts by the sampler's own rules and noise, the first
// draft under the mask. The trunk then runs the token and its drafts (a probe sees all those rows, and nothing of the
// MTP block), and samples as plain decoding would, each row under its own mask. A draft is accepted when those before
// it are, it is what was sampled there, it is not a control token, and its own row yields a token. So the text is the
// same with and without drafts, and a state never runs past the end of a turn.
typedef struct {
    int count; // 1 + the accepted drafts, which is how far a drafting item's state has advanced; 0 without a sampler
    Sample samples[MAX_DRAFTS + 1];
} StepResult;

// Where a sampler starts. `tokens` is the prompt and then whatever has been generated already.
typedef struct {
    Sampling sampling;
    const TokenValue *biases;
    int bias_count;
    const int32_t *tokens;
    int token_count, prompt_count;
} SamplerStart;

// Bytes of one state or one KV block.
typedef struct {
    enum { REGION_STATE, REGION_BLOCK } kind;
    int index;
    size_t offset, size;
} Region;

// The values between kernels, in the order they arise. Each has a row for every token of the step, in item order.
typedef enum {
    TAP_RESIDUAL,      // entering a layer; at layer == layer_count, leaving the trunk
    TAP_MIXER_INPUT,   // normed
    TAP_PROJECTION,    // GDN: qkv | gate | alpha | beta. Attention: q | k | v
    TAP_MIXED,         // the input of mixer_output
    TAP_FFN_RESIDUAL,  // after the mixer's result is added
    TAP_FFN_INPUT,     // normed
    TAP_ROUTER,        // the experts' logits, then the shared expert's; not in a dense model
    TAP_SHARED_HIDDEN, // the input of shared.down
    TAP_EXPERT_HIDDEN, // the inputs of experts.down, best expert first, the lowest on a tie; not in a dense model
    TAP_LOGITS,        // at layer == layer_count; rows only for the items that sample
    TAP_COUNT,
} Tap;

// Sees the values at a tap and may change them; the step goes on with what it leaves. For tests and reports: slow.
typedef void Probe(void *context, int layer, Tap tap, float *values, int rows, int columns);

// CUDA devices that can be used: 0 with no driver, or in a build without CUDA.
int engine_gpu_count(void);

// Works out the plan without loading anything. Fails, with the sizes, when the memory is too small.
bool engine_plan_for(const Model *model, const EngineOptions *options, EnginePlan *plan, Error *error);

// The model must outlive the engine.
Engine *engine_open(const Model *model, const EngineOptions *options, Error *error);
void engine_close(Engine *engine);
const EnginePlan *engine_plan(const Engine *engine);
const char *engine_device_name(const Engine *engine);

// Between steps. The sampler then counts the tokens that it chooses.
void engine_start_sampler(Engine *engine, int sampler, const SamplerStart *start);

// A step is submitted, then collected; the caller may work in between, and the items need not outlive the submit.
// The same items in the same order give the same bits, whichever states, blocks and samplers they use. Put the
// one-token items first: that is the fast path. There is a result for each item.
// A failed collect means that the device is lost.
void engine_submit(Engine *engine, const StepItem *items, int item_count);
bool engine_collect(Engine *engine, StepResult *results, Error *error);

// Copies `from` to the same place in another state or block. Between steps; later calls see the result.
void engine_copy(Engine *engine, Region from, int to_index);

// Move bytes to and from the host, from any thread, beside the steps and without delaying them. They return when the
// bytes have moved. No step in flight may write the region (or, for engine_write, read it).
bool engine_read(Engine *engine, Region region, void *bytes, Error *error);
bool engine_write(Engine *engine, Region region, const void *bytes, Error *error);

// Host memory that the two calls above move at full speed. Slow to get: allocate at start.
void *engine_host_alloc(Engine *engine, size_t size, Error *error);
void engine_host_free(Engine *engine, void *bytes);

// Between steps. NULL removes it.
void engine_set_probe(Engine *engine, Probe *probe, void *context);
