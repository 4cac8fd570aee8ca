#include "tests/unit/request_probe.h"

#include "engine/text/json.h"
#include "engine/text/unicode.h"
#include "router/api/protocols.h"
#include "tests/unit/check.h"
#include "tests/unit/text_rig.h"

enum { CONTEXT = 1024 };

static const ServedModel *tiny_served_model(void) {
    static ServedModel model = {.name = "tiny", .temperature = 1, .top_p = 1};
    if (!model.format) {
        model.tokenizer = tiny_tokenizer();
        model.format = chat_format_open(model.tokenizer, tiny_vocabulary()->chat_template, &(Error){0});
    }
    return &model;
}

static bool is_valid_object(Text text) {
    Buffer repaired = {0};
    utf8_stream_feed(&(Utf8Stream){0}, text, &repaired);
    bool is_valid = text_equals(text, text_of_buffer(&repaired)) && json_classify(text) == JSON_OBJECT;
    buffer_free(&repaired);
    return is_valid;
}

static bool is_valid_stream(Text stream) {
    if (!text_ends_with(stream, TEXT("\n\n")))
        return false;
    while (stream.length) {
        Text line = text_before(stream, text_find(stream, TEXT("\n")));
        stream = text_from(stream, line.length + 1);
        if (line.length && !text_starts_with(line, TEXT("event: ")) && !text_equals(line, TEXT("data: [DONE]")) &&
            !(text_starts_with(line, TEXT("data: ")) && is_valid_object(text_from(line, strlen("data: ")))))
            return false;
    }
    return true;
}

static void generate(Choice *choice, uint64_t *seed) {
    static const char *const pieces[] = {"</think>",         "<tool_call>\n<function=f>\n", "<parameter=input>\n",
                                         "\n</parameter>\n", "</function>\n</tool_call>",   "\n\n",
                                         "\"é\\\x01",        "<parameter=a>\n12",           "stop"};
    Buffer text = {0};
    TokenList tokens = {0};
    append_random_pieces(&text, pieces, COUNT_OF(pieces), 8, seed);
    tokenizer_encode(tiny_tokenizer(), text_of_buffer(&text), MATCH_ALL, &tokens, &(Error){0});
    for (int i = 0; i < tokens.count && !choice->ending; i++) {
        int32_t top[MAX_TOP_LOGPROBS] = {(int32_t)(check_random(seed) % (uint64_t)tokenizer_size(tiny_tokenizer()))};
        float logprobs[MAX_TOP_LOGPROBS] = {-1e-9F, -INFINITY};
        int32_t *token = check_random(seed) % 16 ? &tokens.ids[i] : top;
        Node__Event event = {
            .n_tokens = 1, .tokens = token, .logprobs = logprobs, .top_tokens = top, .top_logprobs = logprobs};
        answer_add(choice, &event, "node");
    }
    Node__Finish finish = {.reason =
                               check_random(seed) % 2 ? NODE__FINISH__REASON__STOP : NODE__FINISH__REASON__LENGTH};
    answer_add(choice, &(Node__Event){.finish = &finish, .report = &(Node__Report)NODE__REPORT__INIT}, "a \"node\"");
    token_list_free(&tokens);
    buffer_free(&text);
}

static bool answer_is_valid(const Protocol *protocol, const Request *request, bool streams, uint64_t seed) {
    Answer answer = {0};
    answer_name(&answer);
    answer_begin(&answer, request, streams ? protocol->stream : NULL);
    for (int i = 0; i < answer.choice_count; i++)
        generate(&answer.choices[i], &seed);
    if (streams)
        protocol->stream(&answer,
                         &(AnswerEvent){.kind = seed % 8 ? ANSWER_END : ANSWER_FAULT, .fault = &(Fault){FAULT_FAILED}});
    else
        protocol->write_whole(&answer);
    bool is_valid = (streams ? is_valid_stream : is_valid_object)(text_of_buffer(&answer.out));
    answer_free(&answer);
    return is_valid;
}

static int probe(const Protocol *protocol, Text body, uint64_t seed) {
    Request request = {.tenant = "", .token_cache = token_cache_create(1 << 16), .truncates = seed % 2};
    array_push(&request.offers, (Offer){tiny_served_model(), CONTEXT, true});
    Buffer out = {0};
    protocol_read(protocol, body, &request, &out);
    bool is_taken = !request.fault.kind, is_valid;
    if (!is_taken) {
        buffer_truncate(&out, 0);
        (seed % 2 ? openai_write_fault : messages_write_fault)(&request.fault, &out);
        is_valid = *request.fault.message && is_valid_object(text_of_buffer(&out));
    } else if (protocol->serve) {
        is_valid = is_valid_object(text_of_buffer(&out));
    } else {
        is_valid = answer_is_valid(protocol, &request, true, seed) && answer_is_valid(protocol, &request, false, seed);
    }
    buffer_free(&out);
    token_cache_destroy(request.token_cache);
    request_free(&request);
    return is_valid ? is_taken : -1;
}

int request_probe(Text body, uint64_t seed) {
    static const Protocol *const protocols[] = {&chat_protocol,      &completions_protocol,  &messages_protocol,
                                                &responses_protocol, &count_tokens_protocol, &tokenize_protocol,
                                                &detokenize_protocol};
    int taken = 0;
    for (size_t i = 0; i < COUNT_OF(protocols); i++) {
        int result = probe(protocols[i], body, seed);
        if (result < 0)
            return -1;
        taken += result;
    }
    return taken;
}
