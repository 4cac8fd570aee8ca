#include "router/http.h"

#include "common/log.h"
#include "common/memory.h"
#include "router/limits.h"

#include <arpa/inet.h>
#include <errno.h>
#include <event2/buffer.h>
#include <event2/bufferevent.h>
#include <event2/bufferevent_ssl.h>
#include <event2/http.h>
#include <event2/listener.h>
#include <netinet/tcp.h>
#include <openssl/err.h>
#include <openssl/ssl.h>
#include <string.h>

enum {
    IDLE_TIMEOUT_S = 120, // longer than clients and load balancers keep an idle connection, so that they close first
    STRAY_INPUT_BYTES = 64 << 10,
    ACCEPT_PAUSE_MS = 200,
};

struct HttpServer {
    HttpOptions options;
    struct evhttp *http;
    struct evhttp_bound_socket *socket;
    SSL_CTX *tls;
    char *url;
};

struct HttpCall {
    struct evhttp_request *request; // NULL once the client has left
    struct evbuffer *body;
    LoopTask *leave;
    void *argument;
};

static const struct timeval idle_timeout = {IDLE_TIMEOUT_S, 0};

// ---- Calls

static void on_connection_closed(struct evhttp_connection *connection, void *argument) {
    (void)connection;
    HttpCall *call = argument;
    // evhttp hands an unfinished request over to us by detaching it.
    if (!evhttp_request_get_connection(call->request))
        evhttp_request_free(call->request);
    call->request = NULL;
    if (call->leave)
        call->leave(call->argument);
}

// evhttp does not read while a request waits, and so would miss the client leaving. Read, but without its callback,
// which would take a pipelined request for a fatal error. A client may be silent for as long as it likes, but not deaf.
static void watch_connection(HttpCall *call) {
    struct evhttp_connection *connection = evhttp_request_get_connection(call->request);
    struct bufferevent *channel = evhttp_connection_get_bufferevent(connection);
    bufferevent_data_cb on_write;
    bufferevent_event_cb on_event;
    void *argument;
    bufferevent_getcb(channel, NULL, &on_write, &on_event, &argument);
    bufferevent_setcb(channel, NULL, on_write, on_event, argument);
    bufferevent_setwatermark(channel, EV_READ, 0, STRAY_INPUT_BYTES);
    bufferevent_set_timeouts(channel, NULL, &idle_timeout);
    bufferevent_enable(channel, EV_READ);
    evhttp_connection_set_closecb(connection, on_connection_closed, call);
    setsockopt(bufferevent_getfd(channel), IPPROTO_TCP, TCP_NODELAY, &(int){1}, sizeof(int));
}

// Frees the call, and returns its request for the last word, or NULL.
static struct evhttp_request *end_call(HttpCall *call) {
    struct evhttp_request *request = call->request;
    if (request) {
        struct evhttp_connection *connection = evhttp_request_get_connection(request);
        bufferevent_setwatermark(evhttp_connection_get_bufferevent(connection), EV_READ, 0, 0);
        evhttp_connection_set_timeout_tv(connection, &idle_timeout);
        evhttp_connection_set_closecb(connection, NULL, NULL);
    }
    evbuffer_free(call->body);
    free(call);
    return request;
}

static void on_request(struct evhttp_request *request, void *argument) {
    HttpServer *server = argument;
    HttpCall *call = memory_zeroed(1, sizeof *call);
    call->request = request;
    call->body = evbuffer_new();
    evbuffer_add_buffer(call->body, evhttp_request_get_input_buffer(request));
    watch_connection(call);
    server->options.handler(server->options.context, call);
}

const char *http_method(const HttpCall *call) {
    static const char *const names[] = {"GET", "POST", "HEAD", "PUT", "DELETE", "OPTIONS", "TRACE", "CONNECT", "PATCH"};
    return names[__builtin_ctz(evhttp_request_get_command(call->request))];
}

const char *http_path(const HttpCall *call) {
    const char *path = evhttp_uri_get_path(evhttp_request_get_evhttp_uri(call->request));
    return path ? path : "";
}

bool http_query_has(const HttpCall *call, const char *pair) {
    const char *query = evhttp_uri_get_query(evhttp_request_get_evhttp_uri(call->request));
    return query && strstr(query, pair);
}

const char *http_header(const HttpCall *call, const char *name) {
    return evhttp_find_header(evhttp_request_get_input_headers(call->request), name);
}

