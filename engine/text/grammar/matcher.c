#include "engine/text/grammar/matcher.h"

#include "engine/text/grammar/automaton.h"
#include "engine/text/grammar/lexicon.h"

// Most masks take microseconds, and must not push out those of a pattern that thousands of tokens fit.
enum { MASKS_KEPT = 32, COSTLY_NODES = 16384, STATE_REASONING = -2 };

typedef struct {
    int32_t state;
    uint32_t *bits;
} Mask;

typedef struct {
    int32_t state;
    bool in_reasoning;
} Place;

struct Matcher {
    const Lexicon *lexicon;
    Automaton automaton;
    Place place;
    long budget_ahead;      // stands in for the automaton's in matcher_mask_after()
    Mask masks[MASKS_KEPT]; // the last cheap one, then the costly ones
    int costly_count;
    size_t nodes_walked;
};

static void forget_masks(Matcher *matcher) {
    for (int i = 0; i < MASKS_KEPT; i++)
        matcher->masks[i].state = STATE_UNKNOWN;
}

Matcher *matcher_open(const Lexicon *lexicon, const Grammar *grammar, bool in_reasoning) {
    Matcher *matcher = memory_zeroed(1, sizeof *matcher);
    matcher->lexicon = lexicon;
    matcher->place.in_reasoning = in_reasoning;
    matcher->place.state =
        automaton_init(&matcher->automaton, grammar, in_reasoning ? grammar->start_after_reasoning : grammar->start);
    matcher->budget_ahead = matcher->automaton.budget;
    forget_masks(matcher);
    return matcher;
}

void matcher_close(Matcher *matcher) {
    if (!matcher)
        return;
    automaton_free(&matcher->automaton);
    for (int i = 0; i < MASKS_KEPT; i++)
        free(matcher->masks[i].bits);
    free(matcher);
}

static void walk(Matcher *matcher, int32_t from, const Trie *trie, uint32_t *mask) {
    int32_t states[MAX_TOKEN_BYTES + 1];
    states[0] = from;
    for (size_t at = 0; at < trie->count; matcher->nodes_walked++) {
        const TrieNode *node = &trie->items[at];
        int32_t state = automaton_move(&matcher->automaton, states[node->depth], node->byte);
        states[node->depth + 1] = state;
        if (state != STATE_DEAD)
            mask_set(mask, node->token, true);
        at = state == STATE_DEAD ? node->after : at + 1;
    }
}

// Near the end of a repeat's room, tokens of over COUNTED_CHARACTERS are left out though some would fit.
static void fill_text_tokens(Matcher *matcher, int32_t from, uint32_t *mask) {
    const Lexicon *lexicon = matcher->lexicon;
    const State *state = &matcher->automaton.states.items[from];
    RunKind run = state->room[RUN_RAW] ? RUN_RAW : RUN_JSON;
    int32_t room = state->room[run];
    if (!room || (state->has_rivals && room < lexicon->longest)) {
        memset(mask, 0, lexicon->mask_words * sizeof *mask);
        walk(matcher, from, &lexicon->all, mask);
        return;
    }
    int characters = room >= lexicon->longest ? 0 : room < COUNTED_CHARACTERS ? room : COUNTED_CHARACTERS;
    memcpy(mask, lexicon->runs[run].plain[characters], lexicon->mask_words * sizeof *mask);
    walk(matcher, from, &lexicon->runs[run].others, mask);
}

static void fill_mask(Matcher *matcher, Place place, int32_t coarse, uint32_t *mask) {
    const Lexicon *lexicon = matcher->lexicon;
    Automaton *automaton = &matcher->automaton;
    if (place.in_reasoning) {
        memset(mask, 0xff, lexicon->mask_words * sizeof *mask);
    } else {
        fill_text_tokens(matcher, coarse, mask);
        mask_set(mask, lexicon->call, automaton_move(automaton, place.state, SYMBOL_CALL) != STATE_DEAD);
        mask_set(mask, lexicon->call_end, automaton_move(automaton, place.state, SYMBOL_CALL_END) != STATE_DEAD);
    }
    int32_t stops[MAX_STOP_TOKENS];
    for (int i = tokenizer_stop_tokens(lexicon->tokenizer, stops); i--;)
        mask_set(mask, stops[i], !place.in_reasoning && automaton->states.items[place.state].may_end);
}

