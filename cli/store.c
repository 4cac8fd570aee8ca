#include "statestore/store.h"
#include "cli/command.h"
#include "common/clock.h"
#include "common/files.h"
#include "common/log.h"
#include "common/signals.h"
#include "common/units.h"

enum { EXPIRE_EVERY_MS = 500, COMPLAIN_EVERY_MS = 60000 };

typedef struct {
    StoreOptions store;
    const char *cluster_key;
} StoreSettings;

#define FIELD(name) OPTION_FIELD(StoreSettings, name)

static const Option store_options[] = {
    {"listen", OPTION_STRING, FIELD(store.url), "URL", "where to listen: tcp://HOST:PORT or ipc://PATH",
     .required = true},
    {"dir", OPTION_STRING, FIELD(store.directory), "DIR", "where to keep the data, on a local disk", .required = true},
    {"capacity", OPTION_SIZE, FIELD(store.capacity), "SIZE",
     "room for checkpoints; the file takes up to 1.25 times this (default: 100G, or half the free disk if less)",
     .min = STORE_MIN_CAPACITY},
    {"ttl", OPTION_DURATION, FIELD(store.ttl_ms), "TIME", "how long an unused checkpoint is kept", .preset = "7d",
     .min = 1},
    {"response-quota", OPTION_SIZE, FIELD(store.response_quota), "SIZE", "room for each tenant's stored responses",
     .preset = "1G"},
    {"response-ttl", OPTION_DURATION, FIELD(store.response_ttl_ms), "TIME", "how long a stored response is kept",
     .preset = "30d", .min = 1},
    {"cluster-key", OPTION_STRING, FIELD(cluster_key), "FILE", "the secret that seals what the daemons send"},
    {0},
};

static bool run_store(void *argument, const StringList *operands, Error *error) {
    (void)operands;
    StoreSettings *settings = argument;
    signals_hold();
    files_raise_limit();
    ClusterKey key;
    StoreOptions options = settings->store;
    options.key = settings->cluster_key ? &key : NULL;
    if (options.key && !cluster_key_load(settings->cluster_key, &key, error))
        return false;
    Store *store = store_open(&options, error);
    if (!store)
        return false;
    log_info("listening on %s, with %s in %s", store_url(store), units_size(store_capacity(store)).text,
             options.directory);
    signals_announce_ready();
    int64_t complain_at_ms = 0;
    do {
        if (!store_expire(store, clock_wall_ms(), error) && clock_now_ms() >= complain_at_ms) {
            log_warn("cannot drop what has expired: %s", error->message);
            complain_at_ms = clock_now_ms() + COMPLAIN_EVERY_MS;
        }
    } while (!signals_wait_stop(EXPIRE_EVERY_MS));
    store_close(store);
    return true;
}

const Command store_command = {
    .name = "store",
    .summary = "Keep checkpoints on disk for the nodes",
    .examples = "  baton store --listen tcp://127.0.0.1:7001 --dir /var/lib/baton\n"
                "  baton store --listen tcp://0.0.0.0:7001 --dir /nvme/baton --capacity 2T --cluster-key cluster.key\n",
    .groups = (const OptionGroup[]){{"Store", store_options, 0}, {0}},
    .settings_size = sizeof(StoreSettings),
    .run = run_store,
};
