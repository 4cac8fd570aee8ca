#include "tests/simulation/fleet.h"

#include <math.h>

// Nodes take turns to run for so long, and requests arrive in between.
static const double SLICE_SECONDS = 0.25;

static bool replay(Workload *workload, PaperNode *nodes, int count, double *last_arrival, Error *error) {
    Placement *placement = placement_create(PLACEMENT_TRACES);
    Candidate **candidates = memory_alloc((size_t)count, sizeof(Candidate *));
    for (int i = 0; i < count; i++) {
        candidates[i] = &nodes[i].candidate;
        candidates[i]->id = (uint64_t)i + 1;
    }
    bool ok = true, is_busy = false;
    for (int slice = 1; is_busy || (ok && !workload_is_over(workload)); slice++) {
        double now = slice * SLICE_SECONDS;
        for (const Turn *turn; ok && (turn = workload_next(workload, now));) {
            Route route = {turn->waypoints.items[0].key, turn->waypoints.items, (int)turn->waypoints.count};
            ok = paper_node_send(&nodes[placement_choose(placement, &route, candidates, count, now)], turn, now, error);
            *last_arrival = now;
        }
        is_busy = false;
        for (int i = 0; i < count; i++)
            is_busy |= paper_node_run(&nodes[i], now + SLICE_SECONDS);
    }
    free(candidates);
    placement_destroy(placement);
    return ok;
}

static double tokens_computed(const PaperNode *node) {
    return (double)(node->scheduler.counts.prefill_tokens + node->scheduler.counts.generated_tokens);
}

static void sum_up(const PaperNode *nodes, int count, FleetResult *result) {
    PaperNodeCounts *sum = &result->nodes;
    double tokens = 0, cached = 0;
    for (const PaperNode *node = nodes; node < nodes + count; node++) {
        sum->requests += node->counts.requests;
        sum->prompt_tokens += node->counts.prompt_tokens;
        sum->busy_seconds += node->counts.busy_seconds;
        sum->first_token_seconds += node->counts.first_token_seconds;
        tokens += tokens_computed(node);
        for (size_t tier = 0; tier < COUNT_OF(sum->cached_tokens); tier++) {
            sum->cached_tokens[tier] += node->counts.cached_tokens[tier];
            cached += (double)node->counts.cached_tokens[tier];
        }
    }
    result->reuse = cached / (double)sum->prompt_tokens;
    for (const PaperNode *node = nodes; node < nodes + count; node++) {
        result->imbalance.requests =
            fmax(result->imbalance.requests, (double)node->counts.requests * count / (double)sum->requests);
        result->imbalance.tokens = fmax(result->imbalance.tokens, tokens_computed(node) * count / tokens);
        result->imbalance.busy_time =
            fmax(result->imbalance.busy_time, node->counts.busy_seconds * count / sum->busy_seconds);
    }
}

static bool run_fleet(Workload *workload, const PaperModel *model, const FleetSettings *settings, FleetResult *result,
                      Error *error) {
    PaperStore *store = paper_store_create(&(PaperStoreOptions){(uint64_t)settings->capacity, settings->is_plain_lru,
                                                                model->plan.state_bytes, model->plan.token_bytes,
                                                                workload_vocabulary_size(workload)});
    PaperNode *nodes = memory_alloc((size_t)settings->node_count, sizeof *nodes);
    for (int i = 0; i < settings->node_count; i++)
        paper_node_init(&nodes[i], model, &settings->node, settings->capacity ? store : NULL);
    *result = (FleetResult){0};
    bool ok = replay(workload, nodes, settings->node_count, &result->seconds, error);
    sum_up(nodes, settings->node_count, result);
    result->stores = paper_store_counts(store);
    for (int i = 0; i < settings->node_count; i++)
        paper_node_free(&nodes[i]);
    free(nodes);
    paper_store_destroy(store);
    return ok;
}

bool fleet_simulate(const MooncakeTrace *trace, const FleetSettings *settings, FleetResult *result, Error *error) {
    Workload *workload = workload_create(trace, settings->copies, settings->seed, error);
    if (!workload)
        return false;
    PaperModel model;
    bool ok = paper_model_init(&model, workload_vocabulary_size(workload), settings->node.memory, error) &&
              run_fleet(workload, &model, settings, result, error);
    workload_destroy(workload);
    return ok;
}
