// The order in which experts are chosen and likely tokens are reported.
#pragma once

// Writes the indexes of the `wanted` largest values, best first, the lowest on a tie. They are distinct and in range
// even when some values are NaN.
static inline void rank_largest(const float *values, int count, int wanted, int *best) {
    for (int index = 0; index < count; index++) {
        int rank = index < wanted ? index : wanted;
        for (; rank > 0 && values[index] > values[best[rank - 1]]; rank--)
            if (rank < wanted)
                best[rank] = best[rank - 1];
        if (rank < wanted)
            best[rank] = index;
    }
}
