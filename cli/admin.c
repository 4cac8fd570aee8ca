// `baton status` and `baton drain`.
#include "cli/admin.h"

#include "cli/command.h"
#include "common/clock.h"
#include "common/table.h"

enum { DRAIN_POLL_MS = 100 };

const Option admin_options[] = {
    {"url", OPTION_STRING, OPTION_FIELD(AdminAddress, url), "URL", "a router", .preset = "http://127.0.0.1:8080"},
    {"api-key", OPTION_STRING, OPTION_FIELD(AdminAddress, api_key), "KEY",
     "of the tenant admin, if the router has keys; BATON_API_KEY keeps it out of `ps`"},
    {0},
};

json_object *admin_call(const AdminAddress *address, const char *path, json_object *body, Error *error) {
    // People paste the base URL that their SDK takes.
    size_t length = strlen(address->url);
    length -= length && address->url[length - 1] == '/';
    if (length > strlen("/v1") && strncmp(address->url + length - strlen("/v1"), "/v1", strlen("/v1")) == 0)
        length -= strlen("/v1");
    char *url = string_format("%.*s%s", (int)length, address->url, path);
    HttpRequest request = {
        .url = url, .body = body ? json_object_to_json_string(body) : NULL, .bearer = address->api_key};
    json_object *reply = http_json(&request, error);
    free(url);
    return reply;
}

static long long number_at(json_object *root, const char *pointer) {
    return json_object_get_int64(http_field(root, pointer));
}

// NULL past the end, and if there is no such array.
static json_object *item_at(json_object *root, const char *pointer, size_t index) {
    json_object *array = http_field(root, pointer);
    return json_object_is_type(array, json_type_array) ? json_object_array_get_idx(array, index) : NULL;
}

// ---- Status

typedef struct {
    AdminAddress address;
    bool json;
} StatusSettings;

static void print_nodes(json_object *status) {
    Table *table = table_create("node|state|model|device|>running|>waiting|>KV used|url|trouble");
    json_object *node;
    for (size_t i = 0; (node = item_at(status, "/nodes", i)); i++) {
        long long blocks = number_at(node, "/blocks");
        table_cell(table, "%s", http_text(node, "/name"));
        table_cell(table, "%s", http_text(node, "/state"));
        table_cell(table, "%s", http_text(node, "/model"));
        table_cell(table, "%s", http_text(node, "/device"));
        table_cell(table, "%lld/%lld", number_at(node, "/running"), number_at(node, "/slots"));
        table_cell(table, "%lld", number_at(node, "/waiting"));
        table_cell(table, "%lld%%", blocks ? 100 * number_at(node, "/blocks_used") / blocks : 0);
        table_cell(table, "%s", http_text(node, "/url"));
        table_cell(table, "%s", http_text(node, "/trouble"));
    }
    table_print(table, TABLE_PLAIN, stdout);
    table_destroy(table);
}

static void print_tenants(json_object *status) {
    Table *table = table_create("tenant|>running|>waiting|>requests|>prompt tokens|>cached|>completion tokens");
    json_object *tenant;
    for (size_t i = 0; (tenant = item_at(status, "/tenants", i)); i++) {
        long long prompt = number_at(tenant, "/prompt_tokens");
        table_cell(table, "%s", *http_text(tenant, "/name") ? http_text(tenant, "/name") : "(everybody)");
        table_cell(table, "%lld", number_at(tenant, "/running"));
        table_cell(table, "%lld", number_at(tenant, "/waiting"));
        table_cell(table, "%lld", number_at(tenant, "/requests"));
        table_cell(table, "%lld", prompt);
        table_cell(table, "%lld%%", prompt ? 100 * number_at(tenant, "/cached_tokens") / prompt : 0);
        table_cell(table, "%lld", number_at(tenant, "/completion_tokens"));
    }
    table_print(table, TABLE_PLAIN, stdout);
    table_destroy(table);
}

static bool run_status(void *argument, const StringList *operands, Error *error) {
    (void)operands;
    const StatusSettings *settings = argument;
    json_object *status = admin_call(&settings->address, "/admin/status", NULL, error);
    if (!status)
        return false;
    if (settings->json) {
        puts(json_object_to_json_string_ext(status, JSON_C_TO_STRING_PRETTY | JSON_C_TO_STRING_NOSLASHESCAPE));
    } else {
        print_nodes(status);
        puts("");
        print_tenants(status);
        printf("\nReplies by tier: %lld vram, %lld ram, %lld store, %lld none. Failovers: %lld.\n",
               number_at(status, "/tiers/vram/requests"), number_at(status, "/tiers/ram/requests"),
               number_at(status, "/tiers/store/requests"), number_at(status, "/tiers/none/requests"),
               number_at(status, "/failovers"));
    }
    json_object_put(status);
    return true;
}

static const Option status_options[] = {
    {"json", OPTION_FLAG, OPTION_FIELD(StatusSettings, json), NULL, "print JSON, with each node's counters"},
    {0},
};

const Command status_command = {
    .name = "status",
    .summary = "Show a router's nodes, tenants and cache hits",
    .examples = "  baton status\n  BATON_API_KEY=... baton status --url https://llm.example.com --json\n",
    .groups = (const OptionGroup[]){{"Router", admin_options, offsetof(StatusSettings, address)},
                                    {"Output", status_options},
                                    {0}},
    .settings_size = sizeof(StatusSettings),
    .run = run_status,
};

// ---- Drain

static bool wait_until_drained(const AdminAddress *address, const char *url, Error *error) {
    for (bool is_draining = true; is_draining;) {
        clock_sleep_ms(DRAIN_POLL_MS);
        json_object *status = admin_call(address, "/admin/status", NULL, error), *node;
        if (!status)
            return false;
        is_draining = false;
        for (size_t i = 0; (node = item_at(status, "/nodes", i)); i++)
            is_draining |=
                strcmp(http_text(node, "/url"), url) == 0 && strcmp(http_text(node, "/state"), "draining") == 0;
        json_object_put(status);
    }
    return true;
}

static bool run_drain(void *address, const StringList *operands, Error *error) {
    if (operands->count != 1)
        return error_set(error, ERROR_INVALID, "name one node; `baton status` lists them");
    json_object *body = json_object_new_object();
    json_object_object_add(body, "node", json_object_new_string(operands->items[0]));
    json_object *node = admin_call(address, "/admin/drain", body, error);
    bool is_drained = node && wait_until_drained(address, http_text(node, "/url"), error);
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
