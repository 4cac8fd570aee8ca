// Chooses a token as engine/sampling.h says.
#include "engine/cpu/cpu.h"
#include "engine/ranking.h"

#include <assert.h>
#include <float.h>
#include <sys/param.h>

enum { MOST_RANKED = 64 };

static void list_top(const float *logits, int count, float normaliser, int wanted, TokenValue *top) {
    int tokens[MAX_TOP_LOGPROBS] = {0};
    rank_largest(logits, count, wanted, tokens);
    for (int i = 0; i < wanted && i < count; i++)
        top[i] = (TokenValue){tokens[i], logits[tokens[i]] - normaliser};
}

// Writes the adjusted scores, -inf for what is ruled out, and returns the best token, or -1 if none is left.
static int score(const Vocabulary *vocabulary, const Sampler *sampler, const float *logits, const uint32_t *mask,
                 float *scores) {
    int best = -1;
    float best_score = -INFINITY;
    for (int token = 0; token < vocabulary->token_count; token++) {
        bool allowed = vocabulary->token_types[token] != TOKEN_UNUSED && (!mask || mask[token / 32] >> token % 32 & 1);
        scores[token] = !allowed           ? -INFINITY
                        : sampler->history ? sampling_adjust(&sampler->sampling, logits[token], sampler->history[token])
                                           : logits[token];
        if (scores[token] > best_score) {
            best = token;
            best_score = scores[token];
        }
    }
    return best;
}

static double weight_of(const float *scores, int count, bool by_mass) {
    double total = by_mass ? 0 : count;
    for (int i = 0; by_mass && i < count; i++)
        total += expf(scores[i]);
    return total;
}

// Moves the scores at or above `least` to the front and returns their number.
static int keep(float *scores, int count, float least) {
    int kept = 0;
    for (int i = 0; i < count; i++) {
        float value = scores[i];
        scores[i] = scores[kept];
        scores[kept] = value;
        kept += value >= least;
    }
    return kept;
}

// The highest score such that it and those above it weigh `wanted`, by number or by mass. A quickselect.
static float threshold(float *scores, int count, double wanted, bool by_mass) {
    for (uint64_t round = 1;; round++) {
        assert(count > 0);
        float pivot = scores[mix_bits(round) % (uint64_t)count];
        int at_least = keep(scores, count, pivot), above = keep(scores, at_least, nextafterf(pivot, INFINITY));
        double weight = weight_of(scores, above, by_mass);
        if (above > 0 && weight >= wanted) {
            count = above;
            continue;
        }
        wanted -= weight + weight_of(scores + above, at_least - above, by_mass);
        if (wanted <= 0 || at_least == count)
            return pivot;
        scores += at_least;
        count -= at_least;
    }
}

// The lowest score that min_p, top_k and top_p keep. The best score is 0.
static float lowest_kept(const Sampling *sampling, const float *scores, int count, float *kept) {
    float least = sampling->min_p > 0 ? fminf(logf(sampling->min_p), 0) : -FLT_MAX;
    if (sampling->top_k > 0 && sampling->top_k <= MIN(MOST_RANKED, count)) { // one pass leaves the others few scores
        int best[MOST_RANKED] = {0};
        rank_largest(scores, count, sampling->top_k, best);
        least = fmaxf(least, scores[best[sampling->top_k - 1]]);
    }
    memcpy(kept, scores, (size_t)count * sizeof *kept);
    count = keep(kept, count, least);
    if (sampling->top_k > 0 && sampling->top_k < count) {
        least = threshold(kept, count, sampling->top_k, false);
        count = keep(kept, count, least);
    }
    return sampling->top_p < 1 ? threshold(kept, count, sampling->top_p * weight_of(kept, count, true), true) : least;
}

static int draw(const Sampling *sampling, float *scores, int count, int best, int position) {
    float largest = scores[best];
    if (isinf(largest))
        return best;
    // Measured from the best, so that a tiny temperature cannot overflow it.
    for (int token = 0; token < count; token++)
        scores[token] = (scores[token] - largest) / sampling->temperature;
    float least = lowest_kept(sampling, scores, count, scores + count), winning = -INFINITY;
    for (int token = 0; token < count; token++) {
        float value =
            scores[token] >= least ? scores[token] + sampling_noise(sampling->seed, position, token) : -INFINITY;
        if (value > winning) {
            winning = value;
            best = token;
        }
    }
    return best;
}

Sample cpu_sample(const Kernels *kernels, const Vocabulary *vocabulary, Sampler *sampler, const float *logits,
                  const uint32_t *mask, int position, float *scratch) {
    int count = vocabulary->token_count;
    float normaliser = kernels->log_total(logits, count);
    Sample sample = {.token = isnan(normaliser) ? -1 : score(vocabulary, sampler, logits, mask, scratch)};
    if (sample.token < 0)
        return sample;
    if (sampler->sampling.temperature > 0)
        sample.token = draw(&sampler->sampling, scratch, count, sample.token, position);
    sample.logprob = logits[sample.token] - normaliser;
    if (sampler->sampling.top_logprobs > 0)
        list_top(logits, count, normaliser, sampler->sampling.top_logprobs, sample.top);
    if (sampler->history)
        sampler->history[sample.token].seen += 2;
    return sample;
}
