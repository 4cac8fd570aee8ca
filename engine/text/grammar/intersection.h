// The texts that meet several conditions at once, as one rule: for look-ahead, and for a length beside a pattern.
#pragma once

#include "engine/text/grammar/program.h"

enum { MAX_CONDITIONS = 12 };

typedef struct {
    Label rule; // that does not call itself
    bool is_negated;
} Condition;

// The conditions are rules of `source`, and the first is not negated. The result is a rule of `grammar`. Fails once the
// intersections of that grammar have together taken tens of milliseconds.
bool intersection_rule(Grammar *grammar, Grammar *source, const Condition *conditions, int count, Label *rule);
