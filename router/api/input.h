// The pieces of a request that several protocols spell alike. Failures are left in the request's fault.
#pragma once

#include "router/limits.h"
#include "router/request.h"

// "stream", the sampling fields, and those that go beyond OpenAI's.
void input_read_options(const Field *body, Request *request);
void input_read_max_tokens(Field field, Request *request);
// A string, or an array of them.
void input_read_stops(Field field, Request *request);
// An effort from "none" to "max". It also turns thinking on or off.
void input_read_effort(Field field, Request *request);
// "chat_template_kwargs", which beats what the protocol's own fields have said.
void input_read_template_switches(const Field *body, Request *request);
// {"type": "text" | "json_object" | "json_schema"}. `holder` is the object that has the "schema".
void input_read_format(const Field *format, const Field *holder, Request *request);
// An array of token ids.
void input_read_tokens(Field array, const Request *request, TokenList *tokens);

// The text of a message: a string, or an array of parts.
Text input_content(Field content, ChatRole role, Request *request);
// Appends one part's text. A part of another kind is refused, or, in a tool's result, replaced by a note.
void input_append_part(const Field *part, ChatRole role, Buffer *text);

// Adds a past call, whose arguments are an object or the JSON text of one, to the last message.
void input_add_call(Field id, Text name, Field arguments, Request *request);
void input_add_result(Field call_id, Field content, Request *request);

// A name that the chat format can spell.
const char *input_tool_name(Field field);
// Declares a function. `parameters` may be NULL; the request takes a reference.
json_object *input_add_tool(Request *request, const char *name, Text description, json_object *parameters,
                            bool is_strict);
// These come after the tools. `blamed` is the field that asks.
void input_choose_tools(Field blamed, ToolChoice choice, Request *request);
void input_force_tool(Field blamed, const char *name, Request *request);
// Lets only the "tools" that `allowed` lists be called, and takes its "mode".
typedef const char *ToolNameReader(const Field *tool, const Request *request);
void input_allow_tools(const Field *allowed, ToolNameReader *read_name, Request *request);
