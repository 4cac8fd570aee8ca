#include "engine/text/grammar/automaton.h"

// A unit of work is about one thread visited. The budget is tens of milliseconds, and comes back by a 16th at each
// refill, so that a schema may be costly at times but cannot keep other requests waiting at every token.
enum { BUDGET = 1 << 21, REFILL = BUDGET / 16, STATE_COST = 4, BYTES_KEPT = 8 << 20, COARSENED_CALLERS = 16 };
enum { NO_THREAD = -1 }; // returning to it ends the reply

typedef struct {
    Label label;
    int32_t count, caller;
} Thread;

static Thread thread_at(const Automaton *automaton, int32_t number) {
    const int32_t *values = automaton->threads.values.items + 3 * (size_t)number;
    return (Thread){values[0], values[1], values[2]};
}

static int32_t thread_number(Automaton *automaton, Label label, int32_t count, int32_t caller) {
    if (label == LABEL_RETURN)
        return caller;
    int32_t number = numbering_number(&automaton->threads, (int32_t[]){label, count, caller}, 3);
    if ((size_t)number == automaton->seen_in.count)
        array_push(&automaton->seen_in, STATE_DEAD);
    automaton->budget--;
    return number;
}

static void go_to(Automaton *automaton, Label label, int32_t caller) {
    if (automaton->grammar->steps.items[label].is_live)
        array_push(&automaton->scratch, thread_number(automaton, label, 0, caller));
}

static void follow_repeat(Automaton *automaton, Thread thread, const Step *step, State *state) {
    if (thread.count >= step->low)
        array_push(&automaton->scratch, thread.caller);
    if (thread.count == step->high)
        return;
    // Without a limit, all counts from the least on are alike.
    int32_t count = thread.count + (step->high != UNBOUNDED || thread.count < step->low);
    go_to(automaton, step->other, thread_number(automaton, thread.label, count, thread.caller));
    state->has_rivals |= step->run == RUN_RAW && !thread.count; // no quote sets it apart from other values
    if (step->high - thread.count > state->room[step->run])
        state->room[step->run] = step->high - thread.count;
}

// Follows the threads in `scratch` until each waits for a symbol.
static void follow(Automaton *automaton, int32_t state_number, State *state) {
    while (automaton->scratch.count && --automaton->budget >= 0) {
        int32_t number = automaton->scratch.items[--automaton->scratch.count];
        state->may_end |= number == NO_THREAD;
        if (number == NO_THREAD || automaton->seen_in.items[number] == state_number)
            continue;
        automaton->seen_in.items[number] = state_number;
        Thread thread = thread_at(automaton, number);
        const Step *step = &automaton->grammar->steps.items[thread.label];
        if (step->operation == OP_SYMBOL) {
            array_push(&automaton->waiting, number);
        } else if (step->operation == OP_EITHER) {
            go_to(automaton, step->next, thread.caller);
            go_to(automaton, step->other, thread.caller);
        } else if (step->operation == OP_CALL) {
            go_to(automaton, step->other, thread_number(automaton, step->next, 0, thread.caller));
        } else {
            follow_repeat(automaton, thread, step, state);
        }
    }
}

static void add_moves(Automaton *automaton, State *state) {
    int low = SYMBOL_COUNT, high = -1;
    for (uint32_t i = state->first; i < state->end; i++) {
        const Step *step = &automaton->grammar->steps.items[thread_at(automaton, automaton->waiting.items[i]).label];
        low = step->low < low ? step->low : low;
        high = step->high > high ? step->high : high;
    }
    state->moves = (uint32_t)automaton->moves.count;
    state->low = (uint16_t)low;
    array_reserve(&automaton->moves, SYMBOL_COUNT);
    for (; low + state->symbols <= high; state->symbols++)
        automaton->moves.items[automaton->moves.count++] = STATE_UNKNOWN;
}

static int compare_numbers(const void *a, const void *b) {
    return *(const int32_t *)a - *(const int32_t *)b;
}

// The state whose kernel is the threads in `scratch`.
static int32_t state_number(Automaton *automaton, int tag_bytes) {
    if (automaton->scratch.count > 1)
        qsort(automaton->scratch.items, automaton->scratch.count, sizeof(int32_t), compare_numbers);
    size_t count = 0;
    for (size_t i = 0; i < automaton->scratch.count; i++)
        if (!count || automaton->scratch.items[i] != automaton->scratch.items[count - 1])
            automaton->scratch.items[count++] = automaton->scratch.items[i];
    automaton->scratch.count = count;
    array_push(&automaton->scratch, count ? tag_bytes : 0);
    int32_t number = numbering_number(&automaton->kernels, automaton->scratch.items, automaton->scratch.count--);
    if ((size_t)number == automaton->states.count) {
        State state = {.first = (uint32_t)automaton->waiting.count, .tag_bytes = tag_bytes, .has_rivals = count > 1};
        follow(automaton, number, &state);
        state.end = (uint32_t)automaton->waiting.count;
        add_moves(automaton, &state);
        array_push(&automaton->states, state);
        automaton->budget -= STATE_COST + state.symbols / 4;
    }
    automaton->scratch.count = 0;
    return number;
}

