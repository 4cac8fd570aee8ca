#include "common/memory.h"
#include "engine/text/json.h"
#include "engine/text/reply.h"
#include "engine/text/unicode.h"
#include "tests/unit/check.h"
#include "tests/unit/text_rig.h"

#include <json-c/json_tokener.h>

#define CALL(name, parameters) "<tool_call>\n<function=" name ">\n" parameters "</function>\n</tool_call>"
#define PARAMETER(key, value) "<parameter=" key ">\n" value "\n</parameter>\n"

static json_object *tools(void) {
    static json_object *parsed;
    if (!parsed)
        parsed = json_tokener_parse(
            "[{'function': {'name': 'f', 'parameters': {'$defs': {'a/b': {'type': 'object'}, 'loop': {'anyOf': ["
            "{'$ref': '#/$defs/loop'}, {'$ref': '#/$defs/loop'}], 'type': 'integer'}}, 'properties': {"
            "'s': {'type': 'string'}, 'i': {'type': 'integer'}, 'b': {'type': 'boolean'}, 'any': {},"
            "'optional': {'anyOf': [{'type': 'string'}, {'type': 'null'}]}, 'list': {'type': ['array', 'null']},"
            "'either': {'oneOf': [{'type': 'number'}, {'type': 'string'}]}, 'ref': {'$ref': '#/$defs/a~1b'},"
            "'enum': {'enum': [1, 2]}, 'digits': {'enum': ['1']}, 'loop': {'$ref': '#/$defs/loop'}}}}}]");
    return parsed;
}

// The events joined, each run of one kind after a letter for it: "R:thought|C:text|F:name|A:{}".
typedef struct {
    Buffer text;
    int last_kind, calls;
    size_t arguments_at;
    bool is_cut;
} Transcript;

static void check_arguments(const Transcript *transcript) {
    if (transcript->last_kind == REPLY_ARGUMENTS && !transcript->is_cut)
        CHECK_EQUAL(json_classify(text_from(text_of_buffer(&transcript->text), transcript->arguments_at)), JSON_OBJECT);
}

static void record(void *context, const ReplyEvent *event) {
    Transcript *transcript = context;
    Buffer scratch = {0};
    CHECK(event->text.length && unicode_normalize(&(Text){event->text.bytes, event->text.length}, &scratch));
    buffer_free(&scratch);
    transcript->calls += event->kind == REPLY_CALL;
    CHECK(event->kind < REPLY_CALL || event->call == transcript->calls - 1);
    if ((int)event->kind != transcript->last_kind) {
        check_arguments(transcript);
        buffer_printf(&transcript->text, "%s%c:", transcript->text.size ? "|" : "", "RCFA"[event->kind]);
        transcript->arguments_at = transcript->text.size;
    }
    transcript->last_kind = (int)event->kind;
    text_append(&transcript->text, event->text);
}

static char *parse(ReplyOptions options, const char *reply, bool by_bytes, bool complete) {
    Transcript transcript = {.last_kind = -1, .is_cut = !complete};
    options.sink = record;
    options.context = &transcript;
    ReplyParser *parser = reply_open(tiny_tokenizer(), &options);
    Text text = text_of_string(reply);
    TokenList tokens = by_bytes ? tiny_tokens_by_bytes(text) : tiny_tokens(text, MATCH_ALL);
    for (int i = 0; i < tokens.count; i++)
        reply_push(parser, tokens.ids[i]);
    ReplySummary summary = reply_finish(parser, complete);
    check_arguments(&transcript);
    CHECK_EQUAL(summary.call_count, transcript.calls);
    if (summary.stop >= 0)
        buffer_printf(&transcript.text, "|stop %d", summary.stop);
    token_list_free(&tokens);
    reply_close(parser);
    return buffer_take(&transcript.text);
}

// How the reply is cut into tokens must not matter.
static void check_ending(ReplyOptions options, const char *reply, bool complete, const char *expected) {
    for (int by_bytes = 0; by_bytes < 2; by_bytes++) {
        char *actual = parse(options, reply, by_bytes, complete);
        CHECK_STRING(actual, expected);
        free(actual);
    }
}

static void check_reply(const char *reply, const char *expected) {
    check_ending((ReplyOptions){.tools = tools()}, reply, true, expected);
}

static void check_thought(const char *reply, const char *expected) {
    check_ending((ReplyOptions){.tools = tools(), .in_reasoning = true}, reply, true, expected);
}

