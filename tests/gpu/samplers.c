// Gives both back ends the same logits, under every kind of sampling, and expects the same tokens.
#include "common/memory.h"
#include "engine/model/seeded.h"
#include "tests/gpu/compare.h"
#include "tests/unit/check.h"
#include "tests/unit/rig.h"

#include <stdio.h>

enum { SAMPLER_STEPS = 6, FAVOURITES = 8, PROMPT_TOKENS = 5 };

typedef enum {
    USUAL,
    FLAT,
    TIED,
    EQUAL,
    PEAKED,
    HUGE_VALUES,
    BEST_UNUSED,
    NOT_A_NUMBER,
    INFINITE,
    PATTERN_COUNT
} Pattern;
typedef enum { MASK_NONE, MASK_HALF, MASK_FEW, MASK_ONE, MASK_EMPTY, MASK_COUNT } MaskKind;

// The penalties are powers of two, so that a tie does not hang on how the arithmetic is fused.
static const struct {
    Sampling sampling;
    bool has_bias;
} settings[] = {
    {{0, 0, 0, 1, 0, 0, 0, 1, 0}},
    {{0, 1, 0, 1, 0, 0, 0, 1, 5}},
    {{0, 1, 20, 0.95f, 0, 0, 0, 1, 0}},
    {{0, 0, 0, 1, 0, 2, 0.5f, 2, 20}, true},
    {{0, 0.7f, 20, 0.8f, 0, 1.5f, 0, 1, 1}},
    {{0, 1, 1, 1, 0, 0, 0, 1, 0}},
    {{0, 1.5f, 700, 1, 0, 0, 0, 1, 0}},
    {{0, 1, 0, 0.9f, 0, 0, 0, 1, 20}},
    {{0, 2, 0, 0.31f, 0, 0, 0, 0.5f, 0}},
    {{0, 1, 0, 1, 0.05f, 0, 0, 1, 0}},
    {{0, 0.8f, 40, 0.9f, 0.02f, -1, 0.25f, 2, 3}, true},
    {{0, 1, 1 << 20, 1e-6f, 0, 0, 0, 1, 0}},
    {{0, 1e-4f, 0, 1, 0, 0, 0, 1, 0}},
    {{0, 0, 0, 1, 0, 0, 0, 1, 20}},
    {{0, 1, 0, 1, 1, 0, 0, 1, 0}},
    {{0, 1, 0, 1, 0, 0, 2, 1, 0}, true},
    {{0, 0, 20, 0.5f, 0.5f, 0, 0, 4, 0}},
};

typedef struct {
    int setting;
    Pattern pattern;
    MaskKind mask;
} Draw;

void compare_sample(Scores *scores, const Sample *actual, const Sample *expected, int top_count) {
    for (int i = -1; i < (expected->token < 0 ? 0 : top_count); i++) {
        TokenValue got = i < 0 ? (TokenValue){actual->token, actual->logprob} : actual->top[i];
        TokenValue wanted = i < 0 ? (TokenValue){expected->token, expected->logprob} : expected->top[i];
        if (got.token == wanted.token &&
            (wanted.token < 0 || fabsf(got.value - wanted.value) <= 1e-3f + 1e-5f * fabsf(wanted.value)))
            continue;
        scores_fault(scores, "%s %d is token %d at %g, not %d at %g", i < 0 ? "choice" : "alternative", i < 0 ? 0 : i,
                     got.token, got.value, wanted.token, wanted.value);
        return;
    }
}

// These tokens lead at every step, so that the penalties have something to act on.
static int32_t favourite(int index, int vocabulary_size) {
    return (int32_t)((int64_t)(vocabulary_size - 300) * (index % FAVOURITES) / (FAVOURITES - 1));
}

static void make_logits(Pattern pattern, uint64_t seed, int count, float *logits) {
    static const float deviations[PATTERN_COUNT] = {
        [USUAL] = 3, [FLAT] = 0.1f, [TIED] = 2, [PEAKED] = 1, [HUGE_VALUES] = 40, [BEST_UNUSED] = 3};
    for (int i = 0; i < count; i++)
        logits[i] = seeded_normal(seed, (uint64_t)i) * deviations[pattern];
    for (int i = 0; i < FAVOURITES; i++)
        logits[favourite(i, count)] =
            logits[favourite(i, count)] / 8 + (pattern == PEAKED ? 25 : 3.4f * deviations[pattern]);
    for (int i = 0; pattern == TIED && i < count; i++)
        logits[i] = rintf(logits[i]) - 5;
    if (pattern == BEST_UNUSED)
        logits[count - 1] = 30;
    if (pattern == NOT_A_NUMBER || pattern == INFINITE)
        logits[seed % (uint64_t)count] = pattern == INFINITE ? INFINITY : NAN;
}

