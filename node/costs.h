// What reading tokens and fetching bytes cost on this node, as it has measured them. Plain data.
//
// Work is counted in tokens at depth 0; attention makes a deeper token count for more.
#pragma once

#include "engine/model/model.h"

typedef struct {
    double doubling_depth; // where attention costs as much as the rest of a token
    double work_per_second;
    double fetch_bytes_per_second, fetched_at;
    bool has_prefilled;
} Costs;

// A guess, which the first measurements replace.
Costs costs_guess(const Shape *shape, bool is_gpu);

double costs_work(const Costs *costs, int from, int to);
// How many tokens after `from` make up `work`.
int costs_tokens(const Costs *costs, int from, double work);
double costs_prefill_seconds(const Costs *costs, int from, int to);
double costs_fetch_seconds(const Costs *costs, size_t bytes, double now);

void costs_note_prefill(Costs *costs, double work, double seconds);
void costs_note_fetch(Costs *costs, size_t bytes, double seconds, double now);
