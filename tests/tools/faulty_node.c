// A node that takes the CPU for a card: faulty_node MODEL URL
// After SIGUSR1 its steps and copies hang, and after SIGUSR2 they fail. It has one slot, and room for few checkpoints.
#include "engine/backend.h"

#include <signal.h>
#include <stdatomic.h>
#include <stdio.h>
#include <unistd.h>

static atomic_int order;

static void take_order(int number) {
    order = number;
}

static bool works(Error *error) {
    while (order == SIGUSR1)
        pause();
    return !order || error_set(error, ERROR_SYSTEM, "the card's fault");
}

static bool collect(Engine *engine, StepResult *results, Error *error) {
    return works(error) && cpu_backend.collect(engine, results, error);
}

static bool read_region(Engine *engine, Region region, void *bytes, Error *error) {
    return works(error) && cpu_backend.read(engine, region, bytes, error);
}

static bool write_region(Engine *engine, Region region, const void *bytes, Error *error) {
    return works(error) && cpu_backend.write(engine, region, bytes, error);
}

static const EngineOptions on_cpu = {DEVICE_CPU, KV_Q8, .context = 2048, .slots = 1, .memory = 16 << 20, .threads = 1};

static Engine *open_faulty(const Model *model, Error *error) {
    static Backend backend;
    backend = cpu_backend;
    backend.collect = collect;
    backend.read = read_region;
    backend.write = write_region;
    Engine *engine = engine_open(model, &on_cpu, error);
    if (engine)
        engine->backend = &backend;
    return engine;
}

#define engine_plan_for(model, options, plan, error) engine_plan_for(model, &on_cpu, plan, error)
#define engine_open(model, options, error) open_faulty(model, error)
#include "node/node.c" // NOLINT(bugprone-suspicious-include)

int main(int count, char **arguments) {
    signals_hold();
    signal(SIGUSR1, take_order);
    signal(SIGUSR2, take_order);
    Error error = {.message = "usage: faulty_node MODEL URL"};
    Model *model = count == 3 ? model_open(arguments[1], &error) : NULL;
    NodeOptions options = {model ? arguments[2] : NULL, "faulty", .cache_ram = 64 << 20, .step_timeout_ms = 500,
                           .drain_timeout_ms = 10000};
    bool has_served = model && node_run(model, &(EngineOptions){.device = 0}, "q8", &options, &error);
    if (!has_served)
        fprintf(stderr, "%s\n", error.message);
    model_close(model);
    return !has_served;
}
