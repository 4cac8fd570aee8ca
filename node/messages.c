#include "node/messages.h"

static ProtobufCBinaryData bytes_of(const void *bytes, size_t size) {
    return (ProtobufCBinaryData){size, (uint8_t *)bytes};
}

static ProtobufCBinaryData *texts_of(const Text *texts, int count) {
    ProtobufCBinaryData *list = memory_alloc((size_t)count, sizeof *list);
    for (int i = 0; i < count; i++)
        list[i] = bytes_of(texts[i].bytes, texts[i].length);
    return list;
}

static void describe_vocabulary(Description *description, const Vocabulary *vocabulary) {
    Node__Vocabulary *message = &description->vocabulary;
    node__vocabulary__init(message);
    message->n_tokens = message->n_token_types = (size_t)vocabulary->token_count;
    message->tokens = texts_of(vocabulary->tokens, vocabulary->token_count);
    message->token_types = (int32_t *)vocabulary->token_types;
    message->n_merges = (size_t)vocabulary->merge_count;
    message->merges = texts_of(vocabulary->merges, vocabulary->merge_count);
    message->chat_template = bytes_of(vocabulary->chat_template.bytes, vocabulary->chat_template.length);
    message->eos_token = vocabulary->eos_token;

    uint8_t *packed = memory_alloc(node__vocabulary__get_packed_size(message), 1);
    size_t size = node__vocabulary__pack(message, packed);
    description->vocabulary_digest = key_content(&(Key){0}, packed, size);
    free(packed);
}

void description_init(Description *description, const char *name, const Model *model, const Engine *engine,
                      const KeyModel *key_model) {
    describe_vocabulary(description, &model->vocabulary);
    memcpy(description->fingerprint.bytes, key_model->fingerprint, KEY_BYTES);
    Node__Sampling *sampling = &description->sampling;
    node__sampling__init(sampling);
    sampling->has_temperature = sampling->has_top_p = sampling->has_top_k = true;
    sampling->temperature = model->sampling.temperature;
    sampling->top_p = model->sampling.top_p;
    sampling->top_k = model->sampling.top_k;

    Node__Description *message = &description->message;
    node__description__init(message);
    message->name = (char *)name;
    message->model = (char *)model->name;
    message->fingerprint = bytes_of(&description->fingerprint, KEY_BYTES);
    message->context = (uint32_t)engine_plan(engine)->context;
    message->slots = (uint32_t)engine_plan(engine)->slots;
    message->sampling = sampling;
    message->vocabulary_digest = bytes_of(&description->vocabulary_digest, KEY_BYTES);
    message->vocabulary = &description->vocabulary;
    message->device = (char *)engine_device_name(engine);
    message->kv_type = (char *)key_model->kv_type;
    message->has_is_seeded = true;
    message->is_seeded = model->is_seeded;
}

void description_free(Description *description) {
    free(description->vocabulary.tokens);
    free(description->vocabulary.merges);
}

// ---- Events

typedef struct {
    Node__Event message;
    Node__Report report;
    Node__Miss miss;
    Node__Finish finish;
    char miss_text[64];
    int32_t numbers[]; // the repeated fields, one after the other
} Event;

// A phase that a request did not reach took no time.
static float phase_ms(double start, double end, double now) {
    return start > 0 ? (float)(((end > 0 ? end : now) - start) * 1e3) : 0;
}

static void add_report(Event *event, const Request *request, double now) {
    Node__Report *report = event->message.report = &event->report;
    node__report__init(report);
    report->prompt_tokens = (uint32_t)request->prompt_count;
    report->cached_tokens = (uint32_t)request->cached_tokens;
    report->completion_tokens = (uint32_t)(request->sequence.count - request->prompt_count);
    report->queue_ms = phase_ms(request->arrived_at, request->admitted_at, now);
    report->restore_ms = phase_ms(request->admitted_at, request->started_at, now);
    report->prefill_ms = phase_ms(request->started_at, request->first_token_at, now);
    report->decode_ms = phase_ms(request->first_token_at, now, now);
    report->has_drafted_tokens = report->has_accepted_tokens = true;
    report->drafted_tokens = (uint32_t)request->drafts.drafted;
    report->accepted_tokens = (uint32_t)request->drafts.accepted;
    if (request->started_at == 0)
        return;
    report->tier = request->tier;
    if (!request->miss.reason)
        return;
    report->miss = &event->miss;
    node__miss__init(report->miss);
    miss_format(request->miss, event->miss_text, sizeof event->miss_text);
    report->miss->reason = request->miss.reason;
    report->miss->text = event->miss_text;
}

