// `baton cache stats`: each store, and the sums by model and tenant. Sums count every replica.
#include "cli/cache.h"
#include "common/table.h"
#include "common/units.h"

#include <inttypes.h>

typedef ARRAY(Store__Group) Groups;

static int group_order(const void *first, const void *second) {
    const Store__Group *a = first, *b = second;
    int order = strcmp(a->model, b->model);
    order = order ? order : strcmp(cache_key_text(a->fingerprint, 64).text, cache_key_text(b->fingerprint, 64).text);
    order = order ? order : strcmp(a->kv_type, b->kv_type);
    return order ? order : strcmp(a->tenant, b->tenant);
}

static void add_sums(Store__Group *sum, const Store__Group *group) {
    sum->checkpoints += group->checkpoints;
    sum->logical_bytes += group->logical_bytes;
    sum->unique_bytes += group->unique_bytes;
    sum->stored_bytes += group->stored_bytes;
    sum->hits += group->hits;
}

static void merge(Groups *groups) {
    if (!groups->count)
        return;
    qsort(groups->items, groups->count, sizeof *groups->items, group_order);
    size_t last = 0;
    for (size_t i = 1; i < groups->count; i++)
        if (group_order(&groups->items[last], &groups->items[i]) == 0)
            add_sums(&groups->items[last], &groups->items[i]);
        else
            groups->items[++last] = groups->items[i];
    groups->count = last + 1;
}

static Store__Group sum_of(const Store__Stats *stats) {
    Store__Group sum = {0};
    for (size_t i = 0; i < stats->n_groups; i++)
        add_sums(&sum, stats->groups[i]);
    return sum;
}

static double ratio(uint64_t before, uint64_t after) {
    return after ? (double)before / (double)after : 1;
}

static json_object *sums_json(const Store__Group *sums) {
    json_object *object = json_object_new_object();
    json_add_count(object, "checkpoints", sums->checkpoints);
    json_add_count(object, "logical_bytes", sums->logical_bytes);
    json_add_count(object, "unique_bytes", sums->unique_bytes);
    json_add_count(object, "stored_bytes", sums->stored_bytes);
    json_add_real(object, "sharing", ratio(sums->logical_bytes, sums->unique_bytes));
    json_add_real(object, "compression", ratio(sums->unique_bytes, sums->stored_bytes));
    json_add_count(object, "hits", sums->hits);
    return object;
}

static json_object *store_json(const char *name, const Store__Stats *stats) {
    json_object *object = json_object_new_object();
    json_add_text(object, "store", name);
    json_add_count(object, "checkpoints", sum_of(stats).checkpoints);
    json_add_count(object, "pieces", stats->pieces);
    json_add_count(object, "conversations", stats->conversations);
    json_add_count(object, "used_bytes", stats->used_bytes);
    json_add_count(object, "capacity", stats->capacity);
    json_add_count(object, "file_bytes", stats->file_bytes);
    json_add_count(object, "ttl_ms", (uint64_t)stats->ttl_ms);
    json_add_count(object, "hits", stats->hits);
    json_add_count(object, "written_bytes", stats->written_bytes);
    json_add_count(object, "evicted", stats->evicted);
    json_add_count(object, "expired", stats->expired);
    json_add_count(object, "damaged", stats->damaged);
    json_add_count(object, "responses", stats->responses);
    json_add_count(object, "response_bytes", stats->response_bytes);
    return object;
}

static void print_json(const Cache *cache, const Answer *answers, const Groups *groups, const Store__Group *total) {
    json_object *root = sums_json(total), *stores = json_object_new_array(), *list = json_object_new_array();
    for (int i = 0; i < cache->roster.count; i++)
        json_object_array_add(stores,
                              store_json(cache_store_name(cache, cache->roster.members[i]), answers[i].reply.header));
    for (size_t i = 0; i < groups->count; i++) {
        const Store__Group *group = &groups->items[i];
        json_object *object = sums_json(group);
        json_add_text(object, "model", group->model);
        json_add_text(object, "fingerprint", cache_key_text(group->fingerprint, 2 * KEY_BYTES).text);
        json_add_text(object, "kv", group->kv_type);
        json_add_text(object, "tenant", group->tenant);
        json_object_array_add(list, object);
    }
    json_object_object_add(root, "stores", stores);
    json_object_object_add(root, "groups", list);
    json_print(root);
}

