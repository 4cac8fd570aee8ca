#include "router/generate.h"

static Node__Sampling describe_sampling(const Sampling *sampling, uint64_t seed) {
    Node__Sampling message = NODE__SAMPLING__INIT;
    message.has_seed = message.has_temperature = message.has_top_k = message.has_top_p = message.has_min_p = true;
    message.has_presence_penalty = message.has_frequency_penalty = message.has_repetition_penalty = true;
    message.has_top_logprobs = true;
    message.seed = seed;
    message.temperature = sampling->temperature;
    message.top_k = sampling->top_k;
    message.top_p = sampling->top_p;
    message.min_p = sampling->min_p;
    message.presence_penalty = sampling->presence_penalty;
    message.frequency_penalty = sampling->frequency_penalty;
    message.repetition_penalty = sampling->repetition_penalty;
    message.top_logprobs = sampling->top_logprobs;
    return message;
}

void generate_send(const Stream *stream) {
    const Request *request = stream->request;
    const Prompt *prompt = stream->prompt;
    Node__Sampling sampling = describe_sampling(&request->sampling, stream->seed);
    int32_t stops[MAX_STOP_TOKENS];
    Node__Mark **marks = memory_alloc(prompt->marks.count, sizeof(Node__Mark *));
    for (size_t i = 0; i < prompt->marks.count; i++)
        marks[i] = &prompt->marks.items[i];

    Node__Generate message = NODE__GENERATE__INIT;
    message.request = stream->id;
    message.prompt = prompt->tokens.ids;
    message.n_prompt = (size_t)prompt->tokens.count;
    message.generated = stream->generated->ids;
    message.n_generated = (size_t)stream->generated->count;
    message.marks = marks;
    message.n_marks = prompt->marks.count;
    message.tenant = (char *)request->tenant;
    message.has_salt = message.has_max_tokens = message.has_logprobs = true;
    message.salt = (ProtobufCBinaryData){strlen(request->cache_salt), (uint8_t *)request->cache_salt};
    message.has_conversation = request->is_chat;
    message.conversation = (ProtobufCBinaryData){KEY_BYTES, (uint8_t *)prompt->conversation.bytes};
    message.sampling = &sampling;
    message.bias_tokens = request->bias_tokens.items;
    message.bias_values = request->bias_values.items;
    message.n_bias_tokens = message.n_bias_values = request->bias_tokens.count;
    message.stop_tokens = stops;
    message.n_stop_tokens = request->ignore_eos ? 0 : tokenizer_stop_tokens(request->offer.model->tokenizer, stops);
    message.max_tokens = (uint32_t)request->max_tokens;
    message.logprobs = request->logprobs;
    message.has_trace = true;
    message.trace = prompt->waypoints.items[prompt->waypoints.count - 1].key;
    message.constraint = request->constraint;
    message.has_in_reasoning = message.in_reasoning = prompt->in_reasoning;
    link_generate(stream->link, &message);
    free(marks);
}

bool generate_event_is_whole(const Stream *stream, const Node__Event *event) {
    size_t alternatives = event->n_tokens * (size_t)stream->request->sampling.top_logprobs;
    return !stream->request->logprobs || (event->n_logprobs == event->n_tokens && event->n_top_tokens == alternatives &&
                                          event->n_top_logprobs == alternatives);
}

Node__Finish__Reason generate_finish_due(const Stream *stream) {
    const Request *request = stream->request;
    int count = stream->generated->count;
    if (!count)
        return 0;
    if (!request->ignore_eos && tokenizer_is_stop(request->offer.model->tokenizer, stream->generated->ids[count - 1]))
        return NODE__FINISH__REASON__STOP;
    bool is_full = count == request->max_tokens || stream->prompt->tokens.count + count >= request->offer.context;
    return is_full ? NODE__FINISH__REASON__LENGTH : 0;
}
