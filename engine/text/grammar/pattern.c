#include "engine/text/grammar/pattern.h"

#include "engine/text/grammar/intersection.h"
#include "engine/text/json.h"

#include <assert.h>
#include <utf8proc.h>

enum { LAST_CODE = 0x10ffff, MAX_GROUP_DEPTH = 64, MAX_LEVELS = 8, MAX_PATTERN_BYTES = 1 << 14 };

typedef struct {
    int32_t low, high;
} Range;
typedef ARRAY(Range) Set;

// A rule, how many characters it can take, and how often it is repeated.
typedef struct {
    Label rule;
    int64_t shortest, longest; // at most UNBOUNDED
    int32_t least, most;
    RunKind run;
} Piece;
typedef ARRAY(Piece) Pieces;

typedef struct {
    Grammar *grammar;
    PatternUse use;
    Text rest;
    const char *fault; // the first
    bool is_anchored;  // a "^" has been taken already
    bool misses_length;
    int levels; // of conditions within conditions
    enum { NOT_AHEAD, AHEAD_OF_START, AHEAD_IN_GROUP } looking;
} Parser;

static void refuse(Parser *parser, const char *fault) {
    parser->fault = parser->fault ? parser->fault : fault;
    parser->rest.length = 0;
}

static bool take(Parser *parser, const char *literal) {
    return text_take(&parser->rest, text_of_string(literal));
}

static bool is_next(const Parser *parser, const char *set) {
    return parser->rest.length && !text_skip(text_before(parser->rest, 1), set).length;
}

static int32_t take_character(Parser *parser) {
    int32_t code = 0;
    utf8proc_ssize_t length =
        utf8proc_iterate((const uint8_t *)parser->rest.bytes, (utf8proc_ssize_t)parser->rest.length, &code);
    if (length > 0)
        parser->rest = text_from(parser->rest, (size_t)length);
    else
        refuse(parser, "is cut short");
    return length > 0 ? code : 0;
}

// Takes from `least` to `most` digits.
static int32_t take_number(Parser *parser, int base, int least, int most) {
    char digits[10] = {0};
    int count = 0;
    while (count < most && is_next(parser, base == 10 ? "0123456789" : "0123456789abcdefABCDEF"))
        digits[count++] = (char)take_character(parser);
    if (count < least)
        refuse(parser, "lacks a digit");
    return (int32_t)strtol(digits, NULL, base);
}

static int compare_ranges(const void *a, const void *b) {
    return ((const Range *)a)->low - ((const Range *)b)->low;
}

static void add_ranges(Set *set, Range *ranges, size_t count, bool negated) {
    if (!negated || !count) {
        array_append(set, negated ? &((Range){0, LAST_CODE}) : ranges, negated ? 1 : count);
        return;
    }
    qsort(ranges, count, sizeof *ranges, compare_ranges);
    int32_t from = 0;
    for (size_t i = 0; i < count; i++) {
        array_push(set, (Range){from, ranges[i].low - 1});
        from = ranges[i].high >= from ? ranges[i].high + 1 : from;
    }
    array_push(set, (Range){from, LAST_CODE});
}

// Takes \d, \w, \s or one of their opposites, if it is next.
static bool take_named_class(Parser *parser, Set *set) {
    Range digits[] = {{'0', '9'}}, word[] = {{'0', '9'}, {'A', 'Z'}, {'_', '_'}, {'a', 'z'}};
    Range space[] = {{9, 13},          {' ', ' '},       {0xa0, 0xa0},     {0x1680, 0x1680}, {0x2000, 0x200a},
                     {0x2028, 0x2029}, {0x202f, 0x202f}, {0x205f, 0x205f}, {0x3000, 0x3000}, {0xfeff, 0xfeff}};
    bool negated = parser->rest.length > 1 && parser->rest.bytes[1] < 'a';
    if (take(parser, "\\d") || take(parser, "\\D"))
        add_ranges(set, digits, COUNT_OF(digits), negated);
    else if (take(parser, "\\w") || take(parser, "\\W"))
        add_ranges(set, word, COUNT_OF(word), negated);
    else if (take(parser, "\\s") || take(parser, "\\S"))
        add_ranges(set, space, COUNT_OF(space), negated);
    else
        return false;
    return true;
}

