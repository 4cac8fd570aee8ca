// Replays a Mooncake-format trace on a simulated fleet. docs/operations.md has the method and the results.
//
//     simulate_fleet --trace FILE [--nodes 8] [--copies 1] [--capacity SIZE] ...
#include "common/options.h"
#include "tests/simulation/fleet.h"

typedef struct {
    const char *trace;
    FleetSettings fleet;
} Settings;

#define FIELD(name) OPTION_FIELD(Settings, fleet.name)

static const Option options[] = {
    {"trace", OPTION_STRING, OPTION_FIELD(Settings, trace), "FILE", "in Mooncake's format", .required = true},
    {"nodes", OPTION_INTEGER, FIELD(node_count), "N", "each with an H100", .preset = "8", .min = 1},
    {"copies", OPTION_INTEGER, FIELD(copies), "N", "of the trace, side by side", .preset = "1", .min = 1},
    {"capacity", OPTION_SIZE, FIELD(capacity), "SIZE", "of all stores, over the replicas; 0 for no stores",
     .preset = "100000T"},
    {"lru", OPTION_FLAG, FIELD(is_plain_lru), NULL, "have the stores evict the least recently used"},
    {"memory", OPTION_SIZE, FIELD(node.memory), "SIZE", "of a card, for states and KV", .preset = "54G", .min = 1},
    {"cache-ram", OPTION_SIZE, FIELD(node.cache_ram), "SIZE", "a node's option", .preset = "8G"},
    {"cache-min", OPTION_INTEGER, FIELD(node.cache_min), "TOKENS", "a node's option", .preset = "auto"},
    {"write-budget", OPTION_SIZE, FIELD(node.write_budget), "SIZE", "a node's option", .preset = "256M", .min = 1},
    {"network", OPTION_REAL, FIELD(node.gigabits), "GBIT", "a second, for each node", .preset = "25", .min = 0.1},
    {"seed", OPTION_INTEGER, FIELD(seed), "N", "for the hashes, and the times at which copies start", .preset = "1"},
    {0},
};
static const OptionGroup groups[] = {{"Options", options}, {0}};

static void print_result(const FleetSettings *settings, const FleetResult *result) {
    const PaperNodeCounts *nodes = &result->nodes;
    const PaperStoreCounts *stores = &result->stores;
    double node_seconds = result->seconds * settings->node_count, percent = 100.0 / (double)nodes->prompt_tokens;
    printf("%.0f requests in %.0f s; nodes were %.0f%% busy, and a first token took %.0f ms on average\n",
           (double)nodes->requests, result->seconds, 100 * nodes->busy_seconds / node_seconds,
           1000 * nodes->first_token_seconds / (double)nodes->requests);
    printf("reused %.2f%% of prompt tokens: %.2f from VRAM, %.2f from RAM, %.2f from stores\n", 100 * result->reuse,
           percent * (double)nodes->cached_tokens[NODE__TIER__VRAM],
           percent * (double)nodes->cached_tokens[NODE__TIER__RAM],
           percent * (double)nodes->cached_tokens[NODE__TIER__STORE]);
    printf("the busiest node over the mean: %.3f in requests, %.3f in tokens computed, %.3f in busy time\n",
           result->imbalance.requests, result->imbalance.tokens, result->imbalance.busy_time);
    printf(
        "a node, each second: %.1f MB written, %.1f MB fetched, %.2f lookups with %.0f kB; the stores hold %.0f GB\n",
        (double)stores->written_bytes / node_seconds / 1e6, (double)stores->fetched_bytes / node_seconds / 1e6,
        (double)stores->lookups / node_seconds, (double)stores->lookup_bytes / node_seconds / 1e3,
        (double)stores->used_bytes / 1e9);
}

int main(int count, char **arguments) {
    Error error;
    Settings settings = {0};
    MooncakeTrace trace = {0};
    FleetResult result;
    Options *given = options_parse(groups, groups, count - 1, arguments + 1, &error);
    bool is_understood = given && options_apply(given, groups, &settings, &error);
    bool ok = is_understood && mooncake_read(settings.trace, &trace, &error) &&
              fleet_simulate(&trace, &settings.fleet, &result, &error);
    if (ok)
        print_result(&settings.fleet, &result);
    else
        fprintf(stderr, "%s\n", error.message);
    if (!is_understood)
        options_print_help(groups, stderr);
    mooncake_free(&trace);
    if (given)
        options_destroy(given);
    return !ok;
}
