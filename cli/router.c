#include "router/router.h"
#include "cli/command.h"
#include "common/signals.h"

#define FIELD(name) OPTION_FIELD(RouterSettings, name)

static const Option client_options[] = {
    {"host", OPTION_STRING, FIELD(host), "ADDRESS", "where to listen; beyond loopback it needs --api-keys",
     .preset = "127.0.0.1"},
    {"port", OPTION_INTEGER, FIELD(port), "PORT", "the HTTP port; 0 takes a free one", .preset = "8080", .max = 65535},
    {"api-keys", OPTION_STRING, FIELD(api_keys), "FILE", "one TENANT KEY pair a line; SIGHUP reloads it"},
    {"tls-cert", OPTION_STRING, FIELD(certificate), "FILE", "serve HTTPS with this PEM certificate chain"},
    {"tls-key", OPTION_STRING, FIELD(tls_key), "FILE", "the certificate's private key"},
    {"allow-origin", OPTION_STRING, FIELD(allowed_origin), "ORIGIN", "the web pages that may call the model",
     .preset = "*"},
    {"queue", OPTION_INTEGER, FIELD(queue_length), "N", "requests that one tenant may have waiting", .preset = "4096",
     .min = 1},
    {"truncate", OPTION_FLAG, FIELD(truncates), NULL, "drop the oldest turns of a chat that is too long"},
    {"keep-alive", OPTION_DURATION, FIELD(keep_alive_ms), "TIME", "how often a silent stream gets a comment",
     .preset = "5s", .min = 1},
    {"stop-wait", OPTION_DURATION, FIELD(grace_ms), "TIME", "how long running requests may take after SIGTERM",
     .preset = "20s"},
    {0},
};

static const Option fleet_options[] = {
    {"node", OPTION_LIST, FIELD(nodes), "URL", "a node; it may start later", .required = true},
    {"store", OPTION_LIST, FIELD(stores), "URL", "a store, to keep what /v1/responses has answered"},
    {"cluster-key", OPTION_STRING, FIELD(cluster_key), "FILE", "the secret that nodes and stores were given"},
    {"node-timeout", OPTION_DURATION, FIELD(node_timeout_ms), "TIME", "a node that is silent for so long is lost",
     .preset = "2500ms", .min = 100},
    {"failover-wait", OPTION_DURATION, FIELD(failover_wait_ms), "TIME",
     "how long a reply that has lost its node waits for another", .preset = "10s"},
    {0},
};

static bool run(void *settings, const StringList *operands, Error *error) {
    (void)operands;
    signals_hold();
    Router *router = router_open(settings, error);
    if (!router)
        return false;
    signals_wait_stop(SIGNALS_FOREVER);
    router_close(router);
    return true;
}

const Command router_command = {
    .name = "router",
    .summary = "Serve the HTTP API in front of nodes",
    .examples = "  baton router --node tcp://127.0.0.1:7101 --node tcp://127.0.0.1:7102 --store tcp://127.0.0.1:7001\n"
                "  baton router --node tcp://gpu1:7101 --cluster-key cluster.key --host 0.0.0.0 --api-keys keys.txt\n",
    .groups = (const OptionGroup[]){{"Clients", client_options}, {"Fleet", fleet_options}, {0}},
    .settings_size = sizeof(RouterSettings),
    .run = run,
};
