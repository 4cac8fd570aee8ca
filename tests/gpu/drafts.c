// Speculation. Each back end drafts for itself, so these compare whole replies and not taps.
#include "common/memory.h"
#include "tests/gpu/compare.h"
#include "tests/unit/rig.h"

#include <stdio.h>

enum { MASK_PERIOD = 11 };

// A near tie may part the back ends in any round. A wrong MTP block parts them in about half.
static const double least_agreement = 0.85;

// Hot enough that some drafts are rejected and, on seeded weights, that the shared noise has some accepted.
static Sampling sampling_for(const Model *model, int number) {
    Sampling sampling = {(uint64_t)number, model->is_seeded ? 8 : 2, .top_p = 1, .repetition_penalty = 1,
                         .top_logprobs = 2};
    if (number % 3 == 1)
        sampling.temperature = 0;
    if (number % 3 == 2)
        sampling =
            (Sampling){(uint64_t)number, sampling.temperature, 900 * !model->is_seeded, 0.98f, 0, 1.5f, 0.5f, 1.25f};
    return sampling;
}

static void compare_bits(const Pair *pair, int number, int mask_period, int length, Scores *scores) {
    const EnginePlan *plan = engine_plan(pair->subject);
    Reply replies[] = {{0}, {1}, {2, .refusal_period = mask_period ? 3 : 0}, {3}, {3, 256}};
    void *states[COUNT_OF(replies)], *kvs[COUNT_OF(replies)];
    Sampling sampling = sampling_for(pair->model, number);
    for (size_t i = 0; i < COUNT_OF(replies); i++) {
        Reply *reply = &replies[i];
        reply->mask_period = mask_period;
        rig_ask(pair->subject, pair->model, 0, "Tell a story.", sampling, reply);
        rig_reply(pair->subject, reply, 1, length, NULL);
        states[i] = rig_read_state(pair->subject, 0);
        kvs[i] = rig_read_kv(pair->subject, reply->blocks, 0, reply->position);
        snprintf(scores->place, sizeof scores->place, "drafts, sampling %d%s, %d drafts among %d", number,
                 mask_period ? " under masks" : "", reply->drafts, reply->draft_vocabulary);
        int same = 0;
        while (same < length &&
               samples_are_equal(&reply->samples[same], &replies[0].samples[same], sampling.top_logprobs))
            same++;
        if (same < length)
            scores_fault(scores, "sample %d differs from that without drafts", same);
        else if (memcmp(states[i], states[0], plan->state_bytes) != 0)
            scores_fault(scores, "the state differs from that without drafts");
        else if (memcmp(kvs[i], kvs[0], reply->position * plan->token_bytes) != 0)
            scores_fault(scores, "the KV differs from that without drafts");
    }
    for (size_t i = 0; i < COUNT_OF(replies); i++) {
        free(states[i]);
        free(kvs[i]);
    }
}

typedef struct {
    int agreed, parted;          // rounds, up to each reply's first difference
    int accepted[2], drafted[2]; // by the reference and by the subject
} Tally;

static bool agree(const Reply *expected, const Reply *actual, Tally *tally) {
    for (int round = 0, at = 1; round < expected->rounds; round++) {
        bool same = expected->counts[round] == actual->counts[round];
        for (int i = at - 1; same && i < at + expected->counts[round]; i++)
            same = expected->samples[i].token == actual->samples[i].token;
        ++*(same ? &tally->agreed : &tally->parted);
        if (!same)
            return false;
        at += expected->counts[round];
    }
    return true;
}

// Only the first layer is free of the choices of experts, which nothing pins here. A wrong rollback shows in any.
static void compare_first_layer(const Pair *pair, int state, Scores *scores) {
    const Shape *shape = &pair->model->shape;
    float *expected = rig_read_state(pair->reference, state), *actual = rig_read_state(pair->subject, state);
    size_t conv = state_conv_offset(shape, 0);
    scores_compare(scores, SCORE_STATE, actual, expected, NULL, 1, state_matrix_offset(shape, 1));
    scores_compare(scores, SCORE_CONV, actual + conv, expected + conv, NULL, CONV_WIDTH - 1,
                   (size_t)gdn_conv_channels(shape));
    free(expected);
    free(actual);
}

