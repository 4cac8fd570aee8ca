#include "cli/bench_client.h"

#include "cli/http.h"
#include "common/clock.h"
#include "common/files.h"

#include <event2/buffer.h>
#include <event2/bufferevent_ssl.h>
#include <event2/http.h>
#include <openssl/ssl.h>
#include <signal.h>
#include <stdio.h>

enum { SILENCE_TIMEOUT_S = 3600, HTTP_PORT = 80, HTTPS_PORT = 443, MAX_REFUSAL_BYTES = 4096 };

struct Client {
    const BenchSettings *settings;
    struct event_base *loop;
    SSL_CTX *tls; // or NULL
    uint16_t port;
    char *address, *authority, *path, *bearer, *fields;
    int awaited; // by client_wait
    Error failure;
};

typedef struct Call {
    Client *client;
    Completion *completion;
    struct evhttp_connection *connection;
    struct event *ending; // libevent's own callbacks may not free their connection
    SSL *tls;             // the connection's
    HttpEventReader reader;
    Buffer refusal;
    int tokens;
} Call;

// ---- Replies

static void read_count(json_object *event, const char *pointer, int *count) {
    if (json_at(event, pointer))
        *count = json_object_get_int(json_at(event, pointer));
}

// A completion's token may have no text. A chat's first event, which names the role, has no token.
static int count_tokens(json_object *choice) {
    json_object *ids = json_at(choice, "/token_ids");
    if (json_object_is_type(ids, json_type_array))
        return (int)json_object_array_length(ids);
    if (json_at(choice, "/text"))
        return *json_text_at(choice, "/text") || !json_at(choice, "/finish_reason");
    return *json_text_at(choice, "/delta/content") || *json_text_at(choice, "/delta/reasoning_content") ||
           *json_text_at(choice, "/delta/reasoning") || json_at(choice, "/delta/tool_calls/0");
}

static void on_event(void *context, json_object *event) {
    Call *call = context;
    Completion *completion = call->completion;
    int tokens = count_tokens(json_at(event, "/choices/0"));
    call->tokens += tokens;
    if (tokens > 0)
        array_push(&completion->arrivals, (Arrival){clock_seconds(), call->tokens});
    if (tokens > 0 && completion->arrivals.count == 1 && completion->on_first_token)
        completion->on_first_token(completion->context);
    read_count(event, "/usage/prompt_tokens", &completion->prompt_tokens);
    read_count(event, "/usage/completion_tokens", &completion->completion_tokens);
    read_count(event, "/usage/prompt_tokens_details/cached_tokens", &completion->cached_tokens);
    if (json_at(event, "/baton/tier"))
        snprintf(completion->tier, sizeof completion->tier, "%s", json_text_at(event, "/baton/tier"));
}

static void on_bytes(struct evhttp_request *request, void *context) {
    Call *call = context;
    struct evbuffer *input = evhttp_request_get_input_buffer(request);
    size_t size = evbuffer_get_length(input);
    const char *bytes = (const char *)evbuffer_pullup(input, -1);
    Error *error = &call->completion->error;
    if (evhttp_request_get_response_code(request) != HTTP_OK) {
        if (call->refusal.size < MAX_REFUSAL_BYTES)
            buffer_append(&call->refusal, bytes, size);
    } else if (size > 0 && !error->status && !http_read_events(&call->reader, HTTP_OK, bytes, size, error)) {
        event_active(call->ending, 0, 0);
    }
}

static void explain(const Call *call, int status, Error *error) {
    const char *url = call->client->settings->url;
    long distrust = call->tls ? SSL_get_verify_result(call->tls) : X509_V_OK;
    if (distrust != X509_V_OK) {
        error_set(error, ERROR_INVALID, "%s is not trusted: %s; SSL_CERT_FILE may name its certificate", url,
                  X509_verify_cert_error_string(distrust));
    } else if (status == 0 && call->tokens == 0) {
        error_set(error, ERROR_UNAVAILABLE, "no answer from %s; is a server listening there?", url);
    } else if (status == 0 || status == HTTP_OK) {
        error_set(error, ERROR_UNAVAILABLE, "%s ended the stream early", url);
    } else {
        http_refused(url, status, &call->refusal, error);
    }
}

static void on_response(struct evhttp_request *request, void *context) {
    Call *call = context;
    if (!call->reader.done && !call->completion->error.status)
        explain(call, request ? evhttp_request_get_response_code(request) : 0, &call->completion->error);
    event_active(call->ending, 0, 0);
}

static void hang_up(Completion *completion) {
    Call *call = completion->call;
    if (!call)
        return;
    evhttp_connection_free(call->connection);
    event_free(call->ending);
    buffer_free(&call->reader.unfinished_line);
    buffer_free(&call->refusal);
    free(call);
    completion->call = NULL;
}

static void on_ending(evutil_socket_t socket, short events, void *context) {
    (void)socket, (void)events;
    Completion *completion = context;
    Client *client = completion->call->client;
    completion->end_seconds = clock_seconds();
    hang_up(completion);
    if (completion->on_end) {
        completion->on_end(completion->context);
    } else if (--client->awaited == 0 || completion->error.status) {
        client->failure = completion->error;
        event_base_loopbreak(client->loop);
    }
}

// ---- Requests

