// `baton bench`: its options, and which rows they ask for.
#include "cli/bench.h"

#include "cli/bench_load.h"
#include "cli/command.h"
#include "common/clock.h"
#include "common/log.h"
#include "common/units.h"

enum { MAX_STREAMS = 1024 };

#define FIELD(name) OPTION_FIELD(BenchSettings, name)

static const Option row_options[] = {
    {"prompt", OPTION_LIST, FIELD(prompts), "N,...", "prefill rows of these sizes (with no row named: 512)",
     .letter = 'p'},
    {"prompt-depth", OPTION_LIST, FIELD(prompt_depths), "N,...", "each after so many tokens (default: 0)"},
    {"generate", OPTION_LIST, FIELD(generated), "N,...", "decode rows of these sizes (default: 128)", .letter = 'n'},
    {"depth", OPTION_LIST, FIELD(depths), "N,...", "each in one stream, after so many tokens", .letter = 'd'},
    {"streams", OPTION_LIST, FIELD(streams), "N,...", "each in so many streams at once"},
    {"stream-depth", OPTION_INTEGER, FIELD(stream_depth), "N", "the prompt of each of those streams", .preset = "1024",
     .max = MAX_SIZE},
    {"round", OPTION_LIST, FIELD(rounds), "N,...", "each also as the time of a round with so many drafts"},
    {"draft-vocabulary", OPTION_INTEGER, FIELD(draft_vocabulary), "N",
     "those are among the first N tokens (default: all)"},
    {"repetitions", OPTION_INTEGER, FIELD(repetitions), "N", "of each row", .preset = "3", .letter = 'r', .min = 1,
     .max = MAX_REPETITIONS},
    {"sampling", OPTION_CHOICE, FIELD(sampling), "greedy|recommended", "how tokens are chosen", .preset = "greedy"},
    {"seed", OPTION_INTEGER, FIELD(seed), "N", "of the random prompts (default: new ones each run)", .min = 1},
    {"json", OPTION_FLAG, FIELD(json), NULL, "print JSON in place of Markdown"},
    {0},
};

static const Option url_options[] = {
    {"url", OPTION_STRING, FIELD(url), "URL",
     "measure this OpenAI endpoint, such as http://127.0.0.1:8080; -m names its model"},
    {"api-key", OPTION_STRING, FIELD(api_key), "KEY", "its key"},
    {"chat", OPTION_FLAG, FIELD(chat), NULL, "send loads as chats, with a common word for each token"},
    {"extra-body", OPTION_STRING, FIELD(extra_body), "JSON", "fields to add to every request; null removes one"},
    {"token-limit", OPTION_INTEGER, FIELD(token_limit), "N", "prompts are token ids below this", .preset = "1000",
     .min = 2},
    {"turn", OPTION_LIST, FIELD(turns), "N,...", "time a next turn of 64 new tokens at these depths"},
    {"rerendered-turn", OPTION_LIST, FIELD(rerendered_turns), "N,...",
     "the same when it changes the last 2 old tokens"},
    {"only-turn", OPTION_CHOICE, FIELD(which_turns), "both|first|second",
     "with one --seed, lets a restart go between the turns", .preset = "both"},
    {0},
};

typedef ARRAY(int) Sizes;

int32_t bench_token(uint64_t text, int index, int limit) {
    return (int32_t)(mix_bits(text + (uint64_t)index * 0x9e3779b97f4a7c15u) % (uint64_t)limit);
}

uint64_t bench_text(const BenchSettings *settings, const BenchRow *row, int stream, int repetition) {
    const int parts[] = {(int)row->kind, row->tokens, row->depth, row->streams, stream, repetition};
    uint64_t text = mix_bits((uint64_t)settings->seed);
    for (size_t i = 0; i < COUNT_OF(parts); i++)
        text = mix_bits(text + 1 + (uint64_t)parts[i]);
    return text;
}

typedef struct {
    Sizes prompts, prompt_depths, generated, depths, streams, rounds, turns[2];
} Lists;

static bool parse_sizes(const char *option, const StringList *texts, int least, int most, Sizes *sizes, Error *error) {
    for (size_t i = 0; i < texts->count; i++) {
        int64_t size = 0;
        if (!units_parse_size(texts->items[i], &size) || size < least || size > most)
            return error_set(error, ERROR_INVALID, "--%s takes numbers from %d to %d, such as 64 or 8k, not \"%s\"",
                             option, least, most, texts->items[i]);
        array_push(sizes, (int)size);
    }
    return true;
}

