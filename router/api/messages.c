// Anthropic's /v1/messages and /v1/messages/count_tokens.
#include "engine/text/json.h"
#include "router/api/input.h"
#include "router/api/protocols.h"
#include "router/prompt.h"

#include <stdio.h>

// ---- Reading

static void read_assistant_blocks(const Field *blocks, Request *request) {
    ChatMessage *message = request_add_message(request, ROLE_ASSISTANT, TEXT(""));
    Buffer text = {0}, reasoning = {0};
    for (int i = 0, count = field_count(*blocks, MAX_JSON_VALUES); i < count; i++) {
        Field block = field_at(blocks, i);
        Text type = field_text(field_get(&block, "type"));
        if (text_is(type, "thinking")) {
            Text thinking = field_text(field_need(&block, "thinking"));
            text_append(&reasoning, thinking);
        } else if (text_is(type, "tool_use")) {
            input_add_call(field_get(&block, "id"), field_text(field_need(&block, "name")), field_get(&block, "input"),
                           request);
        } else if (!text_is(type, "redacted_thinking")) {
            input_append_part(&block, ROLE_ASSISTANT, &text);
        }
    }
    message->content = request_hold_text(request, text_of_buffer(&text));
    if (reasoning.size)
        message->reasoning = request_hold_text(request, text_of_buffer(&reasoning));
    buffer_free(&text);
    buffer_free(&reasoning);
}

// A deferred tool is defined where a result first refers to it, so that loading it leaves the cached prefix whole.
// `protocol_data` has, by name, those that are yet to be defined.
static void turn_reference_into_text(const Field *part, Request *request) {
    const char *name = field_name(field_need(part, "tool_name"), "");
    json_object *tool = json_member(request->protocol_data, name);
    Buffer text = {0};
    buffer_printf(&text, "Tool: %s\n", name);
    if (tool) {
        buffer_append_string(&text, "<tools>\n");
        json_spell(&text, tool);
        buffer_append_string(&text, "\n</tools>\n");
        json_object_object_del(request->protocol_data, name);
    }
    json_object_object_add(part->value, "type", json_object_new_string("text"));
    json_object_object_add(part->value, "text", json_object_new_string_len(text.data, (int)text.size));
    buffer_free(&text);
}

static void read_result(const Field *block, Request *request) {
    Field content = field_get(block, "content");
    for (size_t i = 0; i < json_item_count(content.value); i++) {
        Field part = field_at(&content, (int)i);
        if (text_is(field_text(field_get(&part, "type")), "tool_reference"))
            turn_reference_into_text(&part, request);
    }
    input_add_result(field_get(block, "tool_use_id"), content, request);
}

// Tool results become messages of their own, and the text beside them one that follows.
static void read_user_blocks(const Field *blocks, Request *request) {
    size_t message_count = request->messages.count;
    Buffer text = {0};
    for (int i = 0, count = field_count(*blocks, MAX_JSON_VALUES); i < count; i++) {
        Field block = field_at(blocks, i);
        if (text_is(field_text(field_get(&block, "type")), "tool_result"))
            read_result(&block, request);
        else
            input_append_part(&block, ROLE_USER, &text);
    }
    if (text.size || request->messages.count == message_count)
        request_add_message(request, ROLE_USER, request_hold_text(request, text_of_buffer(&text)));
    buffer_free(&text);
}

static void read_message(const Field *message, Request *request) {
    ChatRole role = field_choice(field_need(message, "role"), "system|user|assistant", ROLE_USER);
    Field content = field_need(message, "content");
    if (role == ROLE_SYSTEM || !field_is(content, json_type_array))
        request_add_message(request, role, input_content(content, role, request));
    else if (role == ROLE_USER)
        read_user_blocks(&content, request);
    else
        read_assistant_blocks(&content, request);
}

static void add_tools(const Field *tools, bool deferred, Request *request) {
    for (int i = 0, count = field_count(*tools, MAX_TOOLS); i < count; i++) {
        Field tool = field_at(tools, i);
        if (field_bool(field_get(&tool, "defer_loading"), false) != deferred)
            continue;
        const char *type = field_name(field_get(&tool, "type"), "custom");
        if (strcmp(type, "custom") != 0)
            field_fail(tool, "is Anthropic's own tool %s; only tools with an 'input_schema' are supported", type);
        const char *name = input_tool_name(field_need(&tool, "name"));
        json_object *added = input_add_tool(request, name, field_text(field_get(&tool, "description")),
                                            field_object(field_get(&tool, "input_schema")),
                                            field_bool(field_get(&tool, "strict"), false));
        if (deferred)
            json_object_object_add(request->protocol_data, name, json_object_get(added));
        request->conversation.unlisted_tools += deferred;
    }
}

