// `baton cache verify`: each store checks its own pieces and manifests, so none of the data crosses the network.
#include "cli/cache.h"
#include "statestore/client/copy.h"

#include <inttypes.h>

typedef struct {
    uint64_t pieces, restored, bad_responses;
    Buffer bad_pieces, bad_checkpoints; // digests, and keys
} Findings;

static bool scrub(Member *member, Findings *findings, Error *error) {
    RpcReply reply;
    if (!member_ask(member, &store_stats_method, NULL, CACHE_TIMEOUT_MS, &reply, error))
        return false;
    Progress progress = progress_start("checking", (int64_t)((const Store__Stats *)reply.header)->pieces);
    Store__Scrub request = STORE__SCRUB__INIT;
    bool ok = true;
    for (bool has_more = true; has_more;) {
        RpcReply previous = reply; // the request points into it
        ok = member_ask(member, &store_scrub_method, &(RpcMessage){&request}, CACHE_TIMEOUT_MS, &reply, error);
        rpc_reply_free(&previous);
        if (!ok)
            break;
        const Store__Scrubbed *page = reply.header;
        findings->pieces += page->pieces;
        progress_advance(&progress, (int64_t)page->pieces, (int64_t)findings->pieces);
        buffer_append(&findings->bad_pieces, page->damaged.data, page->damaged.len);
        request.has_after = has_more = page->has_next;
        request.after = page->next;
    }
    progress_clear(&progress);
    rpc_reply_free(&reply);
    return ok;
}

static bool audit(Member *member, bool repair, Findings *findings, Error *error) {
    Store__Audit request = STORE__AUDIT__INIT;
    request.repair = repair;
    RpcReply reply;
    if (!member_ask(member, &store_audit_method,
                    &(RpcMessage){&request, findings->bad_pieces.data, findings->bad_pieces.size}, CACHE_TIMEOUT_MS,
                    &reply, error))
        return false;
    buffer_append(&findings->bad_checkpoints, reply.payload, reply.payload_size);
    findings->bad_responses = ((const Store__Audited *)reply.header)->responses;
    rpc_reply_free(&reply);
    return true;
}

static size_t key_count(const Buffer *keys) {
    return keys->size / KEY_BYTES;
}

static KeyText key_at(const Buffer *keys, size_t index) {
    return cache_key_text(key_field((const Key *)keys->data + index), 2 * KEY_BYTES);
}

static bool restore(const Cache *cache, Member *member, Findings *findings, Error *error) {
    size_t count = key_count(&findings->bad_checkpoints);
    KeyText *texts = memory_alloc(count, sizeof *texts);
    Store__Filter filter = STORE__FILTER__INIT;
    filter.keys = memory_alloc(count, sizeof *filter.keys);
    for (; filter.n_keys < count; filter.n_keys++) {
        texts[filter.n_keys] = key_at(&findings->bad_checkpoints, filter.n_keys);
        filter.keys[filter.n_keys] = texts[filter.n_keys].text;
    }
    CacheListing listing = {0};
    bool ok = !count || cache_list(cache, &filter, true, &listing, error);
    Progress progress = progress_start("restoring", (int64_t)listing.entries.count);
    for (size_t i = 0; ok && i < listing.entries.count; i++) {
        const CacheEntry *entry = &listing.entries.items[i];
        bool is_copied = false;
        for (const CacheCopy *copy = entry->copies; !is_copied && copy < entry->copies + entry->copy_count; copy++)
            is_copied = copy_checkpoint(member, copy->manifest, member_piece, copy->holder, &(Error){0});
        findings->restored += is_copied;
        progress_advance(&progress, 1, (int64_t)i + 1);
    }
    progress_clear(&progress);
    cache_listing_free(&listing);
    free(filter.keys);
    free(texts);
    return ok;
}

static void print_findings(const Cache *cache, int index, const Findings *findings) {
    const char *name = cache_store_name(cache, cache->roster.members[index]);
    size_t bad_count = key_count(&findings->bad_checkpoints);
    if (cache->settings->json) {
        json_object *item = json_object_new_object(), *keys = json_object_new_array();
        for (size_t i = 0; i < bad_count; i++)
            json_object_array_add(keys, json_object_new_string(key_at(&findings->bad_checkpoints, i).text));
        json_add_text(item, "store", name);
        json_add_count(item, "pieces", findings->pieces);
        json_add_count(item, "damaged_pieces", key_count(&findings->bad_pieces));
        json_object_object_add(item, "damaged_checkpoints", keys);
        json_add_count(item, "damaged_responses", findings->bad_responses);
        json_add_count(item, "restored", findings->restored);
        json_print_item(item, (size_t)index);
        return;
    }
    printf("%s: %" PRIu64 " pieces checked; damaged: %zu pieces, %zu checkpoints, %" PRIu64 " responses\n", name,
           findings->pieces, key_count(&findings->bad_pieces), bad_count, findings->bad_responses);
    for (size_t i = 0; i < bad_count; i++)
        printf("  %s\n", key_at(&findings->bad_checkpoints, i).text);
    if (cache->settings->repair && bad_count)
        printf("  %" PRIu64 " restored from other stores, %" PRIu64 " dropped\n", findings->restored,
               bad_count - findings->restored);
}

bool cache_verify(Cache *cache, Error *error) {
    bool repair = cache->settings->repair, ok = true, is_damaged = false;
    int done = 0;
    while (ok && done < cache->roster.count) {
        Member *member = cache->roster.members[done];
        Findings findings = {0};
        ok = scrub(member, &findings, error) && audit(member, repair, &findings, error) &&
             (!repair || restore(cache, member, &findings, error));
        if (ok)
            print_findings(cache, done++, &findings);
        is_damaged = is_damaged || findings.bad_pieces.size || findings.bad_checkpoints.size || findings.bad_responses;
        buffer_free(&findings.bad_pieces);
        buffer_free(&findings.bad_checkpoints);
    }
    if (cache->settings->json)
        json_end_items((size_t)done);
    return ok && (repair || !is_damaged || error_set(error, ERROR_CORRUPT, "there is damage; --repair removes it"));
}