static const uint32_t *add_mask(Matcher *matcher, Place place, int32_t coarse) {
    Mask made = {coarse, matcher->masks[0].bits};
    if (!made.bits)
        made.bits = memory_alloc(matcher->lexicon->mask_words, sizeof(uint32_t));
    matcher->nodes_walked = 0;
    fill_mask(matcher, place, coarse, made.bits);
    int slot = matcher->nodes_walked < COSTLY_NODES ? 0 : 1 + matcher->costly_count++ % (MASKS_KEPT - 1);
    matcher->masks[0] = matcher->masks[slot];
    matcher->masks[slot] = made;
    return made.bits;
}

static const uint32_t *mask_at(Matcher *matcher, Place place) {
    int32_t coarse = place.in_reasoning ? STATE_REASONING
                                        : automaton_coarsen(&matcher->automaton, place.state, COUNTED_CHARACTERS,
                                                            matcher->lexicon->longest);
    for (int slot = 0; slot < MASKS_KEPT; slot++)
        if (matcher->masks[slot].state == coarse)
            return matcher->masks[slot].bits;
    return add_mask(matcher, place, coarse);
}

static bool pass_token(Matcher *matcher, Place *place, int32_t token) {
    const Lexicon *lexicon = matcher->lexicon;
    Automaton *automaton = &matcher->automaton;
    if (tokenizer_is_stop(lexicon->tokenizer, token))
        return !place->in_reasoning && automaton->states.items[place->state].may_end;
    if (place->in_reasoning) {
        place->in_reasoning = token != lexicon->think_end;
        return true;
    }
    int32_t state = STATE_DEAD;
    if (tokenizer_type(lexicon->tokenizer, token) == TOKEN_NORMAL) {
        Text bytes = tokenizer_bytes(lexicon->tokenizer, token);
        state = place->state;
        for (size_t at = 0; at < bytes.length; at++)
            state = automaton_move(automaton, state, (uint8_t)bytes.bytes[at]);
    } else if (token >= 0 && (token == lexicon->call || token == lexicon->call_end)) {
        state = automaton_move(automaton, place->state, token == lexicon->call ? SYMBOL_CALL : SYMBOL_CALL_END);
    }
    place->state = state == STATE_DEAD ? place->state : state;
    return state != STATE_DEAD;
}

static void restart(Matcher *matcher) {
    matcher->place.state = automaton_restart(&matcher->automaton, matcher->place.state);
    forget_masks(matcher);
}

static void refresh(Matcher *matcher) {
    Automaton *automaton = &matcher->automaton;
    automaton->budget = automaton_refill(automaton->budget);
    if (automaton->budget >= 0 && automaton_is_large(automaton))
        restart(matcher);
}

const uint32_t *matcher_mask(Matcher *matcher, Error *error) {
    refresh(matcher);
    const uint32_t *mask = mask_at(matcher, matcher->place);
    if (matcher->automaton.budget >= 0)
        return mask;
    error_set(error, ERROR_LIMIT, "the schema is too ambiguous to enforce: make its alternatives differ sooner");
    return NULL;
}

const uint32_t *matcher_mask_after(Matcher *matcher, const int32_t *tokens, int count) {
    Automaton *automaton = &matcher->automaton;
    long budget = automaton->budget;
    if (budget < 0 || matcher->budget_ahead < 0)
        return NULL;
    automaton->budget = automaton_refill(matcher->budget_ahead);
    Place place = matcher->place;
    int passed = 0;
    while (passed < count && pass_token(matcher, &place, tokens[passed]))
        passed++;
    const uint32_t *mask = passed == count ? mask_at(matcher, place) : NULL;
    matcher->budget_ahead = automaton->budget;
    automaton->budget = budget;
    if (matcher->budget_ahead >= 0)
        return mask;
    restart(matcher);
    return NULL;
}

bool matcher_accept(Matcher *matcher, int32_t token) {
    refresh(matcher);
    return pass_token(matcher, &matcher->place, token);
}
