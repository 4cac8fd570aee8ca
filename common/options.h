// One table of options gives the parser, the environment names, the config keys and --help.
//
//     static const Option store_options[] = {
//         {"dir", OPTION_STRING, OPTION_FIELD(StoreSettings, directory), "DIR", "where to keep it", .required = true},
//         {"ttl", OPTION_DURATION, OPTION_FIELD(StoreSettings, ttl_ms), "TIME", "how long", .preset = "7d"},
//         {0},
//     };
//
// `--cache-ram` may also come from BATON_CACHE_RAM, or from the key "cache-ram" (or "cache_ram") of the JSON file named
// by --config. The command line beats the environment, which beats the file, which beats the preset. A field that
// gets no value is left as it was.
#pragma once

#include <stdio.h>

#include "common/array.h"
#include "common/error.h"

typedef enum {
    OPTION_FLAG,     // bool
    OPTION_STRING,   // const char *
    OPTION_LIST,     // StringList: the option may be repeated, and each value may hold several, split at commas
    OPTION_INTEGER,  // any integer type of 32 or 64 bits; "32k" is 32,768
    OPTION_SIZE,     // the same, in bytes: "100G"
    OPTION_DURATION, // the same, in milliseconds: "7d"
    OPTION_REAL,     // double or float
    OPTION_CHOICE,   // an enum or int: the position of the value in `value_name`, which reads like "f16|q8"
} OptionType;

typedef struct {
    const char *name; // without the dashes; NULL ends a table
    OptionType type;
    size_t offset, size;    // OPTION_FIELD gives both
    const char *value_name; // NULL for a flag
    const char *help;
    const char *preset; // the default, as a user would type it
    char letter;        // 'm' for -m
    bool required;
    double min, max; // numbers must be at least `min`, and at most `max` unless that is 0
} Option;

// What "auto" gives to a whole number whose preset it is, for when 0 has a meaning of its own.
enum { OPTION_AUTO = -1 };

#define OPTION_FIELD(Type, field) offsetof(Type, field), sizeof(((Type *)0)->field)

// A table whose struct lies at `offset` in a larger one, so that commands can share it. A list of groups ends with {0}.
typedef struct {
    const char *title;
    const Option *options;
    size_t offset;
} OptionGroup;

// What the user said, before it is given types. It owns the strings that options_apply hands out.
typedef struct Options Options;

// Collects the options of `groups` from the arguments (without the program and command names), the environment and
// the config file. The file may also hold options of `other_groups`, so that one file serves all commands.
Options *options_parse(const OptionGroup *groups, const OptionGroup *other_groups, int argument_count, char **arguments,
                       Error *error);
// Checks the values of `groups`, and stores them in `settings`.
bool options_apply(Options *options, const OptionGroup *groups, void *settings, Error *error);
// The arguments that are not options.
const StringList *options_operands(const Options *options);
// Appends "--NAME=VALUE" for each value that the user gave to an option of `groups`: the arguments for a child process.
void options_forward(Options *options, const OptionGroup *groups, StringList *arguments);
void options_destroy(Options *options);

// NULL if there is none of that name.
const Option *options_find(const OptionGroup *groups, const char *name);
void options_print_help(const OptionGroup *groups, FILE *stream);
