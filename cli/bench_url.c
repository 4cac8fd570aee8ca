// Measures rows as a client of a server sees them, with prompts of random token ids.
#include "cli/bench.h"
#include "cli/bench_client.h"

#include <json-c/json.h>
#include <sys/param.h>

enum { WARM_UP_TOKENS = 8 };

typedef struct {
    Bencher bencher;
    const BenchSettings *settings;
    char *model_field; // JSON, or empty
} Remote;

typedef ARRAY(int32_t) Tokens;

static void extend(const Remote *remote, Tokens *prompt, int count, uint64_t text) {
    for (int i = 0; i < count; i++)
        array_push(prompt, bench_token(text, (int)prompt->count, remote->settings->token_limit));
}

// Servers take the model's recommended sampling when a request names none. Its file lacks the presence penalty.
static Completion request_for(const Remote *remote, const Tokens *prompt, int max_tokens) {
    Completion completion = {0};
    buffer_printf(&completion.body,
                  "{%s%s\"max_tokens\":%d,\"ignore_eos\":true,\"return_token_ids\":%s,\"stream\":true,"
                  "\"stream_options\":{\"include_usage\":true},\"prompt\":[",
                  remote->model_field,
                  remote->settings->sampling == SAMPLING_GREEDY ? "\"temperature\":0," : "\"presence_penalty\":1.5,",
                  max_tokens, max_tokens > 1 ? "true" : "false"); // the prompt's ids come back too, which takes time
    for (size_t i = 0; i < prompt->count; i++)
        buffer_printf(&completion.body, i ? ",%d" : "%d", prompt->items[i]);
    buffer_append_string(&completion.body, "]}");
    return completion;
}

static bool run(const Remote *remote, Completion *completions, int count, int most_cached, Error *error) {
    if (!completions_run(remote->settings->url, remote->settings->api_key, completions, count, error))
        return false;
    for (int i = 0; i < count; i++)
        if (completions[i].cached_tokens > most_cached)
            return error_set(error, ERROR_INVALID,
                             "the server had %d tokens of a new prompt cached; use another --seed",
                             completions[i].cached_tokens);
    return true;
}

static void note_cache(BenchRow *row, const Completion *completion) {
    if (row->cached_tokens >= 0 && row->cached_tokens <= completion->cached_tokens)
        return;
    row->cached_tokens = completion->cached_tokens;
    memcpy(row->tier, completion->tier, sizeof row->tier);
}

// The time to a prompt's first token. With a row, that is one of its repetitions.
static bool ask(const Remote *remote, const Tokens *prompt, int most_cached, BenchRow *row, Error *error) {
    Completion completion = request_for(remote, prompt, 1);
    bool answered = run(remote, &completion, 1, most_cached, error);
    if (answered && row) {
        double seconds = completion.arrivals.count ? completion.arrivals.items[0].seconds : completion.end_seconds;
        row->values[row->value_count++] = row->kind == BENCH_PREFILL ? row->tokens / seconds : seconds * 1000;
        note_cache(row, &completion);
    }
    completion_free(&completion);
    return answered;
}

static bool measure_prefill(const Remote *remote, BenchRow *row, Error *error) {
    Tokens prompt = {0};
    extend(remote, &prompt, row->depth, bench_text(remote->settings, row, 0, -1));
    bool measured = row->depth == 0 || ask(remote, &prompt, 0, NULL, error);
    while (measured && row->value_count < remote->settings->repetitions) {
        prompt.count = (size_t)row->depth;
        extend(remote, &prompt, row->tokens, bench_text(remote->settings, row, 0, row->value_count));
        measured = ask(remote, &prompt, row->depth, row, error);
    }
    array_free(&prompt);
    return measured;
}

// Each repetition is one more turn of the same conversation. After a restart only one can find the caches cold.
static bool measure_turn(const Remote *remote, BenchRow *row, Error *error) {
    const BenchSettings *settings = remote->settings;
    Tokens prompt = {0};
    extend(remote, &prompt, row->depth, bench_text(settings, row, 0, -1));
    bool measured = settings->which_turns == TURNS_SECOND ||
                    ask(remote, &prompt, 0, settings->which_turns == TURNS_FIRST ? row : NULL, error);
    while (measured && row->value_count < (settings->which_turns == TURNS_BOTH ? settings->repetitions : 1)) {
        int old = (int)prompt.count;
        for (int i = old - RERENDERED_TOKENS; row->kind == BENCH_RERENDERED_TURN && i < old; i++)
            prompt.items[i] = (prompt.items[i] + 1) % settings->token_limit;
        extend(remote, &prompt, row->tokens, bench_text(settings, row, 0, row->value_count));
        measured = ask(remote, &prompt, old + 1, row, error); // the reply's token may be the next prompt's too
    }
    array_free(&prompt);
    return measured;
}

