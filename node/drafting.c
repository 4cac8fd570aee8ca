#include "node/drafting.h"

#include <sys/param.h>

enum {
    LIKELY_TOKENS = 65536, // ids follow frequency, and other scripts come later
    SLICE_MULTIPLE = 256,
    RECENT_TOKENS = 128,
    UNIFORM_STREAMS = 16, // up to so many draft alike, which lets the step be one CUDA graph
    PROBE_STEPS = 32,
    RARE_PROBE_STEPS = 128, // while nothing is drafted: a probe may cost a second step's time
};

static const double STREAM_MEMORY = 0.95, NODE_MEMORY = 0.9; // kept at each draft
static const double PRIOR_DRAFTS = 3;                        // what the node's acceptance counts for in a new stream
static const double GREATEST_OUTSIDE_SHARE = 0.05;
static const double LEAST_CHANCE = 0.15; // for a stream's draft to be worth a row in a large step
static const double REQUIRED_GAIN = 1.03;
static const double NEWEST_SHARE = 0.2; // of a cost

Drafting drafting_create(int limit, int slice, const Vocabulary *vocabulary) {
    if (slice < 0)
        slice = vocabulary->token_count > 2 * LIKELY_TOKENS ? LIKELY_TOKENS : 0;
    slice = slice < vocabulary->token_count - SLICE_MULTIPLE + 1 ? roundup(slice, SLICE_MULTIPLE) : 0;
    Drafting drafting = {limit, slice, vocabulary->token_types, .acceptance = {0.7, 1}};
    for (int batch = 0; batch < BATCH_CLASSES; batch++)
        for (int length = 0; length <= MAX_DRAFTS; length++)
            drafting.costs[batch][length] = 1 + 0.3 * length;
    return drafting;
}

static void note_token(const Drafting *drafting, DraftHistory *history, int32_t token, double share) {
    // The chat format's own tokens come last in the vocabulary, and say nothing about the language.
    bool is_outside = drafting->slice && token >= drafting->slice && drafting->token_types[token] == TOKEN_NORMAL;
    history->outside_share += share * (is_outside - history->outside_share);
}

static double rate_of(Acceptance acceptance) {
    return acceptance.accepted / acceptance.tried;
}

void drafting_begin(const Drafting *drafting, DraftHistory *history, const int32_t *tokens, int count) {
    history->acceptance = (Acceptance){PRIOR_DRAFTS * rate_of(drafting->acceptance), PRIOR_DRAFTS};
    for (int seen = 1; seen <= MIN(count, RECENT_TOKENS); seen++)
        note_token(drafting, history, tokens[count - seen], 1.0 / seen);
}

static int batch_class(int streams) {
    int batch = 0;
    while (1 << batch < streams && batch < BATCH_CLASSES - 1)
        batch++;
    return batch;
}

static int best_length(const Drafting *drafting, const DraftChoice *streams, int count, int most) {
    double tokens[MAX_DRAFTS + 1] = {0}; // that each further draft is expected to add
    for (int i = 0; i < count; i++) {
        double rate = rate_of(streams[i].history->acceptance), chance = 1;
        for (int length = 1; length <= MIN(most, streams[i].most); length++)
            tokens[length] += chance *= rate;
    }
    const double *costs = drafting->costs[batch_class(count)];
    int best = 0;
    double total = count, best_speed = REQUIRED_GAIN * count / costs[0];
    for (int length = 1; length <= most; length++) {
        total += tokens[length];
        if (total / costs[length] > best_speed) {
            best = length;
            best_speed = total / costs[length];
        }
    }
    return best;
}

// Takes the other lengths in turn; from none, only the cheapest.
static int probe_length(Drafting *drafting, int best, int most) {
    drafting->steps_to_probe = best ? PROBE_STEPS : RARE_PROBE_STEPS;
    return best ? (best + 1 + drafting->probes++ % most) % (most + 1) : 1;
}

int drafting_choose(Drafting *drafting, DraftChoice *streams, int count, int most) {
    most = MIN(most, drafting->limit);
    bool is_uniform = count <= UNIFORM_STREAMS;
    for (int i = 0; is_uniform && i < count; i++)
        most = MIN(most, streams[i].most);
    int length = best_length(drafting, streams, count, most);
    bool is_probe = most > 0 && --drafting->steps_to_probe < 0;
    if (is_probe)
        length = probe_length(drafting, length, most);
    for (int i = 0; i < count; i++) {
        double rate = is_uniform || is_probe ? 1 : rate_of(streams[i].history->acceptance), chance = rate;
        streams[i].length = 0;
        while (streams[i].length < MIN(length, streams[i].most) && chance >= LEAST_CHANCE) {
            streams[i].length++;
            chance *= rate;
        }
    }
    return length;
}

int drafting_slice(const Drafting *drafting, const DraftHistory *history) {
    return history->outside_share > GREATEST_OUTSIDE_SHARE ? 0 : drafting->slice;
}

static void note_draft(Acceptance *acceptance, bool is_accepted, double memory) {
    acceptance->accepted = memory * acceptance->accepted + is_accepted;
    acceptance->tried = memory * acceptance->tried + 1;
}

void drafting_note_result(Drafting *drafting, DraftHistory *history, int drafted, const StepResult *result) {
    int accepted = result->count - 1;
    history->drafted += drafted;
    history->accepted += accepted;
    for (int i = 0; i < MIN(accepted + 1, drafted); i++) {
        note_draft(&history->acceptance, i < accepted, STREAM_MEMORY);
        note_draft(&drafting->acceptance, i < accepted, NODE_MEMORY);
    }
    for (int i = 0; i < result->count; i++)
        note_token(drafting, history, result->samples[i].token, 1.0 / RECENT_TOKENS);
}

// Only two steps in a row, of the same streams, can be compared: depth and batch move the time far more than drafts do.
void drafting_note_step(Drafting *drafting, int streams, int length, double seconds) {
    int before = drafting->last.length;
    if (streams && streams == drafting->last.streams && length != before && drafting->last.seconds > 0) {
        double *costs = drafting->costs[batch_class(streams)];
        int longer = MAX(length, before), shorter = MIN(length, before);
        double ratio = length > before ? seconds / drafting->last.seconds : drafting->last.seconds / seconds;
        // A hiccup of the machine must not count for much: a draft costs between nothing and a step and a half.
        ratio = fmin(fmax(ratio, 1), (1 + 1.5 * longer) / (1 + 1.5 * shorter));
        double change = pow(ratio * costs[shorter] / costs[longer], NEWEST_SHARE);
        for (int i = longer; i <= MAX_DRAFTS; i++)
            costs[i] *= change;
    }
    drafting->last.streams = streams;
    drafting->last.length = length;
    drafting->last.seconds = seconds;
}
