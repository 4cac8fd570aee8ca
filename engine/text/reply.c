#include "engine/text/reply.h"

#include "common/memory.h"
#include "engine/text/call.h"
#include "engine/text/schema.h"
#include "engine/text/stop.h"
#include "engine/text/unicode.h"

// A tag counts only as its own token: spelt out in ordinary tokens, it is text.
typedef enum { TAG_NONE, TAG_THINK_END, TAG_CALL, TAG_CALL_END } Tag;

// Reasoning or content, with the whitespace at its end held back, since a tag that follows would own it.
typedef struct {
    const ReplyOptions *options;
    ReplyEventKind kind;
    bool skips_newlines; // those that follow a tag
    bool holds_space;
    Buffer space;
} Channel;

// What follows the reasoning: content and calls.
typedef struct {
    ReplyOptions options;
    Channel content;
    StopFilter stops;
    CallParser call;
    bool in_call;
    bool after_call; // with only whitespace since
    int call_count;
} Answer;

// A model sometimes calls a tool without closing its reasoning. So from a <tool_call> there, the text is also read as
// an answer, whose events stand in for it if the turn ends with nothing but whole calls to declared tools.
typedef struct {
    bool is_open, has_failed;
    Answer answer;
    Buffer text;
    Buffer events; // each a ReplyEvent and then its text
} Trial;

struct ReplyParser {
    const Tokenizer *tokenizer;
    int32_t tags[TAG_CALL_END + 1];
    Utf8Stream utf8;
    Buffer text;
    bool in_reasoning;
    int reasoning_tokens;
    Channel reasoning;
    Trial trial;
    Answer answer;
};

static void channel_flush(Channel *channel) {
    if (channel->space.size)
        channel->options->sink(channel->options->context,
                               &(ReplyEvent){.kind = channel->kind, .text = text_of_buffer(&channel->space)});
    buffer_truncate(&channel->space, 0);
}

// Returns whether anything was sent.
static bool channel_write(Channel *channel, Text text) {
    text = text_skip(text, channel->skips_newlines ? "\n" : "");
    channel->skips_newlines = channel->skips_newlines && !text.length;
    Text solid = text_skip_end(text, channel->holds_space ? ASCII_SPACE : "");
    if (solid.length) {
        text_append(&channel->space, solid);
        channel_flush(channel);
    }
    text_append(&channel->space, text_from(text, solid.length));
    return solid.length > 0;
}

static void answer_init(Answer *answer, ReplyOptions options) {
    *answer = (Answer){.options = options};
    answer->content = (Channel){&answer->options, REPLY_CONTENT, .holds_space = options.tools != NULL};
    stop_filter_init(&answer->stops, options.stops, options.stop_count);
}

static void answer_free(Answer *answer) {
    buffer_free(&answer->content.space);
    stop_filter_free(&answer->stops);
    call_free(&answer->call);
}

static void answer_content(Answer *answer, Text text) {
    if (answer->content.skips_newlines) { // they belong to a tag, so no stop string may match them
        text = text_skip(text, "\n");
        answer->content.skips_newlines = !text.length;
    }
    if (channel_write(&answer->content, stop_filter_feed(&answer->stops, text)))
        answer->after_call = false;
}

static void answer_leave_call(Answer *answer) {
    answer->in_call = false;
    if (answer->call.state == CALL_DONE) {
        answer->call_count++;
        answer->after_call = answer->content.skips_newlines = true;
        buffer_truncate(&answer->content.space, 0);
    } else {
        answer_content(answer, TEXT("<tool_call>"));
    }
    answer_content(answer, text_of_buffer(&answer->call.unread));
}

static void answer_feed(Answer *answer, Text text, Tag tag) {
    if (answer->in_call && answer->call.state == CALL_NAME && tag == TAG_CALL) {
        call_finish(&answer->call, false);
        answer_leave_call(answer);
    }
    if (answer->in_call) {
        call_feed(&answer->call, text);
        if (answer->call.state == CALL_DONE || answer->call.state == CALL_REJECTED)
            answer_leave_call(answer);
    } else if (tag == TAG_CALL && answer->options.tools && answer->stops.met < 0) {
        channel_write(&answer->content, stop_filter_flush(&answer->stops));
        call_start(&answer->call, &answer->options, answer->call_count);
        answer->in_call = true;
    } else if (tag == TAG_CALL_END && answer->after_call) {
        answer->content.skips_newlines = false;
    } else {
        answer_content(answer, text);
    }
}

static void answer_finish(Answer *answer, bool complete) {
    if (answer->in_call) {
        call_finish(&answer->call, complete);
        answer_leave_call(answer);
    }
    if (channel_write(&answer->content, stop_filter_flush(&answer->stops)) || !answer->after_call)
        channel_flush(&answer->content);
}

