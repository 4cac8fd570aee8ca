#include "engine/sampling.h"
#include "router/placement.h"
#include "tests/unit/check.h"

enum { MAX_NODES = 9, CONVERSATIONS = 200, MAX_TURNS = 4 };

typedef struct {
    Placement *placement;
    Candidate nodes[MAX_NODES], *candidates[MAX_NODES];
    int count;
} Cluster;

static void cluster_init(Cluster *cluster, int count) {
    *cluster = (Cluster){.placement = placement_create(1 << 16), .count = count};
    for (int i = 0; i < MAX_NODES; i++) {
        cluster->nodes[i] = (Candidate){.id = (uint64_t)i + 1, .slots = 64};
        cluster->candidates[i] = &cluster->nodes[i];
    }
}

// Conversations with one `opening` have the same first turn, and differ from the second on.
static int place(Cluster *cluster, uint64_t opening, uint64_t conversation, int turn, double now_s) {
    Waypoint waypoints[MAX_TURNS] = {{mix_bits(opening), 100}};
    for (int i = 1; i <= turn; i++)
        waypoints[i] = (Waypoint){mix_bits(waypoints[i - 1].key + conversation), 100 * (i + 1)};
    Route route = {opening, waypoints, turn + 1};
    return placement_choose(cluster->placement, &route, cluster->candidates, cluster->count, now_s);
}

// All first turns come before any second one, so equal openings cannot be told apart.
TEST(conversations_spread_evenly_and_stay_put) {
    for (uint64_t seed = 1; seed <= 100; seed++) {
        Cluster cluster;
        cluster_init(&cluster, 4);
        bool is_shared = seed % 2;
        int homes[CONVERSATIONS];
        for (int turn = 0; turn < MAX_TURNS; turn++) {
            int counts[MAX_NODES] = {0};
            for (int i = 0; i < CONVERSATIONS; i++) {
                int node = place(&cluster, seed * 1000 + (is_shared ? 0 : i), i, turn, 0);
                CHECK(turn <= is_shared || node == homes[i]);
                homes[i] = node;
                CHECK(++counts[node] <= 1.25 * CONVERSATIONS / 4);
            }
        }
        placement_destroy(cluster.placement);
    }
}

TEST(a_new_node_takes_only_its_share) {
    Cluster before, after;
    cluster_init(&before, 8);
    cluster_init(&after, 9);
    int moved = 0;
    for (int i = 1; i <= 9000; i++) {
        double now_s = i * 1e4; // so far apart that the hash alone decides
        int old = place(&before, i, i, 0, now_s), node = place(&after, i, i, 0, now_s);
        CHECK(node == old || node == 8);
        moved += node != old;
    }
    CHECK_NEAR(moved, 1000, 100);
    placement_destroy(before.placement);
    placement_destroy(after.placement);
}

TEST(a_newcomer_is_not_flooded) {
    Cluster cluster;
    cluster_init(&cluster, 3);
    for (int i = 1; i <= 3000; i++)
        place(&cluster, i, i, 0, 0);
    placement_welcome(&cluster.nodes[3], cluster.candidates, cluster.count++, 0);
    int taken = 0;
    for (int i = 3001; i <= 3400; i++)
        taken += place(&cluster, i, i, 0, 0) == 3;
    CHECK_NEAR(taken, 100, 30);
    placement_destroy(cluster.placement);
}

TEST(a_burst_of_one_prompt_spreads_by_slots) {
    Cluster cluster;
    cluster_init(&cluster, 3);
    cluster.nodes[0].slots = 128;
    for (int i = 0; i < 160; i++)
        cluster.nodes[place(&cluster, 7, 7, 0, 0)].load++;
    for (int i = 0; i < 3; i++)
        CHECK(cluster.nodes[i].load <= 1.25 * 160 * cluster.nodes[i].slots / 256 + 1);
    placement_destroy(cluster.placement);
}

TEST(a_holder_keeps_its_conversation_until_it_is_far_busier) {
    Cluster cluster;
    cluster_init(&cluster, 4);
    int holder = place(&cluster, 1, 1, 0, 0);
    cluster.nodes[holder].load = 4;
    CHECK_EQUAL(place(&cluster, 1, 1, 1, 0), holder);
    cluster.nodes[holder].load = 40;
    int heir = place(&cluster, 1, 1, 2, 0);
    CHECK(heir != holder);
    cluster.nodes[holder].load = 0;
    CHECK_EQUAL(place(&cluster, 1, 1, 3, 0), heir);
    placement_destroy(cluster.placement);
}
