// Loads on a server. bench_load.c reads them and makes their requests, bench_driver.c runs them side by side, and
// bench_tally.c sums up what the client saw.
#pragma once

#include "cli/bench_client.h"
#include "cli/mooncake.h"

// So many conversations, made up or from a trace. Each request of a trace is a conversation of one turn.
typedef struct {
    const char *name; // as it was typed
    uint64_t text;    // numbers its random choices
    int conversations, concurrency, turns;
    int prompt_tokens, message_tokens, reply_tokens;
    int start_ms, think_ms;
    double rate, speed;
    bool is_background;
    const char *trace_path; // only while it is read
    MooncakeTrace trace;
} BenchLoad;

// Reads such as "conversations=16,prompt=8k". The load is to be freed even if that fails.
bool load_parse(const char *name, uint64_t text, BenchLoad *load, Error *error);
void load_free(BenchLoad *load);
// The seconds between the arrival of the conversation before, or the load's start, and this one's.
double load_pause(const BenchLoad *load, int conversation);
// Fills the empty `prompt`, and returns the length of the reply.
int load_request(const BenchLoad *load, int conversation, int turn, int token_limit, BenchPrompt *prompt);

typedef ARRAY(double) Samples;

// All zeros is empty.
typedef struct {
    int requests, failures;
    double start_seconds, end_seconds;
    double input_tokens, output_tokens, cached_tokens, decoded_tokens;
    bool knows_cache;
    Samples first_token_ms, gap_ms;
    struct json_object *tiers; // requests by tier
} Tally;

// Takes what came of a request from the time `since` on. If it has not ended, it is being cut off now.
void tally_add(Tally *tally, const Completion *completion, int prompt_tokens, double since);
// Its figures, for tallies_print(). The tally is left empty.
struct json_object *tally_finish(Tally *tally, const char *name);
void tallies_print(struct json_object *rows);

// Runs the loads, and reports on them. It fails, after the report, if a request did.
bool bench_loads(const BenchSettings *settings, const StringList *names, Error *error);
