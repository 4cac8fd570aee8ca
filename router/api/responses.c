#include "router/api/responses.h"

#include "engine/text/json.h"
#include "router/api/openai.h"

typedef enum { ITEM_REASONING, ITEM_MESSAGE, ITEM_CALL, ITEM_CUSTOM_CALL } ItemKind;

static const struct {
    const char *type, *id_prefix;
    const char *text_event, *text_key; // response.EVENT.delta and .done, and where the latter has the text
} kinds[] = {
    [ITEM_REASONING] = {"reasoning", "rs", "reasoning_text", "text"},
    [ITEM_MESSAGE] = {"message", "msg", "output_text", "text"},
    [ITEM_CALL] = {"function_call", "fc", "function_call_arguments", "arguments"},
    [ITEM_CUSTOM_CALL] = {"custom_tool_call", "ctc", "custom_tool_call_input", "input"},
};

// A part of the answer, as an output item. Release it with json_object_put(arguments).
typedef struct {
    const Part *part;
    int index;
    ItemKind kind;
    json_object *tool; // as responses_read() lists it, or NULL
    json_object *arguments;
    Text text;
    const char *status;
} Item;

static Item item_at(const Choice *choice, size_t index, bool is_whole) {
    const Part *part = &choice->parts.items[index];
    Item item = {part, (int)index, (ItemKind)part->kind, .text = TEXT(""), .status = "in_progress"};
    if (part->kind == PART_CALL)
        item.tool =
            json_member(json_member(choice->answer->request->protocol_data, "tools"), buffer_string(&part->name));
    if (json_object_get_boolean(json_member(item.tool, "custom")))
        item.kind = ITEM_CUSTOM_CALL;
    if (!is_whole)
        return item;
    item.status = choice->ending == ENDING_LENGTH && index + 1 == choice->parts.count ? "incomplete" : "completed";
    item.text = text_of_buffer(&part->text);
    if (item.kind == ITEM_CUSTOM_CALL) {
        item.arguments = json_parse_object(item.text, &(Error){0});
        item.text = json_string(json_member(item.arguments, "input"));
    }
    return item;
}

static void write_content(Buffer *out, const Item *item) {
    if (item->kind == ITEM_REASONING)
        json_write(out, "{'type':'reasoning_text','text':%t}", item->text);
    else
        json_write(out, "{'type':'output_text','text':%t,'annotations':[],'logprobs':[]}", item->text);
}

static void write_item(Buffer *out, const Item *item) {
    json_write(out, "{'id':'%r_%r','type':%s,'status':%s,", kinds[item->kind].id_prefix, item->part->id,
               kinds[item->kind].type, item->status);
    if (item->part->kind == PART_CALL) {
        Text name = item->tool ? json_string(json_member(item->tool, "name")) : text_of_buffer(&item->part->name);
        if (json_member(item->tool, "namespace"))
            json_write(out, "'namespace':%j,", json_member(item->tool, "namespace"));
        json_write(out, "'call_id':'call_%r','name':%t,%s:%t}", item->part->id, name, kinds[item->kind].text_key,
                   item->text);
        return;
    }
    json_write(out, item->kind == ITEM_REASONING ? "'summary':[],'content':[" : "'role':'assistant','content':[");
    if (item->text.length)
        write_content(out, item);
    json_write(out, "]}");
}

// ---- The response

// All but its status, its output and its last brace.
static void open_response(const Answer *answer, bool is_kept, Buffer *out) {
    static const char *const echoed[][2] = {
        {"instructions", "null"},
        {"max_output_tokens", "null"},
        {"metadata", "{}"},
        {"parallel_tool_calls", "true"},
        {"previous_response_id", "null"},
        {"prompt_cache_key", "null"},
        {"reasoning", "null"},
        {"text", "{'format':{'type':'text'}}"},
        {"tool_choice", "'auto'"},
        {"tools", "[]"},
        {"truncation", "'disabled'"},
    };
    const Request *request = answer->request;
    json_write(out, "{'id':'resp_%r','object':'response','created_at':%l,'model':%s,'store':%b", answer->id,
               answer->created_s, request->offer.model->name, is_kept);
    buffer_printf(out, ",\"temperature\":%g,\"top_p\":%g", request->sampling.temperature, request->sampling.top_p);
    for (size_t i = 0; i < COUNT_OF(echoed); i++) {
        json_object *value = json_member(request->body, echoed[i][0]);
        json_write(out, ",%s:", echoed[i][0]);
        json_write(out, value ? "%j" : echoed[i][1], value);
    }
}

