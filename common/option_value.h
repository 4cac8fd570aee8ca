// Turns the text of one value into its field.
#pragma once

#include "common/options.h"

// Not for lists. A string field is left pointing at `text`. The message says what was expected.
bool option_value_store(const Option *option, const char *text, void *field, Error *error);
