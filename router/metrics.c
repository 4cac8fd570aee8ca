#include "router/metrics.h"

#include <stdio.h>

static const double bounds_s[HISTOGRAM_BUCKETS - 1] = {0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25,
                                                       0.5,   1,      2.5,   5,    10,    25,   50,  100};

void histogram_add(Histogram *histogram, double seconds) {
    size_t bucket = 0;
    while (bucket < COUNT_OF(bounds_s) && seconds > bounds_s[bucket])
        bucket++;
    histogram->counts[bucket]++;
    histogram->sum_s += seconds;
}

// A good call names a declared tool, and has whole arguments.
static bool is_good_call(const Choice *choice, const Part *part) {
    if (choice->ending != ENDING_CALLS && part == &choice->parts.items[choice->parts.count - 1])
        return false;
    return request_find_tool(choice->answer->request, buffer_string(&part->name));
}

static void count_choice(Metrics *metrics, const Choice *choice) {
    size_t tier = (size_t)choice->report.tier < METRIC_TIERS ? choice->report.tier : NODE__TIER__NONE;
    metrics->hits[tier]++;
    metrics->cached_tokens[tier] += choice->report.cached_tokens;
    if (choice->miss)
        metrics->misses[(size_t)choice->miss_reason < METRIC_MISS_REASONS ? choice->miss_reason : 0]++;
    for (size_t i = 0; i < choice->parts.count; i++)
        if (choice->parts.items[i].kind == PART_CALL)
            ++*(is_good_call(choice, &choice->parts.items[i]) ? &metrics->good_calls : &metrics->bad_calls);
}

void metrics_count_request(Metrics *metrics, int status, const Answer *answer) {
    metrics->requests[status]++;
    metrics->failovers += answer->failovers;
    for (int i = 0; i < answer->choice_count; i++)
        if (answer->choices[i].node)
            count_choice(metrics, &answer->choices[i]);
}

// ---- The text format

// The samples of one metric, which must stand together.
typedef struct {
    Buffer *out;
    const char *name, *label;
} Family;

static Family begin_family(Buffer *out, const char *name, const char *label, const char *help) {
    size_t length = strlen(name);
    bool is_counter = length > 6 && strcmp(name + length - 6, "_total") == 0;
    buffer_printf(out, "# HELP baton_%s %s\n# TYPE baton_%s %s\n", name, help, name, is_counter ? "counter" : "gauge");
    return (Family){out, name, label};
}

static void write_sample(Family family, const char *label_value, double value) {
    buffer_printf(family.out, "baton_%s", family.name);
    if (family.label) {
        Buffer clean = {0};
        buffer_append_escaped(&clean, label_value, strlen(label_value));
        buffer_printf(family.out, "{%s=\"", family.label);
        for (const char *byte = buffer_string(&clean); *byte; byte++)
            buffer_printf(family.out, "%s%c", strchr("\"\\", *byte) ? "\\" : "", *byte);
        buffer_append_string(family.out, "\"}");
        buffer_free(&clean);
    }
    buffer_printf(family.out, " %.17g\n", value);
}

static void write_histogram(Buffer *out, const char *name, const char *help, const Histogram *histogram) {
    buffer_printf(out, "# HELP baton_%s %s\n# TYPE baton_%s histogram\n", name, help, name);
    long long count = 0;
    for (size_t i = 0; i < COUNT_OF(bounds_s); i++)
        buffer_printf(out, "baton_%s_bucket{le=\"%g\"} %lld\n", name, bounds_s[i], count += histogram->counts[i]);
    count += histogram->counts[HISTOGRAM_BUCKETS - 1];
    buffer_printf(out, "baton_%s_bucket{le=\"+Inf\"} %lld\nbaton_%s_sum %.9g\nbaton_%s_count %lld\n", name, count, name,
                  histogram->sum_s, name, count);
}

static void write_requests(const Metrics *metrics, Buffer *out) {
    Family family = begin_family(out, "requests_total", "status", "Requests that have ended; 499 if the client left.");
    for (int status = 0; status < METRIC_STATUSES; status++) {
        char text[16];
        snprintf(text, sizeof text, "%d", status);
        if (metrics->requests[status] || status == 200)
            write_sample(family, text, (double)metrics->requests[status]);
    }
    write_histogram(out, "time_to_first_token_seconds", "From a request's arrival.", &metrics->first_token);
    write_histogram(out, "token_gap_seconds", "Between two deliveries of tokens to a reply.", &metrics->token_gap);
    family = begin_family(out, "generated_tokens_total", NULL, "Tokens received from nodes.");
    write_sample(family, NULL, (double)metrics->generated_tokens);
    family = begin_family(out, "failovers_total", NULL, "Times that a reply went on from another node.");
    write_sample(family, NULL, (double)metrics->failovers);
    family = begin_family(out, "tool_calls_total", "result", "A bad call is cut short, or names no declared tool.");
    write_sample(family, "good", (double)metrics->good_calls);
    write_sample(family, "bad", (double)metrics->bad_calls);
}

