// Turns a reply's tokens, as they come, into events: reasoning, content and tool calls. An unstreamed reply is the
// same events joined. Every event's text is valid UTF-8 (U+FFFD stands for bytes that are not), and text is held back
// only while it may be part of a character, a stop string, a tag or the whitespace around one.
// One thread at a time may use a parser.
#pragma once

#include "engine/text/tokenizer.h"

#include <json-c/json_object.h>

typedef struct ReplyParser ReplyParser;

typedef enum {
    REPLY_REASONING,
    REPLY_CONTENT,
    REPLY_CALL,      // a call begins; the text is the function's name
    REPLY_ARGUMENTS, // the call's pieces join to a JSON object, typed by the tool's schema, unless the reply is cut
} ReplyEventKind;

typedef struct {
    ReplyEventKind kind;
    Text text; // never empty; lasts until the sink returns
    int call;  // for REPLY_CALL and REPLY_ARGUMENTS, from 0; a call's events are never mixed with others
} ReplyEvent;

typedef void ReplySink(void *context, const ReplyEvent *event);

// What the pointers refer to must outlive the parser.
typedef struct {
    bool raw;           // all is content, tags included, and nothing is trimmed: for plain completions
    bool in_reasoning;  // ChatPrompt.in_reasoning
    json_object *tools; // as in Conversation. With NULL, a call is only text
    const Text *stops;  // strings that end the reply when the content has one; it is left out
    int stop_count;
    ReplySink *sink;
    void *context;
} ReplyOptions;

typedef struct {
    int stop; // the stop string that was met, or -1
    int call_count;
    int reasoning_tokens;
} ReplySummary;

// The tokenizer must outlive the parser.
ReplyParser *reply_open(const Tokenizer *tokenizer, const ReplyOptions *options);
void reply_close(ReplyParser *parser);

// Returns false once a stop string has been met; later tokens are ignored. Control tokens give no text and do not end
// the reply, so the stop token may be pushed or not.
bool reply_push(ReplyParser *parser, int32_t token);

// Sends what was held back. `complete` says that the model ended its turn, rather than being cut short.
ReplySummary reply_finish(ReplyParser *parser, bool complete);
