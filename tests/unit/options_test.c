#include "common/options.h"
#include "tests/unit/check.h"

typedef struct {
    const char *model;
    StringList stores;
    int port, offset, kv;
    uint64_t cache_ram;
    int64_t ttl_ms;
    float share;
    bool json;
} Settings;

#define FIELD(name) OPTION_FIELD(Settings, name)

static const Option table[] = {
    {"model", OPTION_STRING, FIELD(model), "FILE", "the weights", .letter = 'm'},
    {"store", OPTION_LIST, FIELD(stores), "URL", "a store"},
    {"port", OPTION_INTEGER, FIELD(port), "N", "the port", .preset = "8080", .min = 1, .max = 65535},
    {"offset", OPTION_INTEGER, FIELD(offset), "N", "a signed number", .min = -5},
    {"kv", OPTION_CHOICE, FIELD(kv), "f16|q8|q8q4", "the type", .preset = "q8"},
    {"cache-ram", OPTION_SIZE, FIELD(cache_ram), "SIZE", "the room"},
    {"ttl", OPTION_DURATION, FIELD(ttl_ms), "TIME", "the age", .preset = "7d"},
    {"share", OPTION_REAL, FIELD(share), "X", "a part", .max = 1},
    {"json", OPTION_FLAG, FIELD(json), NULL, "for scripts"},
    {0},
};
static const Option other_table[] = {{"dir", OPTION_STRING, FIELD(model), "DIR", "the folder", .required = true}, {0}};
static const OptionGroup groups[] = {{"Test", table, 0}, {0}}, other_groups[] = {{"Other", other_table, 0}, {0}};

static Options *options;
static Settings settings;
static Error error;

// The words of `line` are the arguments.
static bool parse(const char *line) {
    static char text[512];
    static char *words[32];
    snprintf(text, sizeof text, "%s", line);
    int count = 0;
    for (char *rest = NULL, *word = strtok_r(text, " ", &rest); word; word = strtok_r(NULL, " ", &rest))
        words[count++] = word;
    options_destroy(options);
    settings = (Settings){0};
    options = options_parse(groups, other_groups, count, words, &error);
    return options && options_apply(options, groups, &settings, &error);
}

static bool parse_with_config(const char *line, const char *config) {
    char whole[512];
    snprintf(whole, sizeof whole, "%s --config %s", line, check_temporary_file("baton.json", config, strlen(config)));
    return parse(whole);
}

TEST(presets_fill_what_was_not_given) {
    CHECK_OK(parse(""), error);
    CHECK_EQUAL(settings.port, 8080);
    CHECK_EQUAL(settings.kv, 1);
    CHECK_EQUAL(settings.ttl_ms, 7 * 86400000);
    CHECK(!settings.model && !settings.json && !settings.stores.count);
}

TEST(every_type_is_read) {
    CHECK_OK(parse("-m a=b.gguf --store a --store=b,c --port 1 --port=2k --offset -5 --kv Q8Q4 --cache-ram 1.5G "
                   "--ttl 250ms --share .25 --json first -- --second"),
             error);
    CHECK_STRING(settings.model, "a=b.gguf");
    CHECK_EQUAL(settings.stores.count, 3);
    CHECK_STRING(settings.stores.items[2], "c");
    CHECK_EQUAL(settings.port, 2048);
    CHECK_EQUAL(settings.offset, -5);
    CHECK_EQUAL(settings.kv, 2);
    CHECK_EQUAL(settings.cache_ram, 3 << 29);
    CHECK_EQUAL(settings.ttl_ms, 250);
    CHECK_NEAR(settings.share, 0.25, 0);
    CHECK(settings.json);
    CHECK_EQUAL(options_operands(options)->count, 2);
    CHECK_STRING(options_operands(options)->items[1], "--second");
}

