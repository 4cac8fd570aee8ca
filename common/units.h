// Sizes and durations, as people type and read them.
#pragma once

#include <stdbool.h>
#include <stdint.h>

// "4096", "32k", "1.5G", "100GiB": K, M, G and T are powers of 1024, in either case.
bool units_parse_size(const char *text, int64_t *size);
// "250ms", "30s", "5m", "12h", "7d"; a bare number is seconds.
bool units_parse_duration(const char *text, int64_t *duration_ms);

// Returned by value, so that `units_size(bytes).text` can be an argument of printf.
typedef struct {
    char text[24];
} UnitsText;

UnitsText units_size(uint64_t bytes);          // "62.8 MiB"
UnitsText units_duration(int64_t duration_ms); // "3.5 h"