// One stream's rate between two times, or 0 if too little of it lies there. Without token ids an event counts as one
// token, and the server's own count corrects that.
static double rate_within(const Completion *completion, double start, double end) {
    const Arrival *first = completion->arrivals.items, *last = first + completion->arrivals.count - 1;
    double scale = completion->completion_tokens > 0 ? (double)completion->completion_tokens / last->tokens : 1;
    while (first < last && first->seconds < start)
        first++;
    while (last > first && last->seconds > end)
        last--;
    return last->seconds > first->seconds ? scale * (last->tokens - first->tokens) / (last->seconds - first->seconds)
                                          : 0;
}

// Only the time in which every stream was decoding counts.
static bool add_decode_rate(BenchRow *row, const Completion *completions, Error *error) {
    double start = 0, end = INFINITY, total = 0;
    for (const Completion *stream = completions; stream < completions + row->streams; stream++) {
        if (stream->arrivals.count == 0 || (stream->completion_tokens >= 0 && stream->completion_tokens <= row->tokens))
            return error_set(error, ERROR_INVALID,
                             "a reply was cut short: the server ignores ignore_eos, or its context is full");
        start = MAX(start, stream->arrivals.items[0].seconds);
        end = MIN(end, stream->arrivals.items[stream->arrivals.count - 1].seconds);
    }
    for (int i = 0; i < row->streams; i++) {
        double rate = rate_within(&completions[i], start, end);
        if (rate == 0)
            return error_set(error, ERROR_LIMIT,
                             "the streams were never all decoding at once; raise -n, or the server's slots");
        total += rate;
    }
    row->values[row->value_count++] = total;
    return true;
}

// Later repetitions may find the same prompts cached: prefill is not what is timed. The first token only starts the
// clock.
static bool measure_decode(const Remote *remote, BenchRow *row, Error *error) {
    Completion *completions = memory_zeroed((size_t)row->streams, sizeof *completions);
    bool measured = true;
    while (measured && row->value_count < remote->settings->repetitions) {
        Tokens prompt = {0};
        for (int i = 0; i < row->streams; i++, prompt.count = 0) {
            extend(remote, &prompt, MAX(row->depth, WARM_UP_TOKENS), bench_text(remote->settings, row, i, 0));
            completions[i] = request_for(remote, &prompt, row->tokens + 1);
        }
        array_free(&prompt);
        measured = run(remote, completions, row->streams, row->value_count ? INT32_MAX : 0, error) &&
                   add_decode_rate(row, completions, error);
        for (int i = 0; i < row->streams; i++) {
            note_cache(row, &completions[i]);
            completion_free(&completions[i]);
        }
    }
    free(completions);
    return measured;
}

static bool measure(Bencher *bencher, BenchRow *row, Error *error) {
    return (row->kind == BENCH_PREFILL  ? measure_prefill
            : row->kind == BENCH_DECODE ? measure_decode
                                        : measure_turn)((Remote *)bencher, row, error);
}

static void close_remote(Bencher *bencher) {
    free(((Remote *)bencher)->model_field);
    free(bencher->model);
    free(bencher->device);
    free(bencher);
}

Bencher *bench_url_open(const BenchSettings *settings, Error *error) {
    const char *model = settings->engine.model;
    Remote *remote = memory_zeroed(1, sizeof *remote);
    json_object *name = json_object_new_string(model ? model : "the server's model");
    *remote = (Remote){
        .bencher = {string_copy(json_object_get_string(name)), string_copy(settings->url), measure, close_remote},
        .settings = settings,
        .model_field = model ? string_format("\"model\":%s,", json_object_to_json_string(name)) : string_copy(""),
    };
    json_object_put(name);
    Tokens prompt = {0};
    extend(remote, &prompt, WARM_UP_TOKENS, (uint64_t)settings->seed);
    Completion warm_up = request_for(remote, &prompt, WARM_UP_TOKENS);
    bool answers = run(remote, &warm_up, 1, INT32_MAX, error);
    completion_free(&warm_up);
    array_free(&prompt);
    if (!answers)
        close_remote(&remote->bencher);
    return answers ? &remote->bencher : NULL;
}
