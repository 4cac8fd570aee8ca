// The family's chat format: a conversation, in no protocol's terms, becomes token ids and the marks at which
// checkpoints pay. The variant and the fixed passages come from the file's template, which is read but never run.
//
// It departs from the official templates in three ways:
// - Text stays text. Nothing that a caller sends can spell a control token, and <think>, <tool_call> and the like are
//   recognised only in system and assistant text, and around a user message wholly wrapped in <tool_response>.
// - Leading system messages are joined with a newline; a later one is a system turn in its place.
// - A conversation needs no user message.
#pragma once

#include "engine/text/tokenizer.h"

#include <json-c/json_object.h>

typedef struct ChatFormat ChatFormat;

typedef enum { ROLE_SYSTEM, ROLE_USER, ROLE_ASSISTANT, ROLE_TOOL } ChatRole; // "developer" is ROLE_SYSTEM

typedef struct {
    Text name;
    json_object *arguments; // an object, or NULL for none
    Text id;                // not rendered
} ChatCall;

typedef struct {
    ChatRole role;
    Text content;   // its text parts, joined with nothing between
    Text reasoning; // assistant only. With NULL bytes, it is whatever precedes </think> in the content
    const ChatCall *calls;
    int call_count;
    Text call_id; // of the call that a tool's result answers; not rendered
} ChatMessage;

typedef enum { SWITCH_DEFAULT, SWITCH_OFF, SWITCH_ON } ChatSwitch;                  // the default is the template's
typedef enum { EFFORT_DEFAULT, EFFORT_LOW, EFFORT_MEDIUM, EFFORT_HIGH } ChatEffort; // ignored by templates before 3.8

typedef struct {
    const ChatMessage *messages;
    int message_count;
    json_object *tools;    // NULL, or an array of {"type": "function", "function": {"name", "parameters", ...}}
    size_t unlisted_tools; // so many at its end are left out of the system turn
    ChatSwitch thinking, preserve_thinking;
    ChatEffort effort;
    bool continues; // the last message is the assistant's, and the reply goes on from its content
    // May be NULL. Stands in for tokenizer_encode() with MATCH_NONE, for a caller that remembers earlier turns.
    bool (*encode)(void *context, Text text, TokenList *tokens, Error *error);
    void *context;
} Conversation;

typedef enum {
    MARK_TURN_END = 1,         // after a turn's <|im_end|> and newline; consecutive tool results are one turn
    MARK_SYSTEM_END = 2,       // the turn is the opening system turn
    MARK_FIRST_USER_END = 4,   // the turn is the first user message
    MARK_ASSISTANT_HEADER = 8, // after "<|im_start|>assistant\n"; the last one is the reply's
    MARK_QUERY_HEADER = 16,    // the first header after the last real user message: the next one re-renders from here
} ChatMarkKind;

typedef struct {
    int position;   // tokens before the mark
    unsigned kinds; // ChatMarkKind bits
    int message;    // the turn's last message: -1 for a system turn made of none, message_count for the reply
} ChatMark;

typedef struct {
    TokenList tokens;
    ChatMark *marks; // by rising position
    int mark_count;
    bool in_reasoning; // the reply starts inside <think>
} ChatPrompt;

// Fails if the template is not of this family. The tokenizer must outlive the format; the template need not.
// A ChatFormat is read-only and any thread may use it.
ChatFormat *chat_format_open(const Tokenizer *tokenizer, Text chat_template, Error *error);
void chat_format_close(ChatFormat *format);

// Fills `prompt`, which is left empty on failure. No other thread may use the conversation's JSON meanwhile.
bool chat_render(const ChatFormat *format, const Conversation *conversation, ChatPrompt *prompt, Error *error);
void chat_prompt_free(ChatPrompt *prompt);

// The position of the last mark of this kind, or 0 if there is none.
int chat_prompt_mark(const ChatPrompt *prompt, ChatMarkKind kind);