void responses_write(const Answer *answer, bool is_kept, Buffer *out) {
    const Choice *choice = &answer->choices[0];
    open_response(answer, is_kept, out);
    json_write(out, choice->ending == ENDING_LENGTH
                        ? ",'status':'incomplete','incomplete_details':{'reason':'max_output_tokens'}"
                        : ",'status':'completed','incomplete_details':null");
    json_write(out, ",'error':null,'output':[");
    for (size_t i = 0; i < choice->parts.count; i++) {
        Item item = item_at(choice, i, true);
        json_separate(out);
        write_item(out, &item);
        json_object_put(item.arguments);
    }
    Usage usage = answer_usage(answer);
    json_write(out,
               "],'usage':{'input_tokens':%d,'input_tokens_details':{'cached_tokens':%d,'cache_write_tokens':0},"
               "'output_tokens':%d,'output_tokens_details':{'reasoning_tokens':%d},'total_tokens':%d}",
               usage.prompt_tokens, usage.cached_tokens, usage.completion_tokens, usage.reasoning_tokens,
               usage.prompt_tokens + usage.completion_tokens);
    answer_write_report(answer, out);
    json_write(out, "}");
}

static void write_whole(Answer *answer) {
    responses_write(answer, answer->is_kept, &answer->out);
}

// ---- The stream

static void open_event(Answer *answer, const char *subject, const char *verb) {
    const char *dot = *subject ? "." : "";
    json_write(&answer->out, "event: response.%r%r%r\ndata: {'type':'response.%r%r%r','sequence_number':%d,", subject,
               dot, verb, subject, dot, verb, answer->sequence++);
}

static void open_item_event(Answer *answer, const Item *item, const char *subject, const char *verb) {
    open_event(answer, subject, verb);
    json_write(&answer->out, "'output_index':%d,'item_id':'%r_%r',%r", item->index, kinds[item->kind].id_prefix,
               item->part->id, item->part->kind == PART_CALL ? "" : "\"content_index\":0,");
}

static void stream_text(Answer *answer, const Item *item, const char *verb, const char *key, Text text) {
    open_item_event(answer, item, kinds[item->kind].text_event, verb);
    json_write(&answer->out, item->kind == ITEM_MESSAGE ? "%s:%t,'logprobs':[]}\n\n" : "%s:%t}\n\n", key, text);
}

static void stream_content(Answer *answer, const Item *item, const char *verb) {
    if (item->part->kind == PART_CALL)
        return;
    open_item_event(answer, item, "content_part", verb);
    json_write(&answer->out, "'part':");
    write_content(&answer->out, item);
    json_write(&answer->out, "}\n\n");
}

static void stream_item(Answer *answer, const Item *item, const char *verb) {
    open_event(answer, "output_item", verb);
    json_write(&answer->out, "'output_index':%d,'item':", item->index);
    write_item(&answer->out, item);
    json_write(&answer->out, "}\n\n");
}

static void stream_part(Answer *answer, const AnswerEvent *event) {
    Item item = item_at(event->choice, event->choice->parts.count - 1, event->kind == ANSWER_PART_END);
    if (event->kind == ANSWER_PART_BEGIN) {
        stream_item(answer, &item, "added");
        stream_content(answer, &item, "added");
    } else if (event->kind == ANSWER_PART_END) {
        // What was streamed of a custom call is JSON, so its text is known only now.
        if (item.kind == ITEM_CUSTOM_CALL)
            stream_text(answer, &item, "delta", "delta", item.text);
        stream_text(answer, &item, "done", kinds[item.kind].text_key, item.text);
        stream_content(answer, &item, "done");
        stream_item(answer, &item, "done");
    } else if (item.kind != ITEM_CUSTOM_CALL) {
        stream_text(answer, &item, "delta", "delta", event->text);
    }
    json_object_put(item.arguments);
}

// For a response that has no output: not yet, or, with a fault, not ever.
static void stream_status(Answer *answer, const char *verb, const Fault *fault) {
    open_event(answer, "", verb);
    json_write(&answer->out, "'response':");
    open_response(answer, !fault && answer->request->keeps, &answer->out);
    json_write(&answer->out, ",'status':%s,'output':[],'usage':null,'error':", fault ? "failed" : "in_progress");
    const char *code = fault ? openai_fault_code(fault) : NULL;
    if (fault)
        json_write(&answer->out, "{'code':%s,'message':%s}}}\n\n", code ? code : "invalid_prompt", fault->message);
    else
        json_write(&answer->out, "null}}\n\n");
}

static void stream_response(Answer *answer, const AnswerEvent *event) {
    if (!answer->sequence) {
        stream_status(answer, "created", NULL);
        stream_status(answer, "in_progress", NULL);
    }
    if (event->kind == ANSWER_FAULT) {
        stream_status(answer, "failed", event->fault);
    } else if (event->kind == ANSWER_END) {
        open_event(answer, "", answer->choices[0].ending == ENDING_LENGTH ? "incomplete" : "completed");
        json_write(&answer->out, "'response':");
        write_whole(answer);
        json_write(&answer->out, "}\n\n");
    } else if (event->kind == ANSWER_PART_BEGIN || event->kind == ANSWER_TEXT || event->kind == ANSWER_PART_END) {
        stream_part(answer, event);
    }
}

const Protocol responses_protocol = {.read = responses_read,
                                     .stream = stream_response,
                                     .write_whole = write_whole,
                                     .bulk = "input",
                                     .keep = responses_keep,
                                     .waits_for_store = true,
                                     .streams_overflow = true};
