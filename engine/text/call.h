// Reads one tool call, from after <tool_call> to </function>, and sends it as a name and pieces of a JSON object.
//
// A value is raw text, so nothing escapes a "</parameter>" inside it. That tag therefore ends a value only when the
// next tag of the call follows it.
#pragma once

#include "engine/text/reply.h"
#include "engine/text/text.h"

typedef enum {
    CALL_NAME, // nothing has been sent yet
    CALL_BETWEEN,
    CALL_VALUE_START,
    CALL_VALUE,
    CALL_DONE,     // `unread` is what came after the call
    CALL_REJECTED, // it was no call; `unread` is all that came
} CallState;

typedef struct {
    const ReplyOptions *options;
    int index;
    CallState state;
    Buffer unread;
    json_object *parameters; // the tool's schema, if it is declared
    int argument_count;
    unsigned types; // that the value may have
    bool is_framed; // the value began on a line of its own
    bool is_string; // and so is sent as it comes; any other value waits in `value` for its end
    Buffer value;
    Buffer out;
} CallParser;

// Whether a function or a parameter of this name would be read back.
bool call_can_name(Text name);

// `call` is {0} or has been used before.
void call_start(CallParser *call, const ReplyOptions *options, int index);
void call_feed(CallParser *call, Text text);
// At the reply's end. If that is `complete`, an unfinished call is closed as it stands.
void call_finish(CallParser *call, bool complete);
void call_free(CallParser *call);
