// Runs an automaton for each condition side by side. Each combination of their states that some text reaches becomes
// a place in the rule.
#include "engine/text/grammar/intersection.h"

#include "engine/text/grammar/automaton.h"

enum { MAX_WORK = 1 << 23, WORK_PER_PLACE = 48, WORK_PER_THREAD = 4 }; // in moves

typedef struct {
    int32_t from, to;
    int low, high;
} Edge;

typedef struct {
    const Condition *conditions;
    int count;
    Automaton automata[MAX_CONDITIONS];
    Numbering places;
    ARRAY(Edge) edges; // by rising `from`
} Product;

// Returns false if a condition can no longer be met.
static bool move_all(Product *product, const int32_t *from, int byte, int32_t *to) {
    for (int i = 0; i < product->count; i++) {
        to[i] = automaton_move(&product->automata[i], from[i], byte);
        if (to[i] == STATE_DEAD && !product->conditions[i].is_negated)
            return false;
    }
    return true;
}

// Returns the work that it took.
static long add_edges(Product *product, int32_t place) {
    int32_t from[MAX_CONDITIONS], to[MAX_CONDITIONS];
    size_t count;
    memcpy(from, numbering_list(&product->places, place, &count), (size_t)product->count * sizeof *from);
    long work = WORK_PER_PLACE;
    for (int i = 0; i < product->count; i++)
        work += WORK_PER_THREAD * product->automata[i].budget;
    const State *first = &product->automata[0].states.items[from[0]];
    for (int byte = first->low, end = byte + first->symbols; byte < end; byte++, work++) {
        if (!move_all(product, from, byte, to))
            continue;
        work += product->count;
        Edge edge = {place, numbering_number(&product->places, to, count), byte, byte};
        Edge *last = product->edges.count ? &product->edges.items[product->edges.count - 1] : NULL;
        if (last && last->from == place && last->to == edge.to && last->high + 1 == byte)
            last->high = byte;
        else
            array_push(&product->edges, edge);
    }
    for (int i = 0; i < product->count; i++)
        work += product->automata[i].budget < 0 ? MAX_WORK : -WORK_PER_THREAD * product->automata[i].budget;
    return work;
}

static bool may_end(const Product *product, int32_t place) {
    size_t count;
    const int32_t *states = numbering_list(&product->places, place, &count);
    for (size_t i = 0; i < count; i++)
        if (product->automata[i].states.items[states[i]].may_end == product->conditions[i].is_negated)
            return false;
    return true;
}

// From the last place to the first, so that only an edge that leads back needs a promise.
static Label emit(Grammar *grammar, const Product *product) {
    Label *labels = memory_zeroed(product->places.ends.count, sizeof *labels), label = LABEL_FAIL;
    size_t left = product->edges.count;
    for (int32_t place = (int32_t)product->places.ends.count - 1; place >= 0; place--) {
        label = may_end(product, place) ? LABEL_RETURN : LABEL_FAIL;
        for (; left && product->edges.items[left - 1].from == place; left--) {
            Edge edge = product->edges.items[left - 1];
            if (edge.to <= place && labels[edge.to] == LABEL_FAIL)
                labels[edge.to] = program_promise(grammar);
            label = program_either(grammar, label, program_range(grammar, edge.low, edge.high, labels[edge.to]));
        }
        program_keep_promise(grammar, labels[place], label);
        labels[place] = label;
    }
    free(labels);
    return label;
}

bool intersection_rule(Grammar *grammar, Grammar *source, const Condition *conditions, int count, Label *rule) {
    if (source->is_full || (grammar->intersection_work += (long)source->steps.count) > MAX_WORK)
        return false;
    program_find_live(source);
    Product product = {conditions, count};
    int32_t starts[MAX_CONDITIONS];
    for (int i = 0; i < count; i++)
        starts[i] = automaton_init(&product.automata[i], source, conditions[i].rule);
    numbering_number(&product.places, starts, (size_t)count);
    for (int32_t place = 0; (size_t)place < product.places.ends.count && grammar->intersection_work <= MAX_WORK;
         place++)
        grammar->intersection_work += add_edges(&product, place);
    bool is_whole = grammar->intersection_work <= MAX_WORK;
    if (is_whole)
        *rule = emit(grammar, &product);
    for (int i = 0; i < count; i++)
        automaton_free(&product.automata[i]);
    numbering_free(&product.places);
    array_free(&product.edges);
    return is_whole;
}
