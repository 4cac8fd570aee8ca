#include "engine/text/call.h"

#include "engine/text/schema.h"

enum {
    MAX_NAME_BYTES = 256,
    MAX_GAP = 8,        // bytes of whitespace between two tags
    MAX_WORD_BYTES = 16 // more than "false" or "None" with any likely padding
};

// Whether text starts with something, when more of the text may come.
typedef enum { NO, MAYBE, YES } Match;

static Match match_tag(Text text, Text tag) {
    return text_starts_with(text, tag) ? YES : text_starts_with(tag, text) ? MAYBE : NO;
}

static Match either(Match a, Match b) {
    return a > b ? a : b;
}

static Text skip_gap(Text text) {
    Text start = text_before(text, text.length < MAX_GAP ? text.length : MAX_GAP);
    return text_from(text, start.length - text_skip(start, ASCII_SPACE).length);
}

// Matches `opening`, a name and ">", and moves *text past them.
static Match take_named_tag(Text *text, Text opening, Text *name) {
    Match match = match_tag(*text, opening);
    if (match != YES)
        return match;
    Text rest = text_from(*text, opening.length);
    for (size_t at = 0; at < rest.length; at++) {
        char byte = rest.bytes[at];
        if (at > MAX_NAME_BYTES || byte == '<' || (uint8_t)byte < ' ')
            return NO;
        if (byte == '>') {
            *name = text_before(rest, at);
            *text = text_from(rest, at + 1);
            return YES;
        }
    }
    return MAYBE;
}

bool call_can_name(Text name) {
    Text rest = name, shorter;
    return name.length <= MAX_NAME_BYTES && take_named_tag(&rest, TEXT(""), &shorter) == MAYBE;
}

static void send_event(const CallParser *call, ReplyEventKind kind, Text text) {
    if (text.length)
        call->options->sink(call->options->context, &(ReplyEvent){kind, text, call->index});
}

static void send_arguments(CallParser *call) {
    send_event(call, REPLY_ARGUMENTS, text_of_buffer(&call->out));
    buffer_truncate(&call->out, 0);
}

static void start_string(CallParser *call) {
    call->is_string = true;
    text_append(&call->out, TEXT("\""));
    json_escape(&call->out, text_of_buffer(&call->value));
}

static void add_to_value(CallParser *call, Text text) {
    if (call->is_string) {
        json_escape(&call->out, text);
        return;
    }
    text_append(&call->value, text);
    bool may_be_word = !(call->types & ~(unsigned)(JSON_STRING | JSON_NULL | JSON_BOOLEAN));
    if (call->types == JSON_STRING || (may_be_word && call->types & JSON_STRING && call->value.size > MAX_WORD_BYTES))
        start_string(call);
}

// Some templates teach the model Python's spelling.
static Text respell(Text value) {
    return text_equals(value, TEXT("True"))    ? TEXT("true")
           : text_equals(value, TEXT("False")) ? TEXT("false")
           : text_equals(value, TEXT("None"))  ? TEXT("null")
                                               : value;
}

// A value is JSON if it reads as a type that its schema allows, or as any type where a string is not allowed.
// Otherwise it is a string, so that the client sees what the model wrote and the call is not lost.
static void end_value(CallParser *call) {
    if (!call->is_string) {
        Text json = respell(text_skip_end(text_skip(text_of_buffer(&call->value), ASCII_SPACE), ASCII_SPACE));
        JsonType type = json_classify(json);
        if (call->types & JSON_STRING ? type != JSON_STRING && type & call->types : type != 0)
            text_append(&call->out, json);
        else
            start_string(call);
    }
    text_append(&call->out, call->is_string ? TEXT("\"") : TEXT(""));
    call->state = CALL_BETWEEN;
}

static void start_value(CallParser *call, Text key) {
    char terminated[MAX_NAME_BYTES + 1] = {0};
    memcpy(terminated, key.bytes, key.length);
    unsigned types = schema_parameter_types(call->parameters, terminated);
    call->types = types ? types : JSON_STRING;
    call->is_string = false;
    buffer_truncate(&call->value, 0);
    text_append(&call->out, call->argument_count++ ? TEXT(", \"") : TEXT("\""));
    json_escape(&call->out, key);
    text_append(&call->out, TEXT("\": "));
    call->state = CALL_VALUE_START;
}

