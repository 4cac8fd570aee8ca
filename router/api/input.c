#include "router/api/input.h"

#include "engine/text/json.h"
#include "router/id_array.h"

#include <limits.h>

static const double COLDEST = 1e-5; // below it the scores overflow, and the result is greedy anyway

static void read_biases(Field biases, Request *request) {
    if (!field_object(biases))
        return;
    if (json_object_object_length(biases.value) > MAX_BIASES) {
        field_fail(biases, "has more than the %d entries allowed", MAX_BIASES);
        return;
    }
    int vocabulary_size = tokenizer_size(request->offer.model->tokenizer);
    json_object_object_foreach(biases.value, key, unused) {
        (void)unused;
        char *end;
        long token = strtol(key, &end, 10);
        if (*key < '0' || *key > '9' || *end || token >= vocabulary_size) {
            field_fail(biases, "must have token ids from 0 to %d as its keys", vocabulary_size - 1);
            return;
        }
        array_push(&request->bias_tokens, (int32_t)token);
        array_push(&request->bias_values, (float)field_number(field_get(&biases, key), -100, 100, 0));
    }
}

static void read_sampling(const Field *body, Sampling *sampling) {
    sampling->seed = (uint64_t)field_integer(field_get(body, "seed"), INT64_MIN, INT64_MAX, (int64_t)sampling->seed);
    sampling->temperature = (float)field_number(field_get(body, "temperature"), 0, 2, sampling->temperature);
    sampling->top_k = (int)field_integer(field_get(body, "top_k"), -1, INT_MAX, sampling->top_k);
    sampling->top_p = (float)field_number(field_get(body, "top_p"), 0, 1, sampling->top_p);
    sampling->min_p = (float)field_number(field_get(body, "min_p"), 0, 1, 0);
    sampling->presence_penalty = (float)field_number(field_get(body, "presence_penalty"), -2, 2, 0);
    sampling->frequency_penalty = (float)field_number(field_get(body, "frequency_penalty"), -2, 2, 0);
    sampling->repetition_penalty = (float)field_number(field_get(body, "repetition_penalty"), 0.01, 100, 1);
    if (sampling->top_k < 0)
        sampling->top_k = 0;
    if (sampling->temperature < COLDEST || sampling->top_p == 0) {
        sampling->temperature = 0;
        sampling->top_p = 1;
    }
}

void input_read_options(const Field *body, Request *request) {
    request->stream = field_bool(field_get(body, "stream"), false);
    request->ignore_eos = field_bool(field_get(body, "ignore_eos"), false);
    read_sampling(body, &request->sampling);
    read_biases(field_get(body, "logit_bias"), request);
}

void input_read_max_tokens(Field field, Request *request) {
    request->max_tokens = (int)field_integer(field, 1, INT_MAX, request->max_tokens);
}

void input_read_stops(Field field, Request *request) {
    bool is_one = field_is(field, json_type_string);
    for (int i = 0, count = is_one ? 1 : field_count(field, MAX_STOP_STRINGS); i < count; i++) {
        Text stop = field_text(is_one ? field : field_at(&field, i));
        if (stop.length > MAX_STOP_BYTES)
            field_fail(field, "has a string longer than the %d bytes allowed", MAX_STOP_BYTES);
        else if (stop.length)
            array_push(&request->stops, stop);
    }
}

void input_read_effort(Field field, Request *request) {
    static const ChatEffort efforts[] = {EFFORT_DEFAULT, EFFORT_LOW,  EFFORT_LOW, EFFORT_MEDIUM,
                                         EFFORT_HIGH,    EFFORT_HIGH, EFFORT_HIGH};
    int index = field_choice(field, "none|minimal|low|medium|high|xhigh|max", -1);
    if (index < 0)
        return;
    request->conversation.effort = efforts[index];
    request->conversation.thinking = index ? SWITCH_ON : SWITCH_OFF;
}

static void read_switch(Field field, ChatSwitch *setting) {
    if (field.value)
        *setting = field_bool(field, false) ? SWITCH_ON : SWITCH_OFF;
}