static void make_mask(MaskKind kind, uint64_t seed, int count, uint32_t *mask) {
    for (int word = 0; word < (count + 31) / 32; word++)
        mask[word] = kind == MASK_HALF ? (uint32_t)check_random(&seed) : 0;
    for (int i = 0; i < (kind == MASK_FEW ? 9 : kind == MASK_ONE); i++) {
        uint64_t token = check_random(&seed) % (uint64_t)count;
        mask[token / 32] |= 1u << token % 32;
    }
}

static void give_logits(void *context, int layer, Tap tap, float *values, int rows, int columns) {
    (void)layer;
    if (tap == TAP_LOGITS)
        memcpy(values, context, (size_t)rows * columns * sizeof(float));
}

static void start(const Pair *pair, int sampler, int setting, uint64_t seed) {
    int count = pair->model->shape.vocabulary_size;
    const int32_t tokens[] = {
        favourite(0, count), 7, favourite(1, count), favourite(1, count), 9, favourite(1, count), favourite(2, count),
        favourite(2, count)};
    const TokenValue biases[] = {{favourite(3, count), -100}, {favourite(4, count), 1}, {11, 10}};
    SamplerStart from = {
        settings[setting].sampling, biases,       settings[setting].has_bias ? (int)COUNT_OF(biases) : 0, tokens,
        (int)COUNT_OF(tokens),      PROMPT_TOKENS};
    from.sampling.seed = seed;
    engine_start_sampler(pair->reference, sampler, &from);
    engine_start_sampler(pair->subject, sampler, &from);
}

// The first step has prompts, where a choice's position is not the item's. A lost sequence is started again.
static void run_round(const Pair *pair, int round, uint64_t *seed, Scores *scores) {
    int count = pair->model->shape.vocabulary_size, words = (count + 31) / 32;
    int batch = round % 4 == 3 ? 1 + round / 4 % 3 : SAMPLER_BATCH;
    float *logits = memory_alloc((size_t)batch * count, sizeof(float));
    uint32_t *masks = memory_alloc((size_t)batch * words, sizeof(uint32_t));
    int32_t *blocks = rig_blocks(0, batch), *tokens = rig_tokens(pair->model, 3, 0);
    Draw draws[SAMPLER_BATCH];
    StepItem items[SAMPLER_BATCH];
    Sample expected[SAMPLER_BATCH], actual[SAMPLER_BATCH];
    for (int i = 0; i < batch; i++) {
        draws[i].setting = (round * SAMPLER_BATCH + i) % (int)COUNT_OF(settings);
        items[i] = (StepItem){i, 0, tokens, 1 + i * 3 / batch, blocks + i, .sampler = batch - 1 - i};
        start(pair, items[i].sampler, draws[i].setting, check_random(seed));
    }
    engine_set_probe(pair->reference, give_logits, logits);
    engine_set_probe(pair->subject, give_logits, logits);
    for (int step = 0; step < SAMPLER_STEPS; step++) {
        for (int i = 0; i < batch; i++) {
            draws[i].pattern = check_random(seed) % 3 ? (Pattern)(check_random(seed) % PATTERN_COUNT) : USUAL;
            draws[i].mask = check_random(seed) % 3 ? MASK_NONE : (MaskKind)(check_random(seed) % MASK_COUNT);
            make_logits(draws[i].pattern, check_random(seed), count, logits + (size_t)i * count);
            make_mask(draws[i].mask, check_random(seed), count, masks + i * words);
            items[i].mask = draws[i].mask == MASK_NONE ? NULL : masks + i * words;
        }
        rig_step(pair->reference, items, batch, expected);
        rig_step(pair->subject, items, batch, actual);
        for (int i = 0; i < batch; i++) {
            snprintf(scores->place, sizeof scores->place,
                     "samplers, round %d, step %d, item %d, setting %d, pattern %d, mask %d", round, step, i,
                     draws[i].setting, draws[i].pattern, draws[i].mask);
            compare_sample(scores, &actual[i], &expected[i], settings[draws[i].setting].sampling.top_logprobs);
            if (expected[i].token < 0 || expected[i].token != actual[i].token)
                start(pair, items[i].sampler, draws[i].setting, check_random(seed));
            items[i].position += items[i].token_count;
            items[i].token_count = 1;
        }
    }
    engine_set_probe(pair->reference, NULL, NULL);
    engine_set_probe(pair->subject, NULL, NULL);
    free(logits);
    free(masks);
    free(blocks);
    free(tokens);
}

void compare_samplers(const Pair *pair, int rounds, Scores *scores) {
    uint64_t seed = 1;
    for (int round = 0; round < rounds; round++)
        run_round(pair, round, &seed, scores);
}