TEST(mistakes_are_named) {
    static const char *const cases[][2] = {
        {"--prot 1", "unknown option --prot; did you mean --port?"},
        {"-port 1", "unknown option -port; did you mean --port?"},
        {"--cache 1", "did you mean --cache-ram?"},
        {"--banana", "unknown option --banana; --help"},
        {"--port", "--port needs a value"},
        {"--model --json", "--model needs a value"},
        {"--model=", "the value is empty"},
        {"--port 0", "--port \"0\": must be at least 1"},
        {"--port 65536", "must be at most 65535"},
        {"--port 1.5", "expected a whole number"},
        {"--offset 4294967297", "must be at most 2147483647"},
        {"--kv q4", "expected one of f16|q8|q8q4"},
        {"--cache-ram -1", "expected a size"},
        {"--cache-ram 9999999999T", "expected a size"},
        {"--ttl 3w", "expected a duration"},
        {"--share nan", "expected a number"},
        {"--json=perhaps", "expected true or false"},
    };
    for (size_t i = 0; i < COUNT_OF(cases); i++)
        CHECK_FAILS(parse(cases[i][0]), error, cases[i][1]);
    CHECK_OK(parse(""), error);
    CHECK_FAILS(options_apply(options, other_groups, &settings, &error), error, "--dir DIR is required");
}

TEST(arguments_beat_the_environment_which_beats_the_file) {
    setenv("BATON_PORT", "2", 1);
    setenv("BATON_CACHE_RAM", "2K", 1);
    bool ok =
        parse_with_config("--port 1 --store x", "{\"port\": 3, \"cache_ram\": 3, \"ttl\": \"3s\", \"json\": true, "
                                                "\"store\": [\"a\", \"b\"], \"dir\": \"another command's\"}");
    unsetenv("BATON_PORT");
    unsetenv("BATON_CACHE_RAM");
    CHECK_OK(ok, error);
    CHECK_EQUAL(settings.port, 1);
    CHECK_EQUAL(settings.cache_ram, 2048);
    CHECK_EQUAL(settings.ttl_ms, 3000);
    CHECK_EQUAL(settings.stores.count, 1);
    CHECK(settings.json);
}

TEST(a_config_file_from_windows_is_read) {
    CHECK_OK(parse_with_config("", "\xef\xbb\xbf{\r\n\"store\": [\"a\", \"b\"]\r\n}\r\n"), error);
    CHECK_EQUAL(settings.stores.count, 2);
}

TEST(a_bad_config_file_is_explained) {
    CHECK_FAILS(parse_with_config("", "{\n\"prot\": 1}"), error, "baton.json: unknown option prot; did you mean port?");
    CHECK_FAILS(parse_with_config("", "{\n\"model\": \"C:\\models\"}"), error, "line 2 is not valid JSON");
    CHECK_FAILS(parse_with_config("", "{\"port\": 1} {}"), error, "not valid JSON");
    CHECK_FAILS(parse_with_config("", ""), error, "not valid JSON");
    CHECK_FAILS(parse_with_config("", "[]"), error, "expected a JSON object");
    CHECK_FAILS(parse_with_config("", "{\"port\": [1]}"), error, "port must be a string, a number");
    CHECK_FAILS(parse_with_config("", "{\"port\": 0}"), error, "baton.json: port \"0\": must be at least 1");
    CHECK_FAILS(parse("--config absent.json"), error, "absent.json: No such file");
}

TEST(only_what_was_given_is_forwarded) {
    CHECK_OK(parse_with_config("-m a --json", "{\"store\": [\"b\", \"c\"]}"), error);
    StringList passed = {0};
    options_forward(options, groups, &passed);
    static const char *const expected[] = {"--model=a", "--json=true", "--store=b", "--store=c"};
    CHECK_EQUAL(passed.count, COUNT_OF(expected));
    for (size_t i = 0; i < passed.count; i++)
        CHECK_STRING(passed.items[i], expected[i]);
    array_free(&passed);
}
