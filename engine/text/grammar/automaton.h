// A grammar made deterministic as it is explored. A thread is one way to be in the grammar: a step, a repeat's count,
// and the thread to go on with when the rule returns. A state is all the threads that some text leads to. Both are
// numbered on first sight, so that a move that was made before is one look-up.
#pragma once

#include "engine/text/grammar/numbering.h"
#include "engine/text/grammar/program.h"

enum { STATE_UNKNOWN = -1, STATE_DEAD = 0 };

typedef struct {
    uint32_t moves;               // where its own start in Automaton.moves
    uint16_t low, symbols;        // that it has moves for: most states are inside a literal, and have one
    uint32_t first, end;          // in Automaton.waiting
    int32_t room[RUN_KIND_COUNT]; // the characters that a run may yet take, if the state is between two of them
    int tag_bytes;                // of VALUE_END_TAG that the text ends with
    bool has_rivals;              // something besides a run may take the next characters
    bool may_end;
} State;

typedef struct {
    const Grammar *grammar;
    Numbering threads, kernels; // a state's kernel is its tag_bytes and its threads just after the last symbol
    ARRAY(State) states;
    ARRAY(int32_t) moves;   // the states that they lead to
    ARRAY(int32_t) waiting; // for a symbol: the threads of each state
    ARRAY(int32_t) seen_in; // for each thread, the last state that reached it
    ARRAY(int32_t) scratch;
    long budget; // of work; once it is below 0, all new moves lead to STATE_DEAD and the automaton is spoilt
} Automaton;

// Returns the first state.
int32_t automaton_init(Automaton *automaton, const Grammar *grammar, Label start);
void automaton_free(Automaton *automaton);

// What is left of a budget, with another bounded amount of work allowed, unless it has run out.
long automaton_refill(long budget);

bool automaton_is_large(const Automaton *automaton);
// Forgets all states but this one, and returns its new number. That mends an automaton that was spoilt after the state
// was made.
int32_t automaton_restart(Automaton *automaton, int32_t state);

// A state that is the same as this one for the next `least` symbols, and allows no more for the next `most`. What its
// repeats have left is rounded down to `most` or to a power of two, and what they still need to just over `most`, so
// that the states along a long repeat have few such stand-ins.
int32_t automaton_coarsen(Automaton *automaton, int32_t state, int32_t least, int32_t most);

// For a symbol within the state's own.
int32_t automaton_explore(Automaton *automaton, int32_t from, int symbol);

static inline int32_t automaton_move(Automaton *automaton, int32_t state, int symbol) {
    const State *from = &automaton->states.items[state];
    uint32_t index = (uint32_t)symbol - from->low;
    int32_t next = index < from->symbols ? automaton->moves.items[from->moves + index] : STATE_DEAD;
    return next == STATE_UNKNOWN ? automaton_explore(automaton, state, symbol) : next;
}
