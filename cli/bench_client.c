#include "cli/bench_client.h"

#include "cli/http.h"
#include "common/clock.h"

#include <event2/buffer.h>
#include <event2/event.h>
#include <event2/http.h>
#include <signal.h>
#include <stdio.h>

enum { SILENCE_TIMEOUT_S = 3600, DEFAULT_PORT = 80, MAX_REFUSAL_BYTES = 4096 };

typedef struct {
    struct event_base *base;
    const char *url;
    double started;
    int unfinished;
    bool failed;
    Error *error;
} Batch;

typedef struct {
    Batch *batch;
    Completion *completion;
    struct evhttp_connection *connection;
    HttpEventReader reader;
    Buffer refusal;
    int tokens;
} Call;

static void read_count(json_object *event, const char *pointer, int *count) {
    if (http_field(event, pointer))
        *count = json_object_get_int(http_field(event, pointer));
}

static void on_event(void *context, json_object *event) {
    Call *call = context;
    Completion *completion = call->completion;
    json_object *ids = http_field(event, "/choices/0/token_ids");
    int tokens = json_object_is_type(ids, json_type_array) ? (int)json_object_array_length(ids)
                                                           : *http_text(event, "/choices/0/text") != 0;
    call->tokens += tokens;
    if (tokens > 0)
        array_push(&completion->arrivals, (Arrival){clock_seconds() - call->batch->started, call->tokens});
    read_count(event, "/usage/completion_tokens", &completion->completion_tokens);
    read_count(event, "/usage/prompt_tokens_details/cached_tokens", &completion->cached_tokens);
    if (http_field(event, "/baton/tier"))
        snprintf(completion->tier, sizeof completion->tier, "%s", http_text(event, "/baton/tier"));
}

static void fail(Batch *batch, const Error *error) {
    if (!batch->failed)
        *batch->error = *error;
    batch->failed = true;
    event_base_loopbreak(batch->base);
}

static void on_bytes(struct evhttp_request *request, void *context) {
    Call *call = context;
    struct evbuffer *input = evhttp_request_get_input_buffer(request);
    size_t size = evbuffer_get_length(input);
    const char *bytes = (const char *)evbuffer_pullup(input, -1);
    Error error;
    if (evhttp_request_get_response_code(request) != HTTP_OK) {
        if (call->refusal.size < MAX_REFUSAL_BYTES)
            buffer_append(&call->refusal, bytes, size);
    } else if (size > 0 && !http_read_events(&call->reader, HTTP_OK, bytes, size, &error)) {
        fail(call->batch, &error);
    }
}

static void on_end(struct evhttp_request *request, void *context) {
    Call *call = context;
    Batch *batch = call->batch;
    call->completion->end_seconds = clock_seconds() - batch->started;
    if (--batch->unfinished == 0)
        event_base_loopbreak(batch->base);
    if (call->reader.done)
        return;
    int status = request ? evhttp_request_get_response_code(request) : 0;
    Error error;
    if (status == 0 && call->tokens == 0) {
        error_set(&error, ERROR_UNAVAILABLE, "no answer from %s; is a server listening there?", batch->url);
    } else if (status == 0 || status == HTTP_OK) {
        error_set(&error, ERROR_UNAVAILABLE, "%s ended the stream early", batch->url);
    } else {
        json_object *body = json_tokener_parse(buffer_string(&call->refusal));
        error_set(&error, ERROR_INVALID, "%s answered %d: %s", batch->url, status, http_text(body, "/error/message"));
        json_object_put(body);
    }
    fail(batch, &error);
}

static char *completions_path(const char *base) {
    size_t length = strlen(base);
    while (length > 0 && base[length - 1] == '/')
        length--;
    bool has_version = length >= 3 && strncmp(base + length - 3, "/v1", 3) == 0;
    return string_format("%.*s%s/completions", (int)length, base, has_version ? "" : "/v1");
}

static void send_call(Call *call, const struct evhttp_uri *uri, const char *api_key) {
    const char *host = evhttp_uri_get_host(uri);
    int port = evhttp_uri_get_port(uri) < 0 ? DEFAULT_PORT : evhttp_uri_get_port(uri);
    char *address = *host == '[' ? string_format("%.*s", (int)strlen(host) - 2, host + 1) : string_copy(host);
    char *authority = string_format("%s:%d", host, port),
         *bearer = string_format("Bearer %s", api_key ? api_key : "none");
    char *path = completions_path(evhttp_uri_get_path(uri));
    call->connection = evhttp_connection_base_new(call->batch->base, NULL, address, (uint16_t)port);
    evhttp_connection_set_timeout(call->connection, SILENCE_TIMEOUT_S);
    struct evhttp_request *request = evhttp_request_new(on_end, call);
    evhttp_request_set_chunked_cb(request, on_bytes);
    struct evkeyvalq *headers = evhttp_request_get_output_headers(request);
    evhttp_add_header(headers, "Host", authority);
    evhttp_add_header(headers, "Authorization", bearer);
    evhttp_add_header(headers, "Content-Type", "application/json");
    evbuffer_add(evhttp_request_get_output_buffer(request), call->completion->body.data, call->completion->body.size);
    if (evhttp_make_request(call->connection, request, EVHTTP_REQ_POST, path) != 0)
        on_end(NULL, call);
    free(address);
    free(authority);
    free(bearer);
    free(path);
}

bool completions_run(const char *url, const char *api_key, Completion *completions, int count, Error *error) {
    struct evhttp_uri *uri = strncmp(url, "http://", strlen("http://")) == 0 ? evhttp_uri_parse(url) : NULL;
    if (!uri)
        return error_set(error, ERROR_INVALID, "--url is plain HTTP, such as http://127.0.0.1:8080, not \"%s\"", url);
    signal(SIGPIPE, SIG_IGN);
    Batch batch = {event_base_new(), url, clock_seconds(), count, .error = error};
    Call *calls = memory_zeroed((size_t)count, sizeof *calls);
    for (int i = 0; i < count && !batch.failed; i++) {
        completions[i].completion_tokens = completions[i].cached_tokens = -1;
        calls[i] = (Call){&batch, &completions[i], .reader = {on_event, &calls[i]}};
        send_call(&calls[i], uri, api_key);
    }
    if (!batch.failed)
        event_base_dispatch(batch.base);
    for (int i = 0; i < count; i++) {
        if (calls[i].connection)
            evhttp_connection_free(calls[i].connection);
        buffer_free(&calls[i].reader.unfinished_line);
        buffer_free(&calls[i].refusal);
    }
    free(calls);
    event_base_free(batch.base);
    evhttp_uri_free(uri);
    return !batch.failed;
}

void completion_free(Completion *completion) {
    buffer_free(&completion->body);
    array_free(&completion->arrivals);
}
