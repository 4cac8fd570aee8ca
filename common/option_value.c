#include "common/option_value.h"

#include <assert.h>
#include <math.h>

#include "common/units.h"

// The position of `word` in a list like "a|b|c", or -1.
static int find_choice(const char *choices, const char *word) {
    for (int position = 0;; position++) {
        size_t length = strcspn(choices, "|");
        if (length == strlen(word) && strncasecmp(choices, word, length) == 0)
            return position;
        if (!choices[length])
            return -1;
        choices += length + 1;
    }
}

static bool store_flag(const char *text, bool *field, Error *error) {
    int position = find_choice("false|true|0|1|no|yes|off|on", text);
    *field = position % 2 == 1;
    return position >= 0 || error_set(error, ERROR_INVALID, "expected true or false");
}

static bool range_error(const Option *option, const char *relation, double bound, Error *error) {
    if (option->type == OPTION_SIZE)
        return error_set(error, ERROR_INVALID, "must be %s %s", relation, units_size((uint64_t)bound).text);
    if (option->type == OPTION_DURATION)
        return error_set(error, ERROR_INVALID, "must be %s %s", relation, units_duration((int64_t)bound).text);
    return error_set(error, ERROR_INVALID, "must be %s %.15g", relation, bound);
}

static bool check_range(const Option *option, double value, double type_max, Error *error) {
    double max = option->max != 0 ? option->max : type_max;
    if (value < option->min)
        return range_error(option, "at least", option->min, error);
    return value <= max || range_error(option, "at most", max, error);
}

static bool store_real(const Option *option, const char *text, void *field, Error *error) {
    char *end = NULL;
    double value = strtod(text, &end);
    if (end == text || *end || !isfinite(value))
        return error_set(error, ERROR_INVALID, "expected a number");
    if (option->size == sizeof(float))
        *(float *)field = (float)value;
    else
        *(double *)field = value;
    return check_range(option, value, INFINITY, error);
}

static bool parse_integer(const Option *option, const char *text, int64_t *value, Error *error) {
    switch (option->type) {
    case OPTION_CHOICE:
        *value = find_choice(option->value_name, text);
        return *value >= 0 || error_set(error, ERROR_INVALID, "expected one of %s", option->value_name);
    case OPTION_SIZE:
        return units_parse_size(text, value) || error_set(error, ERROR_INVALID, "expected a size such as 512M or 8G");
    case OPTION_DURATION:
        return units_parse_duration(text, value) ||
               error_set(error, ERROR_INVALID, "expected a duration such as 250ms, 30s, 5m, 12h or 7d");
    default:
        if (strchr(text, '.') || !units_parse_size(text + (*text == '-'), value))
            return error_set(error, ERROR_INVALID, "expected a whole number");
        *value = *text == '-' ? -*value : *value;
        return true;
    }
}

static bool store_integer(const Option *option, const char *text, void *field, Error *error) {
    bool narrow = option->size == sizeof(int32_t);
    assert(narrow || option->size == sizeof(int64_t));
    int64_t value = OPTION_AUTO;
    bool is_auto = option->type != OPTION_CHOICE && option->preset && strcmp(option->preset, "auto") == 0 &&
                   strcasecmp(text, "auto") == 0;
    if (!is_auto && (!parse_integer(option, text, &value, error) ||
                     !check_range(option, (double)value, narrow ? (double)INT32_MAX : INFINITY, error)))
        return false;
    if (narrow)
        *(int32_t *)field = (int32_t)value;
    else
        *(int64_t *)field = value;
    return true;
}

bool option_value_store(const Option *option, const char *text, void *field, Error *error) {
    switch (option->type) {
    case OPTION_FLAG:
        return store_flag(text, field, error);
    case OPTION_STRING:
        *(const char **)field = text;
        return *text || error_set(error, ERROR_INVALID, "the value is empty");
    case OPTION_REAL:
        return store_real(option, text, field, error);
    default:
        return store_integer(option, text, field, error);
    }
}