static void trial_record(void *context, const ReplyEvent *event) {
    Trial *trial = context;
    if (event->kind == REPLY_CONTENT ||
        (event->kind == REPLY_CALL && !schema_find_tool(trial->answer.options.tools, event->text)))
        trial->has_failed = true;
    buffer_append(&trial->events, event, sizeof *event);
    text_append(&trial->events, event->text);
}

static void trial_open(Trial *trial, json_object *tools) {
    *trial = (Trial){.is_open = true};
    answer_init(&trial->answer, (ReplyOptions){.tools = tools, .sink = trial_record, .context = trial});
}

static void trial_close(Trial *trial) {
    if (!trial->is_open)
        return;
    answer_free(&trial->answer);
    buffer_free(&trial->text);
    buffer_free(&trial->events);
    *trial = (Trial){0};
}

static void trial_reject(ReplyParser *parser) {
    channel_write(&parser->reasoning, text_of_buffer(&parser->trial.text));
    trial_close(&parser->trial);
}

static void trial_accept(ReplyParser *parser) {
    for (Text events = text_of_buffer(&parser->trial.events); events.length;) {
        ReplyEvent event;
        memcpy(&event, events.bytes, sizeof event);
        event.text.bytes = events.bytes + sizeof event;
        parser->answer.options.sink(parser->answer.options.context, &event);
        events = text_from(events, sizeof event + event.text.length);
    }
    parser->answer.call_count = parser->trial.answer.call_count;
    trial_close(&parser->trial);
}

static void reasoning_feed(ReplyParser *parser, Text text, Tag tag) {
    Trial *trial = &parser->trial;
    if (tag == TAG_THINK_END) {
        trial_reject(parser);
        parser->in_reasoning = false;
        parser->answer.content.skips_newlines = true;
        return;
    }
    if (trial->is_open) {
        answer_feed(&trial->answer, text, tag);
        if (trial->has_failed)
            trial_reject(parser);
    }
    if (!trial->is_open && tag == TAG_CALL && parser->answer.options.tools) {
        trial_open(trial, parser->answer.options.tools);
        answer_feed(&trial->answer, text, tag);
    }
    if (trial->is_open)
        text_append(&trial->text, text);
    else
        channel_write(&parser->reasoning, text);
}

// Passes on what is in parser->text.
static void feed(ReplyParser *parser, Tag tag) {
    if (parser->text.size && parser->in_reasoning)
        reasoning_feed(parser, text_of_buffer(&parser->text), tag);
    else if (parser->text.size)
        answer_feed(&parser->answer, text_of_buffer(&parser->text), tag);
    buffer_truncate(&parser->text, 0);
}

ReplyParser *reply_open(const Tokenizer *tokenizer, const ReplyOptions *options) {
    ReplyParser *parser = memory_zeroed(1, sizeof *parser);
    parser->tokenizer = tokenizer;
    parser->tags[TAG_THINK_END] = tokenizer_added(tokenizer, "</think>");
    parser->tags[TAG_CALL] = tokenizer_added(tokenizer, "<tool_call>");
    parser->tags[TAG_CALL_END] = tokenizer_added(tokenizer, "</tool_call>");
    parser->in_reasoning = options->in_reasoning && !options->raw;
    ReplyOptions answer = *options;
    answer.tools = json_item_count(options->tools) && !options->raw ? options->tools : NULL;
    answer_init(&parser->answer, answer);
    parser->reasoning =
        (Channel){&parser->answer.options, REPLY_REASONING, .skips_newlines = true, .holds_space = true};
    return parser;
}

void reply_close(ReplyParser *parser) {
    if (!parser)
        return;
    trial_close(&parser->trial);
    answer_free(&parser->answer);
    buffer_free(&parser->reasoning.space);
    buffer_free(&parser->text);
    free(parser);
}

bool reply_push(ReplyParser *parser, int32_t token) {
    TokenType type = tokenizer_type(parser->tokenizer, token);
    if (parser->answer.stops.met < 0 && (type == TOKEN_NORMAL || type == TOKEN_USER_DEFINED)) {
        Tag tag = TAG_CALL_END;
        while (tag != TAG_NONE && parser->tags[tag] != token)
            tag--;
        if (tag != TAG_NONE) {
            utf8_stream_end(&parser->utf8, &parser->text);
            feed(parser, TAG_NONE);
        }
        parser->reasoning_tokens += parser->in_reasoning;
        utf8_stream_feed(&parser->utf8, tokenizer_bytes(parser->tokenizer, token), &parser->text);
        feed(parser, tag);
    }
    return parser->answer.stops.met < 0;
}

ReplySummary reply_finish(ReplyParser *parser, bool complete) {
    utf8_stream_end(&parser->utf8, &parser->text);
    feed(parser, TAG_NONE);
    if (complete && parser->trial.is_open && !parser->trial.answer.in_call)
        trial_accept(parser);
    else
        trial_reject(parser);
    answer_finish(&parser->answer, complete);
    return (ReplySummary){parser->answer.stops.met, parser->answer.call_count, parser->reasoning_tokens};
}