static void check_value(const char *key, const char *value, const char *json) {
    char *reply = string_format(CALL("f", PARAMETER("%s", "%s")), key, value);
    char *expected = string_format("F:f|A:{\"%s\": %s}", key, json);
    check_reply(reply, expected);
    free(reply);
    free(expected);
}

TEST(reasoning_and_content) {
    check_thought("\nA\n\nB\n</think>\n\n  C\n<|im_end|>", "R:A\n\nB|C:  C\n");
    check_thought("\n</think>\n\nx</think><think>", "C:x</think><think>");
    check_thought("never closed", "R:never closed");
    check_reply("ends with <tool", "C:ends with <tool");
    check_ending((ReplyOptions){.raw = true, .tools = tools()}, "\n</think><|im_start|>" CALL("f", ""), true,
                 "C:\n</think>" CALL("f", ""));
}

TEST(calls) {
    check_reply("Sure.\n\n" CALL("f", PARAMETER("s", "a") PARAMETER("i", "1")) "\n" CALL("other", "") "\n",
                "C:Sure.|F:f|A:{\"s\": \"a\", \"i\": 1}|F:other|A:{}");
    check_reply(CALL("f", "") "\nDone", "F:f|A:{}|C:\nDone");
    check_ending((ReplyOptions){0}, CALL("f", ""), true, "C:" CALL("f", ""));
}

TEST(sloppy_calls) {
    check_reply("<tool_call><function=f><parameter=i>2</parameter><parameter=s></parameter></function></tool_call>",
                "F:f|A:{\"i\": 2, \"s\": \"\"}");
    check_reply(CALL("f", "<parameter=s>\na</parameter>\n"), "F:f|A:{\"s\": \"a\"}");
    check_reply(CALL("f", "<parameter=s>\na\n"), "F:f|A:{\"s\": \"a\"}");
    check_reply("<tool_call>\n<function=f>\n" PARAMETER("i", "3") "</tool_call>", "F:f|A:{\"i\": 3}");
    check_reply("<tool_call>\n<function=f>\n" PARAMETER("i", "3"), "F:f|A:{\"i\": 3}");
    check_reply("Use <tool_call> tags <tool_call>", "C:Use <tool_call> tags <tool_call>");
    check_reply("<tool_call>\n" CALL("f", ""), "C:<tool_call>|F:f|A:{}");
}

TEST(a_cut_call_is_not_made_to_look_whole) {
    check_ending((ReplyOptions){.tools = tools()}, "<tool_call>\n<function=f>\n<parameter=s>\nrm -r /tmp", false,
                 "F:f|A:{\"s\": \"rm -r /tmp");
}

TEST(a_call_that_ends_the_reasoning_is_a_call) {
    check_thought("Go.\n" CALL("f", PARAMETER("i", "1")) "\n" CALL("f", ""), "R:Go.|F:f|A:{\"i\": 1}|F:f|A:{}");
    check_thought("Use <tool_call>:\n" CALL("f", ""), "R:Use <tool_call>:|F:f|A:{}");
    check_thought(CALL("undeclared", ""), "R:" CALL("undeclared", ""));
    check_thought(CALL("f", "") " or not", "R:" CALL("f", "") " or not");
    check_thought(CALL("f", "") "\n</think>\n\nNo.", "R:" CALL("f", "") "|C:No.");
    check_thought("<tool_call>\n<function=f>", "R:<tool_call>\n<function=f>");
    check_ending((ReplyOptions){.tools = tools(), .in_reasoning = true}, CALL("f", ""), false, "R:" CALL("f", ""));
}

TEST(values_get_the_types_of_their_schemas) {
    static const char *const cases[][3] = {
        {"s", "02134", "\"02134\""},
        {"s", "true", "\"true\""},
        {"s", "1e5", "\"1e5\""},
        {"s", "  a\n\tb\n\n", "\"  a\\n\\tb\\n\\n\""},
        {"s", "\"\\\x01", "\"\\\"\\\\\\u0001\""},
        {"s", "a\n</parameter>\nb</tool_call></think>", "\"a\\n</parameter>\\nb</tool_call></think>\""},
        {"s", "a</parameter></function>", "\"a</parameter></function>\""},
        {"i", "abc", "\"abc\""},
        {"i", "007", "\"007\""},
        {"i", " 123456789012345678901234567890 ", "123456789012345678901234567890"},
        {"b", "True", "true"},
        {"optional", "null", "null"},
        {"optional", "12", "\"12\""},
        {"optional", "null and a good deal more", "\"null and a good deal more\""},
        {"either", "1.50", "1.50"},
        {"either", "\"1\"", "\"\\\"1\\\"\""},
        {"list", "[1, {\"a\": null}]", "[1, {\"a\": null}]"},
        {"list", "None", "null"},
        {"list", "[NaN]", "\"[NaN]\""},
        {"list", "[1,]", "\"[1,]\""},
        {"ref", "{}", "{}"},
        {"enum", "2", "2"},
        {"digits", "1", "\"1\""},
        {"loop", "5", "5"},
        {"any", "[]", "[]"},
        {"undeclared", "5", "\"5\""},
    };
    for (size_t i = 0; i < COUNT_OF(cases); i++)
        check_value(cases[i][0], cases[i][1], cases[i][2]);
}

