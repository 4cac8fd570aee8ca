// OpenAI's Responses: what its three files share. responses_input.c reads, responses.c writes, and responses_store.c
// keeps. A kept response holds its whole history, so it needs no other to be there.
#pragma once

#include "router/api/protocols.h"

// Sets the request's `protocol_data` to an object with:
//   "tools"  by the name that the model sees, each one's "name", its "namespace" if any, and "custom"
//   "input"  only if the response is to be kept: every item that the model was given, but for the instructions
void responses_read(const Field *body, Request *request);

// The response as the API shows it, once its choice has ended.
void responses_write(const Answer *answer, bool is_kept, Buffer *out);

// These block. The first gives {"input": [...], "response": {...}}, for the caller to release, or sets the fault.
json_object *responses_load(Request *request, const char *id);
void responses_keep(Answer *answer);
