#include "statestore/tables/responses.h"

#include "common/clock.h"
#include "common/units.h"

enum { TABLE_RESPONSES, TABLE_CHARGES, TABLE_AGES, TABLE_TENANTS };
enum { COUNTER_RESPONSES, COUNTER_BYTES };
enum { EXPIRED_AT_ONCE = 1024 };

// Apart from the response, so that a damaged one is still refunded.
typedef struct {
    Key tenant;
    uint64_t bytes; // 0 for a deleted one
    int64_t created_ms;
} Charge;

Database *responses_open(const char *path, bool read_only, Error *error) {
    static const char *const tables[] = {"responses", "charges", "ages", "tenants", NULL};
    Database *database = database_open(path, tables, read_only, error);
    // Address space only: the quotas bound the file.
    if (database && !database_set_limit(database, 256ULL << 30, error)) {
        database_close(database);
        return NULL;
    }
    return database;
}

Store__Response *responses_get(Database *database, const Key *key, Error *error) {
    Txn txn;
    database_read(database, &txn);
    Bytes row = txn_get(&txn, TABLE_RESPONSES, BYTES_OF(key));
    Store__Response *response = row_message(row, &store__response__descriptor);
    if (database_read_end(&txn, error) && !response)
        error_set(error, row.data ? ERROR_CORRUPT : ERROR_NOT_FOUND,
                  row.data ? "the stored response is damaged" : "no such response");
    return response;
}

// Returns the tenant's new sum.
static uint64_t apply_charge(Txn *txn, const Charge *charge, int sign) {
    uint64_t sum = 0, change = (uint64_t)sign * charge->bytes;
    txn_get_struct(txn, TABLE_TENANTS, BYTES_OF(&charge->tenant), &sum, sizeof sum);
    sum += change;
    txn_put(txn, TABLE_TENANTS, BYTES_OF(&charge->tenant), BYTES_OF(&sum));
    txn->counters[COUNTER_BYTES] += change;
    txn->counters[COUNTER_RESPONSES] += charge->bytes ? (uint64_t)sign : 0;
    return sum;
}

static void erase(Txn *txn, const Key *key) {
    Charge charge;
    if (txn_get_struct(txn, TABLE_CHARGES, BYTES_OF(key), &charge, sizeof charge)) {
        apply_charge(txn, &charge, -1);
        txn_index_delete(txn, TABLE_AGES, (uint64_t)charge.created_ms, key);
    }
    txn_delete(txn, TABLE_CHARGES, BYTES_OF(key));
    txn_delete(txn, TABLE_RESPONSES, BYTES_OF(key));
}

typedef struct {
    const Key *key;
    const Store__Response *response;
    uint64_t quota;
    bool is_over;
} Putting;

static void put(Txn *txn, void *context) {
    Putting *putting = context;
    const Store__Response *response = putting->response;
    Charge old = {0}, charge = {.tenant = tenant_key(response->tenant), .created_ms = response->created_ms};
    bool exists = txn_get_struct(txn, TABLE_CHARGES, BYTES_OF(putting->key), &old, sizeof old);
    if (response->has_content) {
        charge.bytes = row_cost(store__response__get_packed_size(response)) + 2 * row_cost(sizeof charge);
        uint64_t others = apply_charge(txn, &(Charge){charge.tenant}, 1) - old.bytes;
        bool is_deleted = exists && !old.bytes;
        putting->is_over = !is_deleted && others + charge.bytes > putting->quota;
        if (is_deleted || putting->is_over)
            return;
    }
    erase(txn, putting->key);
    apply_charge(txn, &charge, 1);
    txn_put(txn, TABLE_CHARGES, BYTES_OF(putting->key), BYTES_OF(&charge));
    txn_put_message(txn, TABLE_RESPONSES, BYTES_OF(putting->key), response);
    txn_index_add(txn, TABLE_AGES, (uint64_t)charge.created_ms, putting->key);
}