static void read_tools(const Field *body, Request *request) {
    Field tools = field_get(body, "tools"), choice = field_get(body, "tool_choice");
    request->protocol_data = json_object_new_object();
    add_tools(&tools, false, request);
    add_tools(&tools, true, request);
    ToolChoice kind = field_choice(field_get(&choice, "type"), "auto|none|any|tool", TOOLS_AUTO);
    if (kind == TOOLS_NAMED)
        input_force_tool(choice, field_name(field_need(&choice, "name"), ""), request);
    else
        input_choose_tools(choice, kind, request);
    request->single_call = field_bool(field_get(&choice, "disable_parallel_tool_use"), false);
}

static void read_conversation(const Field *body, Request *request) {
    request->is_chat = true;
    read_tools(body, request);
    Text system = input_content(field_get(body, "system"), ROLE_SYSTEM, request);
    if (system.length)
        request_add_message(request, ROLE_SYSTEM, system);
    Field messages = field_need(body, "messages");
    int count = field_count(messages, MAX_MESSAGES);
    for (int i = 0; i < count; i++) {
        Field message = field_at(&messages, i);
        read_message(&message, request);
    }
    if (count)
        request->conversation.continues = request->messages.items[request->messages.count - 1].role == ROLE_ASSISTANT;
    else
        field_fail(messages, "must have at least one message");
    // In this protocol a model thinks only when asked to.
    Field thinking = field_get(body, "thinking"), output = field_get(body, "output_config");
    input_read_effort(field_get(&output, "effort"), request);
    bool thinks = field_choice(field_get(&thinking, "type"), "disabled|enabled|adaptive", 0);
    request->conversation.thinking = thinks ? SWITCH_ON : SWITCH_OFF;
    input_read_template_switches(body, request);
}

static void read_messages(const Field *body, Request *request) {
    read_conversation(body, request);
    input_read_options(body, request);
    input_read_max_tokens(field_need(body, "max_tokens"), request);
    input_read_stops(field_get(body, "stop_sequences"), request);
    Field output = field_get(body, "output_config"), format = field_get(&output, "format");
    if (!format.value)
        format = field_get(body, "output_format");
    input_read_format(&format, &format, request);
}

static void count_tokens(const Field *body, Request *request, Buffer *out) {
    if (request_choose_model(request, body))
        read_conversation(body, request);
    ChatPrompt prompt = {0};
    if (!request->fault.kind && prompt_render(request, &prompt))
        json_write(out, "{'input_tokens':%d}", prompt.tokens.count);
    chat_prompt_free(&prompt);
}

// ---- Writing

void messages_write_fault(const Fault *fault, Buffer *out) {
    static const char *const types[] = {
        [FAULT_INVALID] = "invalid_request_error", [FAULT_CONTEXT] = "invalid_request_error",
        [FAULT_KEY] = "authentication_error",      [FAULT_FORBIDDEN] = "permission_error",
        [FAULT_NOT_FOUND] = "not_found_error",     [FAULT_MODEL] = "not_found_error",
        [FAULT_METHOD] = "invalid_request_error",  [FAULT_TOO_LARGE] = "request_too_large",
        [FAULT_BUSY] = "rate_limit_error",         [FAULT_FAILED] = "api_error",
        [FAULT_UNAVAILABLE] = "overloaded_error",
    };
    // Claude Code compacts its history on just these words.
    char too_long[80];
    snprintf(too_long, sizeof too_long, "prompt is too long: %d tokens > %d maximum", fault->prompt_tokens,
             fault->context - 1);
    json_write(out, "{'type':'error','error':{'type':%s,'message':%s}}", types[fault->kind],
               fault->kind == FAULT_CONTEXT ? too_long : fault->message);
}

// A stream opens a block empty.
static void write_block(Buffer *out, const Part *part, bool is_empty) {
    Text text = is_empty ? TEXT("") : text_of_buffer(&part->text);
    if (part->kind == PART_CONTENT) {
        json_write(out, "{'type':'text','text':%t}", text);
    } else if (part->kind == PART_REASONING) {
        json_write(out, "{'type':'thinking','thinking':%t,'signature':%s}", text, is_empty ? "" : part->id);
    } else {
        json_object *whole = json_parse_object(text, &(Error){0}); // NULL if the call was cut short
        json_write(out, "{'type':'tool_use','id':'toolu_%r','name':%t,'input':%r}", part->id,
                   text_of_buffer(&part->name), whole ? text.bytes : "{}");
        json_object_put(whole);
    }
}

