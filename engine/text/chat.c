#include "engine/text/chat.h"

#include "common/memory.h"
#include "engine/text/json.h"
#include "engine/text/template.h"

struct ChatFormat {
    const Tokenizer *tokenizer;
    ChatVariant variant;
    int header_tokens; // of "<|im_start|>assistant\n"
};

// Text waits in `pending` until an added token ends it, since tokens merge across the seam between the format's own
// text and the caller's.
typedef struct {
    const ChatFormat *format;
    const Conversation *conversation;
    ChatPrompt *prompt;
    Buffer pending;
    int last_query;
    bool thinks, preserves;
    bool ok;
    Error *error;
} Writer;

static void flush(Writer *writer) {
    const Conversation *conversation = writer->conversation;
    Text text = text_of_buffer(&writer->pending);
    TokenList *tokens = &writer->prompt->tokens;
    if (writer->ok && text.length)
        writer->ok = conversation->encode
                         ? conversation->encode(conversation->context, text, tokens, writer->error)
                         : tokenizer_encode(writer->format->tokenizer, text, MATCH_NONE, tokens, writer->error);
    buffer_truncate(&writer->pending, 0);
}

static void put(Writer *writer, Text text, AddedMatch match) {
    const Tokenizer *tokenizer = writer->format->tokenizer;
    size_t offset;
    for (int32_t token; (token = tokenizer_find_added(tokenizer, text, match, &offset)) >= 0;) {
        text_append(&writer->pending, text_before(text, offset));
        flush(writer);
        token_list_add(&writer->prompt->tokens, token);
        text = text_from(text, offset + tokenizer_bytes(tokenizer, token).length);
    }
    text_append(&writer->pending, text);
}

static void put_markup(Writer *writer, const char *markup) {
    put(writer, text_of_string(markup), MATCH_ALL);
}

static void add_mark(Writer *writer, int position, unsigned kinds, int message) {
    writer->prompt->marks[writer->prompt->mark_count++] = (ChatMark){position, kinds, message};
}

static void end_turn(Writer *writer, unsigned kinds, int message) {
    put_markup(writer, "<|im_end|>\n");
    flush(writer);
    add_mark(writer, writer->prompt->tokens.count, MARK_TURN_END | kinds, message);
}

static bool is_wrapped_result(Text content) {
    return text_starts_with(content, TEXT("<tool_response>")) && text_ends_with(content, TEXT("</tool_response>"));
}

static Text effort_passage(const Writer *writer) {
    const ChatVariant *variant = &writer->format->variant;
    ChatEffort effort = writer->conversation->effort;
    if (!writer->thinks || effort == EFFORT_MEDIUM)
        return TEXT("");
    return text_of_buffer(effort == EFFORT_LOW ? &variant->effort_low : &variant->effort_high);
}

static void put_tools(Writer *writer) {
    json_object *tools = writer->conversation->tools;
    const ChatVariant *variant = &writer->format->variant;
    if (!variant->tools_opening.size || !variant->tools_closing.size)
        writer->ok = error_set(writer->error, ERROR_INVALID,
                               "tools cannot be used: the model's chat template lacks the official tool passages");
    put(writer, text_of_buffer(&variant->tools_opening), MATCH_TAGS);
    for (size_t i = 0; i < json_item_count(tools) - writer->conversation->unlisted_tools; i++) {
        put_markup(writer, "\n");
        json_spell(&writer->pending, json_object_array_get_idx(tools, i));
    }
    put_markup(writer, "\n</tools>");
    put(writer, text_of_buffer(&variant->tools_closing), MATCH_TAGS);
}

// Returns how many messages the turn took.
static int put_system_turn(Writer *writer) {
    const Conversation *conversation = writer->conversation;
    Buffer text = {0};
    int count = 0;
    for (; count < conversation->message_count && conversation->messages[count].role == ROLE_SYSTEM; count++) {
        text_append(&text, count ? TEXT("\n") : TEXT(""));
        text_append(&text, text_trim(conversation->messages[count].content));
    }
    Text effort = effort_passage(writer);
    bool has_tools = json_item_count(conversation->tools) > 0;
    if (effort.length || has_tools || text.size || (count && !writer->format->variant.omits_empty_system)) {
        put_markup(writer, "<|im_start|>system\n");
        put(writer, effort, MATCH_TAGS);
        if (has_tools) {
            put_markup(writer, effort.length ? "\n\n" : "");
            put_tools(writer);
        }
        put_markup(writer, text.size && (effort.length || has_tools) ? "\n\n" : "");
        put(writer, text_of_buffer(&text), MATCH_TAGS);
        end_turn(writer, MARK_SYSTEM_END, count - 1);
    }
    buffer_free(&text);
    return count;
}

