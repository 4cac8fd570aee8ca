// The serving end. Each call is an nng context with one aio, which waits for a request, is held by its handler, sends
// the reply and then becomes a spare. Contexts are reused, not closed, since nng may still be cancelling on them.
#include "common/clock.h"
#include "common/memory.h"
#include "proto/address.h"
#include "proto/frame.h"

#include <nng/protocol/reqrep0/rep.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { DEFAULT_MAX_CALLS = 4096, RECEIVERS = 8, SEND_TIMEOUT_MS = 30000, LINGER_MS = 20, CLOSE_PATIENCE_MS = 1000 };

struct RpcCall {
    RpcServer *server;
    RpcCall *next, *next_spare;
    nng_ctx context;
    nng_aio *aio;
    bool is_sending;
    nng_msg *received, *reply;
    RpcMessage request;
    const ClusterKey *key; // NULL unless the request was sealed by a holder of it
    Ticket ticket;
};

struct RpcServer {
    RpcServerOptions options;
    ClusterKey key;
    Url url;
    nng_socket socket;
    pthread_mutex_t lock;
    pthread_cond_t handled;
    Sessions *sessions;
    RpcCall *calls, *spares;
    int call_count, receiving, handling, sending;
    bool is_stopped, is_closing;
};

static void on_completion(void *argument);

static bool is_raw(const RpcServer *server) {
    return server->options.replies_in_parallel;
}

static RpcCall *take_spare(RpcServer *server) {
    RpcCall *call = server->spares;
    if (call) {
        server->spares = call->next_spare;
        return call;
    }
    if (server->call_count == server->options.max_calls)
        return NULL;
    call = memory_zeroed(1, sizeof *call);
    if (nng_aio_alloc(&call->aio, on_completion, call) != 0 ||
        (!is_raw(server) && nng_ctx_open(&call->context, server->socket) != 0)) {
        nng_aio_free(call->aio);
        free(call);
        return NULL;
    }
    call->server = server;
    call->next = server->calls;
    server->calls = call;
    server->call_count++;
    return call;
}

// With the lock held.
static void keep_receiving(RpcServer *server) {
    RpcCall *call;
    while (!server->is_closing && server->receiving < RECEIVERS && (call = take_spare(server))) {
        server->receiving++;
        call->is_sending = false;
        nng_aio_set_timeout(call->aio, NNG_DURATION_INFINITE);
        if (is_raw(server))
            nng_recv_aio(server->socket, call->aio);
        else
            nng_ctx_recv(call->context, call->aio);
    }
}

static void recycle(RpcCall *call, int *activity) {
    RpcServer *server = call->server;
    pthread_mutex_lock(&server->lock);
    --*activity;
    call->next_spare = server->spares;
    server->spares = call;
    keep_receiving(server);
    pthread_mutex_unlock(&server->lock);
}

static void drop_request(RpcCall *call) {
    protobuf_c_message_free_unpacked((ProtobufCMessage *)call->request.header, NULL);
    nng_msg_free(call->received);
    call->request = (RpcMessage){0};
    call->received = NULL;
}

static void *begin_reply(RpcCall *call, ErrorStatus status, const void *header, size_t payload_size, Error *error) {
    Frame frame = {.is_reply = true, .code = (uint16_t)status, .payload_size = payload_size};
    nng_msg_free(call->reply);
    call->reply = frame_begin(&frame, header, call->key != NULL, error);
    return frame.payload;
}

void *rpc_reply_begin(RpcCall *call, const void *header, size_t payload_size, Error *error) {
    return begin_reply(call, ERROR_NONE, header, payload_size, error);
}

