// The gateway: HTTP clients on one side, nodes on the other. It runs on threads of its own. exchange.c follows one
// request from its arrival to its last byte.
#pragma once

#include "common/array.h"
#include "common/error.h"

typedef struct Router Router;

typedef struct {
    StringList nodes, stores;
    const char *cluster_key; // a file, or NULL
    const char *host;
    int port;
    const char *api_keys;              // a file, or NULL; SIGHUP reloads it
    const char *certificate, *tls_key; // files, or NULL
    const char *allowed_origin;
    int queue_length; // for each tenant
    bool truncates;
    int keep_alive_ms, node_timeout_ms, failover_wait_ms, grace_ms;
} RouterSettings;

// Listens at once; nodes and stores may come later. What the settings point to must outlive the router.
Router *router_open(const RouterSettings *settings, Error *error);
// Takes no new requests, gives running ones `grace_ms` to end, and fails the rest.
void router_close(Router *router);
