// Measures rows as a client of a server sees them, with prompts of random token ids.
#include "cli/bench_client.h"

#include <sys/param.h>

typedef struct {
    Bencher bencher;
    const BenchSettings *settings;
    Client *client;
} Remote;

static void extend(const Remote *remote, BenchPrompt *prompt, int count, uint64_t text) {
    prompt_extend(prompt, text, count, remote->settings->token_limit);
}

static bool await(const Remote *remote, const Completion *completions, int count, int most_cached, Error *error) {
    if (!client_wait(remote->client, error))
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
static bool ask(const Remote *remote, const BenchPrompt *prompt, int most_cached, BenchRow *row, Error *error) {
    Completion completion = {0};
    client_send(remote->client, &completion, prompt, 1, false);
    bool answered = await(remote, &completion, 1, most_cached, error);
    if (answered && row) {
        double seconds = completion_first_seconds(&completion) - completion.sent_seconds;
        row->values[row->value_count++] = row->kind == BENCH_PREFILL ? row->tokens / seconds : seconds * 1000;
        note_cache(row, &completion);
    }
    completion_free(&completion);
    return answered;
}

static bool measure_prefill(const Remote *remote, BenchRow *row, Error *error) {
    BenchPrompt prompt = {0};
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
    BenchPrompt prompt = {0};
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

// One stream's rate between two times, or 0 if too little of it lies there.
static double rate_within(const Completion *completion, double start, double end) {
    const Arrival *first = completion->arrivals.items, *last = first + completion->arrivals.count - 1;
    double scale = completion_scale(completion);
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
        BenchPrompt prompt = {0};
        for (int i = 0; i < row->streams; i++, prompt.count = 0) {
            extend(remote, &prompt, MAX(row->depth, SHORT_TOKENS), bench_text(remote->settings, row, i, 0));
            completions[i] = (Completion){0};
            client_send(remote->client, &completions[i], &prompt, row->tokens + 1, true);
        }
        array_free(&prompt);
        measured = await(remote, completions, row->streams, row->value_count ? INT32_MAX : 0, error) &&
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
    client_close(((Remote *)bencher)->client);
    free(bencher->model);
    free(bencher->device);
    free(bencher);
}

Bencher *bench_url_open(const BenchSettings *settings, Error *error) {
    Client *client = client_open(settings, error);
    if (!client)
        return NULL;
    const char *model = settings->engine.model ? settings->engine.model : "the server's model";
    Remote *remote = memory_alloc(1, sizeof *remote);
    *remote = (Remote){{string_copy(model), string_copy(settings->url), measure, close_remote}, settings, client};
    return &remote->bencher;
}
