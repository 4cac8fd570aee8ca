#include "node/costs.h"

#include <math.h>

static const double GPU_TOKENS_PER_SECOND = 50e3;
static const double CPU_OPERATIONS_PER_SECOND = 50e9;
static const double FETCH_BYTES_PER_SECOND = 2e9;
static const double FETCH_MEMORY_SECONDS = 30;
static const double NEWEST_SHARE = 0.25; // of a running mean

static double weights_per_token(const Shape *shape) {
    double feed_forward = 3.0 * (shape->shared_width + shape->experts_used * shape->expert_width);
    double gdn = (2.0 * shape->gdn_key_heads + 3.0 * shape->gdn_value_heads) * GDN_HEAD_SIZE;
    double attention = (3.0 * shape->query_heads + 2.0 * shape->kv_heads) * HEAD_SIZE;
    return shape->width * (shape->layer_count * feed_forward + shape->gdn_layer_count * gdn +
                           shape->attention_layer_count * attention);
}

Costs costs_guess(const Shape *shape, bool is_gpu) {
    double operations = 2 * weights_per_token(shape);
    double operations_per_depth = 4.0 * shape->attention_layer_count * shape->query_heads * HEAD_SIZE;
    return (Costs){
        .doubling_depth = operations / fmax(operations_per_depth, 1),
        .work_per_second = is_gpu ? GPU_TOKENS_PER_SECOND : CPU_OPERATIONS_PER_SECOND / operations,
        .fetch_bytes_per_second = FETCH_BYTES_PER_SECOND,
    };
}

double costs_work(const Costs *costs, int from, int to) {
    return (to - from) * (1 + (from + to) / (2 * costs->doubling_depth));
}

int costs_tokens(const Costs *costs, int from, double work) {
    double base = costs->doubling_depth + from;
    return (int)fmin(sqrt(base * base + 2 * costs->doubling_depth * fmax(work, 0)) - base, INT32_MAX);
}

double costs_prefill_seconds(const Costs *costs, int from, int to) {
    return costs_work(costs, from, to) / costs->work_per_second;
}

// Rates differ by orders of magnitude, so the way between two is measured in ratios.
static double blend(double from, double to, double share) {
    return from * pow(to / from, share);
}

// A slow spell is forgotten with time: a node that has stopped fetching would never measure the recovery.
static double fetch_rate(const Costs *costs, double now) {
    double doubt = 1 - exp((costs->fetched_at - now) / FETCH_MEMORY_SECONDS);
    return blend(costs->fetch_bytes_per_second, fmax(FETCH_BYTES_PER_SECOND, costs->fetch_bytes_per_second), doubt);
}

double costs_fetch_seconds(const Costs *costs, size_t bytes, double now) {
    return (double)bytes / fetch_rate(costs, now);
}

void costs_note_prefill(Costs *costs, double work, double seconds) {
    double share = costs->has_prefilled ? NEWEST_SHARE : 1;
    costs->work_per_second = blend(costs->work_per_second, work / fmax(seconds, 1e-6), share);
    costs->has_prefilled = true;
}

void costs_note_fetch(Costs *costs, size_t bytes, double seconds, double now) {
    double measured = fmax((double)bytes, 1) / fmax(seconds, 1e-6);
    costs->fetch_bytes_per_second = blend(fetch_rate(costs, now), measured, NEWEST_SHARE);
    costs->fetched_at = now;
}
