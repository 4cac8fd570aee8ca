// `baton bench` makes a list of rows (bench.c) and has each measured, either on an engine in this process
// (bench_engine.c) or at a client of an HTTP endpoint (bench_url.c). Or it runs loads on an endpoint
// (bench_load.h).
#pragma once

#include "cli/engine_options.h"

typedef enum { BENCH_PREFILL, BENCH_DECODE, BENCH_ROUND, BENCH_TURN, BENCH_RERENDERED_TURN } BenchKind;
typedef enum { TURNS_BOTH, TURNS_FIRST, TURNS_SECOND } BenchTurns;

enum { TURN_TOKENS = 64, RERENDERED_TOKENS = 2, SHORT_TOKENS = 8, DEFAULT_PROMPT = 512, DEFAULT_GENERATED = 128 };
enum { MAX_SIZE = 1 << 24, MAX_REPETITIONS = 100 };

typedef struct {
    EngineSettings engine;
    const char *url, *api_key, *extra_body;
    StringList prompts, prompt_depths, generated, depths, streams, rounds, turns, rerendered_turns;
    int stream_depth, repetitions, token_limit, draft_vocabulary;
    enum { SAMPLING_GREEDY, SAMPLING_RECOMMENDED } sampling;
    BenchTurns which_turns;
    int64_t seed;
    bool json, chat;
} BenchSettings;

typedef struct {
    BenchKind kind;
    int tokens, depth, streams; // `tokens` counts rounds in a row of those
    int drafts;

    // What is measured.
    double values[MAX_REPETITIONS]; // tokens a second, or milliseconds for a round or a turn
    int value_count;
    double experts;      // distinct ones in a layer in one step, or 0 if unknown
    double round_tokens; // what a round gave a stream
    int cached_tokens;   // the fewest of any repetition, or -1 if unknown
    char tier[16];
} BenchRow;

typedef ARRAY(BenchRow) BenchRows;

// Opens with a Bencher, and is freed by `close`.
typedef struct Bencher {
    char *model, *device;
    bool (*measure)(struct Bencher *bencher, BenchRow *row, Error *error);
    void (*close)(struct Bencher *bencher);
} Bencher;

// Refuses at once if one of the rows cannot be run.
Bencher *bench_engine_open(BenchSettings *settings, const BenchRow *rows, size_t row_count, Error *error);
Bencher *bench_url_open(const BenchSettings *settings, Error *error);

typedef struct {
    char name[64];
    const char *unit;
    double mean, deviation;
} BenchSummary;

BenchSummary bench_summarise(const BenchSettings *settings, const BenchRow *row);
// Prints Markdown, or JSON.
void bench_report(const BenchSettings *settings, const Bencher *bencher, const BenchRows *rows);

// Token number `index` of the random text numbered `text`.
int32_t bench_token(uint64_t text, int index, int limit);
// A number for a text of its own for each seed, row, stream and repetition.
uint64_t bench_text(const BenchSettings *settings, const BenchRow *row, int stream, int repetition);