static void put_value(Writer *writer, json_object *value) {
    JsonType type = json_type_of(value);
    if (type == JSON_STRING)
        put(writer, json_string(value), MATCH_NONE);
    else if (writer->format->variant.has_python_scalars && (type == JSON_NULL || type == JSON_BOOLEAN))
        put(writer, json_python_word(value), MATCH_NONE);
    else
        json_spell(&writer->pending, value);
}

static void put_call(Writer *writer, const ChatCall *call) {
    if (call->arguments && json_type_of(call->arguments) != JSON_OBJECT) {
        writer->ok = error_set(writer->error, ERROR_INVALID, "a tool call's arguments must be a JSON object");
        return;
    }
    put_markup(writer, "<tool_call>\n<function=");
    put(writer, call->name, MATCH_NONE);
    put_markup(writer, ">\n");
    for (struct lh_entry *entry = json_first_member(call->arguments); entry; entry = entry->next) {
        put_markup(writer, "<parameter=");
        put(writer, text_of_string(lh_entry_k(entry)), MATCH_NONE);
        put_markup(writer, ">\n");
        put_value(writer, lh_entry_v(entry));
        put_markup(writer, "\n</parameter>\n");
    }
    put_markup(writer, "</function>\n</tool_call>");
}

static void put_header(Writer *writer, int index) {
    bool follows_query = writer->last_query >= 0 && index > writer->last_query;
    for (int i = index - 1; follows_query && i > writer->last_query; i--)
        follows_query = writer->conversation->messages[i].role != ROLE_ASSISTANT;
    add_mark(writer, writer->prompt->tokens.count + writer->format->header_tokens,
             MARK_ASSISTANT_HEADER | (follows_query ? MARK_QUERY_HEADER : 0), index);
    put_markup(writer, "<|im_start|>assistant\n");
}

// All of the turn but its end.
static void put_assistant(Writer *writer, int index, bool is_open) {
    const ChatMessage *message = &writer->conversation->messages[index];
    Text content = text_trim(message->content), reasoning = message->reasoning;
    if (!reasoning.bytes && writer->format->variant.cuts_reasoning && text_contains(content, TEXT("</think>"))) {
        reasoning = text_after_last(text_before(content, text_find(content, TEXT("</think>"))), TEXT("<think>"));
        content = text_skip(text_after_last(content, TEXT("</think>")), "\n");
    }
    if (is_open && content.length) // the reply goes on from the very last character
        content.length = (size_t)(message->content.bytes + message->content.length - content.bytes);
    put_header(writer, index);
    if (writer->preserves || index > writer->last_query) {
        put_markup(writer, "<think>\n");
        put(writer, text_trim(reasoning), MATCH_TAGS);
        put_markup(writer, "\n</think>\n\n");
    }
    put(writer, content, MATCH_TAGS);
    for (int i = 0; i < message->call_count; i++) {
        put_markup(writer, i ? "\n" : content.length ? "\n\n" : "");
        put_call(writer, &message->calls[i]);
    }
}

static bool has_role(const Conversation *conversation, int index, ChatRole role) {
    return index >= 0 && index < conversation->message_count && conversation->messages[index].role == role;
}

static void put_messages(Writer *writer, int first, int end) {
    const Conversation *conversation = writer->conversation;
    unsigned first_user = MARK_FIRST_USER_END;
    for (int i = first; i < end && writer->ok; i++) {
        Text content = text_trim(conversation->messages[i].content);
        switch (conversation->messages[i].role) {
        case ROLE_SYSTEM:
            put_markup(writer, "<|im_start|>system\n");
            put(writer, content, MATCH_TAGS);
            end_turn(writer, 0, i);
            break;
        case ROLE_USER:
            put_markup(writer, "<|im_start|>user\n");
            put(writer, content, is_wrapped_result(content) ? MATCH_TAGS : MATCH_NONE);
            end_turn(writer, first_user, i);
            first_user = 0;
            break;
        case ROLE_ASSISTANT:
            put_assistant(writer, i, false);
            end_turn(writer, 0, i);
            break;
        case ROLE_TOOL:
            put_markup(writer, has_role(conversation, i - 1, ROLE_TOOL) ? "" : "<|im_start|>user");
            put_markup(writer, "\n<tool_response>\n");
            put(writer, content, MATCH_NONE);
            put_markup(writer, "\n</tool_response>");
            if (!has_role(conversation, i + 1, ROLE_TOOL))
                end_turn(writer, 0, i);
            break;
        }
    }
}