void rpc_reply_end(RpcCall *call) {
    RpcServer *server = call->server;
    nng_msg *reply = call->reply;
    call->reply = NULL;
    if (reply && is_raw(server)) // the way back, which a context would remember
        nng_msg_header_append(reply, nng_msg_header(call->received), nng_msg_header_len(call->received));
    drop_request(call);
    pthread_mutex_lock(&server->lock);
    server->sending++;
    call->is_sending = true;
    pthread_mutex_unlock(&server->lock);
    Error error;
    if (!reply || (call->key && !frame_seal(reply, call->key, call->ticket, &error))) {
        recycle(call, &server->sending);
        return;
    }
    nng_aio_set_msg(call->aio, reply);
    nng_aio_set_timeout(call->aio, SEND_TIMEOUT_MS);
    if (is_raw(server))
        nng_send_aio(server->socket, call->aio);
    else
        nng_ctx_send(call->context, call->aio);
}

void rpc_reply_error(RpcCall *call, const Error *error) {
    Error ignored;
    size_t length = strlen(error->message);
    void *payload = begin_reply(call, error->status ? error->status : ERROR_SYSTEM, NULL, length, &ignored);
    if (payload)
        memcpy(payload, error->message, length);
    rpc_reply_end(call);
}

void rpc_reply(RpcCall *call, const RpcMessage *reply) {
    RpcMessage message = reply ? *reply : (RpcMessage){0};
    Error error;
    void *payload = rpc_reply_begin(call, message.header, message.payload_size, &error);
    if (!payload) {
        rpc_reply_error(call, &error);
        return;
    }
    if (message.payload_size)
        memcpy(payload, message.payload, message.payload_size);
    rpc_reply_end(call);
}

const RpcMessage *rpc_request(const RpcCall *call) {
    return &call->request;
}

static const RpcRoute *find_route(const RpcServer *server, uint16_t method) {
    for (int i = 0; i < server->options.route_count; i++)
        if (server->options.routes[i].method->id == method)
            return &server->options.routes[i];
    return NULL;
}

// False leaves the call unanswered.
static bool dispatch(RpcCall *call, bool is_stopped, Error *error) {
    RpcServer *server = call->server;
    Frame frame;
    call->key = NULL;
    if (!frame_open(call->received, server->options.key, false, &frame, error))
        return false;
    call->key = server->options.key;
    call->ticket = frame.ticket;
    if (call->key) {
        pthread_mutex_lock(&server->lock);
        uint64_t session = frame.code == METHOD_SESSION ? sessions_begin(server->sessions, frame.ticket.count) : 0;
        bool admitted = session || sessions_admit(server->sessions, frame.ticket);
        pthread_mutex_unlock(&server->lock);
        if (!admitted)
            return error_set(error, ERROR_UNAVAILABLE, "the request is a repeat, or its session is over");
        if (session) {
            rpc_reply(call, &(RpcMessage){.payload = &session, .payload_size = sizeof session});
            return true;
        }
    }
    if (is_stopped)
        return error_set(error, ERROR_UNAVAILABLE, "%s is shutting down", server->url.text);
    const RpcRoute *route = find_route(server, frame.code);
    if (!route)
        return error_set(error, ERROR_INVALID, "request %d is unknown there: it is another kind of daemon, or older",
                         frame.code);
    ProtobufCMessage *header;
    if (!frame_unpack(&frame, route->method->request, &header, error))
        return false;
    call->request = (RpcMessage){header, frame.payload, frame.payload_size};
    route->handler(server->options.context, call, &call->request);
    return true;
}

static void on_request(RpcCall *call) {
    RpcServer *server = call->server;
    call->received = nng_aio_get_msg(call->aio);
    pthread_mutex_lock(&server->lock);
    server->receiving--;
    server->handling++;
    bool is_stopped = server->is_stopped;
    keep_receiving(server);
    pthread_mutex_unlock(&server->lock);

    Error error;
    if (!dispatch(call, is_stopped, &error))
        rpc_reply_error(call, &error);

    pthread_mutex_lock(&server->lock);
    if (--server->handling == 0)
        pthread_cond_broadcast(&server->handled);
    pthread_mutex_unlock(&server->lock);
}

