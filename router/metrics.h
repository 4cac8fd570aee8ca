// What the router counts, and its text for Prometheus. Plain data, on the loop's thread.
#pragma once

#include "router/answer.h"
#include "router/fleet.h"

enum { HISTOGRAM_BUCKETS = 17, METRIC_STATUSES = 600, METRIC_TIERS = 4, METRIC_MISS_REASONS = 7 };

typedef struct {
    int64_t counts[HISTOGRAM_BUCKETS]; // the last has no upper bound
    double sum_s;
} Histogram;

typedef struct {
    int64_t requests[METRIC_STATUSES];
    int64_t hits[METRIC_TIERS], cached_tokens[METRIC_TIERS];
    int64_t misses[METRIC_MISS_REASONS]; // by Node__Miss__Reason, with unknown ones at 0
    int64_t generated_tokens, failovers, good_calls, bad_calls;
    Histogram first_token, token_gap;
} Metrics;

void histogram_add(Histogram *histogram, double seconds);
// When a request has ended, well or not.
void metrics_count_request(Metrics *metrics, int status, const Answer *answer);

void metrics_write(const Metrics *metrics, const Fleet *fleet, const Tenants *tenants, Buffer *out);
