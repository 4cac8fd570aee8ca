#include "statestore/tables/history.h"

#include <endian.h>

enum { KEPT_CHECKPOINTS = 16, KEPT_REMOVALS = 256 };

Store__Record *record_get(Txn *txn, const Key *conversation) {
    return row_message(txn_get(txn, TABLE_RECORDS, BYTES_OF(conversation)), &store__record__descriptor);
}

static uint64_t record_cost(Txn *txn, const Key *conversation) {
    Bytes row = txn_get(txn, TABLE_RECORDS, BYTES_OF(conversation));
    return row.data ? row_cost(row.size) + row_cost(0) : 0;
}

void record_delete(Txn *txn, const Key *conversation) {
    Store__Record *record = record_get(txn, conversation);
    if (record)
        txn_index_delete(txn, TABLE_RECORD_AGES, (uint64_t)record->written_ms, conversation);
    message_free(record);
    txn->counters[COUNTER_RECORD_BYTES] -= record_cost(txn, conversation);
    txn_delete(txn, TABLE_RECORDS, BYTES_OF(conversation));
}

void record_put(Txn *txn, const Key *conversation, const Store__Record *record, int64_t now_ms) {
    Store__Record *old = record_get(txn, conversation), merged = *record;
    ARRAY(Store__Record__Point *) points = {0};
    if (old)
        array_append(&points, old->checkpoints, old->n_checkpoints);
    array_append(&points, record->checkpoints, record->n_checkpoints);
    merged.n_checkpoints = points.count < KEPT_CHECKPOINTS ? points.count : KEPT_CHECKPOINTS;
    merged.checkpoints = points.count ? points.items + (points.count - merged.n_checkpoints) : NULL;
    merged.written_ms = now_ms;
    record_delete(txn, conversation);
    txn_put_message(txn, TABLE_RECORDS, BYTES_OF(conversation), &merged);
    txn_index_add(txn, TABLE_RECORD_AGES, (uint64_t)now_ms, conversation);
    txn->counters[COUNTER_RECORD_BYTES] += record_cost(txn, conversation);
    array_free(&points);
    message_free(old);
}

void removals_get(Txn *txn, Removals *removals) {
    for (Walk walk = {TABLE_REMOVALS}; txn_next(txn, &walk);) {
        Store__Removal *removal = row_message(walk.value, &store__removal__descriptor);
        if (removal)
            array_push(removals, removal);
    }
}

void removals_free(Removals *removals) {
    for (size_t i = 0; i < removals->count; i++)
        message_free(removals->items[i]);
    array_free(removals);
}

// All stores keep the same newest ones, so their sums agree once each has heard of all.
void removal_add(Txn *txn, const Store__Removal *removal) {
    uint64_t key[2] = {htobe64((uint64_t)removal->at_ms), removal->id};
    txn_put_message(txn, TABLE_REMOVALS, BYTES_OF(&key), removal);
    txn->counters[COUNTER_REMOVAL_SUM] = 0;
    for (Walk walk = {TABLE_REMOVALS}; txn_next(txn, &walk);) {
        memcpy(key, walk.key, sizeof key);
        if (txn_count(txn, TABLE_REMOVALS) > KEPT_REMOVALS)
            txn_delete(txn, TABLE_REMOVALS, walk_key(&walk));
        else
            txn->counters[COUNTER_REMOVAL_SUM] += key[1];
    }
}

bool removals_cover(Txn *txn, const Store__Manifest *manifest, int64_t until_ms) {
    Removals removals = {0};
    removals_get(txn, &removals);
    bool covered = false;
    for (size_t i = 0; i < removals.count && !covered; i++)
        covered = manifest->created_ms <= removals.items[i]->at_ms && removals.items[i]->at_ms <= until_ms &&
                  filter_matches(removals.items[i]->filter, manifest, INT64_MAX);
    removals_free(&removals);
    return covered;
}
