// `baton cache export` and `import`. A checkpoint that cannot be moved is named and left out, and the rest go on.
#include "cli/cache.h"
#include "common/clock.h"
#include "common/log.h"
#include "statestore/archive.h"

static void leave_out(const Store__Manifest *manifest, const Error *error) {
    log_warn("leaving out %s: %s", cache_key_text(manifest->key, SHORT_KEY_DIGITS).text, error->message);
}

static bool report(const Cache *cache, const char *verb, size_t moved, size_t total, Error *error) {
    if (cache->settings->json) {
        json_object *root = json_object_new_object();
        json_add_count(root, "checkpoints", moved);
        json_add_count(root, "left_out", total - moved);
        json_print(root);
    } else {
        printf("%s %zu checkpoints.\n", verb, moved);
    }
    return moved == total || error_set(error, ERROR_CORRUPT, "%zu checkpoints were left out", total - moved);
}

bool cache_export(Cache *cache, Error *error) {
    CacheListing listing = {0};
    Archive *archive =
        cache_list(cache, &cache->filter, true, &listing, error) ? archive_create(cache->file, error) : NULL;
    bool ok = archive != NULL;
    size_t moved = 0, total = listing.entries.count;
    for (size_t i = 0; ok && i < total; i++) {
        const CacheEntry *entry = &listing.entries.items[i];
        bool is_added = false;
        for (const CacheCopy *copy = entry->copies; !is_added && copy < entry->copies + entry->copy_count; copy++)
            is_added = archive_add(archive, copy->manifest, member_piece, copy->holder, error);
        moved += is_added;
        ok = is_added || error->status != ERROR_SYSTEM;
        if (ok && !is_added)
            leave_out(entry->manifest, error);
        cache_progress("checkpoints exported", i + 1, total);
    }
    ok = ok && archive_finish(archive, error) && report(cache, "Exported", moved, total, error);
    archive_close(archive);
    cache_listing_free(&listing);
    return ok;
}

bool cache_import(Cache *cache, Error *error) {
    Archive *archive = archive_open(cache->file, error);
    if (!archive)
        return false;
    size_t moved = 0, total = archive_count(archive);
    for (size_t i = 0; i < total; i++) {
        Store__Manifest *manifest = archive_manifest(archive, i);
        manifest->created_ms = clock_wall_ms(); // so that an earlier removal does not apply to it
        int home_count = roster_rank(&cache->roster, field_key(manifest->conversation), cache->settings->replicas);
        bool is_stored = false;
        for (int home = 0; home < home_count; home++)
            is_stored |= copy_checkpoint(cache->roster.members[home], manifest, archive_piece, archive, error);
        moved += is_stored;
        if (!is_stored)
            leave_out(manifest, error);
        cache_progress("checkpoints imported", i + 1, total);
    }
    archive_close(archive);
    return report(cache, "Imported", moved, total, error);
}
