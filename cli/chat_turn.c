#include "cli/chat_turn.h"

#include <string.h>
#include <unistd.h>

#include "cli/json_output.h"
#include "common/buffer.h"
#include "common/clock.h"

typedef struct {
    Buffer reasoning, content;
    json_object *summary; // the chunk with the usage
    bool cut_short;
    double sent_s, first_s;
} Reply;

json_object *chat_message(const char *role, const char *content) {
    json_object *message = json_object_new_object();
    json_add_text(message, "role", role);
    json_add_text(message, "content", content);
    return message;
}

void chat_print(const char *text, bool dim, FILE *stream) {
    Buffer shown = {0};
    while (*text) {
        size_t plain = strcspn(text, "\n\t"), spacing = strspn(text + plain, "\n\t");
        buffer_append_escaped(&shown, text, plain);
        buffer_append(&shown, text + plain, spacing);
        text += plain + spacing;
    }
    if (shown.size)
        fprintf(stream, dim && isatty(fileno(stream)) ? "\033[2m%s\033[0m" : "%s", shown.data);
    fflush(stream);
    buffer_free(&shown);
}

static void on_chunk(void *context, json_object *chunk) {
    Reply *reply = context;
    const char *reasoning = json_text_at(chunk, "/choices/0/delta/reasoning_content");
    const char *content = json_text_at(chunk, "/choices/0/delta/content");
    if ((*reasoning || *content) && reply->first_s == 0)
        reply->first_s = clock_seconds();
    chat_print(reasoning, true, stderr);
    buffer_append_string(&reply->reasoning, reasoning);
    if (*content && !reply->content.size && reply->reasoning.size)
        fputs("\n\n", stderr);
    chat_print(content, false, stdout);
    buffer_append_string(&reply->content, content);
    reply->cut_short |= strcmp(json_text_at(chunk, "/choices/0/finish_reason"), "length") == 0;
    if (json_at(chunk, "/usage")) {
        json_object_put(reply->summary);
        reply->summary = json_object_get(chunk);
    }
}

static void print_figures(const Reply *reply) {
    json_object *summary = reply->summary;
    int generated = json_object_get_int(json_at(summary, "/usage/completion_tokens"));
    int cached = json_object_get_int(json_at(summary, "/usage/prompt_tokens_details/cached_tokens"));
    double decode_ms = json_object_get_double(json_at(summary, "/baton/timings/decode_ms"));
    Buffer line = {0};
    buffer_printf(&line, "[%d tokens%s", generated, reply->cut_short ? ", cut at the limit" : "");
    if (generated > 1 && decode_ms > 0)
        buffer_printf(&line, ", %.0f tok/s", 1000 * (generated - 1) / decode_ms);
    if (reply->first_s > 0)
        buffer_printf(&line, ", first after %.0f ms", 1000 * (reply->first_s - reply->sent_s));
    buffer_printf(&line, "; prompt %d, cached %d", json_object_get_int(json_at(summary, "/usage/prompt_tokens")),
                  cached);
    if (cached && *json_text_at(summary, "/baton/tier"))
        buffer_printf(&line, " in %s", json_text_at(summary, "/baton/tier"));
    if (*json_text_at(summary, "/baton/miss"))
        buffer_printf(&line, ": %s", json_text_at(summary, "/baton/miss"));
    buffer_append_string(&line, "]\n");
    chat_print(line.data, true, stderr);
    buffer_free(&line);
}

bool chat_turn(HttpRequest request, json_object *body, Error *error) {
    Reply reply = {.sent_s = clock_seconds()};
    request.body = json_object_to_json_string_ext(body, JSON_C_TO_STRING_PLAIN);
    bool ok = http_events(&request, on_chunk, &reply, error) || request.cancelled();
    if (ok || reply.first_s > 0)
        chat_print("\n", false, stdout);
    if (ok) {
        json_object *message = chat_message("assistant", buffer_string(&reply.content));
        if (reply.reasoning.size)
            json_add_text(message, "reasoning_content", reply.reasoning.data);
        json_object_array_add(json_at(body, "/messages"), message);
        if (reply.summary)
            print_figures(&reply);
        else
            chat_print("[stopped]\n", true, stderr);
    }
    json_object_put(reply.summary);
    buffer_free(&reply.reasoning);
    buffer_free(&reply.content);
    return ok;
}
