// A back end whose "model" is a hash, so that any wrong byte of a state or of KV, and any sampler that was not started
// rightly, changes the tokens. A step runs when it is collected, as late as on a GPU.
#pragma once

#include "engine/plan.h"

enum {
    TOY_VOCABULARY = 1000,
    TOY_POISON = TOY_VOCABULARY - 1, // reading it turns a sequence to NaN; it is never chosen
    TOY_TOKEN_BYTES = sizeof(uint32_t),
    TOY_STATE_BYTES = 2500, // not a whole number of pages
};

// Of `plan`, only the counts matter. Close it with engine_close().
Engine *toy_engine_open(EnginePlan plan);
// The chance of each draft, from now on; it starts at 0.
void toy_set_acceptance(Engine *engine, int percent);
// Appends the `count` tokens that it must choose after tokens[0 .. prompt_count).
void toy_expect(int32_t *tokens, int prompt_count, int count, uint64_t seed);
bool toy_state_is_poisoned(const void *state);
