// The ways in which a back end is compared with the reference.
#pragma once

#include "tests/gpu/scenario.h"
#include "tests/gpu/scores.h"

typedef struct {
    const Model *model;
    Engine *reference, *subject;
    Stock stock;
} Pair;

enum {
    // Every tap is compared and then overwritten with the reference's, so each kernel is judged alone.
    MODE_KERNELS = 1,
    // Errors run on to the logits, whose KL is measured. Only near-tied choices of experts are pinned.
    MODE_FREE = 2,
    // Without a probe, and under other numbers for states, blocks and samplers, the bits are those with an idle probe.
    MODE_BITS = 4,
};

void compare_scenario(const Pair *pair, const Scenario *scenario, int modes, Scores *scores);

// Both are given the same logits. The engines need SAMPLER_BATCH slots and blocks.
enum { SAMPLER_BATCH = 12 };
void compare_samplers(const Pair *pair, int rounds, Scores *scores);

// One stream has the same bits with any drafts, and batches draft as the reference does. The engines need a slot and
// REPLY_BLOCKS blocks for each of DRAFT_BATCH + 1 sequences, and steps with room for their drafts and a prompt.
enum { DRAFT_BATCH = 20, DRAFT_PROMPT_TOKENS = 21 };
void compare_drafts(const Pair *pair, bool quick, Scores *scores);

// Allows for rounding in the log-probabilities.
void compare_sample(Scores *scores, const Sample *actual, const Sample *expected, int top_count);
