// A subcommand is one file that defines a Command. main parses its options into a zeroed settings struct, answers
// --help, runs it, and prints its error.
#pragma once

#include "common/options.h"

typedef struct {
    const char *name;
    const char *summary;       // one line
    const char *operands;      // for the usage line, such as "NODE"; NULL if it takes none
    const char *examples;      // the end of --help: whole lines, each indented by two spaces
    const OptionGroup *groups; // offsets are within the settings struct
    size_t settings_size;
    // For a command that starts others: the options that it takes on their behalf. What the user gave for these is
    // handed to `run` as operands of the form "--NAME=VALUE".
    const OptionGroup *(*passed_groups)(void);
    // The strings in `settings` and `operands` last until the process ends. False makes the exit status 1.
    bool (*run)(void *settings, const StringList *operands, Error *error);
} Command;