void input_read_template_switches(const Field *body, Request *request) {
    Field switches = field_get(body, "chat_template_kwargs");
    input_read_effort(field_get(&switches, "reasoning_effort"), request);
    read_switch(field_get(&switches, "enable_thinking"), &request->conversation.thinking);
    read_switch(field_get(&switches, "preserve_thinking"), &request->conversation.preserve_thinking);
}

void input_read_format(const Field *format, const Field *holder, Request *request) {
    if (!format->value)
        return;
    request->format = field_choice(field_need(format, "type"), "text|json_object|json_schema", FORMAT_TEXT);
    if (request->format == FORMAT_JSON_SCHEMA)
        request->schema = field_object(field_need(holder, "schema"));
}

void input_read_tokens(Field array, const Request *request, TokenList *tokens) {
    int last = tokenizer_size(request->offer.model->tokenizer) - 1;
    const TokenList *lifted = id_array_tokens(array.value);
    for (int i = 0; lifted && i < lifted->count; i++)
        if (lifted->ids[i] > last)
            field_fail((Field){.fault = array.fault, .parent = &array, .index = i}, "must be an integer from 0 to %d",
                       last);
    if (lifted)
        token_list_append(tokens, lifted->ids, lifted->count);
    for (int i = 0, count = field_count(array, MAX_JSON_VALUES); i < count; i++)
        token_list_append(tokens, &(int32_t){(int32_t)field_integer(field_at(&array, i), 0, last, 0)}, 1);
}

// ---- Messages

// Claude Code opens its system prompt with a line that changes with each request, and would spoil every prefix.
static Text without_billing_header(Text text, ChatRole role) {
    if (role != ROLE_SYSTEM || !text_starts_with(text, TEXT("x-anthropic-billing-header:")))
        return text;
    return text_from(text, text_find(text, TEXT("\n")) + text_contains(text, TEXT("\n")));
}

// Anthropic's plain-text documents and search results. Returns false for a part of another kind.
static bool append_source(const Field *part, Text type, ChatRole role, Buffer *text) {
    bool is_document = text_is(type, "document");
    Field source = is_document ? field_need(part, "source") : *part;
    Text kind = field_text(field_get(&source, "type"));
    bool is_plain = is_document && text_is(kind, "text");
    if (!is_plain && !text_equals(kind, is_document ? TEXT("content") : TEXT("search_result")))
        return false;
    Field content = field_need(&source, is_plain ? "data" : "content");
    Text headings[] = {field_text(field_get(part, "title")),
                       field_text(field_get(part, is_document ? "context" : "source"))};
    buffer_append_string(text, text->size ? "\n\n" : "");
    for (size_t i = 0; i < COUNT_OF(headings); i++) {
        text_append(text, headings[i]);
        buffer_append_string(text, headings[i].length ? "\n" : "");
    }
    if (is_plain || field_is(content, json_type_string)) {
        text_append(text, field_text(content));
        buffer_append_byte(text, '\n');
    }
    for (int i = 0, count = field_is(content, json_type_array) ? field_count(content, MAX_JSON_VALUES) : 0; i < count;
         i++) {
        Field inner = field_at(&content, i);
        input_append_part(&inner, role, text);
        buffer_append_byte(text, '\n');
    }
    buffer_append_byte(text, '\n');
    return true;
}

void input_append_part(const Field *part, ChatRole role, Buffer *text) {
    Text type = field_text(field_need(part, "type"));
    bool is_refusal = text_is(type, "refusal");
    if (is_refusal || text_is(type, "text") || text_is(type, "input_text") || text_is(type, "output_text")) {
        Text piece = field_text(field_need(part, is_refusal ? "refusal" : "text"));
        piece = text->size ? piece : without_billing_header(piece, role);
        text_append(text, piece);
    } else if (!type.bytes || append_source(part, type, role, text)) {
        return;
    } else if (role == ROLE_TOOL) {
        // A refusal would end the agent's session, which cannot take the result back.
        buffer_printf(text, "%s[%.32s content was left out: this model reads only text]\n", text->size ? "\n" : "",
                      strstr(type.bytes, "image") ? "image" : type.bytes);
    } else {
        field_fail(*part, "is of type '%.64s', which is not supported: this model reads only text", type.bytes);
    }
}

