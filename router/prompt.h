// From what a request asks to what a node is sent: tokens, marks, and the keys that place it. Slow; for workers.
// Failures are left in the request's fault.
#pragma once

#include "router/request.h"

// The conversation's tokens, however many, for the caller to free.
bool prompt_render(Request *request, ChatPrompt *rendered);

// Makes `request->prompts` ready to send: the conversation's one, or the raw ones, whose tokens are there already.
bool prompt_prepare(Request *request);