static int find_last_query(const Conversation *conversation) {
    int index = conversation->message_count - 1;
    while (index >= 0 && (conversation->messages[index].role != ROLE_USER ||
                          is_wrapped_result(text_trim(conversation->messages[index].content))))
        index--;
    return index;
}

static bool is_on(ChatSwitch value, bool by_default) {
    return value == SWITCH_DEFAULT ? by_default : value == SWITCH_ON;
}

bool chat_render(const ChatFormat *format, const Conversation *conversation, ChatPrompt *prompt, Error *error) {
    *prompt = (ChatPrompt){0};
    int count = conversation->message_count;
    if (count <= 0)
        return error_set(error, ERROR_INVALID, "a conversation needs at least one message");
    if (conversation->continues && !has_role(conversation, count - 1, ROLE_ASSISTANT))
        return error_set(error, ERROR_INVALID, "only an assistant's message can be continued");
    const ChatVariant *variant = &format->variant;
    Writer writer = {
        .format = format,
        .conversation = conversation,
        .prompt = prompt,
        .last_query = find_last_query(conversation),
        .thinks = is_on(conversation->thinking, variant->thinks_by_default),
        .preserves = variant->can_preserve && is_on(conversation->preserve_thinking, variant->preserves_by_default),
        .ok = true,
        .error = error,
    };
    prompt->marks = memory_zeroed(2 * (size_t)count + 2, sizeof *prompt->marks);
    put_messages(&writer, put_system_turn(&writer), count - conversation->continues);
    if (conversation->continues) {
        put_assistant(&writer, count - 1, true);
    } else {
        put_header(&writer, count);
        put_markup(&writer, writer.thinks ? "<think>\n" : "<think>\n\n</think>\n\n");
        prompt->in_reasoning = writer.thinks;
    }
    flush(&writer);
    buffer_free(&writer.pending);
    if (!writer.ok)
        chat_prompt_free(prompt);
    return writer.ok;
}

void chat_prompt_free(ChatPrompt *prompt) {
    token_list_free(&prompt->tokens);
    free(prompt->marks);
    *prompt = (ChatPrompt){0};
}

int chat_prompt_mark(const ChatPrompt *prompt, ChatMarkKind kind) {
    for (int i = prompt->mark_count - 1; i >= 0; i--)
        if (prompt->marks[i].kinds & kind)
            return prompt->marks[i].position;
    return 0;
}

static bool check_tokens(const Tokenizer *tokenizer, Error *error) {
    static const char *const needed[] = {"<|im_start|>", "<|im_end|>",   "<think>",         "</think>",
                                         "<tool_call>",  "</tool_call>", "<tool_response>", "</tool_response>"};
    for (size_t i = 0; i < COUNT_OF(needed); i++)
        if (tokenizer_added(tokenizer, needed[i]) < 0)
            return error_set(error, ERROR_INVALID, "the model's vocabulary has no %s token", needed[i]);
    return true;
}

ChatFormat *chat_format_open(const Tokenizer *tokenizer, Text chat_template, Error *error) {
    ChatFormat *format = memory_zeroed(1, sizeof *format);
    TokenList header = {0};
    bool ok = chat_variant_read(&format->variant, chat_template, error) && check_tokens(tokenizer, error) &&
              tokenizer_encode(tokenizer, TEXT("<|im_start|>assistant\n"), MATCH_ALL, &header, error);
    format->tokenizer = tokenizer;
    format->header_tokens = header.count;
    token_list_free(&header);
    if (ok)
        return format;
    chat_format_close(format);
    return NULL;
}

void chat_format_close(ChatFormat *format) {
    if (format)
        chat_variant_free(&format->variant);
    free(format);
}
