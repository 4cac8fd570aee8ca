#include "node/request.h"

#include <sys/param.h>

enum {
    RERENDERED_TOKENS = 4, // a chat template applied by the client changes up to so many at the end of its last prompt
    OPENING_TOKENS = 64,   // name the conversation of a raw prompt
};

static bool check_tokens(const char *what, const int32_t *tokens, size_t count, int vocabulary_size, Error *error) {
    for (size_t i = 0; i < count; i++)
        if (tokens[i] < 0 || tokens[i] >= vocabulary_size)
            return error_set(error, ERROR_INVALID, "%s has the token id %d, but the model's ids are 0 to %d", what,
                             tokens[i], vocabulary_size - 1);
    return true;
}

static bool check_range(const char *what, double value, double low, double high, Error *error) {
    return (value >= low && value <= high) ||
           error_set(error, ERROR_INVALID, "%s is %g, but must be from %g to %g", what, value, low, high);
}

static bool check_sampling(const Node__Generate *message, Error *error) {
    const Node__Sampling *sampling = message->sampling;
    if (message->n_bias_tokens != message->n_bias_values)
        return error_set(error, ERROR_INVALID, "the biases have %zu tokens but %zu values", message->n_bias_tokens,
                         message->n_bias_values);
    for (size_t i = 0; i < message->n_bias_values; i++)
        if (!check_range("a logit bias", message->bias_values[i], -1e6, 1e6, error))
            return false;
    return check_range("temperature", sampling->temperature, 0, 1e6, error) &&
           check_range("top_k", sampling->top_k, 0, INT32_MAX, error) &&
           check_range("top_p", sampling->top_p, 0, 1, error) && check_range("min_p", sampling->min_p, 0, 1, error) &&
           check_range("presence_penalty", sampling->presence_penalty, -1e6, 1e6, error) &&
           check_range("frequency_penalty", sampling->frequency_penalty, -1e6, 1e6, error) &&
           check_range("repetition_penalty", sampling->repetition_penalty, 1e-6, 1e6, error) &&
           check_range("top_logprobs", sampling->top_logprobs, 0, MAX_TOP_LOGPROBS, error);
}

static bool check_marks(const Node__Generate *message, Error *error) {
    uint32_t previous = 1;
    for (size_t i = 0; i < message->n_marks; i++) {
        if (!check_range("a mark's position", message->marks[i]->position, previous, (double)message->n_prompt, error))
            return false;
        previous = message->marks[i]->position;
    }
    return !message->has_conversation || message->conversation.len == KEY_BYTES ||
           error_set(error, ERROR_INVALID, "a conversation key must have %d bytes", KEY_BYTES);
}

static bool check(const Node__Generate *message, const RequestLimits *limits, Error *error) {
    size_t context = (size_t)limits->context;
    if (message->n_prompt == 0)
        return error_set(error, ERROR_INVALID, "the prompt is empty");
    if (message->n_prompt >= context || message->n_prompt + message->n_generated > context)
        return error_set(error, ERROR_INVALID,
                         "the prompt has %zu tokens, which leaves no room for a reply in the context of %zu",
                         message->n_prompt + message->n_generated, context);
    int size = limits->vocabulary_size;
    return check_tokens("the prompt", message->prompt, message->n_prompt, size, error) &&
           check_tokens("the reply so far", message->generated, message->n_generated, size, error) &&
           check_tokens("logit_bias", message->bias_tokens, message->n_bias_tokens, size, error) &&
           check_range("the number of stop tokens", (double)message->n_stop_tokens, 0, MAX_STOP_IDS, error) &&
           check_range("the tenant's length", message->tenant ? (double)strlen(message->tenant) : 0, 0,
                       MAX_TENANT_BYTES, error) &&
           check_range("the length of cache_salt", (double)message->salt.len, 0, MAX_SALT_BYTES, error) &&
           check_sampling(message, error) && check_marks(message, error);
}

