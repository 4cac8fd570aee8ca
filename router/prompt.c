#include "router/prompt.h"

#include "router/constraint.h"
#include "router/limits.h"

#include <stdio.h>
#include <xxhash.h>

enum {
    RAW_OPENING_TOKENS = 64,
    TRUNCATION_STEPS = 4, // history is dropped a quarter of the context at a time
    REPLY_SHARE = 8,      // and so as to leave an eighth of it for the reply, or max_tokens if that is less
};

typedef struct {
    const Request *request;
    Key scope;
} Encoder;

static Key key_for(const Request *request, const int32_t *tokens, int count) {
    KeyOwner owner = {request->tenant, request->cache_salt, strlen(request->cache_salt)};
    return key_conversation(&owner, tokens, count);
}

static bool encode(void *context, Text text, TokenList *tokens, Error *error) {
    const Encoder *encoder = context;
    const Request *request = encoder->request;
    return token_cache_encode(request->token_cache, &encoder->scope, request->offer.model->tokenizer, text, tokens,
                              error);
}

static bool render(const Request *request, ChatPrompt *rendered, Fault *fault) {
    Conversation conversation = request->conversation;
    conversation.encode = encode;
    conversation.context = &(Encoder){request, key_for(request, &(int32_t){0}, 0)};
    Error error;
    return chat_render(request->offer.model->format, &conversation, rendered, &error) ||
           fault_from_error(fault, &error);
}

// The chat format has no ids, so the model can match results to calls only by their order. Clients may send them in
// the order in which they finished.
static void order_results(ChatMessage *caller, const ChatMessage *end) {
    ChatMessage *place = caller + 1;
    for (int i = 0; i < caller->call_count && caller->call_count <= MAX_TOOLS; i++) {
        for (ChatMessage *at = place; at < end && at - caller <= caller->call_count && at->role == ROLE_TOOL; at++) {
            if (!text_equals(at->call_id, caller->calls[i].id))
                continue;
            ChatMessage result = *at;
            memmove(place + 1, place, (size_t)(at - place) * sizeof *place);
            *place++ = result;
            break;
        }
    }
}

bool prompt_render(Request *request, ChatPrompt *rendered) {
    const ServedModel *model = request->offer.model;
    if (!model->format)
        return fault_set(&request->fault, FAULT_INVALID, "The model %s cannot chat (%s); use /v1/completions",
                         model->name, model->format_error);
    size_t calls = 0;
    for (size_t i = 0; i < request->messages.count; i++) {
        ChatMessage *message = &request->messages.items[i];
        message->calls = message->call_count ? &request->calls.items[calls] : NULL;
        calls += (size_t)message->call_count;
        order_results(message, request->messages.items + request->messages.count);
    }
    request->conversation.messages = request->messages.items;
    request->conversation.message_count = (int)request->messages.count;
    return render(request, rendered, &request->fault);
}

// The user message to start from so that at least `excess` tokens go, or 0. Cuts move in large steps, so that the
// turns between two steps share a prefix and hit the cache.
static int find_cut(const Request *request, const ChatPrompt *rendered, int excess) {
    int step = request->offer.context / TRUNCATION_STEPS + 1, wanted = (excess + step - 1) / step * step;
    int start = chat_prompt_mark(rendered, MARK_SYSTEM_END), cut = 0;
    for (const ChatMark *mark = rendered->marks; mark < rendered->marks + rendered->mark_count; mark++) {
        int next = mark->message + 1;
        if (!(mark->kinds & MARK_TURN_END) || mark->position <= start || next >= request->conversation.message_count ||
            request->messages.items[next].role != ROLE_USER)
            continue;
        cut = next;
        if (mark->position - start >= wanted)
            break;
    }
    return cut;
}

static bool drop_oldest_turns(Request *request, ChatPrompt *rendered) {
    int room = request->offer.context / REPLY_SHARE + 1;
    if (request->max_tokens && request->max_tokens < room)
        room = request->max_tokens;
    int excess = rendered->tokens.count + room - request->offer.context;
    int cut = excess > 0 ? find_cut(request, rendered, excess) : 0;
    if (!cut)
        return true;
    ChatMessage *messages = request->messages.items;
    int kept = 0;
    for (int i = 0; i < request->conversation.message_count; i++)
        if (i >= cut || (i == kept && messages[i].role == ROLE_SYSTEM))
            messages[kept++] = messages[i];
    request->conversation.message_count = kept;
    chat_prompt_free(rendered);
    return render(request, rendered, &request->fault);
}

