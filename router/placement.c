#include "router/placement.h"

#include "common/memory.h"
#include "engine/sampling.h"

#include <math.h>
#include <stdlib.h>

enum {
    WAYS = 4,                // traces that compete for one place in the table
    TRACE_USES = 4,          // retries and edits of a later turn; past them the prefix counts as shared
    HOLDER_SLACK = 4,        // requests over the bound that a holder may have,
    TOKENS_PER_SLACK = 2048, // and one more for so many tokens held: moving is dearer the longer the conversation
    ARRIVAL_SLACK = 8,       // lets the hash alone decide while there are few conversations
};
static const double LOAD_BOUND = 1.25, ARRIVAL_BOUND = 1.08, ARRIVAL_HALF_LIFE_S = 300;

typedef struct {
    uint64_t key, node;
    uint32_t turn; // when it was left
    int uses_left;
} Trace;

struct Placement {
    Trace *traces;
    size_t set_count;
    uint32_t turn;
};

// Per slot, so that a node twice the size gets twice the share.
typedef struct {
    double load, arrivals;
    bool has_free_slot;
} Means;

Placement *placement_create(int trace_count) {
    Placement *placement = memory_zeroed(1, sizeof *placement);
    placement->set_count = (size_t)trace_count / WAYS + 1;
    placement->traces = memory_zeroed(placement->set_count * WAYS, sizeof(Trace));
    return placement;
}

void placement_destroy(Placement *placement) {
    free(placement->traces);
    free(placement);
}

// The trace with this key, else the one that it would replace.
static Trace *find_trace(const Placement *placement, uint64_t key) {
    Trace *set = &placement->traces[key % placement->set_count * WAYS], *oldest = set;
    for (Trace *trace = set; trace < set + WAYS; trace++) {
        if (trace->key == key)
            return trace;
        if (oldest->uses_left && (!trace->uses_left || placement->turn - trace->turn > placement->turn - oldest->turn))
            oldest = trace;
    }
    return oldest;
}

static void leave_trace(Placement *placement, uint64_t key, const Candidate *node, int uses) {
    Trace *trace = find_trace(placement, key);
    *trace = (Trace){key, node->id, ++placement->turn, uses};
}

static double arrivals_at(const Candidate *candidate, double now_s) {
    return candidate->arrivals * exp2((candidate->arrivals_s - now_s) / ARRIVAL_HALF_LIFE_S);
}

// Counts the request that is being placed.
static Means measure(Candidate *const *candidates, int count, double now_s) {
    double slots = 0;
    Means means = {.load = 1, .arrivals = 1};
    for (int i = 0; i < count; i++) {
        slots += candidates[i]->slots;
        means.load += candidates[i]->load;
        means.arrivals += arrivals_at(candidates[i], now_s);
        means.has_free_slot |= candidates[i]->load < candidates[i]->slots;
    }
    means.load /= slots;
    means.arrivals /= slots;
    return means;
}

static bool has_room(const Candidate *candidate, Means means, int slack) {
    return (candidate->load < candidate->slots || !means.has_free_slot) &&
           candidate->load < ceil(LOAD_BOUND * means.load * candidate->slots) + slack;
}

static int find_holder(Placement *placement, const Route *route, Candidate *const *candidates, int count, Means means) {
    // Equal first turns are as likely to be different conversations as the same one.
    for (int point = route->waypoint_count > 1 ? route->waypoint_count - 1 : -1; point >= 0; point--) {
        Waypoint waypoint = route->waypoints[point];
        Trace *trace = find_trace(placement, waypoint.key);
        if (trace->key != waypoint.key || !trace->uses_left)
            continue;
        trace->uses_left--;
        for (int i = 0; i < count; i++)
            if (candidates[i]->id == trace->node)
                return has_room(candidates[i], means, HOLDER_SLACK + waypoint.position / TOKENS_PER_SLACK) ? i : -1;
        break;
    }
    return -1;
}

// Weighted rendezvous hashing: a node wins in proportion to its slots.
static double affinity(uint64_t opening, const Candidate *candidate) {
    double uniform = ((double)(mix_bits(opening ^ mix_bits(candidate->id)) >> 12) + 0.5) / 0x1p52;
    return candidate->slots / -log(uniform);
}

static int find_home(const Route *route, Candidate *const *candidates, int count, Means means, double now_s) {
    int favourite = 0, emptiest = -1;
    double best_affinity = 0, fewest = INFINITY;
    for (int i = 0; i < count; i++) {
        double score = affinity(route->opening, candidates[i]);
        if (score > best_affinity)
            best_affinity = score, favourite = i;
        double arrivals = arrivals_at(candidates[i], now_s) / candidates[i]->slots;
        if (arrivals < fewest && has_room(candidates[i], means, 0))
            fewest = arrivals, emptiest = i;
    }
    double share = means.arrivals * candidates[favourite]->slots;
    bool fits = has_room(candidates[favourite], means, 0) &&
                arrivals_at(candidates[favourite], now_s) + 1 <= fmax(share + ARRIVAL_SLACK, share * ARRIVAL_BOUND);
    return fits || emptiest < 0 ? favourite : emptiest;
}

int placement_choose(Placement *placement, const Route *route, Candidate *const *candidates, int count, double now_s) {
    Means means = measure(candidates, count, now_s);
    int chosen = find_holder(placement, route, candidates, count, means);
    if (chosen < 0) {
        chosen = find_home(route, candidates, count, means, now_s);
        candidates[chosen]->arrivals = arrivals_at(candidates[chosen], now_s) + 1;
        candidates[chosen]->arrivals_s = now_s;
    }
    leave_trace(placement, route->waypoints[route->waypoint_count - 1].key, candidates[chosen],
                route->waypoint_count > 1 ? TRACE_USES : 1);
    return chosen;
}

void placement_learn(Placement *placement, uint64_t key, const Candidate *node) {
    leave_trace(placement, key, node, 1);
}

void placement_welcome(Candidate *newcomer, Candidate *const *others, int count, double now_s) {
    newcomer->arrivals = count ? measure(others, count, now_s).arrivals * newcomer->slots : 0;
    newcomer->arrivals_s = now_s;
}
