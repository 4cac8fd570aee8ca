// OpenAI's /v1/completions.
#include "router/api/input.h"
#include "router/api/openai.h"

#define ID_PREFIX "cmpl-"
#define OBJECT "text_completion"

enum { DEFAULT_MAX_TOKENS = 16 };

// ---- Reading

static void read_prompt(Field field, Request *request) {
    Prompt prompt = {0};
    Error error;
    if (field_is(field, json_type_array))
        input_read_tokens(field, request, &prompt.tokens);
    else if (!field_is(field, json_type_string))
        field_fail(field, "must be a string or an array of token ids");
    else if (!tokenizer_encode(request->offer.model->tokenizer, field_text(field), MATCH_ALL, &prompt.tokens, &error))
        field_fail(field, "cannot be read: %s", error.message);
    if (!prompt.tokens.count)
        field_fail(field, "must not be empty");
    array_push(&request->prompts, prompt);
}

static void read_prompts(Field prompts, Request *request) {
    json_object *first = field_is(prompts, json_type_array) ? json_object_array_get_idx(prompts.value, 0) : NULL;
    if (!json_object_is_type(first, json_type_string) && !json_object_is_type(first, json_type_array)) {
        read_prompt(prompts, request);
        return;
    }
    for (int i = 0, count = field_count(prompts, MAX_CHOICES / request->choices_per_prompt); i < count; i++)
        read_prompt(field_at(&prompts, i), request);
}

static void read_completion(const Field *body, Request *request) {
    openai_read_options(body, request);
    request->max_tokens = DEFAULT_MAX_TOKENS;
    input_read_max_tokens(field_get(body, "max_tokens"), request);
    // A number here; but clients that also speak chat send true, with "top_logprobs".
    Field logprobs = field_get(body, "logprobs");
    bool is_switch = field_is(logprobs, json_type_boolean);
    request->logprobs = is_switch ? field_bool(logprobs, false) : logprobs.value != NULL;
    if (request->logprobs)
        request->sampling.top_logprobs =
            (int)field_integer(is_switch ? field_get(body, "top_logprobs") : logprobs, 0, MAX_TOP_LOGPROBS, 0);
    request->echo = field_bool(field_get(body, "echo"), false);
    if (request->echo && request->logprobs)
        field_fail(field_get(body, "echo"), "is not supported with 'logprobs': those of a prompt are not computed");
    if (field_text(field_get(body, "suffix")).length)
        field_fail(field_get(body, "suffix"), "is not supported");
    if (field_integer(field_get(body, "best_of"), 1, MAX_CHOICES, 1) > request->choices_per_prompt)
        field_fail(field_get(body, "best_of"), "is not supported above 'n'");
    read_prompts(field_need(body, "prompt"), request);
}

// ---- Writing

static void write_alternatives(Buffer *out, const Choice *choice, int token) {
    const Request *request = choice->answer->request;
    size_t width = (size_t)request->sampling.top_logprobs;
    json_write(out, "{");
    for (size_t i = (size_t)token * width; i < (size_t)(token + 1) * width; i++) {
        json_separate(out);
        openai_write_token(out, request, choice->alternatives.items[i].token);
        json_write(out, ":");
        openai_write_logprob(out, choice->alternatives.items[i].value);
    }
    json_write(out, "}");
}

static void write_logprobs(Buffer *out, const Choice *choice, int first) {
    enum { TOKENS, LOGPROBS, ALTERNATIVES, OFFSETS };
    static const char *const columns[] = {"tokens", "token_logprobs", "top_logprobs", "text_offset"};
    for (int column = TOKENS; column <= OFFSETS; column++) {
        json_write(out, "%r%s:[", column ? "," : "{", columns[column]);
        for (int i = first; i < choice->tokens.count; i++) {
            json_separate(out);
            if (column == TOKENS)
                openai_write_token(out, choice->answer->request, choice->tokens.ids[i]);
            else if (column == LOGPROBS)
                openai_write_logprob(out, choice->details.items[i].logprob);
            else if (column == ALTERNATIVES)
                write_alternatives(out, choice, i);
            else
                json_write(out, "%d", choice->details.items[i].offset);
        }
        json_write(out, "]");
    }
    json_write(out, "}");
}

// With what is known of its tokens from `first` on. `opens` says that nothing of the choice has been sent before.
static void write_choice(Buffer *out, const Choice *choice, Text text, int first, bool opens, Ending ending) {
    const Request *request = choice->answer->request;
    Buffer echoed = {0};
    if (opens && request->echo) {
        openai_spell(&echoed, request, &choice->prompt->tokens);
        text_append(&echoed, text);
        text = text_of_buffer(&echoed);
    }
    json_separate(out);
    json_write(out, "{'index':%d,'text':%t,'logprobs':", choice->index, text);
    buffer_free(&echoed);
    if (request->logprobs)
        write_logprobs(out, choice, first);
    else
        json_write(out, "null");
    if (request->token_ids) {
        json_write(out, ",'token_ids':");
        openai_write_ids(out, &choice->tokens, first);
    }
    if (request->token_ids && opens) {
        json_write(out, ",'prompt_token_ids':");
        openai_write_ids(out, &choice->prompt->tokens, 0);
    }
    json_write(out, ",'finish_reason':%s}", openai_finish_reason(ending));
}

// Every token gets a chunk, even one without text, since benchmarks time a stream by its chunks.
static void stream_completion(Answer *answer, const AnswerEvent *event) {
    if (!event->choice) {
        openai_end_stream(answer, event, ID_PREFIX, OBJECT);
    } else if (event->kind == ANSWER_TEXT || event->kind == ANSWER_SILENT_TOKEN || event->kind == ANSWER_CHOICE_END) {
        openai_open(answer, ID_PREFIX, OBJECT);
        write_choice(&answer->out, event->choice, event->text, event->first_token, event->first_token == 0,
                     event->kind == ANSWER_CHOICE_END ? event->choice->ending : ENDING_NONE);
        json_write(&answer->out, "]}\n\n");
    }
}

static void write_completion(Answer *answer) {
    openai_open(answer, ID_PREFIX, OBJECT);
    for (int i = 0; i < answer->choice_count; i++) {
        const Choice *choice = &answer->choices[i];
        Text text = choice->parts.count ? text_of_buffer(&choice->parts.items[0].text) : TEXT("");
        write_choice(&answer->out, choice, text, 0, true, choice->ending);
    }
    json_write(&answer->out, "]");
    openai_close_with_usage(answer);
}

const Protocol completions_protocol = {.read = read_completion,
                                       .stream = stream_completion,
                                       .write_whole = write_completion,
                                       .bulk = "prompt",
                                       .bulk_may_be_ids = true};
