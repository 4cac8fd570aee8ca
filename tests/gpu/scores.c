#include "tests/gpu/scores.h"

#include "common/memory.h"

#include <math.h>
#include <stdarg.h>
#include <stdio.h>

enum { FAULTS_SHOWN = 6, ROW_ALLOWANCE = 4 };

// The tight bounds are for what both back ends compute in f32.
static const struct {
    const char *name;
    double bound;
} kinds[SCORE_COUNT] = {
    [SCORE_EMBEDDING] = {"embed", 1e-4},
    [SCORE_NORM] = {"norm", 1e-2},
    [SCORE_GDN_PROJECTION] = {"g.proj", 1e-2},
    [SCORE_GDN_MIXED] = {"g.mix", 1e-2},
    [SCORE_GDN_OUTPUT] = {"g.out", 1e-2},
    [SCORE_ATTENTION_PROJECTION] = {"a.proj", 1e-2},
    [SCORE_ATTENTION_MIXED] = {"a.mix", 1e-2},
    [SCORE_ATTENTION_OUTPUT] = {"a.out", 1e-2},
    [SCORE_ROUTER] = {"router", 1e-2},
    [SCORE_SHARED_HIDDEN] = {"shared", 1e-2},
    [SCORE_EXPERT_HIDDEN] = {"expert", 1e-2},
    [SCORE_FFN_OUTPUT] = {"down", 1e-2},
    [SCORE_LOGITS] = {"logits", 1e-2},
    [SCORE_DECODED_STATE] = {"state1", 1e-4},
    [SCORE_STATE] = {"state", 1e-2},
    [SCORE_CAPTURE] = {"capt", 1e-2},
    [SCORE_CONV] = {"conv", 1e-2},
    [SCORE_KV] = {"kv", 1e-2},
    [SCORE_MTP] = {"mtp", 1e-2},
};

void scores_fault(Scores *scores, const char *format, ...) {
    if (scores->fault_count++ >= FAULTS_SHOWN)
        return;
    printf("  ! %s: ", scores->place);
    va_list arguments;
    va_start(arguments, format);
    vprintf(format, arguments);
    va_end(arguments);
    putchar('\n');
}

typedef struct {
    double error, size; // squared
} RowNorms;

static RowNorms measure_row(const float *actual, const float *expected, const float *base, size_t columns) {
    RowNorms norms = {0};
    for (size_t i = 0; i < columns; i++) {
        double error = (double)actual[i] - expected[i], size = (double)expected[i] - (base ? base[i] : 0);
        norms.error += error * error;
        norms.size += size * size;
    }
    if (!isfinite(norms.size))
        return (RowNorms){0};
    norms.error = isnan(norms.error) ? INFINITY : norms.error;
    return norms;
}

static double ratio(double error, double size) {
    return error == 0 ? 0 : sqrt(error / size);
}

static size_t worst_column(const float *actual, const float *expected, size_t columns) {
    size_t worst = 0;
    for (size_t i = 0; i < columns && isfinite(actual[worst]); i++)
        if (!(fabsf(actual[i] - expected[i]) <= fabsf(actual[worst] - expected[worst])))
            worst = i;
    return worst;
}

void scores_compare(Scores *scores, Score score, const float *actual, const float *expected, const float *base,
                    size_t rows, size_t columns) {
    RowNorms *norms = memory_alloc(rows, sizeof *norms), all = {0};
    for (size_t row = 0, at = 0; row < rows; row++, at += columns) {
        norms[row] = measure_row(actual + at, expected + at, base ? base + at : NULL, columns);
        all.error += norms[row].error;
        all.size += norms[row].size;
    }
    double bound = kinds[score].bound, error = ratio(all.error, all.size), row_error = 0;
    size_t worst_row = 0, bad_rows = 0;
    for (size_t row = 0; row < rows; row++) {
        // A row far smaller than the others is measured against a tenth of theirs.
        double own = ratio(norms[row].error, fmax(norms[row].size, all.size / (double)rows / 100));
        bad_rows += own > bound;
        worst_row = own > row_error ? row : worst_row;
        row_error = fmax(own, row_error);
    }
    free(norms);
    scores->measured[score] = true;
    scores->worst[score] = fmax(scores->worst[score], error);
    if (error <= bound && row_error <= ROW_ALLOWANCE * bound)
        return;
    size_t start = worst_row * columns, column = worst_column(actual + start, expected + start, columns);
    if (!scores->failed[score])
        scores_fault(scores,
                     "%s is off by %.1e; %zu of %zu rows are bad; row %zu by %.1e, column %zu of %zu is %g, not %g",
                     kinds[score].name, error, bad_rows, rows, worst_row, row_error, column, columns,
                     actual[start + column], expected[start + column]);
    scores->failed[score] = true;
}

static double log_total(const float *logits, size_t count) {
    float largest = -INFINITY;
    for (size_t i = 0; i < count; i++)
        largest = logits[i] > largest ? logits[i] : largest;
    double total = 0;
    for (size_t i = 0; i < count; i++)
        total += expf(logits[i] - largest);
    return largest + log(total);
}

void scores_add_kl(Scores *scores, const float *actual, const float *expected, size_t rows, size_t columns) {
    for (size_t row = 0; row < rows; row++, actual += columns, expected += columns) {
        double expected_total = log_total(expected, columns), shift = log_total(actual, columns) - expected_total,
               kl = 0;
        if (isnan(expected_total))
            continue;
        for (size_t i = 0; i < columns; i++)
            kl += expf((float)(expected[i] - expected_total)) * (expected[i] - actual[i] + shift);
        if (!isfinite(kl))
            scores_fault(scores, "row %zu of the logits is not finite", row);
        scores->kl_total += kl;
        scores->kl_count++;
    }
}

void scores_print_heading(void) {
    printf("%-14s", "");
    for (Score score = 0; score < SCORE_COUNT; score++)
        printf("%-7s", kinds[score].name);
    puts("KL      pinned");
}

// As "3e-4", without printf's padding of the exponent.
static void print_error(double value, bool failed) {
    char text[32];
    int length = snprintf(text, sizeof text - 1, value == 0 ? "0" : "%.0e", value);
    if (length == 5 && text[3] == '0') {
        text[3] = text[4];
        length--;
    }
    snprintf(text + length, 2, "%s", failed ? "!" : "");
    printf("%-7s", text);
}

void scores_print(const Scores *scores, const char *name) {
    printf("%-14s", name);
    for (Score score = 0; score < SCORE_COUNT; score++)
        if (scores->measured[score])
            print_error(scores->worst[score], scores->failed[score]);
        else
            printf("%-7s", "-");
    printf("%-8.1e%d/%d%s\n", scores->kl_count ? scores->kl_total / scores->kl_count : 0, scores->pinned,
           scores->pinned + scores->unpinned, scores->fault_count ? " FAIL" : "");
}