TEST(a_string_is_sent_as_it_comes) {
    Transcript transcript = {.last_kind = -1};
    ReplyParser *parser =
        reply_open(tiny_tokenizer(), &(ReplyOptions){.tools = tools(), .sink = record, .context = &transcript});
    TokenList tokens = tiny_tokens(TEXT("<tool_call>\n<function=f>\n<parameter=s>\nso far\n"), MATCH_ALL);
    for (int i = 0; i < tokens.count; i++)
        CHECK(reply_push(parser, tokens.ids[i]));
    CHECK_STRING(transcript.text.data, "F:f|A:{\"s\": \"so far");
    token_list_free(&tokens);
    buffer_free(&transcript.text);
    reply_close(parser);
}

TEST(stop_strings) {
    const Text stops[] = {TEXT(""), TEXT("aab"), TEXT("\u4f60\u597d"), TEXT("\n"), TEXT("xaab")};
    ReplyOptions options = {.stops = stops, .stop_count = COUNT_OF(stops), .in_reasoning = true, .tools = tools()};
    check_ending(options, "aab\n</think>\n\n aaabc", true, "R:aab|C: a|stop 1");
    check_ending(options, "</think>yxaab", true, "C:y|stop 4");
    check_ending(options, "</think>\u4f60\u4f60\u597d", true, "C:\u4f60|stop 2");
    check_ending(options, "</think>aa" CALL("f", PARAMETER("s", "aab")), true, "C:aa|F:f|A:{\"s\": \"aab\"}");
    check_ending(options, "</think>aa", false, "C:aa");
}

TEST(bytes_that_are_not_utf8_are_replaced) {
    char *actual = parse((ReplyOptions){.in_reasoning = true}, "a\xff\xe4\xbd</think>\xed\xa0z\xf0\x9f", true, true);
    CHECK_STRING(actual, "R:a\ufffd\ufffd|C:\ufffd\ufffdz\ufffd");
    free(actual);
}

static const char *const pieces[] = {"a",
                                     " ",
                                     "\n",
                                     "\u4f60",
                                     "\U0001f642",
                                     "\"",
                                     "\\",
                                     "1",
                                     "<",
                                     "null",
                                     "<tool_call>",
                                     "</tool_call>",
                                     "</think>",
                                     "</function>",
                                     "<parameter=s>",
                                     "<parameter=any>",
                                     "\n",
                                     "stop!",
                                     "[",
                                     "]",
                                     "<function=f>",
                                     "</parameter>",
                                     CALL("f", ""),
                                     "<tool_call>\n<function=f>\n"};

TEST(any_reply_is_parsed_alike_however_it_is_cut) {
    for (uint64_t seed = 0, round = 0; round < 4000; round++) {
        Buffer reply = {0};
        append_random_pieces(&reply, pieces, COUNT_OF(pieces), 25, &seed);
        ReplyOptions options = {.tools = tools(), .in_reasoning = round % 2, .stops = &TEXT("p!a"), .stop_count = 1};
        char *expected = parse(options, buffer_string(&reply), false, true);
        check_ending(options, buffer_string(&reply), true, expected);
        free(expected);
        free(parse(options, buffer_string(&reply), false, false));
        buffer_free(&reply);
    }
}

TEST(any_string_without_the_closing_tag_survives) {
    for (uint64_t seed = 0, round = 0; round < 2000; round++) {
        Buffer value = {0}, json = {0};
        append_random_pieces(&value, pieces, COUNT_OF(pieces), 10, &seed);
        json_object *string = json_object_new_string(buffer_string(&value));
        json_spell(&json, string);
        if (!strstr(buffer_string(&value), "</parameter>"))
            check_value("s", buffer_string(&value), json.data);
        json_object_put(string);
        buffer_free(&value);
        buffer_free(&json);
    }
}
