#include "common/options.h"

#include <ctype.h>
#include <json-c/json.h>

#include "common/option_value.h"
#include "common/suggest.h"
#include "common/text_file.h"

enum { CONFIG_SIZE_LIMIT = 1 << 20, HELP_COLUMN = 30, HELP_WIDTH = 110 };

#define FOR_EACH_OPTION(group, option, groups)                                                                         \
    for (const OptionGroup *(group) = (groups); (group)->options; (group)++)                                           \
        for (const Option *(option) = (group)->options; (option)->name; (option)++)

typedef enum { FROM_ARGUMENTS, FROM_ENVIRONMENT, FROM_CONFIG } Source;

typedef struct {
    const char *name, *text;
    Source source;
    const char *origin; // how a message names the place where it was given
} Value;

struct Options {
    ARRAY(Value) values; // for each name, from one source only
    StringList operands;
    Owned owned;
};

static const Option config_option = {.name = "config", .type = OPTION_STRING, .value_name = "FILE"};

static const Value *last_value(const Options *options, const char *name) {
    for (size_t i = options->values.count; i-- > 0;)
        if (strcmp(options->values.items[i].name, name) == 0)
            return &options->values.items[i];
    return NULL;
}

// Sources are read from the strongest to the weakest, so the first to name an option keeps it.
static void add_value(Options *options, const Option *option, const char *text, Source source, const char *origin) {
    const Value *earlier = last_value(options, option->name);
    if (!earlier || earlier->source == source)
        array_push(&options->values,
                   (Value){option->name, owned_add(&options->owned, string_copy(text)), source, origin});
}

const Option *options_find(const OptionGroup *groups, const char *name) {
    FOR_EACH_OPTION (group, option, groups)
        if (strcmp(option->name, name) == 0)
            return option;
    return NULL;
}

static bool unknown_option(const OptionGroup *groups, const char *dashes, const char *name, Error *error) {
    Suggestion suggestion = {.typed = name};
    FOR_EACH_OPTION (group, option, groups)
        suggest_offer(&suggestion, option->name);
    if (!suggestion.best)
        return error_set(error, ERROR_INVALID, "unknown option %s%s; --help lists them", dashes, name);
    return error_set(error, ERROR_INVALID, "unknown option %s%s; did you mean %s%s?", dashes, name, *dashes ? "--" : "",
                     suggestion.best);
}

static const Option *find_argument(const OptionGroup *groups, const char *word, Error *error) {
    bool is_long = word[1] == '-';
    const char *name = word + 1 + is_long;
    if (is_long && strcmp(name, config_option.name) == 0)
        return &config_option;
    FOR_EACH_OPTION (group, option, groups)
        if (is_long ? strcmp(option->name, name) == 0 : name[0] && name[0] == option->letter && !name[1])
            return option;
    unknown_option(groups, is_long ? "--" : "-", name, error);
    return NULL;
}

static bool read_arguments(Options *options, const OptionGroup *groups, int count, char **arguments, Error *error) {
    for (int i = 0; i < count; i++) {
        if (strcmp(arguments[i], "--") == 0) {
            array_append(&options->operands, arguments + i + 1, (size_t)(count - i - 1));
            break;
        }
        if (arguments[i][0] != '-' || !arguments[i][1]) {
            array_push(&options->operands, arguments[i]);
            continue;
        }
        char *text = owned_add(&options->owned, string_copy(arguments[i]));
        const char *word = strsep(&text, "=");
        const Option *option = find_argument(groups, word, error);
        if (!option)
            return false;
        if (!text && option->type != OPTION_FLAG) {
            if (i + 1 == count || strncmp(arguments[i + 1], "--", 2) == 0)
                return error_set(error, ERROR_INVALID, "%s needs a value: %s %s", word, word, option->value_name);
            text = arguments[++i];
        }
        add_value(options, option, text ? text : "true", FROM_ARGUMENTS, word);
    }
    return true;
}

static void read_variable(Options *options, const Option *option) {
    char *variable = owned_add(&options->owned, string_format("BATON_%s", option->name));
    for (char *letter = variable; *letter; letter++)
        *letter = (char)(*letter == '-' ? '_' : toupper(*letter));
    const char *text = getenv(variable);
    if (text && *text)
        add_value(options, option, text, FROM_ENVIRONMENT, variable);
}

static json_object *parse_config(const Buffer *text, Error *error) {
    json_tokener *tokener = json_tokener_new();
    json_tokener_set_flags(tokener, JSON_TOKENER_STRICT);
    json_object *root = json_tokener_parse_ex(tokener, buffer_string(text), (int)text->size + 1);
    enum json_tokener_error failure = json_tokener_get_error(tokener);
    size_t line = 1;
    for (size_t i = 0; i < json_tokener_get_parse_end(tokener) && i < text->size; i++)
        line += text->data[i] == '\n';
    json_tokener_free(tokener);
    if (json_object_is_type(root, json_type_object))
        return root;
    json_object_put(root);
    if (failure == json_tokener_success)
        error_set(error, ERROR_INVALID, "expected a JSON object, such as {\"port\": 8080}");
    else
        error_set(error, ERROR_INVALID, "line %zu is not valid JSON: %s", line, json_tokener_error_desc(failure));
    return NULL;
}