static void print_stores(const Cache *cache, const Answer *answers) {
    Table *table = table_create(
        "store|>checkpoints|>used|>capacity|>file|>ttl|>hits|>written|>evicted|>expired|>damaged|>responses");
    for (int i = 0; i < cache->roster.count; i++) {
        const Store__Stats *stats = answers[i].reply.header;
        table_cell(table, "%s", cache_store_name(cache, cache->roster.members[i]));
        table_cell(table, "%" PRIu64, sum_of(stats).checkpoints);
        table_cell(table, "%s", units_size(stats->used_bytes).text);
        table_cell(table, "%s", units_size(stats->capacity).text);
        table_cell(table, "%s", units_size(stats->file_bytes).text);
        table_cell(table, "%s", units_duration(stats->ttl_ms).text);
        table_cell(table, "%" PRIu64, stats->hits);
        table_cell(table, "%s", units_size(stats->written_bytes).text);
        table_cell(table, "%" PRIu64, stats->evicted);
        table_cell(table, "%" PRIu64, stats->expired);
        table_cell(table, "%" PRIu64, stats->damaged);
        table_cell(table, "%" PRIu64, stats->responses);
    }
    table_print(table, TABLE_PLAIN, stdout);
    table_destroy(table);
}

static void print_groups(const Groups *groups, const Store__Group *total) {
    Table *table = table_create("model|weights|KV|tenant|>checkpoints|>logical|>stored|>sharing|>compression|>hits");
    for (size_t i = 0; i < groups->count + (groups->count > 1); i++) {
        bool is_total = i == groups->count;
        const Store__Group *group = is_total ? total : &groups->items[i];
        table_cell(table, "%s", is_total ? "total" : group->model);
        table_cell(table, "%s", is_total ? "" : cache_key_text(group->fingerprint, SHORT_KEY_DIGITS).text);
        table_cell(table, "%s", is_total ? "" : group->kv_type);
        table_cell(table, "%s", is_total ? "" : cache_tenant_text(group->tenant));
        table_cell(table, "%" PRIu64, group->checkpoints);
        table_cell(table, "%s", units_size(group->logical_bytes).text);
        table_cell(table, "%s", units_size(group->stored_bytes).text);
        table_cell(table, "%.2fx", ratio(group->logical_bytes, group->unique_bytes));
        table_cell(table, "%.2fx", ratio(group->unique_bytes, group->stored_bytes));
        table_cell(table, "%" PRIu64, group->hits);
    }
    puts("");
    table_print(table, TABLE_PLAIN, stdout);
    table_destroy(table);
}

bool cache_stats(Cache *cache, Error *error) {
    Answer *answers =
        members_ask(cache->roster.members, cache->roster.count, &store_stats_method, NULL, CACHE_TIMEOUT_MS);
    Groups groups = {0};
    Store__Group total = {0};
    bool ok = true;
    for (int i = 0; ok && i < cache->roster.count; i++) {
        const Store__Stats *stats = answers[i].reply.header;
        ok = stats != NULL;
        *error = answers[i].error;
        for (size_t j = 0; ok && j < stats->n_groups; j++) {
            array_push(&groups, *stats->groups[j]);
            add_sums(&total, stats->groups[j]);
        }
    }
    merge(&groups);
    if (ok && cache->settings->json) {
        print_json(cache, answers, &groups, &total);
    } else if (ok) {
        print_stores(cache, answers);
        if (groups.count)
            print_groups(&groups, &total);
    }
    array_free(&groups);
    answers_free(answers, cache->roster.count);
    return ok;
}
