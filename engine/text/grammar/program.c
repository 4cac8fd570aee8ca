#include "engine/text/grammar/program.h"

enum { MAX_PASSES = 64 };

static Label add(Grammar *grammar, Step step) {
    if (grammar->steps.count == MAX_STEPS) {
        grammar->is_full = true;
        return LABEL_FAIL;
    }
    array_push(&grammar->steps, step);
    return (Label)grammar->steps.count - 1;
}

Grammar *program_new(void) {
    Grammar *grammar = memory_zeroed(1, sizeof *grammar);
    add(grammar, (Step){.operation = OP_FAIL});
    add(grammar, (Step){.operation = OP_RETURN, .is_live = true});
    return grammar;
}

void grammar_free(Grammar *grammar) {
    if (grammar)
        array_free(&grammar->steps);
    free(grammar);
}

static bool leads_to_end(const Step *steps, const Step *step) {
    bool next = steps[step->next].is_live, other = steps[step->other].is_live;
    switch (step->operation) {
    case OP_EITHER:
        return next || other;
    case OP_CALL:
        return next && other;
    case OP_REPEAT:
        return other || step->low == 0;
    default:
        return next;
    }
}

// Only promises refer to later steps, so two or three passes are the rule.
void program_find_live(Grammar *grammar) {
    Step *steps = grammar->steps.items;
    bool changed = true;
    for (int pass = 0; changed && pass < MAX_PASSES; pass++) {
        changed = false;
        for (Step *step = steps; step < steps + grammar->steps.count; step++)
            if (!step->is_live && leads_to_end(steps, step))
                changed = step->is_live = true;
    }
}

Label program_range(Grammar *grammar, int low, int high, Label next) {
    if (low > high || next == LABEL_FAIL)
        return LABEL_FAIL;
    return add(grammar, (Step){.operation = OP_SYMBOL, .next = next, .low = low, .high = high});
}

Label program_literal(Grammar *grammar, Text text, Label next) {
    for (size_t at = text.length; at--;)
        next = program_range(grammar, (uint8_t)text.bytes[at], (uint8_t)text.bytes[at], next);
    return next;
}

Label program_either(Grammar *grammar, Label one, Label other) {
    if (one == LABEL_FAIL || other == LABEL_FAIL)
        return one == LABEL_FAIL ? other : one;
    return add(grammar, (Step){.operation = OP_EITHER, .next = one, .other = other});
}

// A call at a rule's end is a jump. So a schema that refers to itself before any text makes a cycle, which the
// matcher goes round once, and not a stack without end.
Label program_call(Grammar *grammar, Label rule, Label next) {
    return next == LABEL_RETURN ? rule : add(grammar, (Step){.operation = OP_CALL, .next = next, .other = rule});
}

Label program_repeat(Grammar *grammar, Label rule, int32_t least, int32_t most, RunKind run, Label next) {
    if (least > most)
        return LABEL_FAIL;
    if (least != 1 || most != 1)
        rule = add(grammar, (Step){OP_REPEAT, run, .next = LABEL_RETURN, .other = rule, .low = least, .high = most});
    return program_call(grammar, rule, next);
}

Label program_promise(Grammar *grammar) {
    return add(grammar, (Step){.operation = OP_EITHER});
}

void program_keep_promise(Grammar *grammar, Label promise, Label label) {
    if (promise != LABEL_FAIL)
        grammar->steps.items[promise].next = label;
}