static bool parse_lists(const BenchSettings *settings, Lists *lists, Error *error) {
    if (!parse_sizes("prompt", &settings->prompts, 1, MAX_SIZE, &lists->prompts, error) ||
        !parse_sizes("prompt-depth", &settings->prompt_depths, 0, MAX_SIZE, &lists->prompt_depths, error) ||
        !parse_sizes("generate", &settings->generated, 1, MAX_SIZE, &lists->generated, error) ||
        !parse_sizes("depth", &settings->depths, 0, MAX_SIZE, &lists->depths, error) ||
        !parse_sizes("streams", &settings->streams, 1, MAX_STREAMS, &lists->streams, error) ||
        !parse_sizes("round", &settings->rounds, 0, MAX_DRAFTS, &lists->rounds, error) ||
        !parse_sizes("turn", &settings->turns, 1, MAX_SIZE, &lists->turns[0], error) ||
        !parse_sizes("rerendered-turn", &settings->rerendered_turns, RERENDERED_TOKENS + 1, MAX_SIZE, &lists->turns[1],
                     error))
        return false;
    bool has_turns = lists->turns[0].count || lists->turns[1].count;
    if (has_turns && !settings->url)
        return error_set(error, ERROR_INVALID, "turns are timed through a server's cache: give --url");
    if (lists->rounds.count && (settings->url || settings->draft_vocabulary % 256 != 0))
        return error_set(error, ERROR_INVALID,
                         "--round needs a model in this process, and a --draft-vocabulary that is a multiple of 256");
    if (settings->which_turns != TURNS_BOTH && (!has_turns || !settings->seed))
        return error_set(error, ERROR_INVALID,
                         "--only-turn needs --turn or --rerendered-turn, and the same --seed in both runs");
    bool places_decode = lists->depths.count || lists->streams.count;
    bool names_none = !has_turns && !places_decode && !lists->rounds.count && !lists->generated.count &&
                      !lists->prompts.count && !lists->prompt_depths.count;
    if (!lists->prompts.count && (names_none || lists->prompt_depths.count))
        array_push(&lists->prompts, DEFAULT_PROMPT);
    if (!lists->prompt_depths.count)
        array_push(&lists->prompt_depths, 0);
    if (!lists->generated.count && (names_none || places_decode || lists->rounds.count))
        array_push(&lists->generated, DEFAULT_GENERATED);
    if (!places_decode)
        array_push(&lists->depths, 0);
    return true;
}

static void add_row(BenchRows *rows, BenchKind kind, int tokens, int depth, int streams) {
    array_push(rows, (BenchRow){kind, tokens, depth, streams, .cached_tokens = -1});
}

static bool list_rows(const BenchSettings *settings, BenchRows *rows, Error *error) {
    Lists lists = {0};
    bool parsed = parse_lists(settings, &lists, error);
    for (size_t depth = 0; depth < lists.prompt_depths.count; depth++)
        for (size_t i = 0; i < lists.prompts.count; i++)
            add_row(rows, BENCH_PREFILL, lists.prompts.items[i], lists.prompt_depths.items[depth], 1);
    for (size_t i = 0; i < lists.generated.count; i++) {
        for (size_t n = 0; n < lists.depths.count; n++)
            add_row(rows, BENCH_DECODE, lists.generated.items[i], lists.depths.items[n], 1);
        for (size_t n = 0; n < lists.streams.count; n++)
            add_row(rows, BENCH_DECODE, lists.generated.items[i], settings->stream_depth, lists.streams.items[n]);
    }
    for (size_t n = 0, plain = rows->count; n < lists.rounds.count; n++)
        for (size_t i = 0; i < plain; i++) {
            BenchRow row = rows->items[i];
            if (row.kind == BENCH_DECODE)
                array_push(rows, (BenchRow){BENCH_ROUND, row.tokens, row.depth, row.streams, lists.rounds.items[n],
                                            .cached_tokens = -1});
        }
    for (size_t kind = 0; kind < COUNT_OF(lists.turns); kind++)
        for (size_t i = 0; i < lists.turns[kind].count; i++)
            add_row(rows, kind ? BENCH_RERENDERED_TURN : BENCH_TURN, TURN_TOKENS, lists.turns[kind].items[i], 1);
    Sizes *all[] = {&lists.prompts, &lists.prompt_depths, &lists.generated, &lists.depths,
                    &lists.streams, &lists.rounds,        &lists.turns[0],  &lists.turns[1]};
    for (size_t i = 0; i < COUNT_OF(all); i++)
        array_free(all[i]);
    return parsed;
}