size_t http_body_size(const HttpCall *call) {
    return evbuffer_get_length(call->body);
}

Text http_body(HttpCall *call) {
    return (Text){(const char *)evbuffer_pullup(call->body, -1), evbuffer_get_length(call->body)};
}

void http_drop_body(HttpCall *call) {
    evbuffer_drain(call->body, evbuffer_get_length(call->body));
}

void http_on_leave(HttpCall *call, LoopTask *leave, void *argument) {
    call->leave = leave;
    call->argument = argument;
}

void http_add_header(HttpCall *call, const char *name, const char *value) {
    if (call->request)
        evhttp_add_header(evhttp_request_get_output_headers(call->request), name, value);
}

void http_reply(HttpCall *call, int status, const char *type, Text body) {
    if (type)
        http_add_header(call, "Content-Type", type);
    struct evhttp_request *request = end_call(call);
    if (!request)
        return;
    if (evhttp_request_get_command(request) != EVHTTP_REQ_HEAD && body.length)
        evbuffer_add(evhttp_request_get_output_buffer(request), body.bytes, body.length);
    evhttp_send_reply(request, status, NULL, NULL);
}

void http_stream_start(HttpCall *call) {
    http_add_header(call, "Content-Type", "text/event-stream; charset=utf-8");
    http_add_header(call, "Cache-Control", "no-cache");
    http_add_header(call, "X-Accel-Buffering", "no");
    if (!call->request)
        return;
    // To an HTTP/1.0 client that asks to keep its connection, evhttp would promise an empty body.
    const char *connection = http_header(call, "Connection");
    if (connection && strncasecmp(connection, "keep-alive", strlen("keep-alive")) == 0)
        evhttp_remove_header(evhttp_request_get_input_headers(call->request), "Connection");
    evhttp_send_reply_start(call->request, HTTP_OK, NULL);
}

void http_stream_send(HttpCall *call, Text bytes) {
    if (!call->request || !bytes.length)
        return;
    struct evbuffer *chunk = evhttp_request_get_output_buffer(call->request);
    evbuffer_add(chunk, bytes.bytes, bytes.length);
    evhttp_send_reply_chunk(call->request, chunk);
}

void http_stream_end(HttpCall *call) {
    struct evhttp_request *request = end_call(call);
    if (request)
        evhttp_send_reply_end(request);
}

// ---- Listening

static struct bufferevent *open_tls_channel(struct event_base *base, void *tls) {
    struct bufferevent *channel =
        bufferevent_openssl_socket_new(base, -1, SSL_new(tls), BUFFEREVENT_SSL_ACCEPTING, BEV_OPT_CLOSE_ON_FREE);
    bufferevent_openssl_set_allow_dirty_shutdown(channel, 1);
    return channel;
}

static bool start_tls(HttpServer *server, Error *error) {
    const char *certificate = server->options.certificate, *key = server->options.tls_key;
    if (!certificate && !key)
        return true;
    if (!certificate || !key)
        return error_set(error, ERROR_INVALID, "HTTPS needs both --tls-cert and --tls-key");
    server->tls = SSL_CTX_new(TLS_server_method());
    SSL_CTX_set_min_proto_version(server->tls, TLS1_2_VERSION);
    if (SSL_CTX_use_certificate_chain_file(server->tls, certificate) != 1 ||
        SSL_CTX_use_PrivateKey_file(server->tls, key, SSL_FILETYPE_PEM) != 1 ||
        SSL_CTX_check_private_key(server->tls) != 1) {
        unsigned long code = ERR_get_error();
        const char *reason = ERR_SYSTEM_ERROR(code) ? strerror(ERR_GET_REASON(code)) : ERR_reason_error_string(code);
        return error_set(error, ERROR_INVALID, "cannot use the PEM certificate %s with the key %s: %s", certificate,
                         key, reason ? reason : "OpenSSL gives no reason");
    }
    evhttp_set_bevcb(server->http, open_tls_channel, server->tls);
    return true;
}

// Out of descriptors, the socket stays readable and the loop would spin, so the listener rests.
static void resume_accepting(evutil_socket_t unused, short what, void *listener) {
    (void)unused, (void)what;
    evconnlistener_enable(listener);
}

static void on_accept_error(struct evconnlistener *listener, void *argument) {
    (void)argument;
    log_warn("cannot accept a connection: %s", strerror(errno));
    evconnlistener_disable(listener);
    struct timeval pause = loop_duration(ACCEPT_PAUSE_MS);
    event_base_once(evconnlistener_get_base(listener), -1, EV_TIMEOUT, resume_accepting, listener, &pause);
}

