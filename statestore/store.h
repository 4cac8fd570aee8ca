// The store: serves one directory at one URL, on threads of its own. It knows nothing of other stores.
#pragma once

#include "proto/seal.h"
#include "statestore/tables/directory.h"

typedef struct Store Store;

enum { STORE_MIN_CAPACITY = 1 << 20 };

typedef struct {
    const char *url, *directory;
    const ClusterKey *key; // or NULL
    DirectoryAccess access;
    uint64_t capacity;       // 0 means 100 GiB, or half of the disk's room if that is less
    int64_t ttl_ms;          // since a checkpoint's last use. 0 keeps the directory's own, and its capacity
    uint64_t response_quota; // for each tenant
    int64_t response_ttl_ms;
} StoreOptions;

Store *store_open(const StoreOptions *options, Error *error);
// Finishes the requests that it has taken. Takes NULL.
void store_close(Store *store);
const char *store_url(const Store *store);
uint64_t store_capacity(const Store *store);
// Drops what has expired by `now_ms`, a wall time. Call it about once a second.
bool store_expire(Store *store, int64_t now_ms, Error *error);