static void end_call(CallParser *call) {
    text_append(&call->out, TEXT("}"));
    call->state = CALL_DONE;
}

// Each read_ function takes what it can from *text, and returns false when it needs more.
static bool read_name(CallParser *call, Text *text) {
    Text rest = skip_gap(*text), name = {0};
    Match match = take_named_tag(&rest, TEXT("<function="), &name);
    name = text_trim(name);
    if (match == YES && name.length) {
        *text = rest;
        call->parameters = json_member(schema_find_tool(call->options->tools, name), "parameters");
        send_event(call, REPLY_CALL, name);
        text_append(&call->out, TEXT("{"));
        call->state = CALL_BETWEEN;
    } else if (match != MAYBE) {
        call->state = CALL_REJECTED;
    }
    return match != MAYBE;
}

// Whatever is not a tag is passed over.
static bool read_between(CallParser *call, Text *text) {
    Text key, closers[] = {TEXT("</function>"), TEXT("</tool_call>")};
    Match match = take_named_tag(text, TEXT("<parameter="), &key);
    if (match == YES) {
        start_value(call, key);
        return true;
    }
    for (int i = 0; i < 2 && match != YES; i++) {
        match = either(match, match_tag(*text, closers[i]));
        if (match == YES) {
            *text = text_from(*text, closers[i].length);
            end_call(call);
        }
    }
    if (match == NO)
        *text = text_from(*text, 1);
    return match != MAYBE;
}

static Match match_value_end(const CallParser *call, Text text) {
    // The model has left out </parameter>, if the reply ends here.
    if (text_starts_with(TEXT("\n</function>\n</tool_call>"), text))
        return MAYBE;
    bool starts_line = text.bytes[0] == '\n';
    text = text_from(text, starts_line);
    Match match = match_tag(text, TEXT("</parameter>"));
    if (match != YES)
        return match;
    text = text_from(text, TEXT("</parameter>").length);
    Text next = skip_gap(text);
    if (call->is_framed && !starts_line && next.length && next.length == text.length)
        return NO; // tags in the middle of a line are text, in a call that puts its own on lines of their own
    return either(match_tag(next, TEXT("<parameter=")),
                  either(match_tag(next, TEXT("</function>")), match_tag(next, TEXT("</tool_call>"))));
}

static bool read_value(CallParser *call, Text *text) {
    size_t at = 0;
    Match match = NO;
    while (at < text->length && (match = match_value_end(call, text_from(*text, at))) == NO)
        at++;
    add_to_value(call, text_before(*text, at));
    *text = text_from(*text, at);
    if (match == YES)
        end_value(call);
    return match == YES;
}

static bool read_next(CallParser *call, Text *text) {
    switch (call->state) {
    case CALL_NAME:
        return read_name(call, text);
    case CALL_BETWEEN:
        return read_between(call, text);
    case CALL_VALUE_START:
        call->is_framed = text->bytes[0] == '\n';
        *text = text_from(*text, call->is_framed);
        call->state = CALL_VALUE;
        return true;
    case CALL_VALUE:
        return read_value(call, text);
    default:
        return false;
    }
}

void call_start(CallParser *call, const ReplyOptions *options, int index) {
    call->options = options;
    call->index = index;
    call->state = CALL_NAME;
    buffer_truncate(&call->unread, 0);
    call->argument_count = 0;
}

void call_feed(CallParser *call, Text text) {
    text_append(&call->unread, text);
    text = text_of_buffer(&call->unread);
    while (text.length && read_next(call, &text)) {
    }
    buffer_consume(&call->unread, call->unread.size - text.length);
    send_arguments(call);
}

void call_finish(CallParser *call, bool complete) {
    if (call->state == CALL_NAME) {
        call->state = CALL_REJECTED;
        return;
    }
    if (call->state != CALL_BETWEEN) {
        Text held = text_of_buffer(&call->unread);
        if (!text_contains(held, TEXT(">")))
            add_to_value(call, held);
        if (complete)
            end_value(call);
    }
    if (complete)
        end_call(call);
    call->state = CALL_DONE;
    buffer_truncate(&call->unread, 0);
    send_arguments(call);
}

void call_free(CallParser *call) {
    buffer_free(&call->unread);
    buffer_free(&call->value);
    buffer_free(&call->out);
}
