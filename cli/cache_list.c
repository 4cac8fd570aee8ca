// Gathers the stores' checkpoints into one listing; `baton cache ls` and `show` print it.
#include "cli/cache.h"
#include "common/table.h"
#include "common/units.h"

#include <inttypes.h>

static bool list_store(Member *member, Store__List request, CacheListing *listing, Error *error) {
    Progress progress = progress_start("listing", UINT8_MAX + 1);
    bool ok = true;
    for (bool has_more = true; has_more;) {
        RpcReply reply;
        ok = member_ask(member, &store_list_method, &(RpcMessage){&request}, CACHE_TIMEOUT_MS, &reply, error);
        if (!ok)
            break;
        array_push(&listing->pages, reply);
        const Store__Listing *page = reply.header;
        for (size_t i = 0; i < page->n_entries; i++) {
            const Store__Listing__Entry *entry = page->entries[i];
            if (request.with_digests ? manifest_check(entry->manifest, error) : field_key(entry->manifest->key) != NULL)
                array_push(&listing->copies, (CacheCopy){entry->manifest, member, entry->used_ms, entry->hits});
        }
        request.has_after = has_more = page->has_next;
        request.after = page->next;
        // Keys are hashes, so their first byte says how far the walk is.
        if (page->next.len)
            progress_advance(&progress, page->next.data[0] - progress.worked, page->next.data[0]);
    }
    progress_clear(&progress);
    return ok;
}

static int copy_order(const void *a, const void *b) {
    return key_order(manifest_key(((const CacheCopy *)a)->manifest), manifest_key(((const CacheCopy *)b)->manifest));
}

bool cache_list(const Cache *cache, const Store__Filter *filter, bool with_digests, CacheListing *listing,
                Error *error) {
    Store__List request = STORE__LIST__INIT;
    request.filter = (Store__Filter *)filter;
    request.has_with_digests = request.with_digests = with_digests;
    for (int i = 0; i < cache->roster.count; i++)
        if (!list_store(cache->roster.members[i], request, listing, error))
            return false;
    if (listing->copies.count && cache->roster.count > 1)
        qsort(listing->copies.items, listing->copies.count, sizeof(CacheCopy), copy_order);
    for (size_t i = 0; i < listing->copies.count; i++) {
        const CacheCopy *copy = &listing->copies.items[i];
        if (i == 0 || copy_order(copy - 1, copy) != 0)
            array_push(&listing->entries, (CacheEntry){copy->manifest, copy});
        CacheEntry *entry = &listing->entries.items[listing->entries.count - 1];
        entry->copy_count++;
        entry->hits += copy->hits;
        entry->used_ms = copy->used_ms > entry->used_ms ? copy->used_ms : entry->used_ms;
    }
    return true;
}

void cache_listing_free(CacheListing *listing) {
    for (size_t i = 0; i < listing->pages.count; i++)
        rpc_reply_free(&listing->pages.items[i]);
    array_free(&listing->pages);
    array_free(&listing->copies);
    array_free(&listing->entries);
}

json_object *cache_entry_json(const Cache *cache, const CacheEntry *entry) {
    const Store__Manifest *manifest = entry->manifest;
    json_object *object = json_object_new_object(), *stores = json_object_new_array();
    json_add_text(object, "key", cache_key_text(manifest->key, 2 * KEY_BYTES).text);
    json_add_count(object, "tokens", manifest->position);
    json_add_count(object, "bytes", manifest_bytes(manifest));
    json_add_text(object, "model", manifest->model);
    json_add_text(object, "fingerprint", cache_key_text(manifest->fingerprint, 2 * KEY_BYTES).text);
    json_add_text(object, "kv", manifest->kv_type);
    json_add_text(object, "tenant", manifest->tenant);
    json_add_text(object, "conversation", cache_key_text(manifest->conversation, 2 * KEY_BYTES).text);
    json_add_count(object, "created_ms", (uint64_t)manifest->created_ms);
    json_add_count(object, "used_ms", (uint64_t)entry->used_ms);
    json_add_count(object, "hits", entry->hits);
    for (size_t i = 0; i < entry->copy_count; i++)
        json_object_array_add(stores, json_object_new_string(cache_store_name(cache, entry->copies[i].holder)));
    json_object_object_add(object, "stores", stores);
    return object;
}

static UnitsText age(const Cache *cache, int64_t then_ms) {
    return units_duration(cache->now_ms > then_ms ? cache->now_ms - then_ms : 0);
}

