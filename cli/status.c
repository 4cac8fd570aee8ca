// `baton status`: a router's /admin/status, as tables.
#include "cli/admin.h"
#include "cli/command.h"
#include "cli/json_output.h"
#include "common/table.h"

typedef struct {
    AdminAddress address;
    bool json;
} StatusSettings;

static long long number_at(json_object *root, const char *pointer) {
    return json_object_get_int64(json_at(root, pointer));
}

static void print_nodes(json_object *status) {
    Table *table = table_create("node|state|model|device|>running|>waiting|>KV used|url|trouble");
    json_object *node;
    for (size_t i = 0; (node = json_item(json_member(status, "nodes"), i)); i++) {
        long long blocks = number_at(node, "/blocks");
        table_cell(table, "%s", json_text_at(node, "/name"));
        table_cell(table, "%s", json_text_at(node, "/state"));
        table_cell(table, "%s", json_text_at(node, "/model"));
        table_cell(table, "%s", json_text_at(node, "/device"));
        table_cell(table, "%lld/%lld", number_at(node, "/running"), number_at(node, "/slots"));
        table_cell(table, "%lld", number_at(node, "/waiting"));
        table_cell(table, "%lld%%", blocks ? 100 * number_at(node, "/blocks_used") / blocks : 0);
        table_cell(table, "%s", json_text_at(node, "/url"));
        table_cell(table, "%s", json_text_at(node, "/trouble"));
    }
    table_print(table, TABLE_PLAIN, stdout);
    table_destroy(table);
}

static void print_tenants(json_object *status) {
    Table *table = table_create("tenant|>running|>waiting|>requests|>prompt tokens|>cached|>completion tokens");
    json_object *tenant;
    for (size_t i = 0; (tenant = json_item(json_member(status, "tenants"), i)); i++) {
        long long prompt = number_at(tenant, "/prompt_tokens");
        table_cell(table, "%s", *json_text_at(tenant, "/name") ? json_text_at(tenant, "/name") : "(everybody)");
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
        puts(json_pretty(status));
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
