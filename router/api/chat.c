// OpenAI's /v1/chat/completions.
#include "router/api/input.h"
#include "router/api/openai.h"

#define ID_PREFIX "chatcmpl-"
#define CHUNK "chat.completion.chunk"

// ---- Reading

static void read_message(const Field *message, Request *request) {
    static const ChatRole roles[] = {ROLE_SYSTEM, ROLE_SYSTEM, ROLE_USER, ROLE_ASSISTANT, ROLE_TOOL};
    ChatRole role = roles[field_choice(field_need(message, "role"), "system|developer|user|assistant|tool", 0)];
    Field content =
        role == ROLE_USER || role == ROLE_SYSTEM ? field_need(message, "content") : field_get(message, "content");
    if (role == ROLE_TOOL) {
        input_add_result(field_get(message, "tool_call_id"), content, request);
        return;
    }
    ChatMessage *added = request_add_message(request, role, input_content(content, role, request));
    if (role != ROLE_ASSISTANT)
        return;
    added->reasoning = field_text(field_either(message, "reasoning_content", "reasoning"));
    Field calls = field_get(message, "tool_calls");
    for (int i = 0, count = field_count(calls, MAX_TOOLS); i < count; i++) {
        Field call = field_at(&calls, i), function = field_need(&call, "function");
        input_add_call(field_get(&call, "id"), field_text(field_need(&function, "name")),
                       field_get(&function, "arguments"), request);
    }
}

static const char *read_function_name(const Field *tool, const Request *request) {
    (void)request;
    field_choice(field_get(tool, "type"), "function", 0);
    Field function = field_need(tool, "function");
    field_object(field_get(&function, "parameters"));
    return input_tool_name(field_need(&function, "name"));
}

static void read_tool_choice(Field choice, Request *request) {
    Field allowed = field_is(choice, json_type_object) ? field_get(&choice, "allowed_tools") : (Field){0};
    if (allowed.value) {
        input_allow_tools(&allowed, read_function_name, request);
    } else if (field_is(choice, json_type_object)) {
        input_force_tool(choice, read_function_name(&choice, request), request);
    } else {
        input_choose_tools(choice, field_choice(choice, TOOL_CHOICES, TOOLS_AUTO), request);
    }
}

void chat_read_conversation(const Field *body, Request *request) {
    request->is_chat = true;
    Field messages = field_need(body, "messages"), tools = field_get(body, "tools");
    for (int i = 0, count = field_count(messages, MAX_MESSAGES); i < count; i++) {
        Field message = field_at(&messages, i);
        read_message(&message, request);
    }
    if (!request->messages.count)
        field_fail(messages, "must have at least one message");
    // The chat format shows each tool just as the client wrote it.
    for (int i = 0, count = field_count(tools, MAX_TOOLS); i < count; i++) {
        Field tool = field_at(&tools, i);
        read_function_name(&tool, request);
        request_add_tool(request, json_object_get(tool.value));
    }
    read_tool_choice(field_get(body, "tool_choice"), request);
    request->conversation.continues = field_bool(field_get(body, "continue_final_message"), false);
    input_read_effort(field_get(body, "reasoning_effort"), request);
    input_read_template_switches(body, request);
}

static void read_chat(const Field *body, Request *request) {
    chat_read_conversation(body, request);
    openai_read_options(body, request);
    input_read_max_tokens(field_either(body, "max_completion_tokens", "max_tokens"), request);
    request->single_call = !field_bool(field_get(body, "parallel_tool_calls"), true);
    request->sampling.top_logprobs = (int)field_integer(field_get(body, "top_logprobs"), 0, MAX_TOP_LOGPROBS, 0);
    request->logprobs = field_bool(field_get(body, "logprobs"), false);
    if (request->sampling.top_logprobs && !request->logprobs)
        field_fail(field_get(body, "top_logprobs"), "needs 'logprobs' to be true");
    Field format = field_get(body, "response_format"), holder = field_get(&format, "json_schema");
    input_read_format(&format, &holder, request);
    if (field_get(body, "functions").value)
        field_fail(field_get(body, "functions"), "is not supported; use 'tools'");
    if (field_get(body, "audio").value)
        field_fail(field_get(body, "audio"), "is not supported: this model writes only text");
}

// ---- Writing

static void open_logprob(Buffer *out, const Request *request, TokenValue entry) {
    json_separate(out);
    json_write(out, "{'token':");
    openai_write_token(out, request, entry.token);
    json_write(out, ",'logprob':");
    openai_write_logprob(out, entry.value);
    json_write(out, ",'bytes':[");
    Text bytes = tokenizer_bytes(request->offer.model->tokenizer, entry.token);
    for (size_t i = 0; i < bytes.length; i++)
        json_write(out, i ? ",%d" : "%d", (uint8_t)bytes.bytes[i]);
    json_write(out, "]");
}