static int32_t take_literal(Parser *parser) {
    static const char names[] = "nrtfv", named[] = "\n\r\t\f\v";
    if (!take(parser, "\\"))
        return take_character(parser);
    if (take(parser, "x"))
        return take_number(parser, 16, 2, 2);
    if (take(parser, "u"))
        return take_number(parser, 16, 4, 4);
    if (is_next(parser, names))
        return named[strchr(names, take_character(parser)) - names];
    int32_t code = take_character(parser);
    if ((code >= '0' && code <= '9') || ((code | ' ') >= 'a' && (code | ' ') <= 'z'))
        refuse(parser, "has a back-reference or an escape such as \\b or \\p");
    return code;
}

static void take_class(Parser *parser, Set *set) {
    Set listed = {0};
    bool negated = take(parser, "^");
    while (!parser->fault && !take(parser, "]")) {
        if (take_named_class(parser, &listed))
            continue;
        int32_t low = take_literal(parser);
        bool is_range = !text_starts_with(parser->rest, TEXT("-]")) && take(parser, "-");
        array_push(&listed, (Range){low, is_range ? take_literal(parser) : low});
    }
    add_ranges(set, listed.items, listed.count, negated);
    array_free(&listed);
}

// Splits the range until each byte of its characters' UTF-8 is a range of its own.
static Label emit_utf8(Grammar *grammar, int32_t low, int32_t high) {
    if (low > high || (low >= 0xd800 && high <= 0xdfff))
        return LABEL_FAIL;
    static const int32_t ends[] = {0x7f, 0x7ff, 0xd7ff, 0xdfff, 0xffff};
    int32_t split = -1;
    for (size_t i = 0; i < COUNT_OF(ends); i++)
        split = low <= ends[i] && ends[i] < high ? ends[i] : split;
    for (int32_t tail = 0x3f; split < 0 && low > 0x7f && (low | tail) < high; tail = tail << 6 | 0x3f)
        split = low & tail ? low | tail : (high & tail) != tail ? (high & ~tail) - 1 : -1;
    if (split >= 0)
        return program_either(grammar, emit_utf8(grammar, low, split), emit_utf8(grammar, split + 1, high));
    uint8_t first[4], last[4];
    utf8proc_encode_char(low, first);
    Label label = LABEL_RETURN;
    for (utf8proc_ssize_t at = utf8proc_encode_char(high, last); at--;)
        label = program_range(grammar, first[at], last[at], label);
    return label;
}

static Label emit_range(const Parser *parser, Range range) {
    Grammar *grammar = parser->grammar;
    Label label = LABEL_FAIL;
    Buffer escape = {0};
    for (int32_t code = range.low; parser->use.run == RUN_JSON && code <= range.high && code <= '\\'; code++) {
        buffer_truncate(&escape, 0);
        json_escape(&escape, (Text){&(char){(char)code}, 1});
        if (escape.size == 1)
            continue;
        label = program_either(grammar, label, emit_utf8(grammar, range.low, code - 1));
        label = program_either(grammar, label, program_literal(grammar, text_of_buffer(&escape), LABEL_RETURN));
        range.low = code + 1;
    }
    buffer_free(&escape);
    return program_either(grammar, label, emit_utf8(grammar, range.low, range.high));
}

static Piece take_alternatives(Parser *parser, int depth);
static Label take_conditions(Parser *parser, int depth, bool looks_ahead);

static bool starts_with_look_ahead(Text text) {
    return text_starts_with(text, TEXT("(?=")) || text_starts_with(text, TEXT("(?!"));
}

// Takes a look-ahead and the rest of its sequence. Nothing may follow that in the text, so that both see the same end.
static Piece take_ending(Parser *parser, int depth) {
    Piece ending = {take_conditions(parser, depth, true), 0, UNBOUNDED, 1, 1};
    Text rest = parser->rest;
    while (depth > 0 && (text_take(&rest, TEXT(")?")) || text_take(&rest, TEXT(")"))))
        depth--;
    if (depth > 0 || !text_equals(rest, TEXT("$")))
        refuse(parser, "has look-ahead in a group that is repeated, or that does not end at a last \"$\"");
    return ending;
}

