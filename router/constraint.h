// What a request asks of its reply's form: JSON, forced or strict tool calls, or no calls.
#pragma once

#include "router/request.h"

// Sets the request's `constraint`, having checked that a node can enforce it. The prompt is not changed, so asking for
// a form on one turn costs no cache.
bool constraint_prepare(Request *request);
