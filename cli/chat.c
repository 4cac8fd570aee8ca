#include <editline/readline.h>
#include <errno.h>
#include <libgen.h>
#include <locale.h>
#include <signal.h>
#include <unistd.h>

#include "cli/chat_turn.h"
#include "cli/command.h"
#include "cli/engine_options.h"
#include "cli/json_output.h"
#include "cli/serve.h"
#include "common/files.h"
#include "common/log.h"
#include "common/text_file.h"

#define FENCE "\"\"\""
#define BYTE_ORDER_MARK "\xef\xbb\xbf"
#define FIELD(name) OPTION_FIELD(ChatSettings, name)

enum { HISTORY_VERSION = 1, HISTORY_SIZE_LIMIT = 64 << 20 };

typedef struct {
    const char *url, *api_key, *history, *system;
    bool no_thinking;
    int max_tokens;
    double temperature;
    ServeSettings serve;
} ChatSettings;

static const Option chat_options[] = {
    {"url", OPTION_STRING, FIELD(url), "URL",
     "a running router, among whose models -m chooses (default: run -m here, else http://127.0.0.1:8080)"},
    {"api-key", OPTION_STRING, FIELD(api_key), "KEY", "for a router that has --api-keys"},
    {"history", OPTION_STRING, FIELD(history), "FILE", "keep the conversation here, and take it up if it exists"},
    {"system", OPTION_STRING, FIELD(system), "TEXT", "the system prompt of a new conversation"},
    {"no-thinking", OPTION_FLAG, FIELD(no_thinking), NULL, "answer without reasoning first"},
    {"max-tokens", OPTION_INTEGER, FIELD(max_tokens), "N", "the longest reply", .min = 1},
    {"temperature", OPTION_REAL, FIELD(temperature), "T", "0 is greedy, and -1 the model's own", .preset = "-1",
     .min = -1},
    {0},
};

static volatile sig_atomic_t interrupted, terminated;

static void on_signal(int number) {
    interrupted = true;
    if (number == SIGTERM)
        terminated = true;
}

static bool was_interrupted(void) {
    return interrupted;
}

// Without SA_RESTART, so that they also end a wait for input.
static void catch_signals(void) {
    struct sigaction action = {.sa_handler = on_signal};
    sigaddset(&action.sa_mask, SIGINT);
    sigaddset(&action.sa_mask, SIGTERM);
    sigaction(SIGINT, &action, NULL);
    sigaction(SIGTERM, &action, NULL);
    sigprocmask(SIG_UNBLOCK, &action.sa_mask, NULL);
}

// Before the first reply, which would be lost.
static bool check_can_save(const char *path, Error *error) {
    char *copy = string_copy(path);
    bool can_save = access(dirname(copy), W_OK) == 0 ||
                    error_set(error, ERROR_SYSTEM, "cannot write %s: %s", path, strerror(errno));
    free(copy);
    return can_save;
}

static json_object *load_messages(const ChatSettings *settings, Error *error) {
    const char *path = settings->history;
    Buffer text = {0};
    if (path && !(check_can_save(path, error) &&
                  (access(path, F_OK) != 0 || text_file_read(path, HISTORY_SIZE_LIMIT, &text, error))))
        return NULL;
    if (!text.size) {
        json_object *messages = json_object_new_array();
        if (settings->system)
            json_object_array_add(messages, chat_message("system", settings->system));
        return messages;
    }
    json_object *saved = json_tokener_parse(buffer_string(&text)), *messages = NULL;
    if (json_object_get_int(json_at(saved, "/version")) == HISTORY_VERSION &&
        json_object_is_type(json_at(saved, "/messages"), json_type_array))
        messages = json_object_get(json_at(saved, "/messages"));
    else
        error_set(error, ERROR_INVALID, "%s is not a conversation that this baton saved", path);
    json_object_put(saved);
    buffer_free(&text);
    return messages;
}

static bool save_messages(const char *path, json_object *messages, Error *error) {
    json_object *saved = json_object_new_object();
    json_object_object_add(saved, "version", json_object_new_int(HISTORY_VERSION));
    json_object_object_add(saved, "messages", json_object_get(messages));
    const char *text = json_pretty(saved);
    bool ok = files_replace(path, text, strlen(text), 0600, error);
    json_object_put(saved);
    return ok;
}

static json_object *make_body(const ChatSettings *settings, const char *model, json_object *messages) {
    json_object *body = json_tokener_parse("{\"stream\": true, \"stream_options\": {\"include_usage\": true}}");
    json_object_object_add(body, "messages", messages);
    if (model)
        json_add_text(body, "model", model);
    if (settings->no_thinking)
        json_object_object_add(body, "chat_template_kwargs", json_tokener_parse("{\"enable_thinking\": false}"));
    if (settings->max_tokens)
        json_object_object_add(body, "max_tokens", json_object_new_int(settings->max_tokens));
    if (settings->temperature >= 0)
        json_add_real(body, "temperature", settings->temperature);
    return body;
}

