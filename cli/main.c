#include <errno.h>

#include "build_description.h"
#include "cli/command.h"
#include "common/buffer.h"
#include "common/log.h"
#include "common/suggest.h"
#include "common/version.h"

enum { EXIT_USAGE = 2 };

#define COMMAND(name) extern const Command name##_command;
#include "cli/commands.def"
#undef COMMAND

static const Command *const commands[] = {
#define COMMAND(name) &name##_command,
#include "cli/commands.def"
    NULL,
};

typedef struct {
    LogLevel log_level;
} GeneralSettings;

static const Option general_options[] = {
    {"log-level", OPTION_CHOICE, OPTION_FIELD(GeneralSettings, log_level), "debug|info|warn|error",
     "the least that is logged", .preset = "info"},
    {0},
};
static const OptionGroup general_groups[] = {{"General", general_options, 0}, {0}};

typedef ARRAY(OptionGroup) GroupList;

// Keeps the list terminated.
static void add_groups(GroupList *list, const OptionGroup *groups) {
    for (; groups->options; groups++)
        array_push(list, *groups);
    array_reserve(list, 1);
    list->items[list->count] = (OptionGroup){0};
}

static void print_overview(FILE *stream) {
    fputs("Baton serves hybrid Qwen models on a fleet of GPUs, behind an OpenAI-compatible API.\n\n"
          "Usage: baton COMMAND [OPTION]...\n\nCommands:\n",
          stream);
    for (const Command *const *command = commands; *command; command++)
        fprintf(stream, "  %-8s %s\n", (*command)->name, (*command)->summary);
    fputs("\n`baton COMMAND --help` gives options and examples; `baton --version` the version.\n", stream);
}

static void print_help(const Command *command, const OptionGroup *groups) {
    printf("baton %s: %s\n\nUsage: baton %s [OPTION]...%s%s\n", command->name, command->summary, command->name,
           command->operands ? " " : "", command->operands ? command->operands : "");
    options_print_help(groups, stdout);
    puts("      --config FILE           read options from a JSON object, such as {\"log-level\": \"warn\"}\n\n"
         "Any option can also come from the environment: --log-level is BATON_LOG_LEVEL.");
    if (command->examples)
        printf("\nExamples:\n%s", command->examples);
}

static bool is_help(const char *argument) {
    return strcmp(argument, "--help") == 0 || strcmp(argument, "-h") == 0;
}

static bool asks_for_help(int count, char **arguments) {
    for (int i = 0; i < count && strcmp(arguments[i], "--") != 0; i++)
        if (is_help(arguments[i]))
            return true;
    return false;
}

static void report(const char *command_name, const Error *error) {
    Buffer message = {0};
    buffer_append_escaped(&message, error->message, strlen(error->message));
    fprintf(stderr, "baton%s%s: %s\n", *command_name ? " " : "", command_name, buffer_string(&message));
    buffer_free(&message);
}

static const Command *find_command(const char *name, Error *error) {
    Suggestion suggestion = {.typed = name};
    for (const Command *const *command = commands; *command; command++) {
        if (strcmp((*command)->name, name) == 0)
            return *command;
        suggest_offer(&suggestion, (*command)->name);
    }
    if (suggestion.best)
        error_set(error, ERROR_INVALID, "unknown command %s; did you mean %s?", name, suggestion.best);
    else
        error_set(error, ERROR_INVALID, "unknown command %s; `baton --help` lists them", name);
    return NULL;
}

static bool configure(const Command *command, Options *options, void *settings, Error *error) {
    GeneralSettings general = {0};
    const StringList *operands = options_operands(options);
    if (operands->count && !command->operands)
        return error_set(error, ERROR_INVALID, "unexpected argument %s; --help shows the usage", operands->items[0]);
    if (!options_apply(options, general_groups, &general, error))
        return false;
    log_set_name(command->name);
    log_set_level(general.log_level);
    return options_apply(options, command->groups, settings, error);
}

static bool flush_output(Error *error) {
    return fflush(stdout) == 0 || error_set(error, ERROR_SYSTEM, "cannot write the output: %s", strerror(errno));
}

static int run_command(const Command *command, const OptionGroup *groups, int count, char **arguments) {
    GroupList all_groups = {0};
    for (const Command *const *other = commands; *other; other++)
        add_groups(&all_groups, (*other)->groups);
    Error error = {0};
    void *settings = memory_zeroed(1, command->settings_size);
    Options *options = options_parse(groups, all_groups.items, count, arguments, &error);
    int status = EXIT_USAGE;
    if (options && configure(command, options, settings, &error)) {
        StringList passed = {0};
        if (command->passed_groups)
            options_forward(options, command->passed_groups(), &passed);
        const StringList *operands = command->passed_groups ? &passed : options_operands(options);
        bool ok = command->run(settings, operands, &error) && flush_output(&error);
        array_free(&passed);
        status = ok ? EXIT_SUCCESS : EXIT_FAILURE;
    }
    if (status != EXIT_SUCCESS)
        report(command->name, &error);
    options_destroy(options);
    free(settings);
    array_free(&all_groups);
    return status;
}

int main(int count, char **arguments) {
    bool help_command = count > 1 && strcmp(arguments[1], "help") == 0;
    if (count < 2 || is_help(arguments[1]) || (help_command && count == 2)) {
        print_overview(count < 2 ? stderr : stdout);
        return count < 2 ? EXIT_USAGE : EXIT_SUCCESS;
    }
    if (strcmp(arguments[1], "--version") == 0) {
        puts("baton " BATON_VERSION " (" BUILD_DESCRIPTION ")");
        return EXIT_SUCCESS;
    }
    Error error = {0};
    const Command *command = find_command(arguments[help_command ? 2 : 1], &error);
    if (!command) {
        report("", &error);
        return EXIT_USAGE;
    }
    GroupList groups = {0};
    add_groups(&groups, command->groups);
    if (command->passed_groups)
        add_groups(&groups, command->passed_groups());
    add_groups(&groups, general_groups);
    int status = EXIT_SUCCESS;
    if (help_command || asks_for_help(count - 2, arguments + 2))
        print_help(command, groups.items);
    else
        status = run_command(command, groups.items, count - 2, arguments + 2);
    array_free(&groups);
    return status;
}
