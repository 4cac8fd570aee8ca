#include "router/answer.h"

#include "common/clock.h"

#include <openssl/rand.h>
#include <stdio.h>

static Part *last_part(Choice *choice) {
    return choice->parts.count ? &choice->parts.items[choice->parts.count - 1] : NULL;
}

static void tell(Choice *choice, AnswerEventKind kind, Text text) {
    AnswerEvent event = {kind, choice, last_part(choice), text, choice->tokens.count};
    if (kind == ANSWER_TEXT || kind == ANSWER_SILENT_TOKEN) {
        event.first_token = choice->tokens_told;
        choice->tokens_told = choice->tokens.count;
    }
    if (choice->answer->write)
        choice->answer->write(choice->answer, &event);
}

static void begin_part(Choice *choice, PartKind kind, Text name) {
    if (choice->parts.count)
        tell(choice, ANSWER_PART_END, (Text){0});
    Part part = {.kind = kind, .call = choice->call_count};
    snprintf(part.id, sizeof part.id, "%s%02x%04x", choice->answer->id, (uint8_t)choice->index,
             (uint16_t)choice->parts.count);
    text_append(&part.name, name);
    choice->call_count += kind == PART_CALL;
    array_push(&choice->parts, part);
    tell(choice, ANSWER_PART_BEGIN, (Text){0});
}

static void on_parsed(void *context, const ReplyEvent *event) {
    Choice *choice = context;
    choice->has_extra_call |= event->kind == REPLY_CALL && choice->call_count && choice->answer->request->single_call;
    if (choice->has_extra_call)
        return;
    if (event->kind == REPLY_CALL) {
        begin_part(choice, PART_CALL, event->text);
        return;
    }
    PartKind kind = event->kind == REPLY_REASONING ? PART_REASONING
                    : event->kind == REPLY_CONTENT ? PART_CONTENT
                                                   : PART_CALL;
    if (!choice->parts.count || last_part(choice)->kind != kind)
        begin_part(choice, kind, TEXT(""));
    buffer_append(&last_part(choice)->text, event->text.bytes, event->text.length);
    tell(choice, ANSWER_TEXT, event->text);
}

static void begin_choice(Choice *choice) {
    const Request *request = choice->answer->request;
    ReplyOptions options = {.raw = !request->is_chat,
                            .in_reasoning = choice->prompt->in_reasoning,
                            .tools = request->tool_choice == TOOLS_NONE ? NULL : request->conversation.tools,
                            .stops = request->stops.items,
                            .stop_count = (int)request->stops.count,
                            .sink = on_parsed,
                            .context = choice};
    choice->parser = reply_open(request->offer.model->tokenizer, &options);
    tell(choice, ANSWER_CHOICE_BEGIN, (Text){0});
}

static void end_choice(Choice *choice, bool is_complete) {
    ReplySummary summary = reply_finish(choice->parser, is_complete);
    choice->reasoning_tokens = summary.reasoning_tokens;
    choice->stop = summary.stop;
    if (choice->call_count && (is_complete || choice->has_extra_call))
        choice->ending = ENDING_CALLS;
    else if (summary.stop >= 0)
        choice->ending = ENDING_STOP_STRING;
    else
        choice->ending = is_complete ? ENDING_STOP : ENDING_LENGTH;
    if (choice->parts.count)
        tell(choice, ANSWER_PART_END, (Text){0});
    tell(choice, ANSWER_CHOICE_END, (Text){0});
}

static void add_logprobs(Choice *choice, const Node__Event *event, size_t index) {
    const Request *request = choice->answer->request;
    array_push(&choice->details, (TokenDetail){event->logprobs[index], choice->characters});
    size_t count = (size_t)request->sampling.top_logprobs;
    for (size_t i = index * count; i < (index + 1) * count; i++)
        array_push(&choice->alternatives, (TokenValue){event->top_tokens[i], event->top_logprobs[i]});
    Text bytes = tokenizer_bytes(request->offer.model->tokenizer, event->tokens[index]);
    for (size_t i = 0; i < bytes.length; i++)
        choice->characters += (bytes.bytes[i] & 0xC0) != 0x80;
}

static void note_report(Choice *choice, const Node__Report *report, const char *node) {
    free(choice->node);
    free(choice->miss);
    choice->node = string_copy(node);
    choice->miss = report->miss ? string_copy(report->miss->text) : NULL;
    choice->miss_reason = report->miss ? (int)report->miss->reason : 0;
    choice->report = *report;
    choice->report.miss = NULL;
}

