// Lets Python check engine/text against other implementations: text_driver MODEL [TEMPLATE_FILE]
// Each line of input is a JSON request, and gets a line of JSON that has the result or an "error":
//   {"encode": TEXT}                        -> ids
//   {"messages": [...], "tools": [...], and the template's switches}
//                                           -> ids, text, marks, in_reasoning, cpu_seconds
//   {"constraint": {...}, "wishes": [ID...], "seed": N, "in_reasoning": B}
//                                           -> ids, events, is_whole, mask_seconds: a reply that takes each wish
//                                              that its mask allows, and else a random token of the mask
//   {}                                      -> template
#include "common/array.h"
#include "common/text_file.h"
#include "engine/model/model.h"
#include "engine/sampling.h"
#include "engine/text/chat.h"
#include "engine/text/grammar/matcher.h"
#include "engine/text/json.h"
#include "engine/text/reply.h"

#include <json-c/json_tokener.h>
#include <stdio.h>
#include <time.h>

typedef struct {
    Text template;
    Tokenizer *tokenizer;
    ChatFormat *format;
    Lexicon *lexicon;
} Driver;

static json_object *new_text(Text text) {
    return json_object_new_string_len(text.bytes, (int)text.length);
}

static json_object *new_seconds(clock_t start) {
    return json_object_new_double((double)(clock() - start) / CLOCKS_PER_SEC);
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
    bool ok = tokenizer_encode(driver->tokenizer, text, MATCH_ALL, &tokens, error);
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
    clock_t start = clock();
    bool ok = chat_render(driver->format, &conversation, &prompt, error);
    json_object_object_add(reply, "cpu_seconds", new_seconds(start));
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

static bool allows(const uint32_t *mask, int32_t token) {
    return token >= 0 && mask[token / 32] >> token % 32 & 1;
}

// Returns -1 if the mask is empty.
static int32_t random_token(const uint32_t *mask, int size, uint64_t random) {
    TokenList allowed = {0};
    for (int32_t token = 0; token < size; token++)
        if (allows(mask, token))
            token_list_add(&allowed, token);
    int32_t token = allowed.count ? allowed.ids[random % (uint64_t)allowed.count] : -1;
    token_list_free(&allowed);
    return token;
}

static void add_event(void *events, const ReplyEvent *event) {
    json_object *pair = json_object_new_array();
    json_object_array_add(pair, json_object_new_int((int)event->kind));
    json_object_array_add(pair, new_text(event->text));
    json_object_array_add(events, pair);
}

static bool follow_wishes(const Driver *driver, json_object *request, Matcher *matcher, TokenList *tokens,
                          json_object *seconds, Error *error) {
    json_object *wishes = json_member(request, "wishes");
    uint64_t random = json_object_get_uint64(json_member(request, "seed"));
    for (size_t i = 0; i < json_item_count(wishes); i++) {
        clock_t start = clock();
        const uint32_t *mask = matcher_mask(matcher, error);
        json_object_array_add(seconds, new_seconds(start));
        if (!mask)
            return false;
        int32_t token = json_object_get_int(json_object_array_get_idx(wishes, i));
        if (!allows(mask, token))
            token = random_token(mask, tokenizer_size(driver->tokenizer), random = mix_bits(random + 1));
        if (token < 0 || !matcher_accept(matcher, token))
            return error_set(error, ERROR_SYSTEM, "the mask is empty, or has a token that is then refused");
        token_list_add(tokens, token);
        if (tokenizer_is_stop(driver->tokenizer, token))
            break;
    }
    return true;
}

static bool generate(const Driver *driver, json_object *request, json_object *reply, Error *error) {
    json_object *constraint = json_member(request, "constraint");
    Grammar *grammar = grammar_compile(constraint, error);
    if (!grammar)
        return false;
    bool in_reasoning = json_object_get_boolean(json_member(request, "in_reasoning"));
    Matcher *matcher = matcher_open(driver->lexicon, grammar, in_reasoning);
    json_object *events = json_object_new_array(), *seconds = json_object_new_array();
    TokenList tokens = {0};
    bool ok = follow_wishes(driver, request, matcher, &tokens, seconds, error);
    bool is_whole = tokens.count && tokenizer_is_stop(driver->tokenizer, tokens.ids[tokens.count - 1]);
    ReplyOptions options = {
        .in_reasoning = in_reasoning, .tools = json_member(constraint, "tools"), .sink = add_event, .context = events};
    ReplyParser *parser = reply_open(driver->tokenizer, &options);
    for (int i = 0; i < tokens.count; i++)
        reply_push(parser, tokens.ids[i]);
    reply_finish(parser, is_whole);
    json_object_object_add(reply, "ids", new_integers(tokens.ids, tokens.count));
    json_object_object_add(reply, "events", events);
    json_object_object_add(reply, "is_whole", json_object_new_boolean(is_whole));
    json_object_object_add(reply, "mask_seconds", seconds);
    reply_close(parser);
    token_list_free(&tokens);
    matcher_close(matcher);
    grammar_free(grammar);
    return ok;
}

static bool answer(const Driver *driver, json_object *request, json_object *reply, Error *error) {
    if (json_member(request, "encode"))
        return encode(driver, json_string(json_member(request, "encode")), reply, error);
    if (json_member(request, "messages"))
        return render(driver, request, reply, error);
    if (json_member(request, "constraint"))
        return generate(driver, request, reply, error);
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
    driver.lexicon = driver.format ? lexicon_open(driver.tokenizer) : NULL;
    if (driver.format)
        serve(&driver);
    else
        (void)fprintf(stderr, "%s\n", error.message);
    lexicon_close(driver.lexicon);
    chat_format_close(driver.format);
    tokenizer_close(driver.tokenizer);
    buffer_free(&file);
    if (model)
        model_close(model);
    return status;
}
