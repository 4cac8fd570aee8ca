#include "statestore/server/queries.h"

#include "common/log.h"
#include "statestore/codec.h"
#include "statestore/tables/history.h"
#include "statestore/tables/pieces.h"
#include "statestore/tables/responses.h"
#include "statestore/tables/upkeep.h"

enum { PAGE_ROWS = 4096, PAGE_BYTES = 2 << 20, SCRUB_BYTES = 256 << 20, MAX_REMOVAL_BYTES = 16 << 10 };

static bool answer(RpcCall *call, const void *header) {
    rpc_reply(call, &(RpcMessage){header});
    return true;
}

static const Key *checked_key(ProtobufCBinaryData field, Error *error) {
    if (!field_key(field))
        error_set(error, ERROR_INVALID, "a key is malformed");
    return field_key(field);
}

static const Key *named_key(const RpcCall *call, Error *error) {
    return checked_key(((const Store__Name *)rpc_request(call)->header)->key, error);
}

bool query_hello(const Shelf *shelf, RpcCall *call, Error *error) {
    Txn txn;
    database_read(shelf->directory.checkpoints, &txn);
    Store__Hello hello = STORE__HELLO__INIT;
    hello.id = txn.counters[COUNTER_ID];
    hello.capacity = txn.counters[COUNTER_CAPACITY];
    hello.removals = txn.counters[COUNTER_REMOVAL_SUM];
    return database_read_end(&txn, error) && answer(call, &hello);
}

bool query_find(const Shelf *shelf, RpcCall *call, Error *error) {
    const RpcMessage *request = rpc_request(call);
    const Store__Find *find = request->header;
    size_t token_count = request->payload_size / sizeof(int32_t);
    if (!checked_key(find->root, error) || !checked_key(find->conversation, error))
        return false;
    if (token_count > STORE_MAX_TOKENS || find->after > STORE_MAX_TOKENS)
        return error_set(error, ERROR_LIMIT, "a sequence is over %d tokens", STORE_MAX_TOKENS);
    Store__Manifest *manifests[STORE_MAX_FOUND];
    Store__Found found = STORE__FOUND__INIT;
    Txn txn;
    database_read(shelf->directory.checkpoints, &txn);
    found.manifests = manifests;
    found.n_manifests = checkpoints_find(&txn, &shelf->sieve, field_key(find->root), request->payload, (int)token_count,
                                         (int)find->after, manifests);
    found.record = record_get(&txn, field_key(find->conversation));
    bool ok = database_read_end(&txn, error) && answer(call, &found);
    for (size_t i = 0; i < found.n_manifests; i++)
        message_free(manifests[i]);
    message_free(found.record);
    return ok;
}

bool query_has_piece(const Shelf *shelf, RpcCall *call, Error *error) {
    const Digest *digest = named_key(call, error);
    if (!digest)
        return false;
    Txn txn;
    database_read(shelf->directory.checkpoints, &txn);
    Store__Presence presence = STORE__PRESENCE__INIT;
    presence.is_present = piece_find(&txn, digest, &(PieceRow){0});
    return database_read_end(&txn, error) && answer(call, &presence);
}

// One copy, from the map into the message. The reader does the checking.
bool query_get_piece(const Shelf *shelf, RpcCall *call, Error *error) {
    const Digest *digest = named_key(call, error);
    if (!digest)
        return false;
    Txn txn;
    database_read(shelf->directory.checkpoints, &txn);
    PieceRow row;
    void *payload;
    bool ok = (piece_find(&txn, digest, &row) || error_set(error, ERROR_NOT_FOUND, "a piece is missing")) &&
              (payload = rpc_reply_begin(call, NULL, row.encoded_size, error)) &&
              (piece_read(&txn, digest, &row, payload) || error_set(error, ERROR_CORRUPT, "a piece is cut short"));
    if (!database_read_end(&txn, error) || !ok)
        return false;
    rpc_reply_end(call);
    return true;
}

