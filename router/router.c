#include "router/router.h"

#include "common/clock.h"
#include "common/files.h"
#include "common/log.h"
#include "common/thread.h"
#include "router/api/endpoints.h"
#include "router/exchange.h"

#include <signal.h>

enum { MAX_WORKERS = 16, STORE_WORKERS = 16, STOP_TICK_MS = 20, TOKEN_CACHE_BYTES = 128 << 20 };

struct Router {
    Gateway gateway;
    ClusterKey key;
    HttpServer *server;
    struct event *hangup, *stopper;
    int64_t deadline_ms;
    pthread_t thread;
};

static void on_hangup(evutil_socket_t signal, short what, void *argument) {
    (void)signal, (void)what;
    Gateway *gateway = argument;
    Error error;
    if (!tenants_reload(gateway->tenants, &error))
        log_error("the old API keys stay: %s", error.message);
    else if (gateway->settings.api_keys)
        log_info("reloaded the API keys");
}

static void on_stop_tick(evutil_socket_t unused, short what, void *argument) {
    (void)unused, (void)what;
    Router *router = argument;
    if (clock_now_ms() >= router->deadline_ms)
        exchange_fail_all(&router->gateway,
                          &(Fault){.kind = FAULT_UNAVAILABLE, .message = "The router is shutting down"});
    if (!LIST_EMPTY(&router->gateway.exchanges))
        return;
    struct timeval last_bytes = loop_duration(STOP_TICK_MS);
    event_base_loopexit(loop_base(router->gateway.loop), &last_bytes);
}

static void begin_stopping(void *argument) {
    Router *router = argument;
    router->gateway.is_stopping = true;
    router->deadline_ms = clock_now_ms() + router->gateway.settings.grace_ms;
    http_stop_listening(router->server);
    loop_schedule(router->stopper, STOP_TICK_MS);
}

static void *run_loop(void *loop) {
    event_base_dispatch(loop_base(loop));
    return NULL;
}

static bool open_peers(Router *router, Error *error) {
    Gateway *gateway = &router->gateway;
    const RouterSettings *settings = &gateway->settings;
    const ClusterKey *key = settings->cluster_key ? &router->key : NULL;
    if (key && !cluster_key_load(settings->cluster_key, &router->key, error))
        return false;
    StoreClientOptions stores = {.urls = settings->stores.items, .url_count = (int)settings->stores.count, .key = key};
    if (stores.url_count && !(gateway->store = store_client_open(&stores, error)))
        return false;
    FleetOptions nodes = {&settings->nodes, key, settings->node_timeout_ms, settings->failover_wait_ms};
    gateway->fleet = fleet_open(gateway->loop, gateway->workers, &nodes, error);
    return gateway->fleet;
}

static bool open_parts(Router *router, Error *error) {
    Gateway *gateway = &router->gateway;
    const RouterSettings *settings = &gateway->settings;
    HttpOptions http = {.host = settings->host,
                        .port = settings->port,
                        .may_be_public = settings->api_keys,
                        .certificate = settings->certificate,
                        .tls_key = settings->tls_key,
                        .handler = endpoints_handle,
                        .context = gateway};
    gateway->workers = pool_create("tokenize", thread_cpu_count() < MAX_WORKERS ? thread_cpu_count() : MAX_WORKERS);
    gateway->token_cache = token_cache_create(TOKEN_CACHE_BYTES);
    gateway->store_workers = pool_create("responses", STORE_WORKERS);
    gateway->turns = turns_create(gateway->workers);
    gateway->store_turns = turns_create(gateway->store_workers);
    return (gateway->loop = loop_open(error)) && (gateway->tenants = tenants_open(settings->api_keys, error)) &&
           (router->server = http_open(gateway->loop, &http, error)) && open_peers(router, error);
}

static void close_parts(Router *router) {
    Gateway *gateway = &router->gateway;
    if (router->server)
        http_close(router->server);
    if (gateway->fleet)
        fleet_close(gateway->fleet);
    pool_destroy(gateway->workers);
    pool_destroy(gateway->store_workers);
    turns_destroy(gateway->turns);
    turns_destroy(gateway->store_turns);
    token_cache_destroy(gateway->token_cache);
    if (gateway->store)
        store_client_close(gateway->store);
    if (gateway->tenants)
        tenants_close(gateway->tenants);
    if (gateway->loop)
        loop_close(gateway->loop);
    free(router);
}

Router *router_open(const RouterSettings *settings, Error *error) {
    files_raise_limit();
    Router *router = memory_zeroed(1, sizeof *router);
    router->gateway.settings = *settings;
    if (!open_parts(router, error)) {
        close_parts(router);
        return NULL;
    }
    struct event_base *base = loop_base(router->gateway.loop);
    router->stopper = event_new(base, -1, EV_PERSIST, on_stop_tick, router);
    router->hangup = evsignal_new(base, SIGHUP, on_hangup, &router->gateway);
    event_add(router->hangup, NULL);
    log_info("listening on %s", http_url(router->server));
    router->thread = thread_start("loop", run_loop, router->gateway.loop);
    return router;
}

void router_close(Router *router) {
    loop_post(router->gateway.loop, begin_stopping, router);
    pthread_join(router->thread, NULL);
    event_free(router->hangup);
    event_free(router->stopper);
    close_parts(router);
}
