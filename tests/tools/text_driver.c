// Lets Python check engine/text against other implementations: text_driver MODEL [TEMPLATE_FILE]
// Each line of input is a JSON request, and gets a line of JSON that has the result or an "error":
//   {"encode": TEXT}                        -> ids, cpu_seconds
//   {"messages": [...], "tools": [...], ...} -> ids, text, marks, in_reasoning; the other keys are the template's own
//   {}                                      -> template
#include "common/array.h"
#include "common/text_file.h"
#include "engine/model/model.h"
#include "engine/text/chat.h"
#include "engine/text/json.h"

#include <json-c/json_tokener.h>
#include <stdio.h>
#include <time.h>

typedef struct {
    Text template;
    Tokenizer *tokenizer;
    ChatFormat *format;
} Driver;

static json_object *new_text(Text text) {
    return json_object_new_string_len(text.bytes, (int)text.length);
}

static json_object *new_integers(const int32_t *values, int count) {
    json_object *array = json_object_new_array();
    for (int i = 0; i < count; i++)
        json_object_array_add(array, json_object_new_int(values[i]));
    return array;
}

static json_object *new_decoded(const Driver *driver, const TokenList *tokens) {
    Buffer text = {0};
    for (int i = 0; i < tokens->count; i++)
        text_append(&text, tokenizer_bytes(driver->tokenizer, tokens->ids[i]));
    json_object *string = new_text(text_of_buffer(&text));
    buffer_free(&text);
    return string;
}

static bool encode(const Driver *driver, Text text, json_object *reply, Error *error) {
    TokenList tokens = {0};
    clock_t start = clock();
    bool ok = tokenizer_encode(driver->tokenizer, text, MATCH_ALL, &tokens, error);
    json_object_object_add(reply, "cpu_seconds", json_object_new_double((double)(clock() - start) / CLOCKS_PER_SEC));
    json_object_object_add(reply, "ids", new_integers(tokens.ids, tokens.count));
    token_list_free(&tokens);
    return ok;
}

// The index of the member's value among `names`, else 0.
static int choice(json_object *object, const char *key, const char *const names[4]) {
    json_object *value = json_member(object, key);
    for (int i = 1; value && i < 4; i++)
        if (strcmp(json_object_get_string(value), names[i]) == 0)
            return i;
    return 0;
}

static ChatMessage read_message(json_object *message) {
    json_object *calls = json_member(message, "tool_calls"), *reasoning = json_member(message, "reasoning_content");
    ChatCall *list = memory_zeroed(json_item_count(calls), sizeof *list);
    for (size_t i = 0; i < json_item_count(calls); i++) {
        json_object *function = json_member(json_object_array_get_idx(calls, i), "function");
        list[i] = (ChatCall){json_string(json_member(function, "name")), json_member(function, "arguments")};
    }
    return (ChatMessage){
        .role = choice(message, "role", (const char *[]){"system", "user", "assistant", "tool"}),
        .content = json_string(json_member(message, "content")),
        .reasoning = reasoning ? json_string(reasoning) : (Text){0},
        .calls = list,
        .call_count = (int)json_item_count(calls),
    };
}

static bool render(const Driver *driver, json_object *request, json_object *reply, Error *error) {
    static const char *const switches[] = {"", "false", "true", ""}, *const efforts[] = {"", "low", "medium", "xhigh"};
    json_object *list = json_member(request, "messages");
    ARRAY(ChatMessage) messages = {0};
    for (size_t i = 0; i < json_item_count(list); i++)
        array_push(&messages, read_message(json_object_array_get_idx(list, i)));
    Conversation conversation = {
        .messages = messages.items,
        .message_count = (int)messages.count,
        .tools = json_member(request, "tools"),
        .thinking = choice(request, "enable_thinking", switches),
        .preserve_thinking = choice(request, "preserve_thinking", switches),
        .effort = choice(request, "reasoning_effort", efforts),
        .continues = json_object_get_boolean(json_member(request, "continues")),
    };
    ChatPrompt prompt;
    bool ok = chat_render(driver->format, &conversation, &prompt, error);
    json_object *marks = json_object_new_array();
    for (int i = 0; i < prompt.mark_count; i++) {
        ChatMark mark = prompt.marks[i];
        json_object_array_add(marks, new_integers((int32_t[]){mark.position, (int32_t)mark.kinds, mark.message}, 3));
    }
    json_object_object_add(reply, "marks", marks);
    json_object_object_add(reply, "ids", new_integers(prompt.tokens.ids, prompt.tokens.count));
    json_object_object_add(reply, "text", new_decoded(driver, &prompt.tokens));
    json_object_object_add(reply, "in_reasoning", json_object_new_boolean(prompt.in_reasoning));
    chat_prompt_free(&prompt);
    for (size_t i = 0; i < messages.count; i++)
        free((void *)messages.items[i].calls);
    array_free(&messages);
    return ok;
}

static bool answer(const Driver *driver, json_object *request, json_object *reply, Error *error) {
    if (json_member(request, "encode"))
        return encode(driver, json_string(json_member(request, "encode")), reply, error);
    if (json_member(request, "messages"))
        return render(driver, request, reply, error);
    json_object_object_add(reply, "template", new_text(driver->template));
    return true;
}

static void serve(const Driver *driver) {
    char *line = NULL;
    for (size_t capacity = 0; getline(&line, &capacity, stdin) > 0;) {
        json_object *request = json_tokener_parse(line), *reply = json_object_new_object();
        Error error = {.message = "the request is not JSON"};
        if (!request || !answer(driver, request, reply, &error))
            json_object_object_add(reply, "error", json_object_new_string(error.message));
        puts(json_object_to_json_string_ext(reply, JSON_C_TO_STRING_PLAIN));
        (void)fflush(stdout);
        json_object_put(request);
        json_object_put(reply);
    }
    free(line);
}

int main(int count, char **arguments) {
    Error error = {.message = "usage: text_driver MODEL [TEMPLATE_FILE]"};
    Driver driver = {0};
    Buffer file = {0};
    Model *model = count > 1 ? model_open(arguments[1], &error) : NULL;
    if (model && (count == 2 || text_file_read(arguments[2], 1 << 20, &file, &error))) {
        driver.template = count == 2 ? model->vocabulary.chat_template : text_of_buffer(&file);
        driver.tokenizer = tokenizer_open(&model->vocabulary, &error);
    }
    driver.format = driver.tokenizer ? chat_format_open(driver.tokenizer, driver.template, &error) : NULL;
    int status = !driver.format;
    if (driver.format)
        serve(&driver);
    else
        (void)fprintf(stderr, "%s\n", error.message);
    chat_format_close(driver.format);
    tokenizer_close(driver.tokenizer);
    buffer_free(&file);
    if (model)
        model_close(model);
    return status;
}