bool query_stats(const Shelf *shelf, RpcCall *call, Error *error) {
    Txn txn;
    database_read(shelf->directory.checkpoints, &txn);
    ARRAY(Store__Group *) groups = {0};
    for (Walk walk = {TABLE_GROUPS}; txn_next(&txn, &walk);) {
        Store__Group *group = row_message(walk.value, &store__group__descriptor);
        if (group)
            array_push(&groups, group);
    }
    Store__Stats stats = STORE__STATS__INIT;
    stats.groups = groups.items;
    stats.n_groups = groups.count;
    stats.capacity = txn.counters[COUNTER_CAPACITY];
    stats.ttl_ms = (int64_t)txn.counters[COUNTER_TTL_MS];
    stats.used_bytes = used_bytes(&txn);
    stats.file_bytes = database_file_bytes(txn.database);
    stats.pieces = txn_count(&txn, TABLE_PIECES);
    stats.conversations = txn_count(&txn, TABLE_RECORDS);
    stats.hits = txn.counters[COUNTER_HITS];
    stats.written_bytes = txn.counters[COUNTER_WRITTEN_BYTES];
    stats.evicted = txn.counters[COUNTER_EVICTED];
    stats.expired = txn.counters[COUNTER_EXPIRED];
    stats.damaged = txn.counters[COUNTER_DAMAGED];
    bool ok = database_read_end(&txn, error) &&
              responses_count(shelf->directory.responses, &stats.responses, &stats.response_bytes, error) &&
              answer(call, &stats);
    for (size_t i = 0; i < groups.count; i++)
        message_free(groups.items[i]);
    array_free(&groups);
    return ok;
}

bool query_list(const Shelf *shelf, RpcCall *call, Error *error) {
    const Store__List *list = rpc_request(call)->header;
    Store__Listing__Entry *entries = memory_alloc(PAGE_ROWS, sizeof *entries);
    Store__Listing__Entry *pointers[PAGE_ROWS];
    Store__Listing listing = STORE__LISTING__INIT;
    listing.entries = pointers;
    Walk walk = walk_after(TABLE_CHECKPOINTS, (Bytes){list->after.data, list->after.len});
    Txn txn;
    database_read(shelf->directory.checkpoints, &txn);
    for (size_t rows = 0, bytes = 0;
         rows < PAGE_ROWS && bytes < PAGE_BYTES && (listing.has_next = txn_next(&txn, &walk));
         rows++, bytes += walk.value.size) {
        Store__Manifest *manifest = checkpoint_get(&txn, (const Key *)walk.key);
        Use use = checkpoint_use(&txn, (const Key *)walk.key);
        if (!manifest || !filter_matches(list->filter, manifest, use.used_ms)) {
            message_free(manifest);
            continue;
        }
        if (!list->with_digests)
            manifest->digests.len = 0;
        Store__Listing__Entry *entry = pointers[listing.n_entries] = &entries[listing.n_entries];
        listing.n_entries++;
        store__listing__entry__init(entry);
        entry->manifest = manifest;
        entry->used_ms = use.used_ms;
        entry->hits = use.hits;
    }
    listing.next = (ProtobufCBinaryData){walk.key_size, walk.key};
    bool ok = database_read_end(&txn, error) && answer(call, &listing);
    for (size_t i = 0; i < listing.n_entries; i++)
        message_free(entries[i].manifest);
    free(entries);
    return ok;
}

bool query_scrub(const Shelf *shelf, RpcCall *call, Error *error) {
    const Store__Scrub *scrub = rpc_request(call)->header;
    Store__Scrubbed scrubbed = STORE__SCRUBBED__INIT;
    Walk walk = walk_after(TABLE_PIECES, (Bytes){scrub->after.data, scrub->after.len});
    KeyList damaged = {0};
    bool ok = true;
    scrubbed.has_next = true;
    for (uint64_t bytes = 0; ok && scrubbed.has_next && scrubbed.pieces < PAGE_ROWS && bytes < SCRUB_BYTES;) {
        Txn txn;
        database_read(shelf->directory.checkpoints, &txn);
        if ((scrubbed.has_next = txn_next(&txn, &walk))) {
            const Digest *digest = (const Digest *)walk.key;
            PieceRow row;
            if (!piece_is_intact(&txn, digest))
                array_push(&damaged, *digest);
            bytes += piece_find(&txn, digest, &row) ? row.encoded_size : 0;
            scrubbed.pieces++;
        }
        ok = database_read_end(&txn, error);
    }
    scrubbed.damaged = (ProtobufCBinaryData){damaged.count * sizeof(Key), (uint8_t *)damaged.items};
    scrubbed.next = (ProtobufCBinaryData){walk.key_size, walk.key};
    ok = ok && answer(call, &scrubbed);
    array_free(&damaged);
    return ok;
}

