// `baton cache`: reads the options, reaches the stores, and runs one action.
#include "cli/cache.h"

#include "cli/command.h"
#include "common/clock.h"
#include "common/files.h"
#include "common/suggest.h"
#include "statestore/store.h"

#define FIELD(name) OPTION_FIELD(CacheSettings, name)

static const Option place_options[] = {
    {"store", OPTION_LIST, FIELD(stores), "URL", "a running store; give all of them"},
    {"dir", OPTION_STRING, FIELD(directory), "DIR",
     "a store's directory; to change it, stop its store (default: that of `baton serve`)"},
    {"url", OPTION_STRING, FIELD(router.url), "URL", "a router: its stores, and for rm its nodes' memory too"},
    {"api-key", OPTION_STRING, FIELD(router.api_key), "KEY", "of the tenant admin, if the router has keys"},
    {"cluster-key", OPTION_STRING, FIELD(cluster_key), "FILE", "the secret that the stores were given"},
    {0},
};

static const Option filter_options[] = {
    {"tenant", OPTION_STRING, FIELD(tenant), "NAME", "of this tenant"},
    {"model", OPTION_STRING, FIELD(model), "NAME", "of this model, or of weights whose fingerprint starts so"},
    {"older-than", OPTION_DURATION, FIELD(older_than_ms), "TIME", "not used for this long", .min = 1},
    {0},
};

static const Option action_options[] = {
    {"json", OPTION_FLAG, FIELD(json), NULL, "print JSON"},
    {"sort", OPTION_CHOICE, FIELD(sort), "used|created|tokens|hits|key", "ls: the order", .preset = "used"},
    {"limit", OPTION_INTEGER, FIELD(limit), "N", "ls: only the first N", .min = 1},
    {"repair", OPTION_FLAG, FIELD(repair), NULL, "verify: drop what is damaged, and copy it back from another store"},
    {"all", OPTION_FLAG, FIELD(all), NULL, "rm: every checkpoint"},
    {"keep-responses", OPTION_FLAG, FIELD(keep_responses), NULL,
     "rm: --tenant alone also erases the tenant's stored responses, unless this is given"},
    {"dry-run", OPTION_FLAG, FIELD(dry_run), NULL, "rm: only list what would go"},
    {"replicas", OPTION_INTEGER, FIELD(replicas), "N", "import: copies of each checkpoint", .preset = "2", .min = 1},
    {0},
};

typedef struct {
    const char *name;
    CacheAction *run;
    bool takes_file, takes_keys, takes_filter;
} Action;

static const Action actions[] = {
    {"stats", cache_stats},
    {"ls", cache_ls, .takes_keys = true, .takes_filter = true},
    {"tree", cache_tree, .takes_filter = true},
    {"show", cache_show, .takes_keys = true},
    {"verify", cache_verify},
    {"rm", cache_rm, .takes_keys = true, .takes_filter = true},
    {"export", cache_export, .takes_file = true, .takes_keys = true, .takes_filter = true},
    {"import", cache_import, .takes_file = true},
};

#define ACTION_NAMES "stats|ls|tree|show|verify|rm|export|import"

static const Action *find_action(const StringList *operands, Error *error) {
    Suggestion suggestion = {.typed = operands->count ? operands->items[0] : ""};
    for (size_t i = 0; i < COUNT_OF(actions); i++) {
        if (strcmp(actions[i].name, suggestion.typed) == 0)
            return &actions[i];
        suggest_offer(&suggestion, actions[i].name);
    }
    if (operands->count && suggestion.best)
        error_set(error, ERROR_INVALID, "unknown action %s; did you mean %s?", suggestion.typed, suggestion.best);
    else
        error_set(error, ERROR_INVALID, "name an action: " ACTION_NAMES);
    return NULL;
}

static bool read_operands(Cache *cache, const Action *action, const StringList *operands, Error *error) {
    const CacheSettings *settings = cache->settings;
    size_t first_key = 1 + action->takes_file;
    if (operands->count < first_key)
        return error_set(error, ERROR_INVALID, "%s needs a FILE", action->name);
    if (operands->count > first_key && !action->takes_keys)
        return error_set(error, ERROR_INVALID, "unexpected argument %s", operands->items[first_key]);
    if (settings->dry_run && action->run != cache_rm)
        return error_set(error, ERROR_INVALID, "only rm has --dry-run");
    cache->file = action->takes_file ? operands->items[1] : NULL;
    Store__Filter *filter = &cache->filter;
    filter->keys = (char **)operands->items + first_key;
    filter->n_keys = operands->count - first_key;
    for (size_t i = 0; i < filter->n_keys; i++) {
        size_t digits = strspn(filter->keys[i], "0123456789abcdefABCDEF");
        if (filter->keys[i][digits] || digits < MIN_KEY_DIGITS || digits >= KEY_TEXT_BYTES)
            return error_set(error, ERROR_INVALID, "%s is not a key: give at least %d of the digits that ls shows",
                             filter->keys[i], MIN_KEY_DIGITS);
    }
    filter->tenant = (char *)settings->tenant;
    filter->model = (char *)settings->model;
    filter->has_used_before_ms = settings->older_than_ms > 0;
    filter->used_before_ms = cache->now_ms - settings->older_than_ms;
    // --model is not refused: a config file or environment that is shared with a node has one.
    return action->takes_filter || (!filter->tenant && !filter->has_used_before_ms) ||
           error_set(error, ERROR_INVALID, "%s takes no filter", action->name);
}

