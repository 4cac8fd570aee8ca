// The CPU's sampler against the rules of engine/sampling.h.
#include "common/memory.h"
#include "engine/cpu/cpu.h"
#include "tests/unit/check.h"
#include "tests/unit/rig.h"

enum { SIZE = 8, DRAWS = 40000, UNUSED = 7 };

static const int32_t token_types[SIZE] = {1, 1, 1, 1, 1, 1, 3, TOKEN_UNUSED};
static const Vocabulary vocabulary = {.token_count = SIZE, .token_types = token_types};
static const double shares[SIZE] = {10, 40, 5, 20, 10, 12, 3, 100};

static Sample choose(Sampler *sampler, const uint32_t *mask, int position) {
    float logits[SIZE], scratch[2 * SIZE];
    for (int i = 0; i < SIZE; i++)
        logits[i] = (float)log(shares[i]);
    return cpu_sample(&kernels_portable, &vocabulary, sampler, logits, mask, position, scratch);
}

// The tokens in `kept` must come up by their tempered shares, and no other ever.
static void check_distribution(Sampling sampling, const uint32_t *mask, unsigned kept) {
    int counts[SIZE] = {0};
    for (int position = 0; position < DRAWS; position++)
        counts[choose(&(Sampler){sampling}, mask, position).token]++;
    double weights[SIZE], total = 0;
    for (int i = 0; i < SIZE; i++) {
        weights[i] = kept >> i & 1 ? pow(shares[i], 1 / sampling.temperature) : 0;
        total += weights[i];
    }
    for (int i = 0; i < SIZE; i++)
        CHECK_NEAR(counts[i], DRAWS * weights[i] / total, 4 * sqrt(DRAWS * weights[i] / total));
}

TEST(draws_follow_the_filtered_distribution) {
    check_distribution((Sampling){1, 1, 0, 1}, NULL, 0x7f);
    check_distribution((Sampling){2, 0.5f, 0, 1}, NULL, 0x7f);
    check_distribution((Sampling){3, 2, 3, 1}, NULL, 0x2a);
    check_distribution((Sampling){4, 1, 4, 1}, NULL, 0x3b); // the fourth place is a tie
    check_distribution((Sampling){5, 1, 0, 0.65f}, NULL, 0x2a);
    check_distribution((Sampling){6, 1, 3, 0.65f}, NULL, 0x0a); // of the mass that top_k kept
    check_distribution((Sampling){7, 1, 0, 1, 0.28f}, NULL, 0x2a);
    check_distribution((Sampling){8, 1, 0, 0}, NULL, 0x02);
    check_distribution((Sampling){9, 1, 2, 1}, &(uint32_t){0xe5}, 0x21);
}

TEST(log_probabilities_are_of_the_raw_logits) {
    TokenHistory history[SIZE] = {[2] = {.bias = 50}};
    Sample sample = choose(&(Sampler){{1, 1e-40f, 0, 1, .repetition_penalty = 1, .top_logprobs = 6}, history}, NULL, 0);
    CHECK_EQUAL(sample.token, 2);
    CHECK_NEAR(sample.logprob, log(5 / 200.0), 1e-6);
    const int order[] = {UNUSED, 1, 3, 5, 0, 4};
    for (int i = 0; i < 6; i++) {
        CHECK_EQUAL(sample.top[i].token, order[i]);
        CHECK_NEAR(sample.top[i].value, log(shares[order[i]] / 200), 1e-6);
    }
    CHECK_EQUAL(choose(&(Sampler){GREEDY}, &(uint32_t){1 << UNUSED}, 0).token, -1);
}

static void give_logits(void *context, int layer, Tap tap, float *values, int rows, int columns) {
    (void)context, (void)layer, (void)rows;
    for (int i = 0; tap == TAP_LOGITS && i < columns; i++)
        values[i] = i < 4 ? 8 - (float)i : -100;
}

// Tokens 0 to 3 have the logits 8 to 5. Token 0 is in the prompt, and token 1 has been generated once.
static void check_penalties(Engine *engine, Sampling sampling, const char *expected) {
    engine_start_sampler(engine, 0,
                         &(SamplerStart){sampling, .tokens = (int32_t[]){0, 1}, .token_count = 2, .prompt_count = 1});
    char chosen[6] = "";
    for (int i = 0; i < 5; i++)
        chosen[i] = (char)('0' + rig_run(engine, (StepItem){0, 0, (int32_t[]){0}, 1, (int32_t[]){0}}).token);
    CHECK_STRING(chosen, expected);
}

TEST(penalties_count_the_prompt_and_the_reply_as_they_should) {
    Model *model = rig_model(TINY_MODEL_PATH);
    Engine *engine = rig_engine(model, (EngineOptions){DEVICE_CPU});
    engine_set_probe(engine, give_logits, NULL);
    check_penalties(engine, (Sampling){.presence_penalty = 4, .repetition_penalty = 1}, "02300");
    check_penalties(engine, (Sampling){.frequency_penalty = 1.25f, .repetition_penalty = 1}, "00210");
    check_penalties(engine, (Sampling){.repetition_penalty = 2}, "23000");
    check_penalties(engine, GREEDY, "00000");
    engine_close(engine);
    model_close(model);
}
