// Finds the word that someone probably meant.
#pragma once

// Start with `Suggestion suggestion = {.typed = word}`, offer every candidate, then read `best`.
typedef struct {
    const char *typed;
    const char *best; // NULL while nothing is close
    int distance;
} Suggestion;

void suggest_offer(Suggestion *suggestion, const char *candidate);
