// What `baton bench` prints of its rows.
#include "cli/bench.h"
#include "cli/json_output.h"
#include "common/table.h"

#include <math.h>

BenchSummary bench_summarise(const BenchSettings *settings, const BenchRow *row) {
    static const char *const prefixes[] = {"pp", "tg", "round of 1+", "turn", "rerendered turn"};
    BenchSummary summary = {.unit = row->kind >= BENCH_ROUND ? "ms" : "tok/s"};
    Buffer name = {0};
    if (row->kind >= BENCH_TURN && settings->which_turns == TURNS_FIRST)
        buffer_append_string(&name, "before ");
    buffer_printf(&name, "%s%d", prefixes[row->kind], row->kind == BENCH_ROUND ? row->drafts : row->tokens);
    if (row->streams > 1)
        buffer_printf(&name, " x %d", row->streams);
    if (row->depth > 0)
        buffer_printf(&name, " @ d%d", row->depth);
    snprintf(summary.name, sizeof summary.name, "%s", name.data);
    buffer_free(&name);
    for (int i = 0; i < row->value_count; i++)
        summary.mean += row->values[i] / row->value_count;
    for (int i = 0; row->value_count > 1 && i < row->value_count; i++)
        summary.deviation += pow(row->values[i] - summary.mean, 2) / (row->value_count - 1);
    summary.deviation = sqrt(summary.deviation);
    return summary;
}

static void print_markdown(const BenchSettings *settings, const Bencher *bencher, const BenchRows *rows) {
    Buffer title = {0};
    buffer_append_escaped(&title, bencher->model, strlen(bencher->model));
    printf("%s on %s, %s sampling\n\n", buffer_string(&title), bencher->device,
           settings->sampling == SAMPLING_GREEDY ? "greedy" : "recommended");
    buffer_free(&title);
    Table *table = table_create(settings->url ? "test|>mean|>deviation|unit|>cached tokens|tier"
                                              : "test|>mean|>deviation|unit|>experts a layer|>tokens a round");
    for (const BenchRow *row = rows->items; row < rows->items + rows->count; row++) {
        BenchSummary summary = bench_summarise(settings, row);
        table_cell(table, "%s", summary.name);
        int decimals = summary.mean < 100 ? 2 : 1;
        table_cell(table, "%.*f", decimals, summary.mean);
        table_cell(table, row->value_count > 1 ? "%.*f" : "-", decimals, summary.deviation);
        table_cell(table, "%s", summary.unit);
        if (settings->url) {
            table_cell(table, row->cached_tokens >= 0 ? "%d" : "-", row->cached_tokens);
            table_cell(table, "%s", *row->tier ? row->tier : "-");
        } else {
            table_cell(table, row->experts > 0 ? "%.1f" : "-", row->experts);
            table_cell(table, row->kind == BENCH_ROUND ? "%.2f" : "-", row->round_tokens);
        }
    }
    table_print(table, TABLE_MARKDOWN, stdout);
    table_destroy(table);
}

static json_object *row_json(const BenchSettings *settings, const BenchRow *row) {
    BenchSummary summary = bench_summarise(settings, row);
    json_object *entry = json_object_new_object(), *values = json_object_new_array();
    for (int i = 0; i < row->value_count; i++)
        json_object_array_add(values, json_object_new_double(row->values[i]));
    json_add_text(entry, "test", summary.name);
    json_object_object_add(entry, "tokens", json_object_new_int(row->tokens));
    json_object_object_add(entry, "depth", json_object_new_int(row->depth));
    json_object_object_add(entry, "streams", json_object_new_int(row->streams));
    json_add_text(entry, "unit", summary.unit);
    json_add_real(entry, "mean", summary.mean);
    json_add_real(entry, "deviation", summary.deviation);
    json_object_object_add(entry, "values", values);
    json_object_object_add(entry, "experts_per_layer", row->experts > 0 ? json_object_new_double(row->experts) : NULL);
    json_object_object_add(entry, "tokens_per_round",
                           row->kind == BENCH_ROUND ? json_object_new_double(row->round_tokens) : NULL);
    json_object_object_add(entry, "cached_tokens",
                           row->cached_tokens >= 0 ? json_object_new_int(row->cached_tokens) : NULL);
    json_object_object_add(entry, "tier", *row->tier ? json_object_new_string(row->tier) : NULL);
    return entry;
}

static void print_json(const BenchSettings *settings, const Bencher *bencher, const BenchRows *rows) {
    json_object *report = json_object_new_object(), *list = json_object_new_array();
    for (size_t i = 0; i < rows->count; i++)
        json_object_array_add(list, row_json(settings, &rows->items[i]));
    json_add_text(report, "model", bencher->model);
    json_add_text(report, "device", bencher->device);
    json_object_object_add(report, "seed", json_object_new_int64(settings->seed));
    json_object_object_add(report, "rows", list);
    json_print(report);
}

void bench_report(const BenchSettings *settings, const Bencher *bencher, const BenchRows *rows) {
    (settings->json ? print_json : print_markdown)(settings, bencher, rows);
}
