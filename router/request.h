// A client's request, in no protocol's terms. A worker fills it in: a protocol's reader says what is asked, and
// prompt.h turns that into tokens. From then on it is read-only, and belongs to the loop's thread.
#pragma once

#include "engine/sampling.h"
#include "router/catalog.h"
#include "router/field.h"
#include "router/placement.h"
#include "router/token_cache.h"
#include "statestore/client.h"

typedef struct {
    TokenList tokens;
    bool in_reasoning;
    ARRAY(Node__Mark) marks; // none for a raw prompt
    Key conversation;
    uint64_t opening;
    ARRAY(Waypoint) waypoints;
} Prompt;

typedef enum { TOOLS_AUTO, TOOLS_NONE, TOOLS_REQUIRED, TOOLS_NAMED } ToolChoice;
#define TOOL_CHOICES "auto|none|required" // as OpenAI spells the first three
typedef enum { FORMAT_TEXT, FORMAT_JSON_OBJECT, FORMAT_JSON_SCHEMA } OutputFormat;

typedef struct {
    // ---- Known before it is read
    const char *tenant;
    OfferList offers;
    TokenCache *token_cache;
    StoreClient *store; // NULL when the router has none
    char *resource;     // the end of a path such as /v1/responses/ID, or NULL
    bool truncates;     // drop the oldest turns of a chat that is too long
    Fault fault;
    json_object *body; // strings below point into it
    Offer offer;       // the model asked for

    // ---- What to read: a conversation, or raw prompts
    bool is_chat;
    Conversation conversation; // its `messages` are set, from the two lists below, when it is rendered
    ARRAY(ChatMessage) messages;
    ARRAY(ChatCall) calls;
    json_object *scratch; // an array: what those lists point into, besides the body
    ARRAY(Prompt) prompts;
    const char *cache_salt, *cache_key;

    // ---- What to generate
    int choices_per_prompt;
    int max_tokens; // 0 for as many as the context holds
    Sampling sampling;
    ARRAY(int32_t) bias_tokens;
    ARRAY(float) bias_values;
    ARRAY(Text) stops;
    bool ignore_eos;
    ToolChoice tool_choice;
    json_object *callable; // an array of the tools that may be called, or NULL for all
    bool single_call;
    OutputFormat format;
    json_object *schema;
    char *constraint; // those five as a node takes them; NULL if the reply is free

    // ---- What to send back
    bool stream, stream_usage, logprobs, token_ids, tokens_as_ids, echo;
    bool keeps;                 // the reply is to be stored
    json_object *protocol_data; // the protocol's own, released with the request
} Request;

// Sets `offer` from the body's "model", and the sampling to that model's defaults.
bool request_choose_model(Request *request, const Field *body);

// The message is valid until the next one is added.
ChatMessage *request_add_message(Request *request, ChatRole role, Text content);
// Adds a call to the last message. Its arguments must be held, or part of the body.
void request_add_call(Request *request, ChatCall call);
// These keep something until the conversation has been rendered. The first takes over the caller's reference.
json_object *request_hold(Request *request, json_object *value);
Text request_hold_text(Request *request, Text text);

// Takes over the caller's reference to {"type": "function", "function": {"name": ...}}.
void request_add_tool(Request *request, json_object *tool);
// NULL if there is none of that name. Not after a fault, when a tool may be malformed.
json_object *request_find_tool(const Request *request, const char *name);

// Lets go of the conversation's text, once it is tokens.
void request_drop_messages(Request *request);
void request_free(Request *request);