// NULL at the end of the input, or after a signal. The caller frees it.
static char *read_line(const char *prompt) {
    if (isatty(STDIN_FILENO))
        return readline(prompt);
    char *line = NULL;
    if (getline(&line, &(size_t){0}, stdin) < 0) {
        free(line);
        return NULL;
    }
    line[strcspn(line, "\r\n")] = '\0';
    const char *start = line + (strstr(line, BYTE_ORDER_MARK) == line ? strlen(BYTE_ORDER_MARK) : 0);
    return memmove(line, start, strlen(start) + 1);
}

// One line, or the lines between two fences.
static char *read_message(void) {
    char *line = read_line("> ");
    if (!line || strcmp(line, FENCE) != 0)
        return line;
    Buffer message = {0};
    for (free(line); (line = read_line(". ")) && strcmp(line, FENCE) != 0; free(line))
        buffer_printf(&message, "%s%s", message.size ? "\n" : "", line);
    free(line);
    return buffer_take(&message);
}

// At a terminal a failed turn is only reported, so that the conversation can go on.
static bool exchange(const ChatSettings *settings, HttpRequest request, json_object *body, const char *text,
                     Error *error) {
    json_object *messages = json_at(body, "/messages");
    json_object_array_add(messages, chat_message("user", text));
    if (isatty(STDIN_FILENO))
        add_history(text);
    if (chat_turn(request, body, error))
        return !settings->history || save_messages(settings->history, messages, error);
    if (error->status == ERROR_UNAVAILABLE && !settings->url && !json_at(body, "/model"))
        error_set(error, error->status, "%s; start `baton serve`, or give -m or --url", error->message);
    json_object_array_del_idx(messages, json_object_array_length(messages) - 1, 1);
    if (isatty(STDIN_FILENO))
        log_error("%s", error->message);
    return isatty(STDIN_FILENO);
}

static bool converse(const ChatSettings *settings, const char *url, json_object *body, Error *error) {
    char *endpoint = http_endpoint(url, "/v1/chat/completions");
    HttpRequest request = {.url = endpoint, .bearer = settings->api_key, .cancelled = was_interrupted};
    setlocale(LC_CTYPE, "C.UTF-8"); // for line editing
    catch_signals();
    if (isatty(STDIN_FILENO))
        chat_print("Ctrl-C stops a reply and Ctrl-D leaves. Put several lines between two " FENCE " lines.\n", true,
                   stderr);
    bool ok = true;
    for (bool more = true; ok && more && !terminated;) {
        interrupted = false;
        char *text = read_message();
        if (text && *text && !interrupted)
            ok = exchange(settings, request, body, text, error);
        if (!text && isatty(STDIN_FILENO))
            putchar('\n');
        more = isatty(STDIN_FILENO) ? text || interrupted : text && !interrupted;
        free(text);
    }
    free(endpoint);
    return ok;
}

static bool converse_locally(const ChatSettings *settings, const StringList *passed, json_object *body, Error *error) {
    if (strcmp(log_level_name(), "info") == 0)
        log_set_level(LOG_LEVEL_WARN); // the daemons' lines would break into the conversation
    StringList arguments = {0};
    array_append(&arguments, passed->items, passed->count);
    array_push(&arguments, "--port=0");
    char *url = NULL;
    Supervisor *supervisor = serve_start(&settings->serve, &arguments, &url, error);
    bool ok = supervisor && (supervisor_stopping(supervisor) || converse(settings, url, body, error));
    if (supervisor)
        supervisor_destroy(supervisor);
    array_free(&arguments);
    free(url);
    return ok;
}

static bool run(void *argument, const StringList *passed, Error *error) {
    const ChatSettings *settings = argument;
    const char *model = serve_passed_value(passed, "model");
    json_object *messages = load_messages(settings, error);
    if (!messages)
        return false;
    if (json_object_array_length(messages) > 1)
        fprintf(stderr, "Taking up a conversation of %zu messages.\n", json_object_array_length(messages));
    json_object *body = make_body(settings, model, messages);
    bool ok = model && !settings->url
                  ? converse_locally(settings, passed, body, error)
                  : converse(settings, settings->url ? settings->url : "http://127.0.0.1:8080", body, error);
    json_object_put(body);
    return ok;
}

static const OptionGroup *model_groups(void) {
    static const OptionGroup groups[] = {{"Running the model here", engine_options}, {0}};
    return groups;
}

const Command chat_command = {
    .name = "chat",
    .summary = "Talk to a model in the terminal",
    .examples = "  baton chat -m model.gguf --history trip.json    run it again to go on where you stopped\n"
                "  baton chat --url https://llm.example.com --api-key KEY\n"
                "  echo 'Tell a story.' | baton chat --no-thinking\n",
    .groups = (const OptionGroup[]){{"Chat", chat_options, 0},
                                    {"Running the model here", serve_options, offsetof(ChatSettings, serve)},
                                    {0}},
    .settings_size = sizeof(ChatSettings),
    .passed_groups = model_groups,
    .run = run,
};
