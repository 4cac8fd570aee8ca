#include "cli/serve.h"

#include <netinet/in.h>
#include <sys/param.h>
#include <unistd.h>

#include "cli/command.h"
#include "cli/engine_options.h"
#include "cli/hub.h"
#include "common/files.h"
#include "common/log.h"
#include "common/signals.h"
#include "engine/engine.h"

enum { STORE_STAGE, NODE_STAGE, ROUTER_STAGE, MAX_NODES = 64 };

extern const Command store_command, node_command, router_command;

const Option serve_options[] = {
    {"cache-dir", OPTION_STRING, OPTION_FIELD(ServeSettings, cache_directory), "DIR",
     "where conversations are kept (default: ~/.cache/baton)"},
    {"nodes", OPTION_INTEGER, OPTION_FIELD(ServeSettings, node_count), "N",
     "how many nodes (default: one for each GPU, else one on the CPU)", .min = 1, .max = MAX_NODES},
    {0},
};

// The daemons' options that serve sets itself, or that mean nothing on private sockets.
static bool is_wiring(const char *name) {
    static const char *const wiring[] = {"listen", "dir", "name", "node", "store", "replicas", "cluster-key"};
    for (size_t i = 0; i < COUNT_OF(wiring); i++)
        if (strcmp(name, wiring[i]) == 0)
            return true;
    return false;
}

static const OptionGroup *daemon_groups(void) {
    static ARRAY(OptionGroup) groups;
    if (groups.count)
        return groups.items;
    const Command *const daemons[] = {&node_command, &router_command, &store_command};
    for (size_t i = 0; i < COUNT_OF(daemons); i++) {
        for (const OptionGroup *group = daemons[i]->groups; group->options; group++) {
            ARRAY(Option) kept = {0};
            for (const Option *option = group->options; option->name; option++)
                if (!is_wiring(option->name))
                    array_push(&kept, *option);
            array_push(&kept, (Option){0});
            array_push(&groups, (OptionGroup){group->title, kept.items});
        }
    }
    array_push(&groups, (OptionGroup){0});
    return groups.items;
}

typedef struct {
    Supervisor *supervisor;
    const StringList *passed;
    ChildSpec child; // the one being described
    Owned owned;
} Plan;

const char *serve_passed_value(const StringList *passed, const char *name) {
    for (size_t i = passed->count; i-- > 0;) {
        const char *argument = passed->items[i] + strlen("--");
        if (strncmp(argument, name, strlen(name)) == 0 && argument[strlen(name)] == '=')
            return argument + strlen(name) + 1;
    }
    return options_find(daemon_groups(), name)->preset;
}

// The last value of an option wins, so this overrides what was passed.
static void set(Plan *plan, const char *name, const char *value) {
    array_push(&plan->child.arguments, owned_add(&plan->owned, string_format("--%s=%s", name, value)));
}

static void begin_child(Plan *plan, const Command *command, const char *name, int stage) {
    array_free(&plan->child.arguments);
    plan->child = (ChildSpec){.name = name, .stage = stage};
    array_push(&plan->child.arguments, command->name);
    set(plan, "log-level", log_level_name());
    for (size_t i = 0; i < plan->passed->count; i++) {
        char *option = string_copy(plan->passed->items[i] + strlen("--"));
        option[strcspn(option, "=")] = '\0';
        if (options_find(command->groups, option))
            array_push(&plan->child.arguments, plan->passed->items[i]);
        free(option);
    }
}

static const char *socket_url(Plan *plan, const char *name) {
    return owned_add(&plan->owned, string_format("ipc://%s/%s", supervisor_directory(plan->supervisor), name));
}

static const char *node_name(Plan *plan, int index) {
    return owned_add(&plan->owned, string_format("node-%d", index));
}

static void add_store(Plan *plan, const char *directory) {
    begin_child(plan, &store_command, "the store", STORE_STAGE);
    set(plan, "listen", socket_url(plan, "store"));
    set(plan, "dir", directory ? directory : owned_add(&plan->owned, files_cache_path("baton")));
    supervisor_add(plan->supervisor, &plan->child);
}

// Returns how many, or 0.
static int add_nodes(Plan *plan, int asked, const char *model, Error *error) {
    const char *device = serve_passed_value(plan->passed, "device");
    int gpu_count = device ? strcmp(device, "cpu") != 0 : engine_gpu_count();
    int count = asked ? asked : MAX(gpu_count, 1);
    if (gpu_count && count > gpu_count && !serve_passed_value(plan->passed, "vram")) {
        error_set(error, ERROR_INVALID, "%d nodes would share a GPU; give each its part with --vram", count);
        return 0;
    }
    for (int i = 0; i < count; i++) {
        begin_child(plan, &node_command, node_name(plan, i), NODE_STAGE);
        set(plan, "name", plan->child.name);
        set(plan, "model", model);
        set(plan, "listen", socket_url(plan, plan->child.name));
        set(plan, "store", socket_url(plan, "store"));
        if (!device)
            set(plan, "device", gpu_count ? owned_add(&plan->owned, string_format("cuda:%d", i % gpu_count)) : "cpu");
        supervisor_add(plan->supervisor, &plan->child);
    }
    return count;
}

