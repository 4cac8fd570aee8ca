// Replays a trace through the real placement on nodes and stores that exist only on paper. The same settings give
// the same result.
#pragma once

#include "tests/simulation/paper_node.h"

typedef struct {
    int node_count, copies; // of the trace
    PaperNodeOptions node;
    int64_t capacity; // of the stores, for one replica; 0 for no stores
    bool is_plain_lru;
    uint64_t seed;
} FleetSettings;

typedef struct {
    double seconds;        // until the last request arrived
    PaperNodeCounts nodes; // summed
    PaperStoreCounts stores;
    double reuse; // the share of prompt tokens that were cached
    struct {
        double requests, tokens, busy_time; // tokens are those computed
    } imbalance;                            // the most that a node had, over the mean
} FleetResult;

bool fleet_simulate(const MooncakeTrace *trace, const FleetSettings *settings, FleetResult *result, Error *error);