void cache_print_entries(const Cache *cache, const CacheEntry *entries, size_t count) {
    if (cache->settings->json) {
        for (size_t i = 0; i < count; i++)
            json_print_item(cache_entry_json(cache, &entries[i]), i);
        json_end_items(count);
        return;
    }
    Table *table = table_create("key|>tokens|>size|model|KV|tenant|conversation|>age|>idle|>hits|>copies");
    for (const CacheEntry *entry = entries; count && entry < entries + count; entry++) {
        const Store__Manifest *manifest = entry->manifest;
        table_cell(table, "%s", cache_key_text(manifest->key, SHORT_KEY_DIGITS).text);
        table_cell(table, "%" PRIu32, manifest->position);
        table_cell(table, "%s", units_size(manifest_bytes(manifest)).text);
        table_cell(table, "%s", manifest->model);
        table_cell(table, "%s", manifest->kv_type);
        table_cell(table, "%s", cache_tenant_text(manifest->tenant));
        table_cell(table, "%s", cache_key_text(manifest->conversation, SHORT_KEY_DIGITS).text);
        table_cell(table, "%s", age(cache, manifest->created_ms).text);
        table_cell(table, "%s", age(cache, entry->used_ms).text);
        table_cell(table, "%" PRIu64, entry->hits);
        table_cell(table, "%zu", entry->copy_count);
    }
    table_print(table, TABLE_PLAIN, stdout);
    table_destroy(table);
    if (!count && cache->filter.model) // it may have come from the environment
        fprintf(stderr, "Nothing matches, with --model %s.\n", cache->filter.model);
}

static int64_t sort_value(const CacheEntry *entry, const CacheSettings *settings) {
    const int64_t values[] = {[SORT_USED] = entry->used_ms,
                              [SORT_CREATED] = entry->manifest->created_ms,
                              [SORT_TOKENS] = entry->manifest->position,
                              [SORT_HITS] = (int64_t)entry->hits,
                              [SORT_KEY] = 0};
    return values[settings->sort];
}

// The greatest first.
static int entry_order(const void *first, const void *second, void *settings) {
    const CacheEntry *a = first, *b = second;
    int64_t left = sort_value(a, settings), right = sort_value(b, settings);
    return left != right ? (left < right) - (left > right) : copy_order(a->copies, b->copies);
}

bool cache_ls(Cache *cache, Error *error) {
    CacheListing listing = {0};
    bool ok = cache_list(cache, &cache->filter, false, &listing, error);
    size_t count = listing.entries.count, limit = (size_t)cache->settings->limit;
    if (ok && count)
        qsort_r(listing.entries.items, count, sizeof(CacheEntry), entry_order, (void *)cache->settings);
    if (ok)
        cache_print_entries(cache, listing.entries.items, limit && limit < count ? limit : count);
    cache_listing_free(&listing);
    return ok;
}

static void show_json(const Cache *cache, const CacheEntry *entry) {
    json_object *root = cache_entry_json(cache, entry), *pieces = json_object_new_array();
    for (int i = 0; i < manifest_pieces(entry->manifest); i++) {
        Piece piece = manifest_piece(entry->manifest, i);
        json_object *object = json_object_new_object();
        json_add_text(object, "kind", piece.kind == PIECE_STATE ? "state" : "block");
        json_add_count(object, "bytes", piece.size);
        json_add_text(object, "digest",
                      cache_key_text(key_field(manifest_digest(entry->manifest, i)), 2 * KEY_BYTES).text);
        json_object_array_add(pieces, object);
    }
    json_object_object_add(root, "pieces", pieces);
    json_print(root);
}

static void show_text(const Cache *cache, const CacheEntry *entry) {
    const Store__Manifest *manifest = entry->manifest;
    int state_pieces = manifest_state_pieces(manifest);
    Table *table = table_create("checkpoint|");
#define ROW(name, ...) (table_cell(table, name), table_cell(table, __VA_ARGS__))
    ROW("key", "%s", cache_key_text(manifest->key, 2 * KEY_BYTES).text);
    ROW("tokens", "%" PRIu32, manifest->position);
    ROW("model", "%s", manifest->model);
    ROW("weights", "%s", cache_key_text(manifest->fingerprint, 2 * KEY_BYTES).text);
    ROW("tenant", "%s", cache_tenant_text(manifest->tenant));
    ROW("conversation", "%s", cache_key_text(manifest->conversation, 2 * KEY_BYTES).text);
    ROW("state", "%s in %d pieces", units_size(manifest->state_bytes).text, state_pieces);
    ROW("KV", "%s of %s in %d blocks", units_size(manifest_bytes(manifest) - manifest->state_bytes).text,
        manifest->kv_type, manifest_pieces(manifest) - state_pieces);
    ROW("made", "%s ago", age(cache, manifest->created_ms).text);
    for (const CacheCopy *copy = entry->copies; copy < entry->copies + entry->copy_count; copy++)
        ROW("store", "%s: %" PRIu64 " hits, used %s ago", cache_store_name(cache, copy->holder), copy->hits,
            age(cache, copy->used_ms).text);
#undef ROW
    table_print(table, TABLE_PLAIN, stdout);
    table_destroy(table);
}

bool cache_show(Cache *cache, Error *error) {
    if (cache->filter.n_keys != 1)
        return error_set(error, ERROR_INVALID, "show needs one KEY; `baton cache ls` lists them");
    cache->filter.model = NULL;
    CacheListing listing = {0};
    bool ok = cache_list(cache, &cache->filter, true, &listing, error);
    if (ok && listing.entries.count != 1)
        ok = error_set(error, ERROR_NOT_FOUND, "%s key starts with %s",
                       listing.entries.count ? "more than one" : "no checkpoint's", cache->filter.keys[0]);
    else if (ok)
        (cache->settings->json ? show_json : show_text)(cache, listing.entries.items);
    cache_listing_free(&listing);
    return ok;
}
