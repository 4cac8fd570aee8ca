#include "cli/bench_load.h"
#include "cli/json_output.h"
#include "common/clock.h"
#include "common/table.h"

#include <sys/param.h>

static void add_prompt(Tally *tally, const Completion *completion, int prompt_tokens) {
    array_push(&tally->first_token_ms, (completion_first_seconds(completion) - completion->sent_seconds) * 1000);
    tally->input_tokens += completion->prompt_tokens >= 0 ? completion->prompt_tokens : prompt_tokens;
    tally->cached_tokens += MAX(completion->cached_tokens, 0);
    tally->knows_cache |= completion->cached_tokens >= 0;
    if (!*completion->tier)
        return;
    tally->tiers = tally->tiers ? tally->tiers : json_object_new_object();
    int count = json_object_get_int(json_object_object_get(tally->tiers, completion->tier));
    json_object_object_add(tally->tiers, completion->tier, json_object_new_int(count + 1));
}

void tally_add(Tally *tally, const Completion *completion, int prompt_tokens, double since) {
    bool is_cut = completion->call, has_failed = completion->error.status;
    double end = is_cut ? clock_seconds() : completion->end_seconds;
    tally->failures += has_failed;
    tally->requests += has_failed || end >= since;
    if (end < since)
        return;
    double start = fmax(completion->sent_seconds, since);
    tally->start_seconds = tally->end_seconds > 0 ? fmin(tally->start_seconds, start) : start;
    tally->end_seconds = fmax(tally->end_seconds, end);
    const Arrival *arrivals = completion->arrivals.items;
    size_t count = completion->arrivals.count;
    if (has_failed || (is_cut && count == 0))
        return;
    if (completion->sent_seconds >= since)
        add_prompt(tally, completion, prompt_tokens);
    tally->output_tokens += count ? 0 : MAX(completion->completion_tokens, 0);
    double scale = completion_scale(completion); // for each event
    for (size_t i = 0; i < count; i++) {
        if (arrivals[i].seconds <= since)
            continue;
        tally->output_tokens += scale;
        if (i > 0) {
            tally->decoded_tokens += scale;
            array_push(&tally->gap_ms, (arrivals[i].seconds - fmax(arrivals[i - 1].seconds, since)) * 1000);
        }
    }
    if (is_cut) // or a stream that had stalled would show no gap
        array_push(&tally->gap_ms, (end - fmax(arrivals[count - 1].seconds, since)) * 1000);
}

static int compare_samples(const void *left, const void *right) {
    double a = *(const double *)left, b = *(const double *)right;
    return (a > b) - (a < b);
}

// By nearest rank. NULL if there are no samples.
static json_object *percentiles(Samples *samples) {
    static const struct {
        const char *name;
        size_t percent;
    } ranks[] = {{"p50", 50}, {"p90", 90}, {"p99", 99}, {"max", 100}};
    if (samples->count == 0)
        return NULL;
    qsort(samples->items, samples->count, sizeof *samples->items, compare_samples);
    json_object *object = json_object_new_object();
    for (size_t i = 0; i < COUNT_OF(ranks); i++)
        json_object_object_add(
            object, ranks[i].name,
            json_object_new_double(samples->items[howmany(samples->count * ranks[i].percent, 100) - 1]));
    return object;
}

static json_object *ratio(double amount, double base) {
    return base > 0 ? json_object_new_double(amount / base) : NULL;
}

json_object *tally_finish(Tally *tally, const char *name) {
    double seconds = tally->end_seconds - tally->start_seconds, decode_seconds = 0;
    for (size_t i = 0; i < tally->gap_ms.count; i++)
        decode_seconds += tally->gap_ms.items[i] / 1000;
    json_object *row = json_object_new_object();
    json_add_text(row, "load", name);
    json_object_object_add(row, "requests", json_object_new_int(tally->requests));
    json_object_object_add(row, "failures", json_object_new_int(tally->failures));
    json_add_real(row, "seconds", seconds);
    json_object_object_add(row, "input_tokens", json_object_new_int64(llround(tally->input_tokens)));
    json_object_object_add(row, "output_tokens", json_object_new_int64(llround(tally->output_tokens)));
    json_object_object_add(row, "input_tokens_per_second", ratio(tally->input_tokens, seconds));
    json_object_object_add(row, "output_tokens_per_second", ratio(tally->output_tokens, seconds));
    json_object_object_add(row, "stream_tokens_per_second", ratio(tally->decoded_tokens, decode_seconds));
    json_object_object_add(row, "first_token_ms", percentiles(&tally->first_token_ms));
    json_object_object_add(row, "gap_ms", percentiles(&tally->gap_ms));
    json_object_object_add(row, "cached_percent",
                           tally->knows_cache ? ratio(100 * tally->cached_tokens, tally->input_tokens) : NULL);
    json_object_object_add(row, "tiers", tally->tiers);
    array_free(&tally->first_token_ms);
    array_free(&tally->gap_ms);
    *tally = (Tally){0};
    return row;
}

static void add_cell(Table *table, json_object *value) {
    Buffer text = {0};
    if (json_object_is_type(value, json_type_double)) {
        buffer_printf(&text, "%.1f", json_object_get_double(value));
    } else if (json_object_is_type(value, json_type_object)) {
        json_object_object_foreach(value, name, count) {
            buffer_printf(&text, "%s%s %d", text.size ? ", " : "", name, json_object_get_int(count));
        }
    } else {
        buffer_append_string(&text, value ? json_object_get_string(value) : "-");
    }
    table_cell(table, "%s", buffer_string(&text));
    buffer_free(&text);
}

// A column for each load, since there are many more figures than loads.
void tallies_print(json_object *rows) {
    static const char *const figures[][2] = {
        {"requests", "/requests"},
        {"failures", "/failures"},
        {"seconds", "/seconds"},
        {"input tok/s", "/input_tokens_per_second"},
        {"output tok/s", "/output_tokens_per_second"},
        {"tok/s in a stream", "/stream_tokens_per_second"},
        {"first token p50, ms", "/first_token_ms/p50"},
        {"first token p90, ms", "/first_token_ms/p90"},
        {"first token p99, ms", "/first_token_ms/p99"},
        {"gap p50, ms", "/gap_ms/p50"},
        {"gap p99, ms", "/gap_ms/p99"},
        {"longest gap, ms", "/gap_ms/max"},
        {"cached input, %", "/cached_percent"},
        {"requests by tier", "/tiers"},
    };
    size_t count = json_object_array_length(rows);
    Buffer headings = {0};
    buffer_append_string(&headings, "figure");
    for (size_t i = 0; i < count; i++) {
        bool is_total = count > 1 && i == count - 1;
        buffer_printf(&headings, is_total ? "|>all" : "|>load %zu", i + 1);
        if (!is_total)
            printf("%zu. %s\n", i + 1, json_text_at(json_object_array_get_idx(rows, i), "/load"));
    }
    putchar('\n');
    Table *table = table_create(headings.data);
    for (size_t figure = 0; figure < COUNT_OF(figures); figure++) {
        table_cell(table, "%s", figures[figure][0]);
        for (size_t i = 0; i < count; i++)
            add_cell(table, json_at(json_object_array_get_idx(rows, i), figures[figure][1]));
    }
    table_print(table, TABLE_MARKDOWN, stdout);
    table_destroy(table);
    buffer_free(&headings);
}
