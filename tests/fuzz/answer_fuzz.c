// A model's reply. Every event must be UTF-8, and every call's arguments a JSON object.
#include "engine/text/json.h"
#include "engine/text/reply.h"
#include "engine/text/unicode.h"
#include "tests/fuzz/fuzz.h"

#include <json-c/json_tokener.h>

static void end_call(Buffer *arguments) {
    assert(!arguments->size || json_classify(text_of_buffer(arguments)) == JSON_OBJECT);
    buffer_free(arguments);
}

static void check_event(void *arguments, const ReplyEvent *event) {
    Buffer scratch = {0};
    bool is_utf8 = unicode_normalize(&(Text){event->text.bytes, event->text.length}, &scratch);
    assert(is_utf8 && event->text.length);
    buffer_free(&scratch);
    if (event->kind == REPLY_ARGUMENTS)
        text_append(arguments, event->text);
    else
        end_call(arguments);
}

static void fuzz(Text input, uint64_t seed) {
    static json_object *tools;
    if (!tools)
        tools = json_tokener_parse("[{'function': {'name': 'f', 'parameters': {'properties': {'a': {},"
                                   "'s': {'type': ['string', 'null']}, 'i': {'type': 'integer'}}}}}]");
    Buffer arguments = {0};
    const Text stops[] = {TEXT("aab"), TEXT("\u00e9\n")};
    ReplyOptions options = {false, seed % 2, tools, stops, 2, check_event, &arguments};
    ReplyParser *parser = reply_open(tiny_tokenizer(), &options);
    TokenList tokens = tiny_tokens_by_bytes(input);
    for (int i = 0; i < tokens.count; i++)
        reply_push(parser, tokens.ids[i]);
    reply_finish(parser, true);
    end_call(&arguments);
    token_list_free(&tokens);
    reply_close(parser);
}
