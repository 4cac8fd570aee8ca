#include "router/request.h"

#include <openssl/rand.h>

bool request_choose_model(Request *request, const Field *body) {
    const char *name = field_name(field_get(body, "model"), "");
    if (request->fault.kind || !offers_choose(&request->offers, name, &request->offer, &request->fault))
        return false;
    const ServedModel *model = request->offer.model;
    request->sampling = (Sampling){
        .temperature = model->temperature, .top_k = model->top_k, .top_p = model->top_p, .repetition_penalty = 1};
    RAND_bytes((uint8_t *)&request->sampling.seed, sizeof request->sampling.seed);
    return true;
}

ChatMessage *request_add_message(Request *request, ChatRole role, Text content) {
    array_push(&request->messages, (ChatMessage){.role = role, .content = content.bytes ? content : TEXT("")});
    return &request->messages.items[request->messages.count - 1];
}

void request_add_call(Request *request, ChatCall call) {
    array_push(&request->calls, call);
    request->messages.items[request->messages.count - 1].call_count++;
}

json_object *request_hold(Request *request, json_object *value) {
    if (!request->scratch)
        request->scratch = json_object_new_array();
    json_object_array_add(request->scratch, value);
    return value;
}

Text request_hold_text(Request *request, Text text) {
    json_object *copy = request_hold(request, json_object_new_string_len(text.bytes, (int)text.length));
    return (Text){json_object_get_string(copy), text.length};
}

void request_add_tool(Request *request, json_object *tool) {
    if (!request->conversation.tools)
        request->conversation.tools = json_object_new_array();
    json_object_array_add(request->conversation.tools, tool);
}

json_object *request_find_tool(const Request *request, const char *name) {
    json_object *tools = request->conversation.tools;
    for (size_t i = 0; tools && i < json_object_array_length(tools); i++) {
        json_object *tool = json_object_array_get_idx(tools, i), *function = json_object_object_get(tool, "function");
        if (strcmp(json_object_get_string(json_object_object_get(function, "name")), name) == 0)
            return tool;
    }
    return NULL;
}

void request_drop_messages(Request *request) {
    array_free(&request->messages);
    array_free(&request->calls);
    json_object_put(request->scratch);
    request->scratch = NULL;
    request->conversation.messages = NULL;
    request->conversation.message_count = 0;
}

void request_free(Request *request) {
    request_drop_messages(request);
    for (size_t i = 0; i < request->prompts.count; i++) {
        Prompt *prompt = &request->prompts.items[i];
        token_list_free(&prompt->tokens);
        array_free(&prompt->marks);
        array_free(&prompt->waypoints);
    }
    array_free(&request->prompts);
    array_free(&request->offers);
    array_free(&request->bias_tokens);
    array_free(&request->bias_values);
    array_free(&request->stops);
    free(request->constraint);
    json_object_put(request->conversation.tools);
    json_object_put(request->callable);
    json_object_put(request->protocol_data);
    json_object_put(request->body);
    free(request->resource);
}