static void connect_call(Call *call) {
    const Client *client = call->client;
    struct bufferevent *channel = NULL;
    if (client->tls) {
        call->tls = SSL_new(client->tls);
        SSL_set1_host(call->tls, client->address);
        SSL_set_tlsext_host_name(call->tls, client->address);
        channel = bufferevent_openssl_socket_new(client->loop, -1, call->tls, BUFFEREVENT_SSL_CONNECTING,
                                                 BEV_OPT_CLOSE_ON_FREE | BEV_OPT_DEFER_CALLBACKS);
        bufferevent_openssl_set_allow_dirty_shutdown(channel, 1);
    }
    call->connection =
        evhttp_connection_base_bufferevent_new(client->loop, NULL, channel, client->address, client->port);
    evhttp_connection_set_timeout(call->connection, SILENCE_TIMEOUT_S);
}

void client_send(Client *client, Completion *completion, const BenchPrompt *prompt, int max_tokens, bool wants_ids) {
    Call *call = completion->call = memory_alloc(1, sizeof *call);
    *call = (Call){client, completion, .ending = event_new(client->loop, -1, 0, on_ending, completion),
                   .reader = {on_event, call}};
    completion->prompt_tokens = completion->completion_tokens = completion->cached_tokens = -1;
    client->awaited += !completion->on_end;
    connect_call(call);

    struct evhttp_request *request = evhttp_request_new(on_response, call);
    evhttp_request_set_chunked_cb(request, on_bytes);
    struct evkeyvalq *headers = evhttp_request_get_output_headers(request);
    evhttp_add_header(headers, "Host", client->authority);
    evhttp_add_header(headers, "Authorization", client->bearer);
    evhttp_add_header(headers, "Content-Type", "application/json");
    Buffer body = {0};
    body_write(&body, client->fields, client->settings->chat, prompt, max_tokens, wants_ids);
    evbuffer_add(evhttp_request_get_output_buffer(request), body.data, body.size);
    buffer_free(&body);
    completion->sent_seconds = clock_seconds();
    if (evhttp_make_request(call->connection, request, EVHTTP_REQ_POST, client->path) != 0)
        on_response(NULL, call);
}

bool client_wait(Client *client, Error *error) {
    event_base_dispatch(client->loop);
    client->awaited = 0;
    if (client->failure.status)
        *error = client->failure;
    return !client->failure.status;
}

double completion_first_seconds(const Completion *completion) {
    return completion->arrivals.count ? completion->arrivals.items[0].seconds : completion->end_seconds;
}

double completion_scale(const Completion *completion) {
    if (completion->completion_tokens <= 0 || completion->arrivals.count == 0)
        return 1;
    return (double)completion->completion_tokens / completion->arrivals.items[completion->arrivals.count - 1].tokens;
}

void completion_free(Completion *completion) {
    hang_up(completion);
    array_free(&completion->arrivals);
}

// ---- The client

static bool read_url(Client *client, const char *url, Error *error) {
    bool is_secure = strncmp(url, "https://", strlen("https://")) == 0;
    struct evhttp_uri *uri =
        is_secure || strncmp(url, "http://", strlen("http://")) == 0 ? evhttp_uri_parse(url) : NULL;
    if (!uri)
        return error_set(error, ERROR_INVALID, "--url is such as http://127.0.0.1:8080, not \"%s\"", url);
    const char *host = evhttp_uri_get_host(uri);
    int port = evhttp_uri_get_port(uri);
    client->port = (uint16_t)(port >= 0 ? port : is_secure ? HTTPS_PORT : HTTP_PORT);
    client->address = *host == '[' ? string_format("%.*s", (int)strlen(host) - 2, host + 1) : string_copy(host);
    client->authority = port >= 0 ? string_format("%s:%d", host, port) : string_copy(host);
    client->path =
        http_endpoint(evhttp_uri_get_path(uri), client->settings->chat ? "/v1/chat/completions" : "/v1/completions");
    evhttp_uri_free(uri);
    if (is_secure) {
        client->tls = SSL_CTX_new(TLS_client_method());
        SSL_CTX_set_default_verify_paths(client->tls);
        SSL_CTX_set_verify(client->tls, SSL_VERIFY_PEER, NULL);
    }
    return true;
}

static bool warm_up(Client *client, Error *error) {
    BenchPrompt prompt = {0};
    prompt_extend(&prompt, (uint64_t)client->settings->seed, SHORT_TOKENS, client->settings->token_limit);
    Completion completion = {0};
    client_send(client, &completion, &prompt, SHORT_TOKENS, false);
    array_free(&prompt);
    bool answers = client_wait(client, error);
    completion_free(&completion);
    return answers;
}

Client *client_open(const BenchSettings *settings, Error *error) {
    signal(SIGPIPE, SIG_IGN);
    files_raise_limit();
    Client *client = memory_alloc(1, sizeof *client);
    *client = (Client){settings, event_base_new(), .fields = body_fields(settings, error),
                       .bearer = string_format("Bearer %s", settings->api_key ? settings->api_key : "none")};
    if (client->fields && read_url(client, settings->url, error) && warm_up(client, error))
        return client;
    client_close(client);
    return NULL;
}

struct event_base *client_loop(const Client *client) {
    return client->loop;
}

void client_close(Client *client) {
    event_base_free(client->loop);
    SSL_CTX_free(client->tls);
    free(client->address);
    free(client->authority);
    free(client->path);
    free(client->bearer);
    free(client->fields);
    free(client);
}
