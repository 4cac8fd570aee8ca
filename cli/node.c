#include "node/node.h"
#include "cli/command.h"
#include "cli/engine_options.h"
#include "common/log.h"
#include "common/signals.h"

#include <limits.h>
#include <unistd.h>

typedef struct {
    EngineSettings engine;
    NodeOptions node;
} Settings;

#define FIELD(name) OPTION_FIELD(NodeOptions, name)

static const Option node_options[] = {
    {"listen", OPTION_STRING, FIELD(listen), "URL", "where routers reach it: tcp://HOST:PORT or ipc://PATH",
     .required = true},
    {"name", OPTION_STRING, FIELD(name), "NAME", "in replies and logs; unique in the fleet (default: HOST-PID)"},
    {"cluster-key", OPTION_STRING, FIELD(cluster_key), "FILE", "the secret that seals what the daemons send"},
    {"draft-vocabulary", OPTION_INTEGER, FIELD(draft_vocabulary), "N",
     "draft from the first N token ids while a text keeps to them; 0 is all, auto 64k of a large vocabulary",
     .preset = "auto"},
    {"drain-grace", OPTION_DURATION, FIELD(drain_grace_ms), "TIME",
     "after SIGTERM, how long requests may run before they are handed over", .preset = "5s"},
    {"drain-timeout", OPTION_DURATION, FIELD(drain_timeout_ms), "TIME", "after SIGTERM, when to exit at the latest",
     .preset = "25s"},
    {"step-timeout", OPTION_DURATION, FIELD(step_timeout_ms), "TIME", "exit if a step on a GPU takes longer",
     .preset = "30s", .min = 1000},
    {0},
};

static const Option cache_options[] = {
    {"store", OPTION_LIST, FIELD(stores), "URL", "a store for checkpoints; may be repeated"},
    {"replicas", OPTION_INTEGER, FIELD(replicas), "N", "stores that keep each checkpoint, if there are so many",
     .preset = "2", .min = 1},
    {"cache-ram", OPTION_SIZE, FIELD(cache_ram), "SIZE",
     "host memory for checkpoints that leave VRAM; auto is up to 8G on a GPU, 0 on the CPU", .preset = "auto"},
    {"cache-min", OPTION_INTEGER, FIELD(cache_min), "TOKENS",
     "store a checkpoint at once if it is so far past a stored one; auto is about 50 ms of prefill", .preset = "auto"},
    {"write-budget", OPTION_SIZE, FIELD(write_budget), "SIZE", "bytes a second to the stores, on average",
     .preset = "256M"},
    {"fetch", OPTION_CHOICE, FIELD(fetch), "auto|always", "auto recomputes when that is faster than fetching",
     .preset = "auto"},
    {"no-state-cache", OPTION_FLAG, FIELD(no_state_cache), NULL, "keep no checkpoints: read every prompt in full"},
    {0},
};

static bool run(void *argument, const StringList *operands, Error *error) {
    (void)operands;
    Settings *settings = argument;
    signals_hold();
    static char name[HOST_NAME_MAX + 16];
    if (!settings->node.name) {
        gethostname(name, HOST_NAME_MAX);
        snprintf(name + strlen(name), sizeof name - strlen(name), "-%d", getpid());
        settings->node.name = name;
    } else {
        log_set_name(settings->node.name);
    }
    Model *model = engine_options_open_model(&settings->engine, error);
    if (!model)
        return false;
    const EngineOptions *engine = &settings->engine.options;
    bool has_served = node_run(model, engine, kv_type_name(engine->kv_type), &settings->node, error);
    model_close(model);
    return has_served;
}

const Command node_command = {
    .name = "node",
    .summary = "Run a model on one device, for routers",
    .examples = "  baton node -m model.gguf --listen tcp://127.0.0.1:7101 --store tcp://127.0.0.1:7001\n"
                "  baton node -m seeded:35b --listen ipc:///tmp/node --device cuda:1 --cache-ram 64G\n",
    .groups =
        (const OptionGroup[]){
            {"Model", engine_options, offsetof(Settings, engine)},
            {"Node", node_options, offsetof(Settings, node)},
            {"State cache", cache_options, offsetof(Settings, node)},
            {0},
        },
    .settings_size = sizeof(Settings),
    .run = run,
};
