// How a token is chosen, for both back ends.
//
// 1. Tokens of type TOKEN_UNUSED, and those outside the step's mask, are ruled out.
// 2. sampling_adjust() applies the bias and the penalties. At temperature 0 the largest wins, the lowest id on a tie.
// 3. Scores are divided by the temperature. min_p, top_k and top_p, in that order, each keep the tokens at or above
//    a threshold, so ties stay together. top_p measures the mass of what the other two kept.
// 4. The winner is the largest score + sampling_noise(). It depends on the seed and the position alone, so any node
//    can continue a stream.
//
// Log-probabilities are those of the model's raw logits, over the whole vocabulary.
#pragma once

#include "common/portable.h"

#include <math.h>
#include <stdbool.h>
#include <stdint.h>

enum { MAX_TOP_LOGPROBS = 20, MAX_DRAFTS = 3 };

typedef struct {
    uint64_t seed;
    float temperature;
    int top_k;                                 // 0 is off
    float top_p;                               // 1 is off
    float min_p;                               // 0 is off
    float presence_penalty, frequency_penalty; // on generated tokens; 0 is off
    float repetition_penalty;                  // on prompt and generated tokens; 1 is off
    int top_logprobs;                          // how many alternatives to report
} Sampling;

typedef struct {
    int32_t token;
    float value;
} TokenValue;

// What a sampler remembers about one token of the vocabulary.
typedef struct {
    float bias;
    uint32_t seen; // twice the times it was generated, plus 1 if it is in the prompt
} TokenHistory;

typedef struct {
    int32_t token; // -1 when the logits were not finite or no token was allowed: the sequence is lost
    float logprob;
    TokenValue top[MAX_TOP_LOGPROBS]; // the first Sampling.top_logprobs, likeliest first, the lowest id on a tie
} Sample;

PORTABLE float sampling_adjust(const Sampling *sampling, float logit, TokenHistory history) {
    uint32_t generated = history.seen / 2;
    logit += history.bias;
    if (history.seen)
        logit = logit > 0 ? logit / sampling->repetition_penalty : logit * sampling->repetition_penalty;
    return generated ? logit - sampling->presence_penalty - sampling->frequency_penalty * (float)generated : logit;
}

// SplitMix64's finaliser.
PORTABLE uint64_t mix_bits(uint64_t x) {
    x = (x ^ x >> 30) * 0xbf58476d1ce4e5b9u;
    x = (x ^ x >> 27) * 0x94d049bb133111ebu;
    return x ^ x >> 31;
}

// Gumbel noise for `token` as the choice at index `position` of the sequence. The uniform is taken from the end where
// floats are dense, so that the long tail, which lets unlikely tokens win, is resolved finely.
PORTABLE float sampling_noise(uint64_t seed, int position, int32_t token) {
    uint64_t counter = (uint64_t)position << 32 | (uint32_t)token;
    uint64_t bits = mix_bits(mix_bits(seed) + (counter + 1) * 0x9e3779b97f4a7c15u);
    float uniform = fminf(((float)(bits >> 16) + 0.5f) / 281474976710656.0f, 0.99999994f);
    return -logf(-log1pf(-uniform));
}
