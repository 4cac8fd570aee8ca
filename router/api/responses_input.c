#include "engine/text/json.h"
#include "router/api/input.h"
#include "router/api/responses.h"

#include <stdio.h>

// ---- Tools

// The model knows nothing of namespaces, so it sees a tool's bare name unless another tool has taken that. The result
// lasts as long as the request.
static const char *shown_name(const Request *request, const char *space, const char *name) {
    json_object *tools = json_member(request->protocol_data, "tools");
    char *joined = string_format("%s__%s", space, name);
    struct lh_entry *entry = *space ? lh_table_lookup_entry(json_object_get_object(tools), joined) : NULL;
    free(joined);
    return entry ? lh_entry_k(entry) : name;
}

// A custom tool takes free text, which the model writes as the one parameter of a function.
static json_object *custom_parameters(const Field *tool, Request *request) {
    Field format = field_get(tool, "format");
    Text grammar = field_text(field_get(&format, "definition"));
    Buffer description = {0}, schema = {0};
    buffer_append_string(&description, grammar.length ? "Raw text that follows this grammar:\n" : "Raw text.");
    text_append(&description, grammar);
    json_write(&schema,
               "{'type':'object','properties':{'input':{'type':'string','description':%t}},'required':['input']}",
               text_of_buffer(&description));
    json_object *parameters = request_hold(request, json_tokener_parse(schema.data));
    buffer_free(&description);
    buffer_free(&schema);
    return parameters;
}

// Tools that only OpenAI's servers could run, such as web_search, are left out: agents declare them unasked.
static void read_tool(const Field *tool, const char *space, Request *request) {
    Text type = field_text(field_need(tool, "type"));
    bool is_custom = text_is(type, "custom");
    if (!is_custom && !text_is(type, "function"))
        return;
    json_object *tools = json_member(request->protocol_data, "tools"), *known = json_object_new_object();
    const char *name = input_tool_name(field_need(tool, "name"));
    char *shown = *space && json_member(tools, name) ? string_format("%s__%s", space, name) : string_copy(name);
    json_object_object_add(known, "name", json_object_new_string(name));
    json_object_object_add(known, "namespace", *space ? json_object_new_string(space) : NULL);
    json_object_object_add(known, "custom", json_object_new_boolean(is_custom));
    json_object_object_add(tools, shown, known);
    input_add_tool(request, shown, field_text(field_get(tool, "description")),
                   is_custom ? custom_parameters(tool, request) : field_object(field_get(tool, "parameters")),
                   field_bool(field_get(tool, "strict"), false));
    free(shown);
    if (json_item_count(request->conversation.tools) > MAX_TOOLS)
        field_fail(*tool, "is past the limit of %d tools", MAX_TOOLS);
}

// Those outside any namespace come first, since they have no other name to fall back on.
static void read_tools(Field tools, Request *request) {
    int count = field_count(tools, MAX_TOOLS);
    for (int i = 0; i < count; i++) {
        Field tool = field_at(&tools, i);
        read_tool(&tool, "", request);
    }
    for (int i = 0; i < count && !request->fault.kind; i++) {
        Field group = field_at(&tools, i), members = field_get(&group, "tools");
        if (!text_is(field_text(field_get(&group, "type")), "namespace"))
            continue;
        const char *space = input_tool_name(field_need(&group, "name"));
        for (int member = 0, size = field_count(members, MAX_TOOLS); member < size; member++) {
            Field tool = field_at(&members, member);
            read_tool(&tool, space, request);
        }
    }
}

static const char *read_tool_reference(const Field *reference, const Request *request) {
    return shown_name(request, field_name(field_get(reference, "namespace"), ""),
                      field_name(field_need(reference, "name"), ""));
}

static void read_tool_choice(Field choice, Request *request) {
    if (!field_is(choice, json_type_object)) {
        input_choose_tools(choice, field_choice(choice, TOOL_CHOICES, TOOLS_AUTO), request);
    } else if (field_choice(field_need(&choice, "type"), "allowed_tools|function|custom", 0)) {
        input_force_tool(choice, read_tool_reference(&choice, request), request);
    } else {
        input_allow_tools(&choice, read_tool_reference, request);
    }
}

// ---- Items

// One turn of the model's is several items: reasoning, then a message, then calls.
static ChatMessage *assistant_turn(Request *request, bool for_text) {
    ChatMessage *last = request->messages.count ? &request->messages.items[request->messages.count - 1] : NULL;
    bool goes_on = last && last->role == ROLE_ASSISTANT && !(for_text && (last->content.length || last->call_count));
    return goes_on ? last : request_add_message(request, ROLE_ASSISTANT, TEXT(""));
}

// Text that follows a turn's calls stays in that turn, or it would come between them and their results.
static void add_assistant_text(Text content, Request *request) {
    ChatMessage *turn = assistant_turn(request, false);
    (turn->content.length ? request_add_message(request, ROLE_ASSISTANT, content) : turn)->content = content;
}

static void read_reasoning(const Field *item, Request *request) {
    Field parts = field_get(item, "content");
    if (!field_count(parts, MAX_JSON_VALUES))
        parts = field_get(item, "summary");
    Buffer text = {0};
    for (int i = 0, count = field_count(parts, MAX_JSON_VALUES); i < count; i++) {
        Field part = field_at(&parts, i);
        text_append(&text, field_text(field_need(&part, "text")));
    }
    assistant_turn(request, true)->reasoning = request_hold_text(request, text_of_buffer(&text));
    buffer_free(&text);
}