static bool add_config_value(Options *options, const Option *option, json_object *value, const char *path,
                             Error *error) {
    const char *origin = owned_add(&options->owned, string_format("%s: %s", path, option->name));
    bool is_list = option->type == OPTION_LIST && json_object_is_type(value, json_type_array);
    for (size_t i = 0; i < (is_list ? json_object_array_length(value) : 1); i++) {
        json_object *item = is_list ? json_object_array_get_idx(value, i) : value;
        if (json_object_is_type(item, json_type_array) || json_object_is_type(item, json_type_object))
            return error_set(error, ERROR_INVALID, "%s must be a string, a number, true or false", option->name);
        if (item)
            add_value(options, option, json_object_get_string(item), FROM_CONFIG, origin);
    }
    return true;
}

static bool add_config(Options *options, const OptionGroup *groups, const OptionGroup *other_groups, json_object *root,
                       const char *path, Error *error) {
    json_object_object_foreach(root, key, value) {
        char *name = owned_add(&options->owned, string_copy(key));
        for (char *underscore = name; (underscore = strchr(underscore, '_'));)
            *underscore = '-';
        const Option *option = options_find(groups, name);
        if (!option && !options_find(other_groups, name))
            return unknown_option(groups, "", name, error);
        if (option && !add_config_value(options, option, value, path, error))
            return false;
    }
    return true;
}

static bool read_config(Options *options, const OptionGroup *groups, const OptionGroup *other_groups, const char *path,
                        Error *error) {
    Buffer text = {0};
    if (!text_file_read(path, CONFIG_SIZE_LIMIT, &text, error))
        return false;
    json_object *root = parse_config(&text, error);
    bool ok = root && add_config(options, groups, other_groups, root, path, error);
    json_object_put(root);
    buffer_free(&text);
    return ok || error_wrap(error, "%s", path);
}

Options *options_parse(const OptionGroup *groups, const OptionGroup *other_groups, int argument_count, char **arguments,
                       Error *error) {
    Options *options = memory_zeroed(1, sizeof *options);
    if (read_arguments(options, groups, argument_count, arguments, error)) {
        read_variable(options, &config_option);
        FOR_EACH_OPTION (group, option, groups)
            if (!last_value(options, option->name))
                read_variable(options, option);
        const Value *config = last_value(options, config_option.name);
        if (!config || read_config(options, groups, other_groups, config->text, error))
            return options;
    }
    options_destroy(options);
    return NULL;
}

static void split_into(Options *options, const char *text, StringList *list) {
    char *rest = owned_add(&options->owned, string_copy(text));
    for (const char *item; (item = strsep(&rest, ","));)
        if (*item)
            array_push(list, item + strspn(item, " "));
}

static void apply_list(Options *options, const Option *option, StringList *field) {
    StringList list = {0};
    for (size_t i = 0; i < options->values.count; i++)
        if (strcmp(options->values.items[i].name, option->name) == 0)
            split_into(options, options->values.items[i].text, &list);
    if (option->preset && !last_value(options, option->name))
        split_into(options, option->preset, &list);
    owned_add(&options->owned, list.items);
    *field = list;
}

static bool apply_option(Options *options, const Option *option, void *field, Error *error) {
    const Value preset = {.text = option->preset, .origin = option->name};
    const Value *given = last_value(options, option->name), *value = given ? given : &preset;
    bool present = value->text != NULL;
    if (present && option->type == OPTION_LIST) {
        apply_list(options, option, field);
        present = ((StringList *)field)->count > 0;
    } else if (present && !option_value_store(option, value->text, field, error)) {
        return error_wrap(error, "%s \"%s\"", value->origin, value->text);
    }
    if (!present && option->required)
        return error_set(error, ERROR_INVALID, "--%s %s is required: %s", option->name, option->value_name,
                         option->help);
    return true;
}

bool options_apply(Options *options, const OptionGroup *groups, void *settings, Error *error) {
    FOR_EACH_OPTION (group, option, groups)
        if (!apply_option(options, option, (char *)settings + group->offset + option->offset, error))
            return false;
    return true;
}

const StringList *options_operands(const Options *options) {
    return &options->operands;
}

void options_forward(Options *options, const OptionGroup *groups, StringList *arguments) {
    for (size_t i = 0; i < options->values.count; i++) {
        const Value *value = &options->values.items[i];
        if (options_find(groups, value->name))
            array_push(arguments, owned_add(&options->owned, string_format("--%s=%s", value->name, value->text)));
    }
}

void options_destroy(Options *options) {
    if (!options)
        return;
    owned_free(&options->owned);
    array_free(&options->values);
    array_free(&options->operands);
    free(options);
}

static void print_option(const Option *option, FILE *stream) {
    int column = option->letter ? fprintf(stream, "  -%c, ", option->letter) : fprintf(stream, "      ");
    column += fprintf(stream, "--%s", option->name);
    if (option->value_name)
        column += fprintf(stream, " %s%s", option->value_name, option->type == OPTION_LIST ? "..." : "");
    char *text = option->preset ? string_format("%s (default: %s)", option->help, option->preset)
                                : string_format("%s%s", option->help, option->required ? " (required)" : "");
    bool first = true;
    for (char *rest = text, *word; (word = strsep(&rest, " ")); first = false) {
        if (first ? column >= HELP_COLUMN - 1 : column + (int)strlen(word) >= HELP_WIDTH) {
            fputc('\n', stream);
            column = 0;
        }
        column += fprintf(stream, "%*s%s", column < HELP_COLUMN ? HELP_COLUMN - column : 1, "", word);
    }
    fputc('\n', stream);
    free(text);
}

void options_print_help(const OptionGroup *groups, FILE *stream) {
    const char *title = "";
    FOR_EACH_OPTION (group, option, groups) {
        if (options_find(groups, option->name) != option)
            continue; // an earlier group has shown it
        if (strcmp(title, group->title) != 0)
            fprintf(stream, "\n%s:\n", title = group->title);
        print_option(option, stream);
    }
}
