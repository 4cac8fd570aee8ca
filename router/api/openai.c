#include "router/api/openai.h"

#include "router/api/input.h"

#include <utf8proc.h>

static const float IMPOSSIBLE = -9999; // OpenAI's stand-in for minus infinity, which JSON lacks

void openai_read_options(const Field *body, Request *request) {
    input_read_options(body, request);
    input_read_stops(field_get(body, "stop"), request);
    request->choices_per_prompt = (int)field_integer(field_get(body, "n"), 1, MAX_CHOICES, 1);
    request->token_ids = field_bool(field_get(body, "return_token_ids"), false);
    request->tokens_as_ids = field_bool(field_get(body, "return_tokens_as_token_ids"), false);
    Field stream_options = field_get(body, "stream_options");
    request->stream_usage = field_bool(field_get(&stream_options, "include_usage"), false);
}

void openai_open(Answer *answer, const char *id_prefix, const char *object) {
    json_write(&answer->out, "%r{'id':'%r%r','object':'%r','created':%l,'model':%s,'choices':[",
               answer->write ? "data: " : "", id_prefix, answer->id, object, answer->created_s,
               answer->request->offer.model->name);
}

void openai_close_with_usage(Answer *answer) {
    Usage usage = answer_usage(answer);
    json_write(&answer->out,
               ",'usage':{'prompt_tokens':%d,'completion_tokens':%d,'total_tokens':%d,"
               "'prompt_tokens_details':{'cached_tokens':%d},'completion_tokens_details':{'reasoning_tokens':%d}}",
               usage.prompt_tokens, usage.completion_tokens, usage.prompt_tokens + usage.completion_tokens,
               usage.cached_tokens, usage.reasoning_tokens);
    answer_write_report(answer, &answer->out);
    json_write(&answer->out, "}");
}

void openai_end_stream(Answer *answer, const AnswerEvent *event, const char *id_prefix, const char *object) {
    if (event->kind == ANSWER_FAULT) {
        json_write(&answer->out, "data: ");
        openai_write_fault(event->fault, &answer->out);
        json_write(&answer->out, "\n\n");
    } else if (answer->request->stream_usage) {
        openai_open(answer, id_prefix, object);
        json_write(&answer->out, "]");
        openai_close_with_usage(answer);
        json_write(&answer->out, "\n\n");
    }
    json_write(&answer->out, "data: [DONE]\n\n");
}

const char *openai_finish_reason(Ending ending) {
    static const char *const reasons[] = {[ENDING_STOP] = "stop",
                                          [ENDING_STOP_STRING] = "stop",
                                          [ENDING_CALLS] = "tool_calls",
                                          [ENDING_LENGTH] = "length"};
    return reasons[ending];
}

const char *openai_fault_code(const Fault *fault) {
    static const char *const codes[] = {
        [FAULT_CONTEXT] = "context_length_exceeded",
        [FAULT_KEY] = "invalid_api_key",
        [FAULT_MODEL] = "model_not_found",
        [FAULT_BUSY] = "rate_limit_exceeded",
        [FAULT_FAILED] = "server_error",
        [FAULT_UNAVAILABLE] = "server_error",
    };
    return codes[fault->kind];
}

void openai_write_fault(const Fault *fault, Buffer *out) {
    const char *type = fault_http_status(fault) >= 500 ? "server_error"
                       : fault->kind == FAULT_BUSY     ? "rate_limit_error"
                                                       : "invalid_request_error";
    json_write(out, "{'error':{'message':%s,'type':%s,'param':%s,'code':%s}}", fault->message, type,
               *fault->field ? fault->field : NULL, openai_fault_code(fault));
}

void openai_spell(Buffer *out, const Request *request, const TokenList *tokens) {
    for (int i = 0; i < tokens->count; i++) {
        Text bytes = tokenizer_bytes(request->offer.model->tokenizer, tokens->ids[i]);
        text_append(out, bytes);
    }
}

void openai_write_ids(Buffer *out, const TokenList *tokens, int first) {
    json_write(out, "[");
    for (int i = first; i < tokens->count; i++)
        json_write(out, i > first ? ",%d" : "%d", tokens->ids[i]);
    json_write(out, "]");
}

static bool is_utf8(Text text) {
    ssize_t size = 0;
    for (size_t done = 0; done < text.length && size >= 0; done += (size_t)size)
        size = utf8proc_iterate((const uint8_t *)text.bytes + done, (ssize_t)(text.length - done), &(int32_t){0});
    return size >= 0;
}

// Tokens are keys in a plain completion, so those that are part of a character must not all look alike.
void openai_write_token(Buffer *out, const Request *request, int32_t token) {
    Text bytes = tokenizer_bytes(request->offer.model->tokenizer, token);
    if (request->tokens_as_ids || !bytes.length) {
        json_write(out, "'token_id:%d'", token);
    } else if (is_utf8(bytes)) {
        json_write(out, "%t", bytes);
    } else {
        json_write(out, "'bytes:");
        for (size_t i = 0; i < bytes.length; i++)
            buffer_printf(out, "\\\\x%02x", (uint8_t)bytes.bytes[i]);
        json_write(out, "'");
    }
}

void openai_write_logprob(Buffer *out, float logprob) {
    json_write(out, "%f", isfinite(logprob) ? logprob : IMPOSSIBLE);
}