// Port 0 is settled here, so that a restarted router keeps its address.
static const char *choose_port(Plan *plan) {
    const char *given = serve_passed_value(plan->passed, "port");
    if (strcmp(given, "0") != 0)
        return given;
    struct sockaddr_in address = {.sin_family = AF_INET, .sin_addr.s_addr = htonl(INADDR_LOOPBACK)};
    int probe = socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0);
    if (bind(probe, (struct sockaddr *)&address, sizeof address) == 0)
        getsockname(probe, (struct sockaddr *)&address, &(socklen_t){sizeof address});
    close(probe);
    return owned_add(&plan->owned, string_format("%d", ntohs(address.sin_port)));
}

// Returns its URL.
static char *add_router(Plan *plan, int node_count) {
    const char *host = serve_passed_value(plan->passed, "host"), *port = choose_port(plan);
    begin_child(plan, &router_command, "the router", ROUTER_STAGE);
    plan->child.reloads = serve_passed_value(plan->passed, "api-keys") != NULL;
    set(plan, "port", port);
    set(plan, "store", socket_url(plan, "store"));
    for (int i = 0; i < node_count; i++)
        set(plan, "node", socket_url(plan, node_name(plan, i)));
    supervisor_add(plan->supervisor, &plan->child);
    const char *scheme = serve_passed_value(plan->passed, "tls-cert") ? "https" : "http";
    return string_format(strchr(host, ':') ? "%s://[%s]:%s" : "%s://%s:%s", scheme, host, port);
}

static bool start_children(Plan *plan, const ServeSettings *settings, const char *model, char **url, Error *error) {
    add_store(plan, settings->cache_directory);
    int node_count = add_nodes(plan, settings->node_count, model, error);
    if (!node_count)
        return false;
    *url = add_router(plan, node_count);
    return supervisor_start(plan->supervisor, error);
}

Supervisor *serve_start(const ServeSettings *settings, const StringList *passed, char **url, Error *error) {
    const char *name = serve_passed_value(passed, "model");
    if (!name) {
        error_set(error, ERROR_INVALID, NO_MODEL_MESSAGE);
        return NULL;
    }
    char *model = hub_resolve(name, false, error); // once, so that every node and every restart gets the same file
    Plan plan = {.supervisor = model ? supervisor_create(error) : NULL, .passed = passed};
    if (plan.supervisor && !start_children(&plan, settings, model, url, error)) {
        supervisor_destroy(plan.supervisor);
        plan.supervisor = NULL;
    }
    owned_free(&plan.owned);
    array_free(&plan.child.arguments);
    free(model);
    return plan.supervisor;
}

static bool run(void *settings, const StringList *passed, Error *error) {
    char *url = NULL;
    Supervisor *supervisor = serve_start(settings, passed, &url, error);
    if (supervisor && !supervisor_stopping(supervisor)) {
        printf("\nBaton is serving at %s/v1. Ctrl-C stops it. Try:\n\n"
               "curl %s/v1/chat/completions%s -H 'Content-Type: application/json' "
               "-d '{\"messages\": [{\"role\": \"user\", \"content\": \"Tell a story.\"}]}'\n\n",
               url, url, serve_passed_value(passed, "api-keys") ? " -H \"Authorization: Bearer $API_KEY\"" : "");
        fflush(stdout);
        signals_announce_ready();
        supervisor_watch(supervisor);
    }
    if (supervisor)
        supervisor_destroy(supervisor);
    free(url);
    return supervisor != NULL;
}

const Command serve_command = {
    .name = "serve",
    .summary = "Run a store, a node for each GPU and a router on this machine",
    .examples = "  baton serve -m Qwen3.6-35B-A3B-MXFP4_MOE.gguf\n"
                "  baton serve -m hf:unsloth/Qwen3.6-35B-A3B-MTP-GGUF:MXFP4_MOE --cache-dir /data/baton --capacity 1T\n"
                "  baton serve -m model.gguf --host 0.0.0.0 --api-keys keys.txt\n",
    .groups = (const OptionGroup[]){{"This machine", serve_options, 0}, {0}},
    .settings_size = sizeof(ServeSettings),
    .passed_groups = daemon_groups,
    .run = run,
};