static Piece take_group(Parser *parser, int depth) {
    if (depth == MAX_GROUP_DEPTH)
        refuse(parser, "nests too deeply");
    if (!take(parser, "?:") && is_next(parser, "?"))
        refuse(parser, "has a flag, a named group, look-behind, or look-ahead where it cannot be enforced");
    Piece group = take_alternatives(parser, depth + 1);
    if (!take(parser, ")"))
        refuse(parser, "lacks a \")\"");
    return group;
}

static Piece take_atom(Parser *parser, int depth) {
    if (take(parser, "("))
        return take_group(parser, depth);
    Set set = {0};
    if (is_next(parser, "^$*+?")) {
        refuse(parser, "has an anchor inside it, or repeats nothing");
    } else if (take(parser, "[")) {
        take_class(parser, &set);
    } else if (take(parser, ".")) {
        add_ranges(&set, (Range[]){{'\n', '\n'}, {'\r', '\r'}, {0x2028, 0x2029}}, 3, true);
    } else if (!take_named_class(parser, &set)) {
        int32_t code = take_literal(parser);
        array_push(&set, (Range){code, code});
    }
    Piece atom = {.rule = LABEL_FAIL, .shortest = 1, .longest = 1};
    for (size_t i = 0; i < set.count && !parser->grammar->is_full; i++)
        atom.rule = program_either(parser->grammar, atom.rule, emit_range(parser, set.items[i]));
    array_free(&set);
    return atom;
}

static void take_quantifier(Parser *parser, Piece *piece) {
    piece->least = piece->most = 1;
    if (take(parser, "{")) {
        piece->least = piece->most = take_number(parser, 10, 1, 9);
        if (take(parser, ","))
            piece->most = is_next(parser, "}") ? UNBOUNDED : take_number(parser, 10, 1, 9);
        if (!take(parser, "}"))
            refuse(parser, "lacks a \"}\"");
    } else if (is_next(parser, "*+?")) {
        int32_t sign = take_character(parser);
        piece->least = sign == '+';
        piece->most = sign == '?' ? 1 : UNBOUNDED;
    } else {
        return;
    }
    take(parser, "?"); // laziness does not change what matches
}

static int64_t capped(int64_t length) {
    return length < UNBOUNDED ? length : UNBOUNDED;
}

static Piece measure(const Pieces *pieces) {
    Piece whole = {0};
    for (size_t i = 0; i < pieces->count; i++) {
        whole.shortest = capped(whole.shortest + pieces->items[i].shortest * pieces->items[i].least);
        whole.longest = capped(whole.longest + pieces->items[i].longest * pieces->items[i].most);
    }
    return whole;
}

// Keeps the whole within the limits on its length, which can be done where a single character's repeat decides it.
static void fit_length(Parser *parser, Pieces *pieces) {
    Piece whole = measure(pieces), *loose = NULL;
    if (whole.shortest >= parser->use.least && whole.longest <= parser->use.most)
        return;
    int loose_count = 0;
    for (size_t i = 0; i < pieces->count; i++) {
        Piece *piece = &pieces->items[i];
        if (piece->least != piece->most || piece->shortest != piece->longest) {
            loose = piece;
            loose_count++;
        }
    }
    if (loose_count != 1 || loose->shortest != 1 || loose->longest != 1) {
        parser->misses_length = true;
        return;
    }
    int64_t others = whole.shortest - loose->least;
    if (parser->use.least - others > loose->least)
        loose->least = (int32_t)(parser->use.least - others);
    if (parser->use.most != UNBOUNDED && parser->use.most - others < loose->most)
        loose->most = (int32_t)(parser->use.most - others);
}

static Piece take_sequence(Parser *parser, int depth) {
    Piece anything = {parser->use.any_character, 1, 1, 0, UNBOUNDED, RUN_NONE};
    Pieces pieces = {0};
    if (!depth && parser->looking != AHEAD_IN_GROUP && !take(parser, "^") && !parser->is_anchored)
        array_push(&pieces, anything);
    while (parser->rest.length && !is_next(parser, depth ? "|)" : "|)$")) {
        if (depth && starts_with_look_ahead(parser->rest) && !parser->looking && parser->levels < MAX_LEVELS) {
            array_push(&pieces, take_ending(parser, depth));
            break;
        }
        Piece piece = take_atom(parser, depth);
        take_quantifier(parser, &piece);
        array_push(&pieces, piece);
    }
    anything.run = parser->use.run;
    if (!depth && !take(parser, "$"))
        array_push(&pieces, anything);
    if (!depth)
        fit_length(parser, &pieces);
    Piece whole = measure(&pieces);
    whole.rule = LABEL_RETURN;
    for (size_t i = pieces.count; i--;) {
        Piece piece = pieces.items[i];
        whole.rule = program_repeat(parser->grammar, piece.rule, piece.least, piece.most, piece.run, whole.rule);
    }
    array_free(&pieces);
    return whole;
}