static bool run_on(Cache *cache, const Action *action, const StringList *urls, const ClusterKey *key, Error *error) {
    Members *members = members_open(urls->items, (int)urls->count, key, 1, error);
    bool ok = members && members_roster(members, &cache->roster, error) && action->run(cache, error);
    if (ok && cache->roster.down_count)
        ok = error_set(error, ERROR_UNAVAILABLE, "%d of the stores could not be reached%s", cache->roster.down_count,
                       action->run == cache_rm ? "; the nodes will pass a removal on to them" : ", so this is partial");
    roster_release(&cache->roster);
    members_close(members);
    return ok;
}

static bool run_on_directory(Cache *cache, const Action *action, Error *error) {
    const CacheSettings *settings = cache->settings;
    bool writes = (action->run == cache_rm && !settings->dry_run) || (action->run == cache_verify && settings->repair);
    StoreOptions options = {.url = "inproc://cache",
                            .directory = settings->directory,
                            .access = action->run == cache_import ? DIRECTORY_CREATE
                                      : writes                    ? DIRECTORY_WRITE
                                                                  : DIRECTORY_READ};
    Store *store = store_open(&options, error);
    bool ok = store && run_on(cache, action, &(StringList){&options.url, 1}, NULL, error);
    store_close(store);
    return ok;
}

static bool run_on_stores(Cache *cache, const Action *action, Error *error) {
    const CacheSettings *settings = cache->settings;
    ClusterKey key_bytes, *key = settings->cluster_key ? &key_bytes : NULL;
    if (key && !cluster_key_load(settings->cluster_key, key, error))
        return false;
    if (settings->stores.count)
        return run_on(cache, action, &settings->stores, key, error);
    json_object *status = admin_call(&settings->router, "/admin/status", NULL, error);
    if (!status)
        return false;
    json_object *list = json_at(status, "/stores");
    StringList urls = {0};
    for (size_t i = 0; i < json_item_count(list); i++)
        array_push(&urls, json_string(json_item(list, i)).bytes);
    bool ok = urls.count ? run_on(cache, action, &urls, key, error)
                         : error_set(error, ERROR_INVALID, "the router was given no --store; name the stores here");
    array_free(&urls);
    json_object_put(status);
    return ok;
}

static bool run_cache(void *argument, const StringList *operands, Error *error) {
    CacheSettings *settings = argument;
    Cache cache = {settings, .filter = STORE__FILTER__INIT, .now_ms = clock_wall_ms()};
    const Action *action = find_action(operands, error);
    if (!action || !read_operands(&cache, action, operands, error))
        return false;
    if (settings->directory && settings->stores.count)
        return error_set(error, ERROR_INVALID, "give either --store or --dir");
    if (!settings->directory && (settings->stores.count || settings->router.url))
        return run_on_stores(&cache, action, error);
    char *served = files_cache_path("baton");
    settings->directory = settings->directory ? settings->directory : served;
    bool ok = run_on_directory(&cache, action, error);
    free(served);
    return ok;
}

const Command cache_command = {
    .name = "cache",
    .summary = "Inspect and manage the stored checkpoints",
    .operands = ACTION_NAMES " [FILE] [KEY]...",
    .examples = "  baton cache stats --url http://127.0.0.1:8080\n"
                "  baton cache ls --dir /var/lib/baton --tenant ann --sort hits --limit 20\n"
                "  baton cache show 3fa9c1d2e07b --store tcp://127.0.0.1:7001\n"
                "  baton cache verify --repair --store tcp://127.0.0.1:7001 --store tcp://127.0.0.1:7002\n"
                "  baton cache rm --older-than 2d --dry-run --url http://127.0.0.1:8080\n"
                "  baton cache export ann.baton --tenant ann --dir /var/lib/baton\n",
    .groups = (const OptionGroup[]){{"Where", place_options},
                                    {"Which checkpoints (ls, tree, rm, export)", filter_options},
                                    {"Actions", action_options},
                                    {0}},
    .settings_size = sizeof(CacheSettings),
    .run = run_cache,
};