bool query_audit(const Shelf *shelf, RpcCall *call, Error *error) {
    const RpcMessage *request = rpc_request(call);
    const Store__Audit *audit = request->header;
    KeyList damaged = {0};
    Store__Audited audited = STORE__AUDITED__INIT;
    audited.has_responses = true;
    Bytes suspects = {request->payload, request->payload_size};
    bool ok = upkeep_audit(shelf->directory.checkpoints, audit, suspects, &damaged, error) &&
              (audit->has_checkpoint ||
               responses_audit(shelf->directory.responses, audit->repair, &audited.responses, error));
    if (ok && audit->repair && damaged.count)
        log_warn("dropped %zu damaged checkpoints", damaged.count);
    if (ok)
        rpc_reply(call, &(RpcMessage){&audited, damaged.items, damaged.count * sizeof(Key)});
    array_free(&damaged);
    return ok;
}

bool query_remove(const Shelf *shelf, RpcCall *call, Error *error) {
    const Store__Remove *remove = rpc_request(call)->header;
    if (store__removal__get_packed_size(remove->removal) > MAX_REMOVAL_BYTES)
        return error_set(error, ERROR_LIMIT, "one removal can name about %d whole keys; give fewer, or shorter ones",
                         MAX_REMOVAL_BYTES / (KEY_TEXT_BYTES + 3));
    // Responses go first, since the removal counts as done once the checkpoints have its tombstone.
    const Store__Removal *removal = remove->removal;
    if (removal->with_responses && removal->filter->tenant &&
        !responses_remove(shelf->directory.responses, removal->filter->tenant,
                          remove->is_late ? removal->at_ms : INT64_MAX, error))
        return false;
    Store__Removed removed = STORE__REMOVED__INIT;
    return upkeep_remove(shelf->directory.checkpoints, remove, &removed, error) && answer(call, &removed);
}

bool query_removals(const Shelf *shelf, RpcCall *call, Error *error) {
    Removals list = {0};
    Txn txn;
    database_read(shelf->directory.checkpoints, &txn);
    removals_get(&txn, &list);
    Store__Removals removals = STORE__REMOVALS__INIT;
    removals.removals = list.items;
    removals.n_removals = list.count;
    bool ok = database_read_end(&txn, error) && answer(call, &removals);
    removals_free(&list);
    return ok;
}

bool query_get_response(const Shelf *shelf, RpcCall *call, Error *error) {
    const Key *key = named_key(call, error);
    Store__Response *stored = key ? responses_get(shelf->directory.responses, key, error) : NULL;
    if (!stored)
        return false;
    Store__Response header = *stored;
    header.has_content = false;
    rpc_reply(call, &(RpcMessage){&header, stored->content.data, stored->content.len});
    message_free(stored);
    return true;
}

bool query_count_responses(const Shelf *shelf, RpcCall *call, Error *error) {
    const Key *tenant = named_key(call, error);
    KeyList keys = {0};
    bool ok = tenant && responses_list(shelf->directory.responses, tenant, INT64_MAX, &keys, error);
    Store__Count count = STORE__COUNT__INIT;
    count.count = keys.count;
    array_free(&keys);
    return ok && answer(call, &count);
}

bool query_put_response(const Shelf *shelf, RpcCall *call, Error *error) {
    const RpcMessage *request = rpc_request(call);
    const Store__ResponsePut *put = request->header;
    Store__Response response = *put->response;
    response.content = (ProtobufCBinaryData){request->payload_size, (uint8_t *)request->payload};
    response.has_content = request->payload_size > 0;
    if ((response.has_content && !codec_size(request->payload, request->payload_size)) ||
        strlen(response.tenant) > STORE_MAX_NAME_BYTES)
        return error_set(error, ERROR_INVALID, "a response is malformed");
    return checked_key(put->key, error) &&
           responses_put(shelf->directory.responses, field_key(put->key), &response, shelf->response_quota, error) &&
           answer(call, NULL);
}