static void write_cache(const Metrics *metrics, Buffer *out) {
    static const char *const reasons[METRIC_MISS_REASONS] = {
        "other", "history_changed", "evicted", "other_weights", "store_unreachable", "corrupt", "recompute_faster"};
    Family family = begin_family(out, "cache_lookups_total", "tier", "Replies, by where their prefix was found.");
    for (int tier = 0; tier < METRIC_TIERS; tier++)
        write_sample(family, answer_tier_name(tier), (double)metrics->hits[tier]);
    family = begin_family(out, "cache_hit_tokens_total", "tier", "Prompt tokens that were not recomputed.");
    for (int tier = NODE__TIER__VRAM; tier < METRIC_TIERS; tier++)
        write_sample(family, answer_tier_name(tier), (double)metrics->cached_tokens[tier]);
    family = begin_family(out, "cache_misses_total", "reason", "Replies that recomputed tokens seen before.");
    for (int reason = 0; reason < METRIC_MISS_REASONS; reason++)
        write_sample(family, reasons[reason], (double)metrics->misses[reason]);
}

static void write_tenants(const Tenants *tenants, Buffer *out) {
    static const char *const families[][2] = {
        {"requests_waiting", "Replies that have no node yet."},
        {"requests_running", "Replies that have a node."},
        {"tenant_requests_total", "Requests that have ended."},
        {"prompt_tokens_total", "Prompt tokens, cached or not."},
        {"cached_tokens_total", "Prompt tokens that were not recomputed."},
        {"completion_tokens_total", "Tokens of replies that have ended."},
    };
    for (size_t column = 0; column < COUNT_OF(families); column++) {
        Family family = begin_family(out, families[column][0], "tenant", families[column][1]);
        const Tenant *tenant;
        for (size_t i = 0; (tenant = tenants_at(tenants, i)); i++) {
            int64_t values[] = {tenant->waiting,       tenant->running,       tenant->requests,
                                tenant->prompt_tokens, tenant->cached_tokens, tenant->completion_tokens};
            write_sample(family, tenant->name, (double)values[column]);
        }
    }
}

static void write_nodes(const LinkList *links, Buffer *out) {
    static const char *const families[][2] = {
        {"node_ready", "1 if the node takes requests."},
        {"node_slots", "Requests that the node runs at once."},
        {"node_running", "Requests that it runs, from all routers."},
        {"node_waiting", "Requests in its queue."},
        {"node_kv_blocks_used", "KV blocks that its requests hold."},
        {"node_kv_blocks", "KV blocks that it has."},
    };
    for (size_t column = 0; column < COUNT_OF(families); column++) {
        Family family = begin_family(out, families[column][0], "node", families[column][1]);
        for (size_t i = 0; i < links->count; i++) {
            const Link *link = links->items[i];
            double values[] = {link_is_ready(link), link->candidate.slots,  link->load.running,
                               link->load.waiting,  link->load.blocks_used, link->load.block_count};
            write_sample(family, link->name, values[column]);
        }
    }
}

// Nodes name their own figures, and in the middle of an upgrade not all have the same ones.
static void write_node_figures(const LinkList *links, Buffer *out) {
    StringList names = {0};
    for (size_t i = 0; i < links->count; i++) {
        for (size_t figure = 0; figure < links->items[i]->figures.count; figure++) {
            const char *name = links->items[i]->figures.items[figure].name;
            bool is_skipped = name[strspn(name, "abcdefghijklmnopqrstuvwxyz0123456789_")];
            for (size_t known = 0; known < names.count; known++)
                is_skipped |= strcmp(names.items[known], name) == 0;
            if (!is_skipped)
                array_push(&names, name);
        }
    }
    for (size_t known = 0; known < names.count; known++) {
        char *name = string_format("node_%s", names.items[known]);
        Family family = begin_family(out, name, "node", "As the node counts it.");
        for (size_t i = 0; i < links->count; i++)
            for (size_t figure = 0; figure < links->items[i]->figures.count; figure++)
                if (strcmp(links->items[i]->figures.items[figure].name, names.items[known]) == 0)
                    write_sample(family, links->items[i]->name, links->items[i]->figures.items[figure].value);
        free(name);
    }
    array_free(&names);
}

void metrics_write(const Metrics *metrics, const Fleet *fleet, const Tenants *tenants, Buffer *out) {
    write_requests(metrics, out);
    write_cache(metrics, out);
    write_tenants(tenants, out);
    write_nodes(fleet_links(fleet), out);
    write_node_figures(fleet_links(fleet), out);
}
