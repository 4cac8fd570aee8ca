#include "router/protocol.h"

#include "router/id_array.h"
#include "router/prompt.h"
#include <stdio.h>

void protocol_read(const Protocol *protocol, Text body, Request *request, Buffer *out) {
    json_object *with_ids = protocol->bulk_may_be_ids ? id_array_parse(body, protocol->bulk) : NULL;
    Field root = with_ids ? (Field){with_ids, &request->fault} : field_parse_body(body, &request->fault);
    if (!root.value)
        return;
    request->body = root.value;
    request->cache_salt = field_name(field_get(&root, "cache_salt"), "");
    request->cache_key = field_name(field_get(&root, "prompt_cache_key"), "");
    request->choices_per_prompt = 1;
    if (protocol->serve) {
        protocol->serve(&root, request, out);
    } else if (request_choose_model(request, &root)) {
        protocol->read(&root, request);
        if (!request->fault.kind)
            prompt_prepare(request);
        if (request->fault.kind == FAULT_CONTEXT)
            snprintf(request->fault.field, sizeof request->fault.field, "%s", protocol->bulk);
    }
    request_drop_messages(request);
    if (protocol->bulk)
        json_object_object_del(request->body, protocol->bulk);
}