static void on_completion(void *argument) {
    RpcCall *call = argument;
    bool failed = nng_aio_result(call->aio) != 0;
    if (call->is_sending) {
        if (failed)
            nng_msg_free(nng_aio_get_msg(call->aio));
        recycle(call, &call->server->sending);
    } else if (failed) {
        recycle(call, &call->server->receiving);
    } else {
        on_request(call);
    }
}

static bool start_listening(RpcServer *server, const char *url, Error *error) {
    nng_listener listener;
    int status = nng_listener_create(&listener, server->socket, url), port = 0;
    if (status == 0 && strncmp(url, "ipc:", 4) == 0)
        status = nng_listener_set_int(listener, NNG_OPT_IPC_PERMISSIONS, 0600);
    if (status == 0)
        status = nng_listener_start(listener, 0);
    if (status == NNG_EADDRINUSE)
        return error_set(error, ERROR_UNAVAILABLE,
                         "cannot listen on %s: the address is already in use; stop what has it, or choose another",
                         url);
    if (status != 0)
        return error_set(error, ERROR_SYSTEM, "cannot listen on %s: %s", url, nng_strerror(status));
    if (nng_listener_get_int(listener, NNG_OPT_TCP_BOUND_PORT, &port) == 0)
        (void)snprintf(server->url.text, URL_BYTES, "%.*s:%d", (int)(strrchr(url, ':') - url), url, port);
    else
        (void)snprintf(server->url.text, URL_BYTES, "%s", url);
    return true;
}

RpcServer *rpc_server_open(const RpcServerOptions *options, Error *error) {
    if (!address_check(options->url, error))
        return NULL;
    if (!options->key && !address_is_private(options->url)) {
        error_set(error, ERROR_INVALID,
                  "%s is not a loopback address, so other machines could use it: give every daemon the same "
                  "--cluster-key FILE (make one with `openssl rand -hex 32`), or listen on 127.0.0.1",
                  options->url);
        return NULL;
    }
    nng_socket socket;
    if (!frame_socket(options->replies_in_parallel ? nng_rep0_open_raw : nng_rep0_open, &socket, error))
        return NULL;
    RpcServer *server = memory_zeroed(1, sizeof *server);
    *server = (RpcServer){
        .options = *options, .socket = socket, .lock = PTHREAD_MUTEX_INITIALIZER, .handled = PTHREAD_COND_INITIALIZER};
    if (!options->max_calls)
        server->options.max_calls = DEFAULT_MAX_CALLS;
    if (options->key) {
        server->key = *options->key;
        server->options.key = &server->key;
        server->sessions = sessions_new();
    }
    if (!start_listening(server, options->url, error)) {
        rpc_server_close(server);
        return NULL;
    }
    pthread_mutex_lock(&server->lock);
    keep_receiving(server);
    pthread_mutex_unlock(&server->lock);
    return server;
}

const char *rpc_server_url(const RpcServer *server) {
    return server->url.text;
}

void rpc_server_stop(RpcServer *server) {
    pthread_mutex_lock(&server->lock);
    server->is_stopped = true;
    while (server->handling)
        pthread_cond_wait(&server->handled, &server->lock);
    pthread_mutex_unlock(&server->lock);
}

void rpc_server_close(RpcServer *server) {
    if (!server)
        return;
    rpc_server_stop(server);
    // nng reports a reply as sent before its bytes are written, so linger once more after the last.
    for (int waited_ms = 0, sending = 1; sending && waited_ms < CLOSE_PATIENCE_MS; waited_ms += LINGER_MS) {
        pthread_mutex_lock(&server->lock);
        server->is_closing = true;
        sending = server->sending;
        pthread_mutex_unlock(&server->lock);
        clock_sleep_ms(LINGER_MS);
    }
    for (RpcCall *call = server->calls; call; call = call->next)
        nng_aio_stop(call->aio);
    nng_close(server->socket);
    for (RpcCall *call = server->calls, *next; call; call = next) {
        next = call->next;
        drop_request(call);
        nng_msg_free(call->reply);
        nng_aio_free(call->aio);
        free(call);
    }
    free(server->sessions);
    free(server);
}
