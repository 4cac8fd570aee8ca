// `baton drain`: gives the order through a router, and waits until the node has gone.
#include "cli/admin.h"
#include "cli/command.h"
#include "cli/json_output.h"
#include "common/clock.h"

enum { DRAIN_POLL_MS = 100 };

static bool wait_until_drained(const AdminAddress *address, const char *url, Error *error) {
    for (bool is_draining = true; is_draining;) {
        clock_sleep_ms(DRAIN_POLL_MS);
        json_object *status = admin_call(address, "/admin/status", NULL, error), *node;
        if (!status)
            return false;
        is_draining = false;
        for (size_t i = 0; (node = json_item(json_member(status, "nodes"), i)); i++)
            is_draining |=
                strcmp(json_text_at(node, "/url"), url) == 0 && strcmp(json_text_at(node, "/state"), "draining") == 0;
        json_object_put(status);
    }
    return true;
}

static bool run_drain(void *address, const StringList *operands, Error *error) {
    if (operands->count != 1)
        return error_set(error, ERROR_INVALID, "name one node; `baton status` lists them");
    json_object *body = json_object_new_object();
    json_add_text(body, "node", operands->items[0]);
    json_object *node = admin_call(address, "/admin/drain", body, error);
    bool is_drained = node && wait_until_drained(address, json_text_at(node, "/url"), error);
    if (is_drained)
        printf("%s has drained\n", operands->items[0]);
    json_object_put(node);
    json_object_put(body);
    return is_drained;
}

const Command drain_command = {
    .name = "drain",
    .summary = "Have a node hand over its streams, store its checkpoints and exit",
    .operands = "NODE",
    .examples = "  baton drain gpu1-0\n  baton drain tcp://10.0.0.5:7101 --url http://router:8080\n",
    .groups = (const OptionGroup[]){{"Router", admin_options}, {0}},
    .settings_size = sizeof(AdminAddress),
    .run = run_drain,
};