// Drops the row that fails and those after it, so that what was measured is still reported.
static bool measure_rows(const BenchSettings *settings, Bencher *bencher, BenchRows *rows, Error *error) {
    for (size_t i = 0; i < rows->count; i++) {
        bool measured = bencher->measure(bencher, &rows->items[i], error);
        BenchSummary summary = bench_summarise(settings, &rows->items[i]);
        if (!measured) {
            rows->count = i;
            return error_wrap(error, "%s", summary.name);
        }
        log_info("%s: %.2f %s", summary.name, summary.mean, summary.unit);
    }
    return true;
}

static bool run_loads(const BenchSettings *settings, const StringList *loads, Error *error) {
    if (!settings->url)
        return error_set(error, ERROR_INVALID, "a load such as \"%s\" needs --url; a model is named with -m",
                         loads->items[0]);
    if (settings->prompts.count || settings->prompt_depths.count || settings->generated.count ||
        settings->depths.count || settings->streams.count || settings->rounds.count || settings->turns.count ||
        settings->rerendered_turns.count || settings->which_turns != TURNS_BOTH)
        return error_set(error, ERROR_INVALID, "rows and loads do not go together: run one, then the other");
    return bench_loads(settings, loads, error);
}

static bool run_bench(void *argument, const StringList *operands, Error *error) {
    BenchSettings *settings = argument;
    if (operands->count) {
        settings->seed = settings->seed ? settings->seed : clock_wall_ms();
        return run_loads(settings, operands, error);
    }
    if (settings->chat)
        return error_set(error, ERROR_INVALID, "--chat is for loads: rows need exact counts of tokens");
    BenchRows rows = {0};
    Bencher *bencher = NULL;
    if (list_rows(settings, &rows, error)) {
        settings->seed = settings->seed ? settings->seed : clock_wall_ms();
        bencher = settings->url ? bench_url_open(settings, error)
                                : bench_engine_open(settings, rows.items, rows.count, error);
    }
    bool measured = bencher && measure_rows(settings, bencher, &rows, error);
    if (bencher && rows.count > 0)
        bench_report(settings, bencher, &rows);
    if (bencher)
        bencher->close(bencher);
    array_free(&rows);
    return measured;
}

static const OptionGroup groups[] = {
    {"Rows", row_options, 0},
    {"Model", engine_options, offsetof(BenchSettings, engine)},
    {"Through a server", url_options, 0},
    {0},
};

const Command bench_command = {
    .name = "bench",
    .summary = "Measure prefill, decode and next turns, or put a server under load",
    .operands = "[LOAD]...",
    .examples =
        "  baton bench -m seeded:35b -p 2k,8k,32k -d 0,32k --streams 8,32,64\n"
        "  baton bench --url http://127.0.0.1:8080 -p 8k -d 0 --turn 8k,32k --rerendered-turn 8k\n"
        "  baton bench --url http://127.0.0.1:8080 --turn 32k --seed 1 --only-turn first   # restart, then second\n"
        "  baton bench --url http://127.0.0.1:8080 conversations=100,rate=2,turns=5,prompt=8k,think=10s\n"
        "  baton bench --url http://127.0.0.1:8080 trace=mooncake.jsonl,speed=0.5,conversations=1000\n"
        "\nLoads run side by side. Each is a list of settings, with commas between them:\n"
        "  any load   conversations=N  concurrency=N  start=TIME  background\n"
        "  made up    turns=N  prompt=TOKENS  message=TOKENS  reply=TOKENS  think=TIME  rate=PER_SECOND\n"
        "  replayed   trace=FILE  speed=FACTOR\n",
    .groups = groups,
    .settings_size = sizeof(BenchSettings),
    .run = run_bench,
};