static bool is_loopback(const struct sockaddr *address) {
    if (address->sa_family == AF_INET6)
        return IN6_IS_ADDR_LOOPBACK(&((const struct sockaddr_in6 *)address)->sin6_addr);
    return ntohl(((const struct sockaddr_in *)address)->sin_addr.s_addr) >> IN_CLASSA_NSHIFT == IN_LOOPBACKNET;
}

static bool bind_address(HttpServer *server, Loop *loop, const struct addrinfo *address, Error *error) {
    const HttpOptions *options = &server->options;
    if (!options->may_be_public && !is_loopback(address->ai_addr))
        return error_set(error, ERROR_INVALID, "anyone who can reach it could use the fleet; give --api-keys FILE");
    unsigned flags = LEV_OPT_REUSEABLE | LEV_OPT_CLOSE_ON_FREE | LEV_OPT_CLOSE_ON_EXEC;
    struct evconnlistener *listener = evconnlistener_new_bind(loop_base(loop), NULL, NULL, flags, SOMAXCONN,
                                                              address->ai_addr, (int)address->ai_addrlen);
    if (!listener)
        return error_set(error, ERROR_SYSTEM, "%s%s", strerror(errno),
                         errno == EADDRINUSE ? "; choose another --port" : "");
    evconnlistener_set_error_cb(listener, on_accept_error);
    server->socket = evhttp_bind_listener(server->http, listener);

    struct sockaddr_in6 bound = {0}; // the port lies at the same offset for IPv4
    getsockname(evconnlistener_get_fd(listener), (struct sockaddr *)&bound, &(socklen_t){sizeof bound});
    server->url = string_format(strchr(options->host, ':') ? "%s://[%s]:%d" : "%s://%s:%d",
                                server->tls ? "https" : "http", options->host, ntohs(bound.sin6_port));
    return true;
}

static bool start_listening(HttpServer *server, Loop *loop, Error *error) {
    char port[16];
    snprintf(port, sizeof port, "%d", server->options.port);
    struct addrinfo hints = {.ai_socktype = SOCK_STREAM}, *addresses;
    int status = getaddrinfo(server->options.host, port, &hints, &addresses);
    bool bound = status ? error_set(error, ERROR_INVALID, "%s", gai_strerror(status))
                        : bind_address(server, loop, addresses, error);
    if (!status)
        freeaddrinfo(addresses);
    return bound || error_wrap(error, "cannot listen on %s port %s", server->options.host, port);
}

HttpServer *http_open(Loop *loop, const HttpOptions *options, Error *error) {
    HttpServer *server = memory_zeroed(1, sizeof *server);
    server->options = *options;
    server->http = evhttp_new(loop_base(loop));
    evhttp_set_allowed_methods(server->http, EVHTTP_REQ_GET | EVHTTP_REQ_POST | EVHTTP_REQ_HEAD | EVHTTP_REQ_PUT |
                                                 EVHTTP_REQ_DELETE | EVHTTP_REQ_OPTIONS | EVHTTP_REQ_PATCH);
    // evhttp refuses in HTML, and hangs up on a client that is still sending, so near misses are left to the handler.
    evhttp_set_max_body_size(server->http, 2 * MAX_BODY_BYTES);
    evhttp_set_max_headers_size(server->http, MAX_HEADER_BYTES);
    evhttp_set_timeout_tv(server->http, &idle_timeout);
    evhttp_set_default_content_type(server->http, NULL);
    evhttp_set_gencb(server->http, on_request, server);
    if (start_tls(server, error) && start_listening(server, loop, error))
        return server;
    http_close(server);
    return NULL;
}

const char *http_url(const HttpServer *server) {
    return server->url;
}

void http_stop_listening(HttpServer *server) {
    // The listener itself stays until the end, as a pause may be pending on it.
    struct evconnlistener *listener = evhttp_bound_socket_get_listener(server->socket);
    evconnlistener_set_cb(listener, NULL, NULL);
    evconnlistener_disable(listener);
    shutdown(evconnlistener_get_fd(listener), SHUT_RD);
}

void http_close(HttpServer *server) {
    evhttp_free(server->http);
    SSL_CTX_free(server->tls);
    free(server->url);
    free(server);
}
