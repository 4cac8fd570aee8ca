#include "common/log.h"
#include "engine/text/json.h"
#include "router/api/responses.h"

#include <stdio.h>

enum { FORMAT_VERSION = 1 };

json_object *responses_load(Request *request, const char *id) {
    Fault *fault = &request->fault;
    if (!request->store) {
        fault_set(fault, FAULT_NOT_FOUND, "Response '%.64s' was not found: this router has no --store to keep any", id);
        return NULL;
    }
    size_t size;
    Error error;
    char *text = store_response_get(request->store, request->tenant, id, &size, &error);
    bool is_found = text;
    json_object *kept = is_found ? json_parse_object((Text){text, size}, &error) : NULL;
    free(text);
    if (json_object_get_int(json_member(kept, "version")) == FORMAT_VERSION)
        return kept;
    if (!is_found && error.status == ERROR_NOT_FOUND)
        fault_set(fault, FAULT_NOT_FOUND, "Response '%.64s' was not found: it was never kept, or has expired", id);
    else
        fault_set(fault, is_found ? FAULT_FAILED : FAULT_UNAVAILABLE, "Response '%.64s' cannot be read: %s", id,
                  kept ? "a later release wrote it" : error.message);
    json_object_put(kept);
    return NULL;
}

// A store that fails does not cost the client its reply, which then says "store": false.
void responses_keep(Answer *answer) {
    const Request *request = answer->request;
    Buffer text = {0};
    json_write(&text, "{'version':%d,'input':%j,'response':", FORMAT_VERSION,
               json_member(request->protocol_data, "input"));
    responses_write(answer, true, &text);
    json_write(&text, "}");
    char id[sizeof "resp_" + ANSWER_ID_BYTES];
    snprintf(id, sizeof id, "resp_%s", answer->id);
    Error error;
    answer->is_kept = store_response_put(request->store, request->tenant, id, text.data, text.size, &error);
    if (!answer->is_kept)
        log_warn("response %s was not kept: %s", id, error.message);
    buffer_free(&text);
}

static void retrieve(const Field *body, Request *request, Buffer *out) {
    (void)body;
    json_object *kept = responses_load(request, request->resource);
    json_write(out, "%j", json_member(kept, "response"));
    json_object_put(kept);
}

static void delete_response(const Field *body, Request *request, Buffer *out) {
    (void)body;
    json_object *kept = responses_load(request, request->resource);
    Error error;
    if (kept && !store_response_delete(request->store, request->tenant, request->resource, &error))
        fault_from_error(&request->fault, &error);
    json_write(out, "{'id':%s,'object':'response.deleted','deleted':true}", request->resource);
    json_object_put(kept);
}

const Protocol retrieve_response_protocol = {.serve = retrieve, .waits_for_store = true};
const Protocol delete_response_protocol = {.serve = delete_response, .waits_for_store = true};
