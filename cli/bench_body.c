#include "cli/bench_body.h"

#include <json-c/json.h>

void prompt_extend(BenchPrompt *prompt, uint64_t text, int count, int token_limit) {
    for (int i = 0; i < count; i++)
        array_push(prompt, bench_token(text, (int)prompt->count, token_limit));
}

// Servers take the model's recommended sampling when a request names none. Its file lacks the presence penalty.
char *body_fields(const BenchSettings *settings, Error *error) {
    json_object *extra = json_tokener_parse(settings->extra_body ? settings->extra_body : "{}");
    if (!json_object_is_type(extra, json_type_object)) {
        json_object_put(extra);
        error_set(error, ERROR_INVALID, "--extra-body takes a JSON object, such as '{\"top_k\": 20}'");
        return NULL;
    }
    json_object *body = json_tokener_parse(settings->sampling == SAMPLING_GREEDY ? "{\"temperature\":0}"
                                                                                 : "{\"presence_penalty\":1.5}");
    json_object_object_add(body, "ignore_eos", json_object_new_boolean(true));
    json_object_object_add(body, "stream_options", json_tokener_parse("{\"include_usage\":true}"));
    if (settings->engine.model)
        json_object_object_add(body, "model", json_object_new_string(settings->engine.model));
    json_object_object_foreach(extra, name, value) {
        if (value)
            json_object_object_add(body, name, json_object_get(value));
        else
            json_object_object_del(body, name);
    }
    json_object_object_add(body, "stream", json_object_new_boolean(true));
    const char *text = json_object_to_json_string_ext(body, JSON_C_TO_STRING_PLAIN);
    char *fields = string_format("%.*s", (int)strlen(text) - 2, text + 1);
    json_object_put(body);
    json_object_put(extra);
    return fields;
}

// With printf, a long prompt would hold up the clocks of the running streams for milliseconds.
static void write_ids(Buffer *body, const BenchPrompt *prompt) {
    buffer_append_string(body, "\"prompt\":[");
    for (size_t i = 0; i < prompt->count; i++) {
        int32_t id = prompt->items[i];
        if (id == NEXT_MESSAGE)
            continue;
        char text[16], *end = text + sizeof text, *start = end;
        do
            *--start = (char)('0' + id % 10);
        while (id /= 10);
        if (i > 0)
            *--start = ',';
        buffer_append(body, start, (size_t)(end - start));
    }
    buffer_append_string(body, "]");
}

static void write_messages(Buffer *body, const BenchPrompt *prompt) {
    static const char *const words[] = {" the",  " of",   " and",  " to",   " in",  " is",   " that", " for",
                                        " it",   " with", " as",   " was",  " on",  " be",   " at",   " by",
                                        " this", " from", " or",   " have", " an",  " they", " one",  " you",
                                        " all",  " we",   " when", " can",  " new", " time", " way",  " day"};
    buffer_append_string(body, "\"messages\":[{\"role\":\"user\",\"content\":\"");
    bool is_user = true;
    for (size_t i = 0; i < prompt->count; i++) {
        if (prompt->items[i] == NEXT_MESSAGE) {
            is_user = !is_user;
            buffer_printf(body, "\"},{\"role\":\"%s\",\"content\":\"", is_user ? "user" : "assistant");
        } else {
            buffer_append_string(body, words[(size_t)prompt->items[i] % COUNT_OF(words)]);
        }
    }
    buffer_append_string(body, "\"}]");
}

void body_write(Buffer *body, const char *fields, bool is_chat, const BenchPrompt *prompt, int max_tokens,
                bool wants_ids) {
    buffer_printf(body, "{%s,\"max_tokens\":%d,%s", fields, max_tokens, wants_ids ? "\"return_token_ids\":true," : "");
    (is_chat ? write_messages : write_ids)(body, prompt);
    buffer_append_string(body, "}");
}