void answer_add(Choice *choice, const Node__Event *event, const char *node) {
    if (event->report)
        note_report(choice, event->report, node);
    if (!choice->parser && (event->n_tokens || event->finish))
        begin_choice(choice);
    for (size_t i = 0; i < event->n_tokens && !choice->ending; i++) {
        token_list_append(&choice->tokens, &event->tokens[i], 1);
        if (choice->answer->request->logprobs)
            add_logprobs(choice, event, i);
        bool goes_on = reply_push(choice->parser, event->tokens[i]);
        if (choice->tokens_told < choice->tokens.count)
            tell(choice, ANSWER_SILENT_TOKEN, TEXT(""));
        if (!goes_on || choice->has_extra_call)
            end_choice(choice, true);
    }
    if (event->finish && !choice->ending)
        end_choice(choice, event->finish->reason == NODE__FINISH__REASON__STOP);
}

void answer_name(Answer *answer) {
    uint32_t bits[3];
    RAND_bytes((uint8_t *)bits, sizeof bits);
    snprintf(answer->id, sizeof answer->id, "%08x%08x%08x", bits[0], bits[1], bits[2]);
    answer->created_s = clock_wall_ms() / 1000;
}

void answer_begin(Answer *answer, const Request *request, AnswerWriter *write) {
    answer->request = request;
    answer->write = write;
    answer->choice_count = (int)request->prompts.count * request->choices_per_prompt;
    answer->choices = memory_alloc((size_t)answer->choice_count, sizeof(Choice));
    for (int i = 0; i < answer->choice_count; i++)
        answer->choices[i] = (Choice){answer, i, &request->prompts.items[i / request->choices_per_prompt]};
}

void answer_free(Answer *answer) {
    for (int i = 0; i < answer->choice_count; i++) {
        Choice *choice = &answer->choices[i];
        for (size_t part = 0; part < choice->parts.count; part++) {
            buffer_free(&choice->parts.items[part].text);
            buffer_free(&choice->parts.items[part].name);
        }
        array_free(&choice->parts);
        array_free(&choice->details);
        array_free(&choice->alternatives);
        token_list_free(&choice->tokens);
        free(choice->node);
        free(choice->miss);
        if (choice->parser)
            reply_close(choice->parser);
    }
    free(answer->choices);
    buffer_free(&answer->out);
}

Usage answer_usage(const Answer *answer) {
    Usage usage = {0};
    for (int i = 0; i < answer->choice_count; i++) {
        const Choice *choice = &answer->choices[i];
        if (i % answer->request->choices_per_prompt == 0) {
            int prompt = choice->prompt->tokens.count;
            usage.prompt_tokens += prompt;
            usage.cached_tokens +=
                choice->report.cached_tokens < (uint32_t)prompt ? (int)choice->report.cached_tokens : prompt;
        }
        usage.completion_tokens += choice->tokens.count;
        usage.reasoning_tokens += choice->reasoning_tokens;
    }
    return usage;
}

const char *answer_tier_name(Node__Tier tier) {
    static const char *const names[] = {"none", "vram", "ram", "store"};
    return (size_t)tier < COUNT_OF(names) ? names[tier] : "other";
}

void answer_write_report(const Answer *answer, Buffer *out) {
    const Choice *first = &answer->choices[0];
    json_write(out, ",'baton':{'node':%s,'tier':%s,'miss':%s,'failovers':%d,", first->node,
               answer_tier_name(first->report.tier), first->miss, answer->failovers);
    json_write(out, "'drafted_tokens':%d,'accepted_tokens':%d,", (int)first->report.drafted_tokens,
               (int)first->report.accepted_tokens);
    buffer_printf(out,
                  "\"timings\":{\"tokenize_ms\":%.3f,\"queue_ms\":%.3f,\"restore_ms\":%.3f,\"prefill_ms\":%.3f,"
                  "\"first_token_ms\":%.3f,\"decode_ms\":%.3f,\"total_ms\":%.3f}}",
                  answer->prepared_ms, first->report.queue_ms, first->report.restore_ms, first->report.prefill_ms,
                  answer->first_token_ms, answer->total_ms - answer->first_token_ms, answer->total_ms);
}
