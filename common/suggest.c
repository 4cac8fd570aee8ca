#include "common/suggest.h"

#include <string.h>
#include <sys/param.h>

enum { LONGEST_WORD = 63 };

// Insertions, deletions, replacements and swaps of neighbours count one each.
static int edit_distance(const char *from, int from_length, const char *to, int to_length) {
    int cost[LONGEST_WORD + 1][LONGEST_WORD + 1] = {0};
    for (int i = 0; i <= from_length; i++) {
        for (int j = 0; j <= to_length; j++) {
            int best = i + j;
            if (i > 0 && j > 0)
                best = MIN(MIN(cost[i - 1][j], cost[i][j - 1]) + 1, cost[i - 1][j - 1] + (from[i - 1] != to[j - 1]));
            if (i > 1 && j > 1 && from[i - 1] == to[j - 2] && from[i - 2] == to[j - 1])
                best = MIN(best, cost[i - 2][j - 2] + 1);
            cost[i][j] = best;
        }
    }
    return cost[from_length][to_length];
}

void suggest_offer(Suggestion *suggestion, const char *candidate) {
    int typed_length = (int)strnlen(suggestion->typed, LONGEST_WORD), length = (int)strnlen(candidate, LONGEST_WORD);
    int distance = edit_distance(suggestion->typed, typed_length, candidate, length);
    int shorter = MIN(typed_length, length);
    if (distance > 1 + shorter / 5 && (shorter < 3 || strncmp(suggestion->typed, candidate, (size_t)shorter) != 0))
        return;
    if (!suggestion->best || distance < suggestion->distance) {
        suggestion->best = candidate;
        suggestion->distance = distance;
    }
}