int32_t automaton_explore(Automaton *automaton, int32_t from, int symbol) {
    if (automaton->budget < 0)
        return STATE_DEAD;
    const State *state = &automaton->states.items[from];
    int tag_bytes = symbol == VALUE_END_TAG[state->tag_bytes] ? state->tag_bytes + 1 : symbol == VALUE_END_TAG[0];
    size_t move = state->moves + (size_t)symbol - state->low;
    bool ends_tag = tag_bytes == sizeof VALUE_END_TAG - 1;
    for (uint32_t i = state->first; i < state->end; i++) {
        Thread thread = thread_at(automaton, automaton->waiting.items[i]);
        const Step *step = &automaton->grammar->steps.items[thread.label];
        if (symbol >= step->low && symbol <= step->high && (!ends_tag || step->ends_value))
            go_to(automaton, step->next, thread.caller);
    }
    automaton->budget -= (state->end - state->first) / 16;
    int32_t to = automaton->scratch.count
                     ? state_number(automaton, automaton->grammar->has_calls && !ends_tag ? tag_bytes : 0)
                     : STATE_DEAD;
    return automaton->moves.items[move] = to;
}

static int32_t coarse_count(const Step *step, int32_t count, int32_t least, int32_t most) {
    if (step->operation != OP_REPEAT)
        return count;
    if (count < step->low)
        return step->low - count > most ? step->low - most - 1 : count;
    int32_t left = step->high - count;
    if (step->high == UNBOUNDED || left <= least)
        return count;
    return step->high - (left >= most ? most : 1 << (31 - __builtin_clz((unsigned)left)));
}

// Its callers too, or each item of a counted array would have states of its own.
static int32_t coarsen_thread(Automaton *automaton, int32_t number, int32_t least, int32_t most, int depth) {
    if (number == NO_THREAD || depth == COARSENED_CALLERS)
        return number;
    Thread thread = thread_at(automaton, number);
    int32_t count = coarse_count(&automaton->grammar->steps.items[thread.label], thread.count, least, most);
    int32_t caller = coarsen_thread(automaton, thread.caller, least, most, depth + 1);
    bool is_same = count == thread.count && caller == thread.caller;
    return is_same ? number : thread_number(automaton, thread.label, count, caller);
}

int32_t automaton_coarsen(Automaton *automaton, int32_t state, int32_t least, int32_t most) {
    size_t count;
    const int32_t *kernel = numbering_list(&automaton->kernels, state, &count);
    for (size_t i = 0; i + 1 < count; i++)
        array_push(&automaton->scratch, coarsen_thread(automaton, kernel[i], least, most, 0));
    automaton->budget -= (long)count;
    return state_number(automaton, kernel[count - 1]);
}

static void start_empty(Automaton *automaton, const Grammar *grammar) {
    *automaton = (Automaton){.grammar = grammar, .budget = BUDGET};
    state_number(automaton, 0); // STATE_DEAD
}

int32_t automaton_init(Automaton *automaton, const Grammar *grammar, Label start) {
    start_empty(automaton, grammar);
    go_to(automaton, start, NO_THREAD);
    return state_number(automaton, 0);
}

void automaton_free(Automaton *automaton) {
    numbering_free(&automaton->threads);
    numbering_free(&automaton->kernels);
    array_free(&automaton->states);
    array_free(&automaton->moves);
    array_free(&automaton->waiting);
    array_free(&automaton->seen_in);
    array_free(&automaton->scratch);
}

// Copies the threads of the list, with their callers, into `scratch`. A caller's number is below its thread's.
static void copy_threads(Automaton *automaton, const Automaton *old, const int32_t *list, size_t count) {
    int32_t *memory = memory_zeroed(old->seen_in.count + 1, sizeof *memory), *copies = memory + 1;
    for (size_t i = 0; i < count; i++)
        for (int32_t number = list[i]; number != NO_THREAD && !copies[number]; number = thread_at(old, number).caller)
            copies[number] = 1;
    copies[NO_THREAD] = NO_THREAD;
    for (int32_t number = 0; number < (int32_t)old->seen_in.count; number++) {
        Thread thread = thread_at(old, number);
        if (copies[number])
            copies[number] = thread_number(automaton, thread.label, thread.count, copies[thread.caller]);
    }
    for (size_t i = 0; i < count; i++)
        array_push(&automaton->scratch, copies[list[i]]);
    free(memory);
}

long automaton_refill(long budget) {
    return budget < 0 ? budget : budget < BUDGET - REFILL ? budget + REFILL : BUDGET;
}

bool automaton_is_large(const Automaton *automaton) {
    size_t integers = automaton->moves.count + automaton->waiting.count + automaton->kernels.values.count +
                      automaton->threads.values.count + automaton->threads.slot_count;
    return automaton->states.count * sizeof(State) + integers * sizeof(int32_t) >= BYTES_KEPT;
}

int32_t automaton_restart(Automaton *automaton, int32_t state) {
    Automaton old = *automaton;
    size_t count;
    const int32_t *kernel = numbering_list(&old.kernels, state, &count);
    start_empty(automaton, old.grammar);
    automaton->budget = old.budget;
    copy_threads(automaton, &old, kernel, count - 1);
    state = state_number(automaton, kernel[count - 1]);
    automaton_free(&old);
    return state;
}
