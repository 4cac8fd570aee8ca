#include "statestore/store.h"

#include "common/log.h"
#include "common/memory.h"
#include "common/pool.h"
#include "common/units.h"
#include "statestore/server/queries.h"
#include "statestore/server/writer.h"
#include "statestore/tables/responses.h"
#include "statestore/tables/upkeep.h"

#define DEFAULT_CAPACITY (100ULL << 30)

// Readers mostly wait for the disk when its pages are cold, so there are more of them than a small machine has cores.
enum { READER_THREADS = 16, RESPONSE_THREADS = 2, ADMIN_THREADS = 2, DEFAULT_TTL_MS = 7 * 24 * 3600 * 1000 };

struct Store {
    Shelf shelf;
    uint64_t capacity;
    int64_t response_ttl_ms;
    Writer *writer;
    Pool *readers, *responders, *admins;
    RpcServer *server;
};

typedef struct {
    Store *store;
    RpcCall *call;
    Query *query;
} Task;

static void run_now(Store *store, RpcCall *call, Query *query) {
    Error error;
    if (!query(&store->shelf, call, &error))
        rpc_reply_error(call, &error);
}

static void run_task(void *argument) {
    Task *task = argument;
    run_now(task->store, task->call, task->query);
    free(task);
}

static void run_on(Pool *pool, Store *store, RpcCall *call, Query *query) {
    pool_submit(pool, run_task, memory_copy(&(Task){store, call, query}, 1, sizeof(Task)));
}

static void run_write(Store *store, RpcCall *call, bool (*write)(Writer *, RpcCall *, Error *)) {
    Error error;
    if (!write(store->writer, call, &error))
        rpc_reply_error(call, &error);
}

// Where each request runs. Lookups take microseconds, and must not queue behind pieces.
#define FOR_EACH_REQUEST(X)                                                                                            \
    X(hello, run_now(store, call, query_hello))                                                                        \
    X(find, run_now(store, call, query_find))                                                                          \
    X(has_piece, run_now(store, call, query_has_piece))                                                                \
    X(removals, run_now(store, call, query_removals))                                                                  \
    X(get_piece, run_on(store->readers, store, call, query_get_piece))                                                 \
    X(stats, run_on(store->readers, store, call, query_stats))                                                         \
    X(list, run_on(store->readers, store, call, query_list))                                                           \
    X(scrub, run_on(store->readers, store, call, query_scrub))                                                         \
    X(audit, run_on(store->admins, store, call, query_audit))                                                          \
    X(remove, run_on(store->admins, store, call, query_remove))                                                        \
    X(get_response, run_on(store->readers, store, call, query_get_response))                                           \
    X(count_responses, run_on(store->readers, store, call, query_count_responses))                                     \
    X(put_response, run_on(store->responders, store, call, query_put_response))                                        \
    X(put_piece, run_write(store, call, writer_put_piece))                                                             \
    X(commit, run_write(store, call, writer_commit))                                                                   \
    X(use, run_write(store, call, writer_use))

#define HANDLER(name, action)                                                                                          \
    static void on_##name(void *context, RpcCall *call, const RpcMessage *request) {                                   \
        Store *store = context;                                                                                        \
        (void)request;                                                                                                 \
        (action);                                                                                                      \
    }
FOR_EACH_REQUEST(HANDLER)

#define ROUTE(name, action) {&store_##name##_method, on_##name},
static const RpcRoute routes[] = {FOR_EACH_REQUEST(ROUTE)};

typedef struct {
    Store *store;
    const StoreOptions *options;
} Setup;

static void record_settings(Txn *txn, void *context) {
    const Setup *setup = context;
    uint64_t *counters = txn->counters, half = directory_room(&setup->store->shelf.directory) / 2;
    uint64_t fallback = half > DEFAULT_CAPACITY     ? DEFAULT_CAPACITY
                        : half < STORE_MIN_CAPACITY ? STORE_MIN_CAPACITY
                                                    : half;
    if (setup->options->ttl_ms || !counters[COUNTER_ID]) {
        counters[COUNTER_CAPACITY] = setup->options->capacity ? setup->options->capacity : fallback;
        counters[COUNTER_TTL_MS] = setup->options->ttl_ms ? (uint64_t)setup->options->ttl_ms : DEFAULT_TTL_MS;
    }
    if (!counters[COUNTER_ID])
        counters[COUNTER_ID] = seal_random() | 1;
    setup->store->capacity = counters[COUNTER_CAPACITY];
}

// The file may take a fifth more than the capacity, which leaves deletions room to grow it within a quarter.
static bool prepare(Store *store, const StoreOptions *options, Error *error) {
    Database *database = store->shelf.directory.checkpoints;
    // With a full disk, what is there can still be served.
    if (!database_write(database, record_settings, &(Setup){store, options}, true, error)) {
        if (error->status != ERROR_SYSTEM || !store->capacity)
            return false;
        log_warn("%s", error->message);
    }
    if (!database_set_limit(database, store->capacity + store->capacity / 5, error))
        return false;
    if (!upkeep_make_room(database, 0, 0, error))
        log_warn("%s", error->message);
    if (database_file_bytes(database) > store->capacity + store->capacity / 4) {
        log_info("shrinking the file to the capacity");
        if (!database_compact(database, error)) {
            if (error->status != ERROR_LIMIT)
                return false;
            log_warn("%s", error->message);
        }
    }
    uint64_t room = directory_room(&store->shelf.directory);
    if (options->capacity > room - room / 5)
        log_warn("the disk has room for a --capacity of %s; once it is full, new checkpoints will be refused",
                 units_size(room - room / 5).text);
    Txn txn;
    database_read(database, &txn);
    checkpoints_fill_sieve(&txn, &store->shelf.sieve);
    return database_read_end(&txn, error);
}

Store *store_open(const StoreOptions *options, Error *error) {
    protocol_keep_memory();
    Store *store = memory_zeroed(1, sizeof *store);
    store->shelf.response_quota = options->response_quota;
    store->response_ttl_ms = options->response_ttl_ms;
    if (directory_open(&store->shelf.directory, options->directory, options->access, error) &&
        (options->access == DIRECTORY_READ || prepare(store, options, error))) {
        store->writer = writer_create(&store->shelf.directory, &store->shelf.sieve, store->capacity);
        store->readers = pool_create("store-read", READER_THREADS);
        store->responders = pool_create("store-response", RESPONSE_THREADS);
        store->admins = pool_create("store-admin", ADMIN_THREADS);
        store->server = rpc_server_open(&(RpcServerOptions){options->url, options->key, routes, COUNT_OF(routes), store,
                                                            .replies_in_parallel = true},
                                        error);
    }
    if (store->server)
        return store;
    store_close(store);
    return NULL;
}

void store_close(Store *store) {
    if (!store)
        return;
    if (store->server)
        rpc_server_stop(store->server);
    pool_destroy(store->readers);
    pool_destroy(store->responders);
    pool_destroy(store->admins);
    writer_destroy(store->writer);
    rpc_server_close(store->server);
    directory_close(&store->shelf.directory);
    free(store);
}

const char *store_url(const Store *store) {
    return rpc_server_url(store->server);
}

uint64_t store_capacity(const Store *store) {
    return store->capacity;
}

bool store_expire(Store *store, int64_t now_ms, Error *error) {
    return upkeep_expire(store->shelf.directory.checkpoints, now_ms, error) &&
           responses_expire(store->shelf.directory.responses, now_ms - store->response_ttl_ms, error);
}
