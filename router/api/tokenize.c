// /tokenize and /detokenize, as vLLM has them; llama.cpp's "content" is taken too.
#include "router/api/input.h"
#include "router/api/openai.h"
#include "router/prompt.h"

static void tokenize(const Field *body, Request *request, Buffer *out) {
    if (!request_choose_model(request, body))
        return;
    ChatPrompt prompt = {0};
    Error error;
    Field text = field_either(body, "content", "prompt");
    if (field_get(body, "messages").value) {
        chat_read_conversation(body, request);
        if (!request->fault.kind)
            prompt_render(request, &prompt);
        if (!field_bool(field_get(body, "add_generation_prompt"), true) && !request->conversation.continues)
            prompt.tokens.count = chat_prompt_mark(&prompt, MARK_TURN_END);
    } else if (!field_text(text).bytes) {
        field_fail(text, "or 'messages' is required");
    } else if (!tokenizer_encode(request->offer.model->tokenizer, field_text(text), MATCH_ALL, &prompt.tokens,
                                 &error)) {
        field_fail(text, "cannot be read: %s", error.message);
    }
    json_write(out, "{'count':%d,'max_model_len':%d,'tokens':", prompt.tokens.count, request->offer.context);
    openai_write_ids(out, &prompt.tokens, 0);
    json_write(out, "}");
    chat_prompt_free(&prompt);
}

static void detokenize(const Field *body, Request *request, Buffer *out) {
    if (!request_choose_model(request, body))
        return;
    TokenList tokens = {0};
    Buffer text = {0};
    input_read_tokens(field_need(body, "tokens"), request, &tokens);
    openai_spell(&text, request, &tokens);
    json_write(out, "{'prompt':%t,'content':%t}", text_of_buffer(&text), text_of_buffer(&text));
    token_list_free(&tokens);
    buffer_free(&text);
}

const Protocol tokenize_protocol = {.serve = tokenize}, detokenize_protocol = {.serve = detokenize};
