#include "router/exchange.h"

#include "common/clock.h"
#include "common/log.h"

enum { STATUS_CLIENT_LEFT = 499 }; // as nginx logs it

typedef struct Exchange {
    Gateway *gateway;
    ExchangeOptions options;
    HttpCall *call;
    Request request;
    Answer answer;
    Stream *streams; // one for each choice
    int choices_left;
    int64_t arrival_us, last_token_us;
    struct event *keep_alive;
    bool has_body, is_streaming, has_spoken, has_left;
    bool is_with_worker; // until it is back, the loop leaves the request and the answer alone
    Fault verdict;       // from the loop, which may come meanwhile
    LIST_ENTRY(Exchange) place;
} Exchange;

static double elapsed_ms(const Exchange *exchange) {
    return (double)(clock_now_us() - exchange->arrival_us) / 1000;
}

// ---- Ending

void exchange_refuse(HttpCall *call, FaultWriter *write_fault, const Fault *fault) {
    if (fault->kind == FAULT_BUSY || fault->kind == FAULT_UNAVAILABLE)
        http_add_header(call, "Retry-After", "1");
    if (fault->kind == FAULT_KEY)
        http_add_header(call, "WWW-Authenticate", "Bearer");
    Buffer body = {0};
    write_fault(fault, &body);
    http_reply(call, fault_http_status(fault), "application/json", text_of_buffer(&body));
    buffer_free(&body);
}

// A refusal's message may quote the request, so the log gets only the field's name.
static void log_exchange(const Exchange *exchange, int status, Usage usage, const Fault *fault) {
    const Answer *answer = &exchange->answer;
    Buffer line = {0};
    buffer_printf(&line, "request %s %s status=%d", answer->id, exchange->options.name, status);
    if (*exchange->request.tenant)
        buffer_printf(&line, " tenant=%s", exchange->request.tenant);
    if (answer->choice_count && answer->choices[0].node)
        buffer_printf(&line, " node=%s tier=%s prompt=%d cached=%d completion=%d first_token_ms=%.1f",
                      answer->choices[0].node, answer_tier_name(answer->choices[0].report.tier), usage.prompt_tokens,
                      usage.cached_tokens, usage.completion_tokens, answer->first_token_ms);
    buffer_printf(&line, " total_ms=%.1f", elapsed_ms(exchange));
    if (answer->choice_count && answer->choices[0].report.drafted_tokens)
        buffer_printf(&line, " drafted=%u accepted=%u", answer->choices[0].report.drafted_tokens,
                      answer->choices[0].report.accepted_tokens);
    if (answer->failovers)
        buffer_printf(&line, " failovers=%d", answer->failovers);
    if (answer->choice_count && answer->choices[0].miss)
        buffer_printf(&line, " miss=\"%s\"", answer->choices[0].miss);
    if (status >= 500)
        buffer_printf(&line, " error=\"%s\"", fault->message);
    else if (*fault->field)
        buffer_printf(&line, " field=%s", fault->field);
    log_write(status >= 500 ? LOG_LEVEL_WARN : LOG_LEVEL_INFO, "%s", line.data);
    buffer_free(&line);
}

static void account(Exchange *exchange, const Fault *fault) {
    int status = exchange->has_left ? STATUS_CLIENT_LEFT : fault_http_status(fault);
    Usage usage = exchange->last_token_us ? answer_usage(&exchange->answer) : (Usage){0};
    Tenant *tenant = exchange->options.tenant;
    tenant->requests++;
    tenant->prompt_tokens += usage.prompt_tokens;
    tenant->cached_tokens += usage.cached_tokens;
    tenant->completion_tokens += usage.completion_tokens;
    metrics_count_request(&exchange->gateway->metrics, status, &exchange->answer);
    log_exchange(exchange, status, usage, fault);
}

static void flush(Exchange *exchange) {
    Buffer *out = &exchange->answer.out;
    if (!exchange->is_streaming)
        http_stream_start(exchange->call);
    exchange->is_streaming = true;
    exchange->has_spoken |= out->size > 0;
    http_stream_send(exchange->call, text_of_buffer(out));
    buffer_truncate(out, 0);
}