static void read_call(const Field *item, bool is_custom, Request *request) {
    assistant_turn(request, false);
    Text name = text_of_string(read_tool_reference(item, request));
    Field id = field_get(item, "call_id");
    if (!is_custom) {
        input_add_call(id, name, field_get(item, "arguments"), request);
        return;
    }
    Field input = field_need(item, "input");
    json_object *arguments = request_hold(request, json_object_new_object());
    json_object_object_add(arguments, "input", json_object_get(input.value));
    request_add_call(request, (ChatCall){name, arguments, json_string(id.value)});
}

static void read_item(const Field *item, Request *request) {
    enum { MESSAGE, REASONING, CALL, CUSTOM_CALL };
    int type = field_choice(
        field_get(item, "type"),
        "message|reasoning|function_call|custom_tool_call|function_call_output|custom_tool_call_output", MESSAGE);
    if (type == MESSAGE) {
        static const ChatRole roles[] = {ROLE_SYSTEM, ROLE_SYSTEM, ROLE_USER, ROLE_ASSISTANT};
        ChatRole role = roles[field_choice(field_need(item, "role"), "system|developer|user|assistant", 0)];
        Text content = input_content(field_need(item, "content"), role, request);
        if (role == ROLE_ASSISTANT && content.bytes)
            add_assistant_text(content, request);
        else
            request_add_message(request, role, content);
    } else if (type == REASONING) {
        read_reasoning(item, request);
    } else if (type == CALL || type == CUSTOM_CALL) {
        read_call(item, type == CUSTOM_CALL, request);
    } else {
        input_add_result(field_get(item, "call_id"), field_get(item, "output"), request);
    }
}

static void read_items(Field items, Request *request) {
    json_object *history = json_member(request->protocol_data, "input");
    for (int i = 0, count = field_count(items, MAX_MESSAGES); i < count; i++) {
        Field item = field_at(&items, i);
        read_item(&item, request);
        if (history)
            json_object_array_add(history, json_object_get(item.value));
    }
}

static void read_previous(Field id, Request *request) {
    const char *name = field_name(id, NULL);
    if (!name || request->fault.kind)
        return;
    Field kept = id;
    kept.value = request_hold(request, responses_load(request, name));
    if (!kept.value)
        snprintf(request->fault.field, sizeof request->fault.field, "%s", id.key);
    Field response = field_get(&kept, "response");
    read_items(field_get(&kept, "input"), request);
    read_items(field_get(&response, "output"), request);
}

static void read_input(Field input, Request *request) {
    if (field_is(input, json_type_string)) {
        json_object *message = json_object_new_object();
        json_object_object_add(message, "role", json_object_new_string("user"));
        json_object_object_add(message, "content", json_object_get(input.value));
        input.value = request_hold(request, json_object_new_array());
        json_object_array_add(input.value, message);
    }
    read_items(input, request);
    if (!request->messages.count)
        field_fail(input, "is required, and must not be empty");
}

// ---- The request

static void read_options(const Field *body, Request *request) {
    input_read_options(body, request);
    input_read_max_tokens(field_get(body, "max_output_tokens"), request);
    request->single_call = !field_bool(field_get(body, "parallel_tool_calls"), true);
    request->truncates |= field_choice(field_get(body, "truncation"), "disabled|auto", 0);
    Field reasoning = field_get(body, "reasoning"), text = field_get(body, "text"), format = field_get(&text, "format");
    input_read_effort(field_get(&reasoning, "effort"), request);
    input_read_template_switches(body, request);
    input_read_format(&format, &format, request);
    field_object(field_get(body, "metadata"));
    if (field_bool(field_get(body, "background"), false))
        field_fail(field_get(body, "background"), "is not supported");
    if (field_integer(field_get(body, "top_logprobs"), 0, MAX_TOP_LOGPROBS, 0))
        field_fail(field_get(body, "top_logprobs"), "is not supported here; use /v1/chat/completions");
    Field include = field_get(body, "include");
    for (int i = 0, count = field_count(include, MAX_TOOLS); i < count; i++)
        if (text_is(field_text(field_at(&include, i)), "message.output_text.logprobs"))
            field_fail(field_at(&include, i), "is not supported here; use /v1/chat/completions");
    Field elsewhere = field_either(body, "conversation", "prompt");
    if (elsewhere.value)
        field_fail(elsewhere, "is not supported; use 'previous_response_id' and 'instructions'");
}

void responses_read(const Field *body, Request *request) {
    request->is_chat = true;
    request->keeps = field_bool(field_get(body, "store"), true) && request->store;
    request->protocol_data = json_object_new_object();
    json_object_object_add(request->protocol_data, "tools", json_object_new_object());
    if (request->keeps)
        json_object_object_add(request->protocol_data, "input", json_object_new_array());
    read_options(body, request);
    read_tools(field_get(body, "tools"), request);
    read_tool_choice(field_get(body, "tool_choice"), request);
    Text instructions = field_text(field_get(body, "instructions"));
    if (instructions.length)
        request_add_message(request, ROLE_SYSTEM, instructions);
    read_previous(field_get(body, "previous_response_id"), request);
    read_input(field_get(body, "input"), request);
}
