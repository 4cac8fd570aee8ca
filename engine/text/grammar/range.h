// The JSON numbers between two bounds, written without an exponent, as a rule.
#pragma once

#include "engine/text/grammar/program.h"

typedef struct {
    long double value; // holds any double or 64-bit integer; infinite for no bound
    bool is_exclusive;
} Bound;

Label range_rule(Grammar *grammar, Bound low, Bound high, bool has_fraction);