static void send_ending(Exchange *exchange, const Fault *fault) {
    Answer *answer = &exchange->answer;
    if (fault->kind && !exchange->is_streaming) {
        exchange_refuse(exchange->call, exchange->options.write_fault, fault);
    } else if (answer->write) {
        answer->write(answer, &(AnswerEvent){.kind = fault->kind ? ANSWER_FAULT : ANSWER_END, .fault = fault});
        flush(exchange);
        http_stream_end(exchange->call);
    } else {
        if (answer->choice_count)
            exchange->options.protocol->write_whole(answer);
        http_reply(exchange->call, 200, "application/json", text_of_buffer(&answer->out));
    }
}

// With the verdict if there is one, else with the request's own fault, else well.
static void end(Exchange *exchange) {
    const Fault *fault = exchange->verdict.kind ? &exchange->verdict : &exchange->request.fault;
    for (int i = 0; i < exchange->answer.choice_count; i++) {
        fleet_cancel(exchange->gateway->fleet, &exchange->streams[i]);
        if (!exchange->answer.choices[i].ending)
            exchange->answer.failovers += exchange->streams[i].moves;
    }
    send_ending(exchange, fault);
    account(exchange, fault);
    LIST_REMOVE(exchange, place);
    if (exchange->keep_alive)
        event_free(exchange->keep_alive);
    answer_free(&exchange->answer);
    request_free(&exchange->request);
    free(exchange->streams);
    free(exchange);
}

static void fail(Exchange *exchange, const Fault *fault) {
    exchange->verdict = *fault;
    if (!exchange->is_with_worker)
        end(exchange);
}

static void on_client_left(void *argument) {
    Exchange *exchange = argument;
    exchange->has_left = true;
    fail(exchange, &(Fault){.kind = FAULT_INVALID, .message = "The client left"});
}

void exchange_fail_all(Gateway *gateway, const Fault *fault) {
    for (Exchange *exchange = LIST_FIRST(&gateway->exchanges), *next; exchange; exchange = next) {
        next = LIST_NEXT(exchange, place);
        fail(exchange, fault);
    }
}

// ---- Generating

static void hand_to_worker(Exchange *exchange, PoolJob *job) {
    Gateway *gateway = exchange->gateway;
    exchange->is_with_worker = true;
    turns_submit(exchange->options.protocol->waits_for_store ? gateway->store_turns : gateway->turns,
                 exchange->options.tenant, job, exchange);
}

static void on_kept(void *exchange) {
    end(exchange);
}

static void keep(void *argument) {
    Exchange *exchange = argument;
    exchange->options.protocol->keep(&exchange->answer);
    loop_post(exchange->gateway->loop, on_kept, exchange);
}

static void time_tokens(Exchange *exchange, size_t count) {
    Metrics *metrics = &exchange->gateway->metrics;
    int64_t now_us = clock_now_us();
    if (!exchange->last_token_us) {
        exchange->answer.first_token_ms = elapsed_ms(exchange);
        histogram_add(&metrics->first_token, exchange->answer.first_token_ms / 1000);
    } else if (exchange->answer.choice_count == 1) {
        histogram_add(&metrics->token_gap, (double)(now_us - exchange->last_token_us) / 1e6);
    }
    exchange->last_token_us = now_us;
    metrics->generated_tokens += (int64_t)count;
}

static void on_stream_event(Stream *stream, const Node__Event *event, const char *node) {
    Exchange *exchange = stream->context;
    Answer *answer = &exchange->answer;
    Choice *choice = &answer->choices[stream - exchange->streams];
    int siblings = exchange->request.choices_per_prompt;
    if (event->n_tokens || (event->finish && !choice->tokens.count)) {
        time_tokens(exchange, event->n_tokens);
        // The other choices of a prompt have waited for the first to read it, and now find it cached.
        for (int i = 1; !choice->tokens.count && choice->index % siblings == 0 && i < siblings; i++)
            fleet_start(exchange->gateway->fleet, stream + i);
    }
    answer_add(choice, event, node);
    if (answer->write)
        flush(exchange);
    if (!choice->ending)
        return;
    fleet_cancel(exchange->gateway->fleet, stream);
    answer->failovers += stream->moves;
    answer->total_ms = elapsed_ms(exchange);
    if (--exchange->choices_left)
        return;
    if (exchange->request.keeps)
        hand_to_worker(exchange, keep);
    else
        end(exchange);
}

static void on_stream_failed(Stream *stream, const Fault *fault) {
    fail(stream->context, fault);
}

