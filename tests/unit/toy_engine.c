#include "tests/unit/toy_engine.h"

#include "common/memory.h"

#include <assert.h>
#include <string.h>

enum { STATE_WORDS = TOY_STATE_BYTES / sizeof(uint32_t) };

typedef struct {
    Engine engine;
    uint32_t *states, *kv;
    uint64_t *seeds; // of each sampler, plus the tokens that it has chosen
    StepItem *items;
    int item_count;
    int acceptance_percent;
    uint64_t drafts;
} Toy;

static const Model toy_model = {.shape.vocabulary_size = TOY_VOCABULARY};

// Zero stands for NaN, and stays.
static uint32_t advance(uint32_t hash, int32_t token) {
    return hash && token != TOY_POISON ? (uint32_t)mix_bits((uint64_t)hash << 32 | (uint32_t)token) | 1 : 0;
}

static int32_t choose(uint32_t hash, uint32_t kv_sum, uint64_t seed) {
    return hash ? (int32_t)(mix_bits(((uint64_t)hash << 32 | kv_sum) + seed) % TOY_POISON) : -1;
}

void toy_expect(int32_t *tokens, int prompt_count, int count, uint64_t seed) {
    uint32_t hash = 1, kv_sum = 0;
    for (int i = 0; i < prompt_count + count - 1; i++) {
        hash = advance(hash, tokens[i]);
        kv_sum += hash;
        if (i + 1 >= prompt_count)
            tokens[i + 1] = choose(hash, kv_sum, seed++);
    }
}

bool toy_state_is_poisoned(const void *state) {
    return memcmp(state, &(uint32_t){0}, sizeof(uint32_t)) == 0;
}

static uint32_t *state_at(const Toy *toy, int index) {
    return toy->states + (size_t)index * STATE_WORDS;
}

static void store_state(const Toy *toy, int index, uint32_t hash) {
    for (int i = 0; i < STATE_WORDS; i++)
        state_at(toy, index)[i] = hash;
}

static uint32_t *kv_at(const Toy *toy, const StepItem *item, int position) {
    return toy->kv + (size_t)item->blocks[position / BLOCK_TOKENS] * BLOCK_TOKENS + position % BLOCK_TOKENS;
}

static int32_t run_item(const Toy *toy, const StepItem *item) {
    const uint32_t *state = state_at(toy, item->state);
    assert(item->position == 0 || memcmp(state, state + 1, TOY_STATE_BYTES - sizeof *state) == 0);
    uint32_t hash = item->position ? state[0] : 1, kv_sum = 0;
    for (int i = 0, capture = 0; i < item->token_count; i++) {
        hash = *kv_at(toy, item, item->position + i) = advance(hash, item->tokens[i]);
        if (capture < item->capture_count && item->captures[capture].tokens == i + 1)
            store_state(toy, item->captures[capture++].state, hash);
    }
    store_state(toy, item->state, hash);
    for (int i = 0; i < item->position + item->token_count; i++)
        kv_sum += *kv_at(toy, item, i);
    return choose(hash, kv_sum, toy->seeds[item->sampler]++);
}

static void run_with_drafts(Toy *toy, StepItem item, StepResult *result) {
    for (int i = 1; i <= item.draft_count; i++)
        *kv_at(toy, &item, item.position + i) = 0;
    result->samples[0].token = run_item(toy, &item);
    for (result->count = 1; result->count <= item.draft_count; result->count++) {
        if ((int)(mix_bits(++toy->drafts) % 100) >= toy->acceptance_percent)
            break;
        item.position++;
        item.tokens = &result->samples[result->count - 1].token;
        result->samples[result->count].token = run_item(toy, &item);
    }
}

void toy_set_acceptance(Engine *engine, int percent) {
    ((Toy *)engine)->acceptance_percent = percent;
}

static void submit(Engine *engine, const StepItem *items, int item_count) {
    Toy *toy = (Toy *)engine;
    assert(toy->item_count == 0);
    memcpy(toy->items, items, (size_t)item_count * sizeof *items);
    toy->item_count = item_count;
}

static bool collect(Engine *engine, StepResult *results, Error *error) {
    (void)error;
    Toy *toy = (Toy *)engine;
    for (int i = 0; i < toy->item_count; i++)
        run_with_drafts(toy, toy->items[i], &results[i]);
    toy->item_count = 0;
    return true;
}

// A history comes with any penalty, and counts the tokens generated so far.
static void start_sampler(Engine *engine, int sampler, const Sampling *sampling, const TokenHistory *history) {
    Toy *toy = (Toy *)engine;
    assert(toy->item_count == 0);
    toy->seeds[sampler] = sampling->seed;
    for (int i = 0; history && i < TOY_VOCABULARY; i++)
        toy->seeds[sampler] += history[i].seen / 2;
}

static uint8_t *bytes_at(const Engine *engine, Region region, int index) {
    const Toy *toy = (const Toy *)engine;
    uint32_t *start = region.kind == REGION_STATE ? state_at(toy, index) : toy->kv + (size_t)index * BLOCK_TOKENS;
    return (uint8_t *)start + region.offset;
}

static void copy(Engine *engine, Region from, int to_index) {
    assert(((Toy *)engine)->item_count == 0);
    memcpy(bytes_at(engine, from, to_index), bytes_at(engine, from, from.index), from.size);
}

static bool read_region(Engine *engine, Region region, void *bytes, Error *error) {
    (void)error;
    memcpy(bytes, bytes_at(engine, region, region.index), region.size);
    return true;
}

static bool write_region(Engine *engine, Region region, const void *bytes, Error *error) {
    (void)error;
    memcpy(bytes_at(engine, region, region.index), bytes, region.size);
    return true;
}

static void close_toy(Engine *engine) {
    Toy *toy = (Toy *)engine;
    free(toy->states);
    free(toy->kv);
    free(toy->seeds);
    free(toy->items);
    free(toy);
}

Engine *toy_engine_open(EnginePlan plan) {
    static const Backend backend = {.close = close_toy,
                                    .start_sampler = start_sampler,
                                    .submit = submit,
                                    .collect = collect,
                                    .copy = copy,
                                    .read = read_region,
                                    .write = write_region};
    plan.state_bytes = TOY_STATE_BYTES;
    plan.token_bytes = TOY_TOKEN_BYTES;
    Toy *toy = memory_alloc(1, sizeof *toy);
    *toy = (Toy){
        .engine = {&backend, &toy_model, plan},
        .states = memory_zeroed((size_t)plan.state_count, TOY_STATE_BYTES),
        .kv = memory_zeroed((size_t)plan.block_count * BLOCK_TOKENS, TOY_TOKEN_BYTES),
        .seeds = memory_zeroed((size_t)plan.slots, sizeof(uint64_t)),
        .items = memory_alloc((size_t)plan.slots, sizeof(StepItem)),
    };
    return &toy->engine;
}