static Piece take_alternatives(Parser *parser, int depth) {
    Piece whole = take_sequence(parser, depth);
    while (take(parser, "|")) {
        Piece other = take_sequence(parser, depth);
        whole.rule = program_either(parser->grammar, whole.rule, other.rule);
        whole.shortest = other.shortest < whole.shortest ? other.shortest : whole.shortest;
        whole.longest = other.longest > whole.longest ? other.longest : whole.longest;
    }
    return whole;
}

// Reads the pattern, or within a group the rest of a sequence, as conditions on the text from here on, in a grammar of
// their own. There each character has one spelling, or a negated condition could be got round by another.
static Label take_conditions(Parser *parser, int depth, bool looks_ahead) {
    Grammar *grammar = parser->grammar, *source = parser->grammar = program_new();
    PatternUse use = parser->use;
    source->intersection_work = grammar->intersection_work;
    parser->levels++;
    parser->use = (PatternUse){use.run, emit_range(parser, (Range){0, LAST_CODE}), 0, UNBOUNDED};
    parser->is_anchored = looks_ahead && !depth && take(parser, "^");
    Condition conditions[MAX_CONDITIONS];
    int count = 1;
    if (!depth && (use.least > 0 || use.most != UNBOUNDED))
        conditions[count++] =
            (Condition){program_repeat(source, parser->use.any_character, use.least, use.most, RUN_NONE, LABEL_RETURN)};
    parser->looking = depth ? AHEAD_IN_GROUP : AHEAD_OF_START;
    for (bool is_negated; count < MAX_CONDITIONS && ((is_negated = take(parser, "(?!")) || take(parser, "(?="));) {
        conditions[count++] = (Condition){take_alternatives(parser, 0).rule, is_negated};
        if (!take(parser, ")"))
            refuse(parser, "lacks a \")\"");
    }
    parser->looking = NOT_AHEAD;
    conditions[0] = (Condition){(looks_ahead ? take_sequence : take_alternatives)(parser, depth).rule};
    grammar->intersection_work = source->intersection_work;
    Label rule = LABEL_FAIL;
    if (!parser->fault && !intersection_rule(grammar, source, conditions, count, &rule))
        refuse(parser, "is too costly to enforce with its look-ahead, or beside minLength and maxLength");
    grammar_free(source);
    parser->grammar = grammar;
    parser->use = use;
    parser->levels--;
    return rule;
}

bool pattern_compile(Grammar *grammar, Text pattern, PatternUse use, Label *rule, Error *error) {
    Parser parser = {.grammar = grammar, .use = use, .rest = pattern};
    if (pattern.length > MAX_PATTERN_BYTES)
        refuse(&parser, "is over 16 KiB long");
    bool looks_ahead = text_starts_with(pattern, TEXT("^")) && starts_with_look_ahead(text_from(pattern, 1));
    *rule = looks_ahead ? take_conditions(&parser, 0, true) : take_alternatives(&parser, 0).rule;
    if (parser.misses_length && !parser.fault) {
        parser.rest = pattern;
        *rule = take_conditions(&parser, 0, false);
    }
    if (parser.rest.length)
        refuse(&parser, "has a stray \")\", \"$\" or \"|\"");
    return !parser.fault || error_set(error, ERROR_INVALID, "%s", parser.fault);
}

Label pattern_rule(Grammar *grammar, const char *pattern) {
    Parser parser = {.grammar = grammar, .use.run = RUN_RAW, .rest = text_of_string(pattern)};
    Label rule = take_alternatives(&parser, 1).rule;
    assert(!parser.fault && !parser.rest.length);
    return rule;
}
