// How far one back end's values are from the other's: a row of a table for each scenario.
#pragma once

#include <stdbool.h>
#include <stddef.h>

typedef enum {
    SCORE_EMBEDDING,
    SCORE_NORM,
    SCORE_GDN_PROJECTION,
    SCORE_GDN_MIXED,
    SCORE_GDN_OUTPUT,
    SCORE_ATTENTION_PROJECTION,
    SCORE_ATTENTION_MIXED,
    SCORE_ATTENTION_OUTPUT,
    SCORE_ROUTER,
    SCORE_SHARED_HIDDEN,
    SCORE_EXPERT_HIDDEN,
    SCORE_FFN_OUTPUT,
    SCORE_LOGITS,
    SCORE_DECODED_STATE,
    SCORE_STATE,
    SCORE_CAPTURE,
    SCORE_CONV,
    SCORE_KV,
    SCORE_MTP, // its KV, and the h in a state
    SCORE_COUNT,
} Score;

typedef struct {
    double worst[SCORE_COUNT];
    bool measured[SCORE_COUNT], failed[SCORE_COUNT];
    double kl_total;
    int kl_count, pinned, unpinned;
    int fault_count;
    char place[96]; // what is being compared, for messages
} Scores;

// Counts a failure, and prints it if it is among a scenario's first few.
void scores_fault(Scores *scores, const char *format, ...) __attribute__((format(printf, 2, 3)));

// The error is the norm of the difference over the norm of `expected`, less `base` if there is one: a residual is
// judged by what was added to it. A single row may have 4 times the bound. Rows that the reference lost to NaN are
// left out.
void scores_compare(Scores *scores, Score score, const float *actual, const float *expected, const float *base,
                    size_t rows, size_t columns);
void scores_add_kl(Scores *scores, const float *actual, const float *expected, size_t rows, size_t columns);

void scores_print_heading(void);
void scores_print(const Scores *scores, const char *name);
