#include "engine/text/grammar/range.h"

#include <math.h>
#include <stdio.h>
#include <sys/param.h>

// A bound's whole digits, or its decimals, number at most 330. A double keeps 15 digits apart.
enum { MAX_DIGITS = 400, SAFE_DIGITS = 15 };

typedef struct {
    char digits[MAX_DIGITS]; // with no point
    int whole, count;
    bool is_exclusive;
} Decimal;

// Builds the magnitudes that have `whole` digits before the point, and at most `most` in all.
typedef struct {
    Grammar *grammar;
    Decimal low, high;
    int whole, most;
    bool has_fraction;
    Label digit, decimals; // rules: one digit; an optional point and digits
} Builder;

// The fewest decimals that read back as the same double, so that 0.1 is 0.1.
static Decimal to_decimal(Bound bound) {
    Decimal decimal = {.is_exclusive = bound.is_exclusive};
    int decimals = -1;
    do
        (void)snprintf(decimal.digits, MAX_DIGITS, "%.*Lf", ++decimals, fabsl(bound.value));
    while (strtod(decimal.digits, NULL) != (double)fabsl(bound.value) && decimals < MAX_DIGITS - 50);
    decimal.whole = (int)strcspn(decimal.digits, ".");
    decimal.count = decimal.whole + decimals;
    memmove(decimal.digits + decimal.whole, decimal.digits + decimal.whole + 1, (size_t)decimals);
    return decimal;
}

static int digit_at(const Decimal *decimal, int at) {
    return at < decimal->count ? decimal->digits[at] : '0';
}

// What may follow `at` digits that have left both bounds behind.
static Label free_digits(const Builder *builder, int at) {
    if (at > builder->whole)
        return program_repeat(builder->grammar, builder->digit, 0, SAFE_DIGITS + 2, RUN_NONE, LABEL_RETURN);
    return program_repeat(builder->grammar, builder->digit, builder->whole - at, builder->whole - at, RUN_NONE,
                          builder->has_fraction ? builder->decimals : LABEL_RETURN);
}

// What may follow `at` digits that are so far those of the low bound, or of the high one, or of both.
static Label digits_from(const Builder *builder, int at, bool on_low, bool on_high) {
    Grammar *grammar = builder->grammar;
    if (!on_low && !on_high)
        return free_digits(builder, at);
    Label more = LABEL_FAIL;
    if (at < builder->most) {
        int low = on_low ? digit_at(&builder->low, at) : at == 0 && builder->whole > 1 ? '1' : '0';
        int high = on_high ? digit_at(&builder->high, at) : '9';
        more = program_range(grammar, low + on_low, high - on_high, free_digits(builder, at + 1));
        if (on_low && low <= high) {
            Label rest = digits_from(builder, at + 1, true, on_high && low == high);
            more = program_either(grammar, more, program_range(grammar, low, low, rest));
        }
        if (on_high && low + on_low <= high) {
            Label rest = digits_from(builder, at + 1, false, true);
            more = program_either(grammar, more, program_range(grammar, high, high, rest));
        }
    }
    if (at == builder->whole)
        more = program_literal(grammar, TEXT("."), more);
    bool is_under = on_low && (at < builder->low.count || builder->low.is_exclusive);
    bool is_over = on_high && at >= builder->high.count && builder->high.is_exclusive;
    return program_either(grammar, more, at < builder->whole || is_under || is_over ? LABEL_FAIL : LABEL_RETURN);
}

// The magnitudes between two bounds, the low one being at least 0.
static Label magnitudes(Builder *builder, Bound low, Bound high) {
    if (isinf(high.value))
        high = (Bound){fmaxl(1e18L, fminl(low.value * 10, 1e308L)), false};
    if (low.value > high.value)
        return LABEL_FAIL;
    builder->low = to_decimal(low);
    builder->high = to_decimal(high);
    Label label = LABEL_FAIL;
    for (int whole = builder->low.whole; whole <= builder->high.whole; whole++) {
        bool on_low = whole == builder->low.whole, on_high = whole == builder->high.whole;
        int most = MAX(SAFE_DIGITS, MAX(on_low ? builder->low.count : 0, on_high ? builder->high.count : 0));
        builder->whole = whole;
        builder->most = builder->has_fraction ? MAX(most, whole) : whole;
        Label digits = on_low || on_high ? digits_from(builder, 0, on_low, on_high)
                                         : program_range(builder->grammar, '1', '9', free_digits(builder, 1));
        label = program_either(builder->grammar, label, digits);
    }
    return label;
}

Label range_rule(Grammar *grammar, Bound low, Bound high, bool has_fraction) {
    Builder builder = {.grammar = grammar, .has_fraction = has_fraction};
    builder.digit = program_range(grammar, '0', '9', LABEL_RETURN);
    Label decimals = program_repeat(grammar, builder.digit, 1, SAFE_DIGITS + 2, RUN_NONE, LABEL_RETURN);
    builder.decimals = program_either(grammar, program_literal(grammar, TEXT("."), decimals), LABEL_RETURN);
    if (low.value == INFINITY || high.value == -INFINITY)
        return LABEL_FAIL;
    Label positive = high.value < 0 ? LABEL_FAIL : magnitudes(&builder, low.value < 0 ? (Bound){0} : low, high);
    if (low.value >= 0)
        return positive;
    Bound nearest = high.value < 0 ? (Bound){-high.value, high.is_exclusive} : (Bound){0, true};
    Label negative = magnitudes(&builder, nearest, (Bound){-low.value, low.is_exclusive});
    return program_either(grammar, positive, program_literal(grammar, TEXT("-"), negative));
}