static void read_tokens(Request *request, const Node__Generate *message, const RequestLimits *limits) {
    int prompt_count = (int)message->n_prompt, count = prompt_count + (int)message->n_generated;
    int64_t wanted = message->max_tokens ? (int64_t)prompt_count + message->max_tokens : limits->context;
    request->prompt_count = prompt_count;
    request->token_limit = MAX((int)MIN(wanted, limits->context), count);

    KeyOwner owner = {message->tenant ? message->tenant : "", message->salt.data, message->salt.len};
    Origin *origin = origin_create(&limits->model, &owner, (int)message->n_marks);
    if (message->has_conversation)
        memcpy(origin->conversation.bytes, message->conversation.data, KEY_BYTES);
    else
        origin->conversation =
            key_conversation(&owner, message->prompt, MIN(MAX(prompt_count - RERENDERED_TOKENS, 1), OPENING_TOKENS));

    Sequence *sequence = &request->sequence;
    sequence_init(sequence, origin, request->token_limit);
    memcpy(sequence->tokens, message->prompt, message->n_prompt * sizeof(int32_t));
    for (size_t i = 0; i < message->n_generated; i++)
        sequence->tokens[message->n_prompt + i] = message->generated[i];
    sequence->count = count;
    sequence_key(sequence, count);
}

static void read_marks(Request *request, const Node__Generate *message) {
    Origin *origin = request->sequence.origin;
    request->header = MAX(request->prompt_count - RERENDERED_TOKENS, 0);
    request->message_keys = memory_alloc(message->n_marks, sizeof(uint64_t));
    for (size_t i = 0; i < message->n_marks; i++) {
        const Node__Mark *mark = message->marks[i];
        int position = (int)mark->position;
        // A checkpoint serves only a longer prompt, and the same prompt may well come again.
        int usable = MIN(position, request->prompt_count - 1);
        if (mark->kind == NODE__MARK__KIND__SYSTEM)
            request->system_end = usable;
        if (mark->kind == NODE__MARK__KIND__QUERY)
            request->anchor = usable;
        if (mark->kind == NODE__MARK__KIND__REPLY)
            request->header = usable;
        bool ends_message = mark->kind == NODE__MARK__KIND__SYSTEM || mark->kind == NODE__MARK__KIND__MESSAGE;
        int count = origin->message_count;
        if (!ends_message || (count && origin->message_ends[count - 1] == position))
            continue;
        origin->message_ends[count] = position;
        origin->message_numbers[count] = (int32_t)mark->message;
        request->message_keys[count] = key_short(sequence_key(&request->sequence, position));
        origin->message_count++;
    }
}

static void read_sampling(Request *request, const Node__Generate *message) {
    const Node__Sampling *sampling = message->sampling;
    request->sampling = (Sampling){
        .seed = sampling->seed,
        .temperature = sampling->temperature,
        .top_k = sampling->top_k,
        .top_p = sampling->top_p,
        .min_p = sampling->min_p,
        .presence_penalty = sampling->presence_penalty,
        .frequency_penalty = sampling->frequency_penalty,
        .repetition_penalty = sampling->repetition_penalty,
        .top_logprobs = message->logprobs ? sampling->top_logprobs : 0,
    };
    request->wants_logprobs = message->logprobs;
    request->bias_count = (int)message->n_bias_tokens;
    request->biases = memory_alloc(message->n_bias_tokens, sizeof(TokenValue));
    for (int i = 0; i < request->bias_count; i++)
        request->biases[i] = (TokenValue){message->bias_tokens[i], message->bias_values[i]};
    request->stop_token_count = (int)message->n_stop_tokens;
    request->stop_tokens = memory_copy(message->stop_tokens, message->n_stop_tokens, sizeof(int32_t));
}

Request *request_create(const Node__Generate *message, const RequestLimits *limits, double now, Error *error) {
    if (!check(message, limits, error))
        return NULL;
    Constraint *constraint = NULL;
    if (message->constraint && !(constraint = constraint_create(message, limits->lexicon, error)))
        return NULL;
    Request *request = memory_alloc(1, sizeof *request);
    *request = (Request){.epoch = message->epoch, .id = message->request, .constraint = constraint, .arrived_at = now};
    read_tokens(request, message, limits);
    read_marks(request, message);
    read_sampling(request, message);
    request->blocks = memory_alloc((size_t)blocks_for(request->token_limit), sizeof(Block *));
    request->block_table = memory_alloc((size_t)blocks_for(request->token_limit), sizeof(int32_t));
    if (request->sequence.count == request->token_limit)
        request->outcome = OUTCOME_LENGTH; // its last node was lost just before the Finish
    return request;
}

void request_destroy(Request *request) {
    job_release(request->find);
    job_release(request->fetch);
    sequence_free(&request->sequence);
    constraint_destroy(request->constraint);
    free(request->biases);
    free(request->stop_tokens);
    free(request->message_keys);
    free(request->blocks);
    free(request->block_table);
    free(request);
}
