#include "statestore/tables/upkeep.h"

#include "statestore/tables/history.h"
#include "statestore/tables/pieces.h"

enum {
    LOOSE_MS = 10 * 60 * 1000, // how long a put may take from its first piece to its manifest
    RECORD_TTLS = 4,           // a record lasts this many times as long as a checkpoint
    RECORD_SHARE = 32,         // and all of them take at most this fraction of the capacity
    ROWS_AT_ONCE = 2048,
    BYTES_AT_ONCE = 1 << 30,
};

// A long job is a step that does a little and says whether there may be more.
typedef bool Step(Txn *txn, void *context);

typedef struct {
    Step *step;
    uint8_t *state, *saved; // so that a transaction that is run again starts from the same point
    size_t state_size;
    bool has_more;
} Steps;

static void take_steps(Txn *txn, void *context) {
    Steps *steps = context;
    memcpy(steps->state, steps->saved, steps->state_size);
    uint64_t before = used_bytes(txn);
    steps->has_more = true;
    for (int i = 0; steps->has_more && i < ROWS_AT_ONCE && before < used_bytes(txn) + BYTES_AT_ONCE; i++)
        steps->has_more = steps->step(txn, steps->state);
}

static bool run_steps(Database *database, Step *step, void *state, size_t state_size, Error *error) {
    Steps steps = {step, state, memory_alloc(state_size, 1), state_size, true};
    bool ok = true;
    while (ok && steps.has_more) {
        memcpy(steps.saved, state, state_size);
        ok = database_write(database, take_steps, &steps, true, error);
    }
    free(steps.saved);
    return ok;
}

static bool drop_checkpoint(Txn *txn, int index, uint64_t limit, int counter) {
    Key key;
    if (!txn_index_pop(txn, index, limit, &key))
        return false;
    checkpoint_delete(txn, &key);
    txn->counters[counter]++;
    return true;
}

static bool drop_oldest(Txn *txn, int index, uint64_t limit, void (*drop)(Txn *, const Key *)) {
    Key key;
    if (!txn_index_pop(txn, index, limit, &key))
        return false;
    drop(txn, &key);
    return true;
}

static bool evict_step(Txn *txn, void *context) {
    if (used_bytes(txn) <= *(uint64_t *)context)
        return false;
    if (txn->counters[COUNTER_RECORD_BYTES] > txn->counters[COUNTER_CAPACITY] / RECORD_SHARE &&
        drop_oldest(txn, TABLE_RECORD_AGES, UINT64_MAX, record_delete))
        return true;
    return drop_checkpoint(txn, TABLE_RANKS, UINT64_MAX, COUNTER_EVICTED) ||
           drop_oldest(txn, TABLE_LOOSE, UINT64_MAX, piece_delete);
}

static uint64_t less_by(uint64_t value, uint64_t amount) {
    return value > amount ? value - amount : 0;
}

bool upkeep_make_room(Database *database, uint64_t bytes, uint64_t extra_bytes, Error *error) {
    Txn txn;
    database_read(database, &txn);
    uint64_t used = used_bytes(&txn), target = less_by(txn.counters[COUNTER_CAPACITY], bytes);
    if (!database_read_end(&txn, error))
        return false;
    if (less_by(used, extra_bytes) < target)
        target = less_by(used, extra_bytes);
    return (used <= target && !extra_bytes) || run_steps(database, evict_step, &target, sizeof target, error);
}

typedef struct {
    uint64_t checkpoints, records, loose;
} Cutoffs;

static bool expire_step(Txn *txn, void *context) {
    const Cutoffs *cutoffs = context;
    return drop_checkpoint(txn, TABLE_AGES, cutoffs->checkpoints, COUNTER_EXPIRED) ||
           drop_oldest(txn, TABLE_RECORD_AGES, cutoffs->records, record_delete) ||
           drop_oldest(txn, TABLE_LOOSE, cutoffs->loose, piece_delete);
}

static void delete_and_rebuild(Txn *txn, void *context) {
    const KeyList *pieces = context;
    for (size_t i = 0; i < pieces->count; i++)
        piece_delete(txn, &pieces->items[i]);
    checkpoints_rebuild(txn);
}

bool upkeep_expire(Database *database, int64_t now_ms, Error *error) {
    enum { MIN_RECORD_MS = 24 * 3600 * 1000 };
    Txn txn;
    database_read(database, &txn);
    uint64_t now = (uint64_t)now_ms, ttl = txn.counters[COUNTER_TTL_MS];
    Cutoffs cutoffs = {less_by(now, ttl), less_by(now, ttl * RECORD_TTLS + MIN_RECORD_MS), less_by(now, LOOSE_MS)};
    Key key;
    bool is_due = txn_index_first(&txn, TABLE_AGES, cutoffs.checkpoints, &key) ||
                  txn_index_first(&txn, TABLE_RECORD_AGES, cutoffs.records, &key) ||
                  txn_index_first(&txn, TABLE_LOOSE, cutoffs.loose, &key);
    return database_read_end(&txn, error) &&
           (!is_due || run_steps(database, expire_step, &cutoffs, sizeof cutoffs, error)) &&
           (!txn.counters[COUNTER_NEEDS_REBUILD] ||
            database_write(database, delete_and_rebuild, &(KeyList){0}, true, error));
}

