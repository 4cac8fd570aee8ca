// A grammar's compiled form: an automaton over bytes whose rules call each other, and the means to build one.
// It is built from the end: each function takes the label of what follows, and returns the label of its own start.
// A rule is a label whose paths end in LABEL_RETURN.
#pragma once

#include "common/array.h"
#include "engine/text/grammar/grammar.h"
#include "engine/text/text.h"

typedef int32_t Label;

enum { LABEL_FAIL, LABEL_RETURN };
enum { SYMBOL_CALL = 256, SYMBOL_CALL_END, SYMBOL_COUNT }; // after the bytes: <tool_call> and </tool_call>
enum { UNBOUNDED = INT32_MAX, MAX_STEPS = 1 << 20 };

// No value in a tool call may contain this, or the reply parser would end it there.
#define VALUE_END_TAG "</parameter>"

// Marks a repeat of any character, within which most tokens are known to be allowed without trying them.
// What follows a run must begin with a quote, a newline or a symbol that is no byte.
typedef enum { RUN_NONE, RUN_JSON, RUN_RAW, RUN_KIND_COUNT } RunKind;

typedef enum {
    OP_FAIL,
    OP_RETURN,
    OP_SYMBOL, // takes one from `low` to `high`
    OP_EITHER, // goes on at both `next` and `other`
    OP_CALL,   // runs the rule `other`
    OP_REPEAT, // is a rule that runs the rule `other` from `low` to `high` times
} Operation;

typedef struct {
    uint8_t operation, run;
    bool ends_value; // is the last byte of a VALUE_END_TAG that belongs to the call's own syntax
    bool is_live;    // some text leads from here to the rule's end
    Label next, other;
    int32_t low, high;
} Step;

struct Grammar {
    ARRAY(Step) steps;
    Label start;
    Label start_after_reasoning;
    long intersection_work; // spent so far
    bool has_calls;
    bool is_full; // MAX_STEPS was reached, and the steps are of no use
};

Grammar *program_new(void);
// Sets every is_live. A matcher follows live steps only, so it cannot be led to where no text completes the reply.
void program_find_live(Grammar *grammar);

Label program_range(Grammar *grammar, int low, int high, Label next);
Label program_literal(Grammar *grammar, Text text, Label next);
Label program_either(Grammar *grammar, Label one, Label other);
Label program_call(Grammar *grammar, Label rule, Label next);
Label program_repeat(Grammar *grammar, Label rule, int32_t least, int32_t most, RunKind run, Label next);

// A label for what is not built yet, for recursion.
Label program_promise(Grammar *grammar);
void program_keep_promise(Grammar *grammar, Label promise, Label label);
