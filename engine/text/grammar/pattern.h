// Regular expressions as rules: ECMAScript's, without back-references, and with no look-around but look-ahead at the
// start or in a last group. docs/structured-output.md has the exact rules.
#pragma once

#include "engine/text/grammar/program.h"

typedef struct {
    RunKind run;         // RUN_JSON writes characters as a JSON string has them, RUN_RAW as they are
    Label any_character; // the rule for what lies beyond an end that has no anchor
    int32_t least, most; // characters in all
} PatternUse;

bool pattern_compile(Grammar *grammar, Text pattern, PatternUse use, Label *rule, Error *error);

// For the program's own expressions, which match as a whole and are written as they are.
Label pattern_rule(Grammar *grammar, const char *pattern);