bool responses_put(Database *database, const Key *key, const Store__Response *response, uint64_t quota, Error *error) {
    Putting putting = {key, response, quota};
    return database_write(database, put, &putting, true, error) && database_sync(database, error) &&
           (!putting.is_over ||
            error_set(error, ERROR_LIMIT,
                      "the stored responses have reached their quota of %s: delete some, or raise --response-quota",
                      units_size(quota).text));
}

bool responses_list(Database *database, const Key *tenant, int64_t made_by_ms, KeyList *keys, Error *error) {
    Txn txn;
    database_read(database, &txn);
    Charge charge;
    for (Walk walk = {TABLE_CHARGES}; txn_next(&txn, &walk);)
        if (txn_get_struct(&txn, TABLE_CHARGES, walk_key(&walk), &charge, sizeof charge) && charge.bytes &&
            key_equal(&charge.tenant, tenant) && charge.created_ms <= made_by_ms)
            array_push(keys, *(const Key *)walk.key);
    return database_read_end(&txn, error);
}

typedef struct {
    KeyList keys;
    Store__Response deleted;
} Deleting;

static void delete_all(Txn *txn, void *context) {
    Deleting *deleting = context;
    for (size_t i = 0; i < deleting->keys.count; i++)
        put(txn, &(Putting){&deleting->keys.items[i], &deleting->deleted});
}

bool responses_remove(Database *database, const char *tenant, int64_t made_by_ms, Error *error) {
    Deleting deleting = {.deleted = STORE__RESPONSE__INIT};
    deleting.deleted.tenant = (char *)tenant;
    deleting.deleted.created_ms = clock_wall_ms();
    Key scope = tenant_key(tenant);
    bool ok = responses_list(database, &scope, made_by_ms, &deleting.keys, error) &&
              database_write(database, delete_all, &deleting, true, error) && database_sync(database, error);
    array_free(&deleting.keys);
    return ok;
}

static bool is_damaged(Txn *txn, const Key *key) {
    Bytes row = txn_get(txn, TABLE_RESPONSES, BYTES_OF(key));
    Store__Response *response = row_message(row, &store__response__descriptor);
    bool damaged = row.data && !response;
    message_free(response);
    return damaged;
}

static void erase_if_damaged(Txn *txn, void *key) {
    if (is_damaged(txn, key))
        erase(txn, key);
}

bool responses_audit(Database *database, bool repair, uint64_t *damaged, Error *error) {
    Walk walk = {TABLE_RESPONSES};
    for (bool has_more = true; has_more;) {
        Txn txn;
        database_read(database, &txn);
        bool is_bad = (has_more = txn_next(&txn, &walk)) && is_damaged(&txn, (const Key *)walk.key);
        *damaged += is_bad;
        if (!database_read_end(&txn, error) ||
            (is_bad && repair && !database_write(database, erase_if_damaged, walk.key, true, error)))
            return false;
    }
    return true;
}

static void expire(Txn *txn, void *context) {
    Key key;
    for (int i = 0; i < EXPIRED_AT_ONCE && txn_index_pop(txn, TABLE_AGES, *(uint64_t *)context, &key); i++)
        erase(txn, &key);
}

bool responses_expire(Database *database, int64_t made_before_ms, Error *error) {
    uint64_t cutoff = made_before_ms > 0 ? (uint64_t)made_before_ms : 0;
    for (;;) {
        Txn txn;
        Key key;
        database_read(database, &txn);
        bool is_due = txn_index_first(&txn, TABLE_AGES, cutoff, &key);
        if (!database_read_end(&txn, error) || (is_due && !database_write(database, expire, &cutoff, true, error)))
            return false;
        if (!is_due)
            return true;
    }
}

bool responses_count(Database *database, uint64_t *count, uint64_t *bytes, Error *error) {
    Txn txn;
    database_read(database, &txn);
    *count = txn.counters[COUNTER_RESPONSES];
    *bytes = txn.counters[COUNTER_BYTES];
    return database_read_end(&txn, error);
}