static void write_stop(Buffer *out, const Choice *choice) {
    static const char *const reasons[] = {[ENDING_STOP] = "end_turn",
                                          [ENDING_STOP_STRING] = "stop_sequence",
                                          [ENDING_CALLS] = "tool_use",
                                          [ENDING_LENGTH] = "max_tokens"};
    json_write(out, "'stop_reason':%s,'stop_sequence':", reasons[choice->ending]);
    if (choice->ending == ENDING_STOP_STRING)
        json_write(out, "%t", choice->answer->request->stops.items[choice->stop]);
    else
        json_write(out, "null");
}

// Here the input tokens are only those that were not cached.
static void write_usage(Answer *answer) {
    Usage usage = answer_usage(answer);
    json_write(&answer->out,
               "'usage':{'input_tokens':%d,'cache_creation_input_tokens':0,'cache_read_input_tokens':%d,"
               "'output_tokens':%d}",
               usage.prompt_tokens - usage.cached_tokens, usage.cached_tokens, usage.completion_tokens);
}

// As it stands, and without its last brace.
static void open_message(Answer *answer) {
    const Choice *choice = &answer->choices[0];
    json_write(&answer->out, "{'id':'msg_%r','type':'message','role':'assistant','model':%s,'content':[", answer->id,
               answer->request->offer.model->name);
    for (size_t i = 0; i < choice->parts.count; i++) {
        json_separate(&answer->out);
        write_block(&answer->out, &choice->parts.items[i], false);
    }
    json_write(&answer->out, "],");
    write_stop(&answer->out, choice);
    json_write(&answer->out, ",");
    write_usage(answer);
}

static void write_message(Answer *answer) {
    open_message(answer);
    answer_write_report(answer, &answer->out);
    json_write(&answer->out, "}");
}

static void open_event(Buffer *out, const char *type) {
    json_write(out, "event: %r\ndata: {'type':'%r'", type, type);
}

static void stream_block(Buffer *out, const AnswerEvent *event) {
    static const char *const deltas[] = {[PART_REASONING] = "'type':'thinking_delta','thinking'",
                                         [PART_CONTENT] = "'type':'text_delta','text'",
                                         [PART_CALL] = "'type':'input_json_delta','partial_json'"};
    int index = (int)event->choice->parts.count - 1;
    if (event->kind == ANSWER_PART_BEGIN) {
        open_event(out, "content_block_start");
        json_write(out, ",'index':%d,'content_block':", index);
        write_block(out, event->part, true);
        json_write(out, "}\n\n");
    } else if (event->kind == ANSWER_TEXT) {
        open_event(out, "content_block_delta");
        json_write(out, ",'index':%d,'delta':{", index);
        json_write(out, deltas[event->part->kind]);
        json_write(out, ":%t}}\n\n", event->text);
    } else {
        if (event->part->kind == PART_REASONING) {
            open_event(out, "content_block_delta");
            json_write(out, ",'index':%d,'delta':{'type':'signature_delta','signature':%s}}\n\n", index,
                       event->part->id);
        }
        open_event(out, "content_block_stop");
        json_write(out, ",'index':%d}\n\n", index);
    }
}

static void stream_message(Answer *answer, const AnswerEvent *event) {
    Buffer *out = &answer->out;
    if (event->kind == ANSWER_CHOICE_BEGIN) {
        open_event(out, "message_start");
        json_write(out, ",'message':");
        open_message(answer);
        json_write(out, "}}\n\n");
    } else if (event->kind == ANSWER_END) {
        open_event(out, "message_delta");
        json_write(out, ",'delta':{");
        write_stop(out, &answer->choices[0]);
        json_write(out, "},");
        write_usage(answer);
        answer_write_report(answer, out);
        json_write(out, "}\n\n");
        open_event(out, "message_stop");
        json_write(out, "}\n\n");
    } else if (event->kind == ANSWER_FAULT) {
        json_write(out, "event: error\ndata: ");
        messages_write_fault(event->fault, out);
        json_write(out, "\n\n");
    } else if (event->kind != ANSWER_SILENT_TOKEN && event->kind != ANSWER_CHOICE_END) {
        stream_block(out, event);
    }
}

const Protocol messages_protocol = {
    .read = read_messages, .stream = stream_message, .write_whole = write_message, .bulk = "messages"};
const Protocol count_tokens_protocol = {.serve = count_tokens};