// Closes a choice with what is known of its tokens from `first` on.
static void close_choice(Buffer *out, const Choice *choice, int first, Ending ending) {
    const Request *request = choice->answer->request;
    if (request->logprobs && first < choice->tokens.count) {
        json_write(out, ",'logprobs':{'content':[");
        size_t width = (size_t)request->sampling.top_logprobs;
        for (int i = first; i < choice->tokens.count; i++) {
            open_logprob(out, request, (TokenValue){choice->tokens.ids[i], choice->details.items[i].logprob});
            json_write(out, ",'top_logprobs':[");
            for (size_t rank = 0; rank < width; rank++) {
                open_logprob(out, request, choice->alternatives.items[(size_t)i * width + rank]);
                json_write(out, "}");
            }
            json_write(out, "]}");
        }
        json_write(out, "],'refusal':null}");
    } else {
        json_write(out, ",'logprobs':null");
    }
    if (request->token_ids) {
        json_write(out, ",'token_ids':");
        openai_write_ids(out, &choice->tokens, first);
    }
    json_write(out, ",'finish_reason':%s}", openai_finish_reason(ending));
}

static void write_prompt_ids(Answer *answer) {
    json_write(&answer->out, ",'prompt_token_ids':");
    openai_write_ids(&answer->out, &answer->choices[0].prompt->tokens, 0);
}

static void write_delta(Buffer *out, const AnswerEvent *event) {
    const Part *part = event->part;
    if (event->kind == ANSWER_CHOICE_BEGIN)
        json_write(out, "'role':'assistant','content':''");
    else if (event->kind == ANSWER_PART_BEGIN)
        json_write(out,
                   "'tool_calls':[{'index':%d,'id':'call_%r','type':'function','function':{'name':%t,'arguments':''}}]",
                   part->call, part->id, text_of_buffer(&part->name));
    else if (event->kind == ANSWER_TEXT && part->kind == PART_CALL)
        json_write(out, "'tool_calls':[{'index':%d,'function':{'arguments':%t}}]", part->call, event->text);
    else if (event->kind == ANSWER_TEXT)
        json_write(out, part->kind == PART_REASONING ? "'reasoning_content':%t" : "'content':%t", event->text);
}

static void stream_chat(Answer *answer, const AnswerEvent *event) {
    const Request *request = answer->request;
    const Choice *choice = event->choice;
    if (!choice) {
        openai_end_stream(answer, event, ID_PREFIX, CHUNK);
        return;
    }
    if (event->kind == ANSWER_PART_END || (event->kind == ANSWER_PART_BEGIN && event->part->kind != PART_CALL) ||
        (event->kind == ANSWER_SILENT_TOKEN && !request->logprobs && !request->token_ids))
        return;
    openai_open(answer, ID_PREFIX, CHUNK);
    json_write(&answer->out, "{'index':%d,'delta':{", choice->index);
    write_delta(&answer->out, event);
    json_write(&answer->out, "}");
    close_choice(&answer->out, choice, event->first_token,
                 event->kind == ANSWER_CHOICE_END ? choice->ending : ENDING_NONE);
    json_write(&answer->out, "]");
    if (request->token_ids && event->kind == ANSWER_CHOICE_BEGIN && choice->index == 0)
        write_prompt_ids(answer);
    json_write(&answer->out, "}\n\n");
}

static void write_message(Buffer *out, const Choice *choice) {
    Buffer reasoning = {0}, content = {0}, calls = {0};
    for (size_t i = 0; i < choice->parts.count; i++) {
        const Part *part = &choice->parts.items[i];
        if (part->kind == PART_CALL)
            json_write(&calls, "%r{'id':'call_%r','type':'function','function':{'name':%t,'arguments':%t}}",
                       calls.size ? "," : "", part->id, text_of_buffer(&part->name), text_of_buffer(&part->text));
        else
            buffer_append(part->kind == PART_REASONING ? &reasoning : &content, part->text.data, part->text.size);
    }
    json_write(out, "{'role':'assistant','refusal':null,'content':");
    json_write(out, content.size || !calls.size ? "%t" : "null", text_of_buffer(&content));
    if (reasoning.size)
        json_write(out, ",'reasoning_content':%t", text_of_buffer(&reasoning));
    if (calls.size)
        json_write(out, ",'tool_calls':[%r]", calls.data);
    json_write(out, "}");
    buffer_free(&reasoning);
    buffer_free(&content);
    buffer_free(&calls);
}

static void write_chat(Answer *answer) {
    openai_open(answer, ID_PREFIX, "chat.completion");
    for (int i = 0; i < answer->choice_count; i++) {
        json_separate(&answer->out);
        json_write(&answer->out, "{'index':%d,'message':", i);
        write_message(&answer->out, &answer->choices[i]);
        close_choice(&answer->out, &answer->choices[i], 0, answer->choices[i].ending);
    }
    json_write(&answer->out, "]");
    if (answer->request->token_ids)
        write_prompt_ids(answer);
    openai_close_with_usage(answer);
}

const Protocol chat_protocol = {
    .read = read_chat, .stream = stream_chat, .write_whole = write_chat, .bulk = "messages"};