static void add_mark(Prompt *prompt, Node__Mark__Kind kind, const ChatMark *from) {
    Node__Mark mark = NODE__MARK__INIT;
    mark.kind = kind;
    mark.position = (uint32_t)from->position;
    mark.has_message = (from->kinds & MARK_TURN_END) && from->message >= 0;
    mark.message = (uint32_t)from->message;
    array_push(&prompt->marks, mark);
}

static void add_waypoint(Prompt *prompt, int position) {
    size_t count = prompt->waypoints.count;
    Waypoint last = count ? prompt->waypoints.items[count - 1] : (Waypoint){prompt->opening, 0};
    size_t size = (size_t)(position - last.position) * sizeof(int32_t);
    array_push(&prompt->waypoints,
               (Waypoint){XXH3_64bits_withSeed(prompt->tokens.ids + last.position, size, last.key), position});
}

static void name_opening(const Request *request, Prompt *prompt, int token_count) {
    prompt->conversation = key_for(request, prompt->tokens.ids, token_count);
    prompt->opening = key_score(&prompt->conversation, request->cache_key, strlen(request->cache_key));
}

static void mark_chat(const Request *request, Prompt *prompt, const ChatPrompt *rendered) {
    int opening = chat_prompt_mark(rendered, MARK_FIRST_USER_END);
    int reply = chat_prompt_mark(rendered, MARK_ASSISTANT_HEADER);
    name_opening(request, prompt, opening ? opening : reply);
    for (const ChatMark *mark = rendered->marks; mark < rendered->marks + rendered->mark_count; mark++) {
        if (mark->kinds & MARK_TURN_END)
            add_mark(prompt, mark->kinds & MARK_SYSTEM_END ? NODE__MARK__KIND__SYSTEM : NODE__MARK__KIND__MESSAGE,
                     mark);
        else if (mark->position == reply)
            add_mark(prompt, NODE__MARK__KIND__REPLY, mark);
        else if (mark->kinds & MARK_QUERY_HEADER)
            add_mark(prompt, NODE__MARK__KIND__QUERY, mark);
        if (mark->kinds & MARK_ASSISTANT_HEADER)
            add_waypoint(prompt, mark->position);
    }
}

static bool prepare_chat(Request *request) {
    ChatPrompt rendered = {0};
    if (!prompt_render(request, &rendered) || (request->truncates && !drop_oldest_turns(request, &rendered)))
        return false;
    Prompt prompt = {.tokens = rendered.tokens, .in_reasoning = rendered.in_reasoning};
    mark_chat(request, &prompt, &rendered);
    array_push(&request->prompts, prompt);
    rendered.tokens = (TokenList){0};
    chat_prompt_free(&rendered);
    return true;
}

// A raw prompt has no messages, so blocks stand in for them.
static void prepare_raw(const Request *request, Prompt *prompt) {
    int count = prompt->tokens.count;
    name_opening(request, prompt, count < RAW_OPENING_TOKENS ? count : RAW_OPENING_TOKENS);
    add_waypoint(prompt, 0);
    for (int position = KEY_BLOCK_TOKENS; position <= count; position += KEY_BLOCK_TOKENS)
        add_waypoint(prompt, position);
}

// Agents recognise this sentence, which is OpenAI's, and compact their history.
static bool check_length(Request *request, const Prompt *prompt) {
    if (prompt->tokens.count < request->offer.context)
        return true;
    request->fault.prompt_tokens = prompt->tokens.count;
    request->fault.context = request->offer.context;
    return fault_set(&request->fault, FAULT_CONTEXT,
                     "This model's maximum context length is %d tokens. However, your prompt has %d tokens, which "
                     "exceeds the context window or leaves no room for a reply. Please reduce its length.",
                     request->offer.context, prompt->tokens.count);
}

bool prompt_prepare(Request *request) {
    if (request->is_chat && !prepare_chat(request))
        return false;
    for (size_t i = 0; i < request->prompts.count; i++) {
        if (!check_length(request, &request->prompts.items[i]))
            return false;
        if (!request->is_chat)
            prepare_raw(request, &request->prompts.items[i]);
    }
    return constraint_prepare(request);
}