// Proxies and clients give up on a silent stream, and a long prompt or queue makes one.
static void on_keep_alive(evutil_socket_t unused, short what, void *argument) {
    (void)unused, (void)what;
    Exchange *exchange = argument;
    if (!exchange->has_spoken && !exchange->is_with_worker) {
        buffer_append_string(&exchange->answer.out, ": keep-alive\n\n");
        flush(exchange);
    }
    exchange->has_spoken = false;
}

static void begin_answer(Exchange *exchange) {
    const Request *request = &exchange->request;
    Answer *answer = &exchange->answer;
    answer->prepared_ms = elapsed_ms(exchange);
    answer_begin(answer, request, request->stream ? exchange->options.protocol->stream : NULL);
    exchange->choices_left = answer->choice_count;
    exchange->streams = memory_alloc((size_t)answer->choice_count, sizeof(Stream));
    for (int i = 0; i < answer->choice_count; i++) {
        int sibling = i % request->choices_per_prompt;
        exchange->streams[i] = (Stream){.request = request,
                                        .prompt = answer->choices[i].prompt,
                                        .seed = request->sampling.seed ^ mix_bits((uint64_t)sibling),
                                        .generated = &answer->choices[i].tokens,
                                        .tenant = exchange->options.tenant,
                                        .event = on_stream_event,
                                        .failed = on_stream_failed,
                                        .context = exchange};
    }
}

static void generate(Exchange *exchange) {
    Gateway *gateway = exchange->gateway;
    const Request *request = &exchange->request;
    begin_answer(exchange);
    for (int i = 0; i < exchange->answer.choice_count; i += request->choices_per_prompt)
        fleet_start(gateway->fleet, &exchange->streams[i]);
    if (!request->stream)
        return;
    exchange->keep_alive = event_new(loop_base(gateway->loop), -1, EV_PERSIST, on_keep_alive, exchange);
    loop_schedule(exchange->keep_alive, gateway->settings.keep_alive_ms);
    // With no node in sight the headers wait, so that the client can still be given a status to retry on.
    if (request->offer.is_ready)
        flush(exchange);
}

// ---- Reading

static void on_read(void *argument) {
    Exchange *exchange = argument;
    exchange->is_with_worker = false;
    exchange->options.tenant->waiting--;
    const Request *request = &exchange->request;
    if (request->fault.kind == FAULT_CONTEXT && request->stream && exchange->options.protocol->streams_overflow) {
        begin_answer(exchange);
        flush(exchange);
    }
    if (exchange->verdict.kind || request->fault.kind || exchange->options.protocol->serve)
        end(exchange);
    else
        generate(exchange);
}

static void read_request(void *argument) {
    Exchange *exchange = argument;
    Text body = exchange->has_body ? http_body(exchange->call) : TEXT("{}");
    protocol_read(exchange->options.protocol, body, &exchange->request, &exchange->answer.out);
    http_drop_body(exchange->call);
    loop_post(exchange->gateway->loop, on_read, exchange);
}

void exchange_start(Gateway *gateway, HttpCall *call, const ExchangeOptions *options) {
    Exchange *exchange = memory_zeroed(1, sizeof *exchange);
    exchange->gateway = gateway;
    exchange->options = *options;
    exchange->call = call;
    exchange->arrival_us = clock_now_us();
    exchange->has_body = strcmp(http_method(call), "POST") == 0;
    exchange->request = (Request){.tenant = options->tenant->name,
                                  .token_cache = gateway->token_cache,
                                  .store = gateway->store,
                                  .resource = options->resource ? string_copy(options->resource) : NULL,
                                  .truncates = gateway->settings.truncates};
    LIST_INSERT_HEAD(&gateway->exchanges, exchange, place);
    answer_name(&exchange->answer);
    http_add_header(call, "X-Request-Id", exchange->answer.id);
    http_add_header(call, "Request-Id", exchange->answer.id); // where Anthropic's clients look
    http_on_leave(call, on_client_left, exchange);
    if (gateway->is_stopping)
        fault_set(&exchange->verdict, FAULT_UNAVAILABLE, "The router is shutting down");
    else if (options->tenant->waiting >= gateway->settings.queue_length)
        fault_set(&exchange->verdict, FAULT_BUSY, "The queue is full: %d requests are waiting already; try again later",
                  options->tenant->waiting);
    if (exchange->verdict.kind) {
        end(exchange);
        return;
    }
    options->tenant->waiting++;
    fleet_list_offers(gateway->fleet, &exchange->request.offers);
    hand_to_worker(exchange, read_request);
}