static void add_tokens(Event *event, const Request *request) {
    size_t count = (size_t)request->sample_count, top_count = (size_t)request->sampling.top_logprobs;
    Node__Event *message = &event->message;
    message->n_tokens = count;
    message->n_logprobs = request->wants_logprobs ? count : 0;
    message->n_top_tokens = message->n_top_logprobs = count * top_count;
    message->tokens = event->numbers;
    message->top_tokens = message->tokens + count;
    message->logprobs = (float *)(message->top_tokens + count * top_count);
    message->top_logprobs = message->logprobs + count;
    for (size_t i = 0; i < count; i++) {
        const Sample *sample = &request->samples[i];
        message->tokens[i] = sample->token;
        message->logprobs[i] = sample->logprob;
        for (size_t j = 0; j < top_count; j++) {
            message->top_tokens[i * top_count + j] = sample->top[j].token;
            message->top_logprobs[i * top_count + j] = sample->top[j].value;
        }
    }
}

Node__Event *event_create(const Request *request, bool is_end, double now) {
    size_t numbers = 2 * (size_t)request->sample_count * (1 + (size_t)request->sampling.top_logprobs);
    Event *event = memory_alloc(1, sizeof *event + numbers * sizeof(int32_t));
    event->message = (Node__Event)NODE__EVENT__INIT;
    event->message.request = request->id;
    add_tokens(event, request);
    if (is_end || request->first_token_at == now)
        add_report(event, request, now);
    if (is_end) {
        event->message.finish = &event->finish;
        node__finish__init(&event->finish);
        event->finish.reason = (Node__Finish__Reason)request->outcome;
        if (request->outcome == OUTCOME_FAILED && request->constraint && request->constraint->error.status)
            event->finish.message = "the schema could not be enforced: make its alternatives differ sooner";
        else if (request->outcome == OUTCOME_FAILED)
            event->finish.message = "the model's output for this request is not a number (NaN), or allows no token";
    }
    return &event->message;
}

// ---- Load

static Node__Figure figure(const char *name, double value) {
    Node__Figure message = NODE__FIGURE__INIT;
    message.name = (char *)name;
    message.value = value;
    return message;
}

static void count_requests(Node__Load *load, const Requests *requests) {
    for (size_t i = 0; i < requests->count; i++) {
        const Request *request = requests->items[i];
        load->running += request->phase == PHASE_RUNNING;
        load->waiting += request->phase != PHASE_RUNNING;
        if (!request->is_decoding)
            load->prefill_tokens += (uint64_t)(request->sequence.count - request->position);
    }
}

Load load_of(const Scheduler *scheduler) {
    const Cache *cache = &scheduler->cache;
    const SchedulerCounts *counts = &scheduler->counts;
    double block_bytes = (double)cache->size.token_bytes * BLOCK_TOKENS, state_bytes = (double)cache->size.state_bytes;
    Load load = {
        NODE__LOAD__INIT,
        {
            figure("steps_total", (double)counts->steps),
            figure("prefill_tokens_total", (double)counts->prefill_tokens),
            figure("generated_tokens_total", (double)counts->generated_tokens),
            figure("drafted_tokens_total", (double)counts->drafted_tokens),
            figure("accepted_tokens_total", (double)counts->accepted_tokens),
            figure("set_aside_total", (double)counts->set_aside),
            figure("fetched_bytes_total", (double)counts->fetched_bytes),
            figure("written_bytes_total", (double)counts->written_bytes),
            figure("checkpoints_written_total", (double)counts->checkpoints_written),
            figure("writes_failed_total", (double)counts->writes_failed),
            figure("checkpoints", (double)cache->checkpoints.count),
            figure("vram_used_bytes", (cache->states.count - cache->states.free_count) * state_bytes +
                                          (cache->blocks.count - cache->blocks.free_count) * block_bytes),
            figure("vram_bytes", cache->states.count * state_bytes + cache->blocks.count * block_bytes),
            figure("ram_used_bytes", (cache->pages.count - cache->pages.free_count) * block_bytes),
            figure("ram_bytes", cache->pages.count * block_bytes),
            figure("prefill_tokens_per_second", scheduler->costs.work_per_second),
        },
    };
    count_requests(&load.message, &scheduler->active);
    count_requests(&load.message, &scheduler->queue);
    load.message.blocks_used = (uint32_t)cache->blocks_in_use;
    load.message.block_count = (uint32_t)cache->blocks.count;
    return load;
}