static void compare_batch(const Pair *pair, int count, bool is_mixed, int length, Tally *tally, Scores *scores) {
    Reply *replies[] = {memory_zeroed((size_t)count, sizeof(Reply)), memory_zeroed((size_t)count, sizeof(Reply))};
    int32_t *tokens = rig_tokens(pair->model, DRAFT_PROMPT_TOKENS, 1), block = REPLY_BLOCKS * count;
    StepItem prompt = {count, 0, tokens, DRAFT_PROMPT_TOKENS, &block, .sampler = -1};
    for (int side = 0; side < 2; side++) {
        Engine *engine = side ? pair->subject : pair->reference;
        for (int i = 0; i < count; i++) {
            char message[64];
            snprintf(message, sizeof message, i % 3 == 1 ? "Count from %d to 200." : "Item %d.\nTell a story.",
                     i * 7 + count);
            replies[side][i].drafts = is_mixed ? (i * 3 + 2) % (MAX_DRAFTS + 1) : MAX_DRAFTS;
            // Greedy drafts of seeded weights are all rejected, whatever they are, so they would tell nothing.
            int number = 3 * count + i + (pair->model->is_seeded && i % 3 == 1);
            rig_ask(engine, pair->model, i, message, sampling_for(pair->model, number), &replies[side][i]);
            bool has_masks = is_mixed || count % 2; // an equal batch runs as graphs, with masks and without
            replies[side][i].mask_period = has_masks && i % 4 < 2 ? MASK_PERIOD : 0;
            replies[side][i].refusal_period = has_masks && i % 4 == 1 ? 3 : 0;
        }
        rig_reply(engine, replies[side], count, length, is_mixed ? &prompt : NULL);
        for (int i = 0; i < count; i++) {
            tally->accepted[side] += length - 1 - replies[side][i].rounds;
            tally->drafted[side] += replies[side][i].drafted;
        }
    }
    for (int i = 0; i < count; i++) {
        snprintf(scores->place, sizeof scores->place, "drafts, %s batch of %d, reply %d", is_mixed ? "mixed" : "equal",
                 count, i);
        if (agree(&replies[0][i], &replies[1][i], tally))
            compare_first_layer(pair, i, scores);
    }
    free(tokens);
    free(replies[0]);
    free(replies[1]);
}

void compare_drafts(const Pair *pair, bool quick, Scores *scores) {
    for (int number = 0; number < (quick ? 1 : 3); number++) {
        compare_bits(pair, number, 0, quick ? 7 : 30, scores);
        compare_bits(pair, number, MASK_PERIOD, quick ? 7 : 30, scores);
    }
    const int counts[] = {2, 5, DRAFT_BATCH};
    Tally tally = {0};
    for (size_t i = 0; i < (quick ? 1 : COUNT_OF(counts)); i++)
        for (int is_mixed = 0; is_mixed < 2; is_mixed++)
            compare_batch(pair, counts[i], is_mixed, quick ? 9 : 16, &tally, scores);
    double rates[] = {(double)tally.accepted[0] / tally.drafted[0], (double)tally.accepted[1] / tally.drafted[1]};
    snprintf(scores->place, sizeof scores->place, "drafts");
    if (tally.agreed < least_agreement * (tally.agreed + tally.parted) || (!quick && fabs(rates[0] - rates[1]) > 0.1))
        scores_fault(scores, "the back ends draft too differently");
    printf("drafts: %.2f accepted, %.2f by the reference; %d of %d rounds agree%s\n", rates[1], rates[0], tally.agreed,
           tally.agreed + tally.parted, scores->fault_count ? " FAIL" : "");
}
