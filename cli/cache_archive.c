// `baton cache export` and `import`. A checkpoint that cannot be moved is named and left out, and the rest go on.
#include "cli/cache.h"
#include "common/clock.h"
#include "common/log.h"
#include "common/pool.h"
#include "statestore/archive.h"

#include <sys/param.h>

// A store syncs its disk once for all the requests that wait, so small checkpoints go many at a time. A batch is kept
// small in bytes: checkpoints in it may each send a piece that they share, and unfinished ones take up a store's room.
// With the further senders of its larger checkpoints, it has fewer than the 64 calls in flight that a store allows.
enum { IMPORT_THREADS = 56, BATCH_CHECKPOINTS = 1024, BATCH_BYTES = 64 << 20, BATCH_SHARE = 16 };

static void warn(Progress *progress, const char *what, const Store__Manifest *manifest, const Error *error) {
    progress_clear(progress);
    log_warn("%s %s: %s", what, cache_key_text(manifest->key, SHORT_KEY_DIGITS).text, error->message);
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
    Progress progress = progress_start("exporting", (int64_t)total);
    for (size_t i = 0; ok && i < total; i++) {
        const CacheEntry *entry = &listing.entries.items[i];
        bool is_added = false;
        for (const CacheCopy *copy = entry->copies; !is_added && copy < entry->copies + entry->copy_count; copy++)
            is_added = archive_add(archive, copy->manifest, member_piece, copy->holder, error);
        moved += is_added;
        ok = is_added || error->status != ERROR_SYSTEM;
        if (ok && !is_added)
            warn(&progress, "leaving out", entry->manifest, error);
        progress_advance(&progress, 1, (int64_t)i + 1);
    }
    progress_clear(&progress);
    ok = ok && archive_finish(archive, error) && report(cache, "Exported", moved, total, error);
    archive_close(archive);
    cache_listing_free(&listing);
    return ok;
}

typedef struct {
    const Cache *cache;
    Archive *archive;
    Store__Manifest *manifest;
    int copies;
    Error error; // of a home that did not take it
} Import;

static void import_one(void *argument) {
    Import *import = argument;
    Store__Manifest *manifest = import->manifest;
    manifest->created_ms = clock_wall_ms(); // so that an earlier removal does not apply to it
    Roster homes = import->cache->roster;
    int home_count = roster_rank(&homes, field_key(manifest->conversation), import->cache->settings->replicas);
    for (int i = 0; i < home_count; i++)
        import->copies += copy_checkpoint(homes.members[i], manifest, archive_piece, import->archive, &import->error);
}

// Returns how many checkpoints from `first` on make the next batch: at least one.
static size_t batch_size(const Cache *cache, Archive *archive, size_t first) {
    uint64_t limit = BATCH_BYTES, bytes = 0;
    for (int i = 0; i < cache->roster.count; i++)
        limit = MIN(limit, cache->roster.members[i]->capacity / BATCH_SHARE);
    size_t count = 0, most = MIN(archive_count(archive) - first, BATCH_CHECKPOINTS);
    while (count < most && (bytes += manifest_bytes(archive_manifest(archive, first + count))) <= limit)
        count++;
    return MAX(count, 1);
}

bool cache_import(Cache *cache, Error *error) {
    Archive *archive = archive_open(cache->file, error);
    if (!archive)
        return false;
    size_t moved = 0, lacking = 0, total = archive_count(archive);
    Progress progress = progress_start("importing", (int64_t)total);
    Pool *pool = pool_create("import", IMPORT_THREADS);
    Import *batch = memory_alloc(BATCH_CHECKPOINTS, sizeof *batch);
    for (size_t done = 0, count; done < total; done += count) {
        count = batch_size(cache, archive, done);
        for (size_t i = 0; i < count; i++) {
            batch[i] = (Import){cache, archive, archive_manifest(archive, done + i)};
            pool_submit(pool, import_one, &batch[i]);
        }
        pool_wait(pool);
        for (const Import *import = batch; import < batch + count; import++) {
            moved += import->copies > 0;
            lacking += import->copies && import->error.status;
            if (import->error.status)
                warn(&progress, import->copies ? "too few copies of" : "leaving out", import->manifest, &import->error);
        }
        progress_advance(&progress, (int64_t)count, (int64_t)(done + count));
    }
    progress_clear(&progress);
    free(batch);
    pool_destroy(pool);
    archive_close(archive);
    return report(cache, "Imported", moved, total, error) &&
           (!lacking ||
            error_set(error, ERROR_UNAVAILABLE, "%zu checkpoints have fewer copies than --replicas", lacking));
}
