// `baton cache rm`.
#include "cli/cache.h"
#include "common/clock.h"
#include "common/units.h"

#include <inttypes.h>

static bool has_match(const CacheListing *listing, char *key) {
    Store__Filter filter = {.keys = &key, .n_keys = 1};
    for (size_t i = 0; i < listing->entries.count; i++)
        if (filter_matches(&filter, listing->entries.items[i].manifest, 0))
            return true;
    return false;
}

// Has the router's nodes drop what matches from their own memory. They know a model only by its name.
static bool forget(const Cache *cache, const CacheListing *listing, uint64_t *node_count, Error *error) {
    const Store__Filter *filter = &cache->filter;
    bool ok = true;
    for (size_t i = 0; ok && cache->settings->router.url && (i == 0 || i < filter->n_keys); i++) {
        json_object *body = json_object_new_object();
        if (filter->tenant)
            json_add_text(body, "tenant", filter->tenant);
        if (filter->model)
            json_add_text(body, "model",
                          listing->entries.count ? listing->entries.items[0].manifest->model : filter->model);
        if (filter->has_used_before_ms)
            json_add_count(body, "idle_seconds", (uint64_t)cache->settings->older_than_ms / 1000);
        if (filter->n_keys) // whole bytes
            json_object_object_add(body, "key",
                                   json_object_new_string_len(filter->keys[i], (int)strlen(filter->keys[i]) / 2 * 2));
        json_object *reply = admin_call(&cache->settings->router, "/admin/forget", body, error);
        ok = reply != NULL;
        *node_count = ok ? json_object_get_uint64(json_at(reply, "/nodes")) : 0;
        json_object_put(reply);
        json_object_put(body);
    }
    return ok;
}

// Responses cannot be recomputed, so they go only when a whole tenant does.
static bool erases_responses(const Cache *cache) {
    const Store__Filter *filter = &cache->filter;
    return filter->tenant && !filter->n_keys && !filter->model && !filter->has_used_before_ms &&
           !cache->settings->keep_responses;
}

static bool count_responses(const Cache *cache, uint64_t *count, Error *error) {
    Key tenant = tenant_key(cache->filter.tenant);
    Store__Name name = name_message(&tenant);
    for (int i = 0; erases_responses(cache) && i < cache->roster.count; i++) {
        RpcReply reply;
        if (!member_ask(cache->roster.members[i], &store_count_responses_method, &(RpcMessage){&name}, CACHE_TIMEOUT_MS,
                        &reply, error))
            return false;
        *count += ((const Store__Count *)reply.header)->count;
        rpc_reply_free(&reply);
    }
    return true;
}

static bool remove_from_stores(Cache *cache, uint64_t *freed_bytes, Error *error) {
    Store__Removal removal = STORE__REMOVAL__INIT;
    removal.id = seal_random();
    removal.at_ms = clock_wall_ms();
    removal.filter = &cache->filter;
    removal.has_with_responses = removal.with_responses = erases_responses(cache);
    Store__Remove request = STORE__REMOVE__INIT;
    request.removal = &removal;
    Answer *answers = members_ask(cache->roster.members, cache->roster.count, &store_remove_method,
                                  &(RpcMessage){&request}, CACHE_TIMEOUT_MS);
    bool ok = true;
    for (int i = 0; i < cache->roster.count; i++) {
        if (answers[i].ok)
            *freed_bytes += ((const Store__Removed *)answers[i].reply.header)->freed_bytes;
        else
            *error = answers[i].error;
        ok = ok && answers[i].ok;
    }
    answers_free(answers, cache->roster.count);
    return ok;
}

// The nodes forget twice: first so that they write none of it back, then whatever they fetched meanwhile.
static bool remove_listed(Cache *cache, const CacheListing *listing, uint64_t responses, Error *error) {
    uint64_t freed_bytes = 0, node_count = 0;
    if (!forget(cache, listing, &node_count, error) || !remove_from_stores(cache, &freed_bytes, error) ||
        !forget(cache, listing, &node_count, error))
        return false;
    if (cache->settings->json) {
        json_object *root = json_object_new_object();
        json_add_count(root, "removed", listing->entries.count);
        json_add_count(root, "freed_bytes", freed_bytes);
        json_add_count(root, "responses", responses);
        json_add_count(root, "nodes", node_count);
        json_print(root);
        return true;
    }
    printf("Removed %zu checkpoints, which frees %s.\n", listing->entries.count, units_size(freed_bytes).text);
    if (erases_responses(cache))
        printf("Erased %" PRIu64 " copies of stored responses.\n", responses);
    else if (cache->filter.tenant)
        puts("The tenant's stored responses stay.");
    if (cache->filter.model && !listing->entries.count) // it may have come from the environment
        printf("Nothing matches, with --model %s.\n", cache->filter.model);
    if (cache->settings->router.url)
        printf("Told %" PRIu64 " nodes to drop them from memory.\n", node_count);
    return true;
}

bool cache_rm(Cache *cache, Error *error) {
    Store__Filter *filter = &cache->filter;
    bool is_narrowed = filter->n_keys || filter->tenant || filter->model || filter->has_used_before_ms;
    if (is_narrowed == cache->settings->all)
        return error_set(error, ERROR_INVALID,
                         "say what to remove: either --all, or any of KEY, --tenant, --model and --older-than");
    CacheListing listing = {0};
    uint64_t responses = 0;
    bool ok = cache_list(cache, filter, false, &listing, error) && count_responses(cache, &responses, error);
    for (size_t i = 0; ok && i < filter->n_keys && !cache->roster.down_count; i++)
        ok = has_match(&listing, filter->keys[i]) ||
             error_set(error, ERROR_NOT_FOUND, "no checkpoint matches %s, so nothing was removed", filter->keys[i]);
    if (ok && cache->settings->dry_run) {
        cache_print_entries(cache, listing.entries.items, listing.entries.count);
        if (responses)
            fprintf(stderr, "%" PRIu64 " copies of stored responses would go too, without --keep-responses.\n",
                    responses);
    } else if (ok) {
        ok = remove_listed(cache, &listing, responses, error);
    }
    cache_listing_free(&listing);
    return ok;
}