typedef struct {
    const Store__Remove *request;
    Walk checkpoints, records;
    uint64_t count, freed_bytes;
} Removing;

static bool is_spared(const Store__Remove *request, int64_t made_ms) {
    return request->is_late && made_ms > request->removal->at_ms;
}

static bool remove_next_checkpoint(Txn *txn, Removing *removing) {
    if (!txn_next(txn, &removing->checkpoints))
        return false;
    const Key *key = (const Key *)removing->checkpoints.key;
    Store__Manifest *manifest = checkpoint_get(txn, key);
    if (manifest && !is_spared(removing->request, manifest->created_ms) &&
        filter_matches(removing->request->removal->filter, manifest, checkpoint_use(txn, key).used_ms)) {
        uint64_t before = used_bytes(txn);
        checkpoint_delete(txn, key);
        removing->count++;
        removing->freed_bytes += before - used_bytes(txn);
    }
    message_free(manifest);
    return true;
}

// Records go only when a whole tenant does, or everything.
static bool remove_next_record(Txn *txn, Removing *removing) {
    const Store__Filter *filter = removing->request->removal->filter;
    if (filter->n_keys || filter->model || filter->has_used_before_ms || !txn_next(txn, &removing->records))
        return false;
    Store__Record *record = row_message(removing->records.value, &store__record__descriptor);
    if (record && !is_spared(removing->request, record->written_ms) &&
        (!filter->tenant || strcmp(filter->tenant, record->tenant) == 0))
        record_delete(txn, (const Key *)removing->records.key);
    message_free(record);
    return true;
}

// The tombstone is written last, so a removal that a crash cut short still counts as missed, and is passed on again.
static bool remove_step(Txn *txn, void *context) {
    Removing *removing = context;
    if (remove_next_checkpoint(txn, removing) || remove_next_record(txn, removing))
        return true;
    removal_add(txn, removing->request->removal);
    return false;
}

// A put that began earlier may commit behind the first walk. From then on the tombstone refuses it.
bool upkeep_remove(Database *database, const Store__Remove *request, Store__Removed *removed, Error *error) {
    Store__Remove late = *request;
    late.is_late = true;
    const Store__Remove *walks[] = {request, &late};
    for (size_t i = 0; i < COUNT_OF(walks); i++) {
        Removing removing = {walks[i], {TABLE_CHECKPOINTS}, {TABLE_RECORDS}};
        if (!run_steps(database, remove_step, &removing, sizeof removing, error))
            return false;
        removed->checkpoints += removing.count;
        removed->freed_bytes += removing.freed_bytes;
    }
    return database_sync(database, error);
}

bool upkeep_audit(Database *database, const Store__Audit *request, Bytes suspects, KeyList *damaged, Error *error) {
    KeyList bad = {0};
    Txn txn;
    database_read(database, &txn);
    for (size_t i = 0; i < suspects.size / sizeof(Digest); i++) {
        const Digest *digest = (const Digest *)suspects.data + i;
        if (txn_get(&txn, TABLE_PIECES, BYTES_OF(digest)).data && !piece_is_intact(&txn, digest))
            array_push(&bad, *digest);
    }
    if (bad.count)
        qsort(bad.items, bad.count, sizeof(Key), key_order);
    // Most pieces that a reader misses were evicted under it, which is no reason to read every manifest.
    const Key *blamed = field_key(request->checkpoint);
    bool is_in_doubt =
        !blamed || bad.count ||
        (txn_get(&txn, TABLE_CHECKPOINTS, BYTES_OF(blamed)).data && !checkpoint_is_whole(&txn, blamed, &bad));
    bool ok = database_read_end(&txn, error);
    Walk walk = {TABLE_CHECKPOINTS};
    for (bool has_more = is_in_doubt; ok && has_more; ok = database_read_end(&txn, error)) {
        database_read(database, &txn);
        for (int i = 0; i < ROWS_AT_ONCE && (has_more = txn_next(&txn, &walk)); i++)
            if (!checkpoint_is_whole(&txn, (const Key *)walk.key, &bad))
                array_push(damaged, *(const Key *)walk.key);
    }
    if (ok && request->repair && (bad.count || damaged->count))
        ok = database_write(database, delete_and_rebuild, &bad, true, error);
    array_free(&bad);
    return ok;
}