Text input_content(Field content, ChatRole role, Request *request) {
    if (!content.value || field_is(content, json_type_string))
        return without_billing_header(field_text(content), role);
    if (!field_is(content, json_type_array))
        field_fail(content, "must be a string or an array of parts");
    Buffer joined = {0};
    for (int i = 0, count = field_count(content, MAX_JSON_VALUES); i < count; i++) {
        Field part = field_at(&content, i);
        input_append_part(&part, role, &joined);
    }
    Text text = request_hold_text(request, text_of_buffer(&joined));
    buffer_free(&joined);
    return text;
}

void input_add_call(Field id, Text name, Field arguments, Request *request) {
    json_object *object = field_is(arguments, json_type_object) ? arguments.value : NULL;
    Text text = object ? (Text){0} : field_text(arguments);
    if (text.length) {
        object = json_parse_object(text, &(Error){0});
        // A call that was cut short comes back as it was sent. It is shown as text, so that the conversation goes on.
        if (!object) {
            object = json_object_new_object();
            json_object_object_add(object, "arguments", json_object_get(arguments.value));
        }
        request_hold(request, object);
    }
    request_add_call(request, (ChatCall){name, object, json_string(id.value)});
}

void input_add_result(Field call_id, Field content, Request *request) {
    request_add_message(request, ROLE_TOOL, input_content(content, ROLE_TOOL, request))->call_id =
        json_string(call_id.value);
}

// ---- Tools

const char *input_tool_name(Field field) {
    const char *name = field_name(field, "");
    if (!*name || name[strcspn(name, "<>\n\r")])
        field_fail(field, "must not be empty, and have no line break or angle bracket");
    return name;
}

json_object *input_add_tool(Request *request, const char *name, Text description, json_object *parameters,
                            bool is_strict) {
    json_object *function = json_object_new_object(), *tool = json_object_new_object();
    json_object_object_add(function, "name", json_object_new_string(name));
    if (description.bytes)
        json_object_object_add(function, "description",
                               json_object_new_string_len(description.bytes, (int)description.length));
    if (parameters)
        json_object_object_add(function, "parameters", json_object_get(parameters));
    if (is_strict)
        json_object_object_add(function, "strict", json_object_new_boolean(true));
    json_object_object_add(tool, "type", json_object_new_string("function"));
    json_object_object_add(tool, "function", function);
    request_add_tool(request, tool);
    return tool;
}

void input_choose_tools(Field blamed, ToolChoice choice, Request *request) {
    request->tool_choice = choice;
    if (choice == TOOLS_REQUIRED && !request->conversation.tools)
        field_fail(blamed, "asks for a call, but there are no tools");
}

static void allow_tool(Field blamed, const char *name, Request *request) {
    json_object *tool = request->fault.kind ? NULL : request_find_tool(request, name);
    if (!tool)
        field_fail(blamed, "names '%s', which is not among the tools", name);
    if (!request->callable)
        request->callable = json_object_new_array();
    json_object_array_add(request->callable, json_object_get(tool));
}

void input_force_tool(Field blamed, const char *name, Request *request) {
    allow_tool(blamed, name, request);
    request->tool_choice = TOOLS_NAMED;
}

void input_allow_tools(const Field *allowed, ToolNameReader *read_name, Request *request) {
    Field tools = field_need(allowed, "tools");
    int count = field_count(tools, MAX_TOOLS);
    for (int i = 0; i < count; i++) {
        Field tool = field_at(&tools, i);
        allow_tool(tool, read_name(&tool, request), request);
    }
    ToolChoice mode = field_choice(field_get(allowed, "mode"), TOOL_CHOICES, TOOLS_AUTO);
    if (!count && mode == TOOLS_REQUIRED)
        field_fail(tools, "must not be empty when a call is required");
    request->tool_choice = count ? mode : TOOLS_NONE;
}
