#include "router/constraint.h"

#include "engine/text/grammar/grammar.h"
#include "engine/text/json.h"
#include "router/limits.h"

#include <json-c/json_tokener.h>

static const float FORBIDDING_BIAS = -1e4F;

// The tools stay in the prompt, so that a turn without calls still hits the cache.
static void forbid_calls(Request *request) {
    int32_t opener = tokenizer_added(request->offer.model->tokenizer, "<tool_call>");
    for (size_t i = 0; i < request->bias_tokens.count; i++)
        if (request->bias_tokens.items[i] == opener)
            return;
    if (opener >= 0) {
        array_push(&request->bias_tokens, opener);
        array_push(&request->bias_values, FORBIDDING_BIAS);
    }
}

static bool has_strict_tool(json_object *tools) {
    for (size_t i = 0; i < json_item_count(tools); i++)
        if (json_object_get_boolean(
                json_member(json_member(json_object_array_get_idx(tools, i), "function"), "strict")))
            return true;
    return false;
}

// In the terms of grammar_compile(); NULL if the reply is free.
static json_object *describe(const Request *request) {
    bool is_required = request->tool_choice >= TOOLS_REQUIRED;
    json_object *tools = request->tool_choice == TOOLS_NONE ? NULL
                         : request->callable                ? request->callable
                                                            : request->conversation.tools;
    bool is_narrowed = tools && request->callable;
    if (request->format == FORMAT_TEXT && !is_required && !is_narrowed && !has_strict_tool(tools))
        return NULL;
    json_object *constraint = json_object_new_object();
    if (request->format != FORMAT_TEXT)
        json_object_object_add(constraint, "schema",
                               request->format == FORMAT_JSON_SCHEMA ? json_object_get(request->schema)
                                                                     : json_tokener_parse("{\"type\": \"object\"}"));
    json_object_object_add(constraint, "tools", json_object_get(tools));
    json_object_object_add(constraint, "required", json_object_new_boolean(is_required));
    json_object_object_add(constraint, "parallel",
                           json_object_new_boolean(!request->single_call && request->tool_choice != TOOLS_NAMED));
    return constraint;
}

static bool check(Request *request, json_object *constraint, size_t size) {
    if (request->conversation.continues)
        return fault_set(&request->fault, FAULT_INVALID,
                         "An assistant's message cannot be continued with JSON output or forced or strict tool calls");
    if (size > MAX_CONSTRAINT_BYTES)
        return fault_set(&request->fault, FAULT_INVALID, "The schemas to enforce have %zu bytes; the limit is %d", size,
                         MAX_CONSTRAINT_BYTES);
    Error error;
    Grammar *grammar = grammar_compile(constraint, &error);
    bool is_enforceable = grammar != NULL;
    grammar_free(grammar);
    return is_enforceable || fault_set(&request->fault, FAULT_INVALID, "Structured output: %s", error.message);
}

bool constraint_prepare(Request *request) {
    if (request->tool_choice == TOOLS_NONE && request->conversation.tools)
        forbid_calls(request);
    json_object *constraint = describe(request);
    if (!constraint)
        return true;
    request->constraint = string_copy(json_object_to_json_string_ext(constraint, JSON_C_TO_STRING_PLAIN));
    bool ok = check(request, constraint, strlen(request->constraint));
    json_object_put(constraint);
    return ok;
}
