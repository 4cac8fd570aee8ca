// What differs between the family's chat templates, read from a template's Jinja source without running it.
#pragma once

#include "common/error.h"
#include "engine/text/text.h"

typedef struct {
    Buffer tools_opening, tools_closing; // what precedes the first tool's line, and what follows "</tools>"
    Buffer effort_low, effort_high;      // open the system turn, from 3.8 on
    bool thinks_by_default;
    bool can_preserve, preserves_by_default; // the reasoning of turns before the last query
    bool cuts_reasoning;                     // out of content that has </think>
    bool has_python_scalars;                 // True, False and None as arguments
    bool omits_empty_system;
} ChatVariant;

// Release the variant even if this fails.
bool chat_variant_read(ChatVariant *variant, Text source, Error *error);
void chat_variant_free(ChatVariant *variant);
