// `baton cache tree`: each checkpoint under the longest one that it is known to continue.
#include "cli/cache.h"
#include "common/units.h"

#include <inttypes.h>

typedef struct Branch {
    const CacheEntry *entry;
    struct Branch *parent, *first_child, *next_sibling;
} Branch;

static int short_key_order(const void *short_key, const void *entry) {
    return memcmp(short_key, manifest_key(((const CacheEntry *)entry)->manifest), sizeof(uint64_t));
}

static Branch *find_parent(const CacheListing *listing, Branch *branches, const Store__Manifest *manifest) {
    const CacheEntry *entries = listing->entries.items, *best = NULL;
    for (size_t i = 0; i < manifest->n_lineage; i++) {
        const CacheEntry *found =
            bsearch(&manifest->lineage[i], entries, listing->entries.count, sizeof *entries, short_key_order);
        if (found && found->manifest->position < manifest->position &&
            (!best || found->manifest->position > best->manifest->position))
            best = found;
    }
    return best ? &branches[best - entries] : NULL;
}

static void print_line(const Cache *cache, const Branch *branch, const char *margin, const char *joint) {
    const CacheEntry *entry = branch->entry;
    const Store__Manifest *manifest = entry->manifest;
    Buffer line = {0};
    buffer_printf(&line, "%s%s%s  %" PRIu32 " tokens", margin, joint,
                  cache_key_text(manifest->key, SHORT_KEY_DIGITS).text, manifest->position);
    if (branch->parent)
        buffer_printf(&line, " (+%" PRIu32 ")", manifest->position - branch->parent->entry->manifest->position);
    buffer_printf(&line, ", %" PRIu64 " hits, idle %s", entry->hits,
                  units_duration(cache->now_ms > entry->used_ms ? cache->now_ms - entry->used_ms : 0).text);
    if (!branch->parent) {
        char *owner = string_format("  [%s, %s, tenant %s]", manifest->model, manifest->kv_type,
                                    cache_tenant_text(manifest->tenant));
        buffer_append_escaped(&line, owner, strlen(owner));
        free(owner);
    }
    puts(line.data);
    buffer_free(&line);
}

// Only a fork indents, so a long conversation is one column.
static void print_branch(const Cache *cache, const Branch *branch, Buffer *margin) {
    enum { MAX_MARGIN_BYTES = 1000 };
    bool is_fork = branch->parent != NULL, is_last = !branch->next_sibling;
    print_line(cache, branch, buffer_string(margin), !is_fork ? "" : is_last ? "└─ " : "├─ ");
    size_t outer = margin->size;
    buffer_append_string(margin, !is_fork ? "" : is_last ? "   " : "│  ");
    for (; branch->first_child && !branch->first_child->next_sibling; branch = branch->first_child)
        print_line(cache, branch->first_child, margin->data, "");
    if (branch->first_child && margin->size > MAX_MARGIN_BYTES)
        printf("%s... (--json has the rest)\n", margin->data);
    for (const Branch *child = branch->first_child; child && margin->size <= MAX_MARGIN_BYTES;
         child = child->next_sibling)
        print_branch(cache, child, margin);
    buffer_truncate(margin, outer);
}

static void print_json(const Cache *cache, const Branch *branches, size_t count) {
    for (size_t i = 0; i < count; i++) {
        json_object *item = cache_entry_json(cache, branches[i].entry), *parent = NULL;
        if (branches[i].parent)
            parent =
                json_object_new_string(cache_key_text(branches[i].parent->entry->manifest->key, 2 * KEY_BYTES).text);
        json_object_object_add(item, "parent", parent);
        json_print_item(item, i);
    }
    json_end_items(count);
}

bool cache_tree(Cache *cache, Error *error) {
    CacheListing listing = {0};
    bool ok = cache_list(cache, &cache->filter, false, &listing, error);
    size_t count = ok ? listing.entries.count : 0;
    Branch *branches = memory_zeroed(count, sizeof *branches);
    for (size_t i = 0; i < count; i++) {
        Branch *branch = &branches[i];
        branch->entry = &listing.entries.items[i];
        branch->parent = find_parent(&listing, branches, branch->entry->manifest);
        if (branch->parent) {
            branch->next_sibling = branch->parent->first_child;
            branch->parent->first_child = branch;
        }
    }
    Buffer margin = {0};
    if (ok && cache->settings->json)
        print_json(cache, branches, count);
    for (size_t i = 0, trees = 0; i < count && !cache->settings->json; i++)
        if (!branches[i].parent) {
            fputs(trees++ ? "\n" : "", stdout);
            print_branch(cache, &branches[i], &margin);
        }
    buffer_free(&margin);
    free(branches);
    cache_listing_free(&listing);
    return ok;
}
