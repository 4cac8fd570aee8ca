// What the actions of `baton cache` share. They speak to stores alone: for --dir, to one started in this process.
#pragma once

#include "cli/admin.h"
#include "cli/json_output.h"
#include "common/progress.h"
#include "statestore/client/members.h"

enum { CACHE_TIMEOUT_MS = 10 * 60 * 1000, SHORT_KEY_DIGITS = 12, MIN_KEY_DIGITS = 6 };

typedef struct {
    StringList stores;
    const char *directory, *cluster_key;
    AdminAddress router;
    const char *tenant, *model;
    int64_t older_than_ms;
    enum { SORT_USED, SORT_CREATED, SORT_TOKENS, SORT_HITS, SORT_KEY } sort;
    int limit, replicas;
    bool json, all, dry_run, repair, keep_responses;
} CacheSettings;

typedef struct {
    const CacheSettings *settings;
    const char *file; // the operand of export and import
    Store__Filter filter;
    Roster roster;
    int64_t now_ms;
} Cache;

typedef bool CacheAction(Cache *cache, Error *error);
CacheAction cache_stats, cache_ls, cache_tree, cache_show, cache_verify, cache_rm, cache_export, cache_import;

// A store's URL, or the directory.
const char *cache_store_name(const Cache *cache, const Member *member);

// One store's copy of a checkpoint.
typedef struct {
    const Store__Manifest *manifest;
    Member *holder;
    int64_t used_ms;
    uint64_t hits;
} CacheCopy;

// A checkpoint, over all the stores.
typedef struct {
    const Store__Manifest *manifest;
    const CacheCopy *copies;
    size_t copy_count;
    int64_t used_ms;
    uint64_t hits;
} CacheEntry;

typedef struct {
    ARRAY(CacheEntry) entries; // in key order
    ARRAY(CacheCopy) copies;
    ARRAY(RpcReply) pages;
} CacheListing;

// Start with a zeroed listing, and free it after a failure too.
bool cache_list(const Cache *cache, const Store__Filter *filter, bool with_digests, CacheListing *listing,
                Error *error);
void cache_listing_free(CacheListing *listing);
// As a table, or a JSON array.
void cache_print_entries(const Cache *cache, const CacheEntry *entries, size_t count);
json_object *cache_entry_json(const Cache *cache, const CacheEntry *entry);

// ---- Output

typedef struct {
    char text[KEY_TEXT_BYTES];
} KeyText;

KeyText cache_key_text(ProtobufCBinaryData key, int digits);
const char *cache_tenant_text(const char *tenant);
