// The parts of a running router that its endpoints share. Plain data, on the loop's thread.
#pragma once

#include "router/fleet.h"
#include "router/metrics.h"
#include "router/router.h"
#include "router/turns.h"

typedef struct {
    RouterSettings settings;
    Loop *loop;
    Pool *workers, *store_workers;
    Turns *turns, *store_turns; // at those two, between tenants
    StoreClient *store;         // NULL without --store
    TokenCache *token_cache;
    Fleet *fleet;
    Tenants *tenants;
    Metrics metrics;
    LIST_HEAD(, Exchange) exchanges;
    bool is_stopping;
} Gateway;
