#include "common/units.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "common/memory.h"

typedef struct {
    const char *name;
    double scale;
} Unit;

static const Unit size_units[] = {{"B", 1}, {"KiB", 0x1p10}, {"MiB", 0x1p20}, {"GiB", 0x1p30}, {"TiB", 0x1p40}};
static const Unit duration_units[] = {{"ms", 1}, {"s", 1e3}, {"m", 60e3}, {"h", 3600e3}, {"d", 86400e3}};

// Reads a plain decimal number, and returns the suffix after it, or NULL.
static const char *read_number(const char *text, double *number) {
    char *end = NULL;
    *number = strtod(text, &end);
    if (end == text || end != text + strspn(text, "0123456789."))
        return NULL;
    return end + (*end == ' ');
}

static bool scale(double number, const Unit *unit, int64_t *result) {
    double scaled = number * unit->scale;
    if (scaled >= 0x1p62 || (scaled > 0 && scaled < 1))
        return false;
    *result = (int64_t)scaled;
    return true;
}

bool units_parse_size(const char *text, int64_t *size) {
    double number = 0;
    const char *suffix = read_number(text, &number);
    if (!suffix)
        return false;
    if (!*suffix)
        return scale(number, &size_units[0], size);
    for (const Unit *unit = size_units; unit < size_units + COUNT_OF(size_units); unit++) {
        bool is_short = strncasecmp(suffix, unit->name, 1) == 0 && (!suffix[1] || strcasecmp(suffix + 1, "B") == 0);
        if (is_short || strcasecmp(suffix, unit->name) == 0)
            return scale(number, unit, size);
    }
    return false;
}

bool units_parse_duration(const char *text, int64_t *duration_ms) {
    double number = 0;
    const char *suffix = read_number(text, &number);
    for (size_t i = 0; suffix && i < COUNT_OF(duration_units); i++)
        if (strcmp(*suffix ? suffix : "s", duration_units[i].name) == 0)
            return scale(number, &duration_units[i], duration_ms);
    return false;
}

static UnitsText format(double amount, const Unit *units, size_t unit_count) {
    size_t chosen = 0;
    while (chosen + 1 < unit_count && amount >= units[chosen + 1].scale)
        chosen++;
    UnitsText result;
    snprintf(result.text, sizeof result.text, "%.*f %s", chosen > 0, amount / units[chosen].scale, units[chosen].name);
    return result;
}

UnitsText units_size(uint64_t bytes) {
    return format((double)bytes, size_units, COUNT_OF(size_units));
}

UnitsText units_duration(int64_t duration_ms) {
    return format((double)duration_ms, duration_units, COUNT_OF(duration_units));
}
