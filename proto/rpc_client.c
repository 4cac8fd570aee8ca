// The calling end. Each call is an nng context with one aio, which sends and only then receives: in nng 1.5 a receive
// that ends while its send is pending crashes. Contexts are reused, not closed, since nng may still be cancelling on
// them.
#include "common/clock.h"
#include "common/memory.h"
#include "proto/address.h"
#include "proto/frame.h"

#include <nng/protocol/reqrep0/req.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { MAX_CONNECTIONS = 64, REDIAL_MIN_MS = 20, REDIAL_MAX_MS = 100 };

typedef struct Call {
    RpcClient *client;
    struct Call *next, *next_spare;
    nng_ctx context;
    nng_aio *aio;
    bool is_sending;
    nng_msg *unsent; // the request, while a session is asked for
    Ticket ticket;
    const RpcMethod *method;
    int64_t deadline;
    int timeout_ms;
    RpcDone *done;
    void *done_context;
} Call;

struct RpcClient {
    Url url;
    ClusterKey key_bytes;
    const ClusterKey *key;
    nng_socket socket;
    pthread_mutex_t lock;
    Call *calls, *spares;
    int active;
    bool is_closing;
    nng_pipe pipes[2 * MAX_CONNECTIONS]; // a new pipe may be announced before the one it replaces is gone
    int pipe_count;
    Ticket ticket; // the session, or 0, and the last count used
};

static void finish(Call *call, RpcReply *reply, const Error *error) {
    RpcClient *client = call->client;
    nng_msg_free(call->unsent);
    call->unsent = NULL;
    call->done(call->done_context, reply, error);
    pthread_mutex_lock(&client->lock);
    call->next_spare = client->spares;
    client->spares = call;
    client->active--;
    pthread_mutex_unlock(&client->lock);
}

static void set_time_left(Call *call) {
    int64_t now = clock_now_ms();
    nng_aio_set_timeout(call->aio, call->deadline > now ? (nng_duration)(call->deadline - now) : 1);
}

// Sends call->unsent, or first asks for a session if it needs one.
static bool send_next(Call *call, Error *error) {
    RpcClient *client = call->client;
    pthread_mutex_lock(&client->lock);
    client->ticket.count++;
    call->ticket = client->ticket;
    pthread_mutex_unlock(&client->lock);
    nng_msg *message = call->unsent;
    if (client->key && !call->ticket.session)
        message = frame_begin(&(Frame){.code = METHOD_SESSION}, NULL, true, error);
    else
        call->unsent = NULL;
    if (!message || (client->key && !frame_seal(message, client->key, call->ticket, error)))
        return false;
    call->is_sending = true;
    set_time_left(call);
    nng_aio_set_msg(call->aio, message);
    nng_ctx_send(call->context, call->aio);
    return true;
}

static void set_session(RpcClient *client, uint64_t session) {
    pthread_mutex_lock(&client->lock);
    client->ticket.session = session;
    pthread_mutex_unlock(&client->lock);
}

static bool open_reply(Call *call, nng_msg *message, Frame *frame, Error *error) {
    RpcClient *client = call->client;
    if (!frame_open(message, client->key, true, frame, error))
        return error_wrap(error, "%s", client->url.text);
    if (client->key && memcmp(&frame->ticket, &call->ticket, sizeof(Ticket)) != 0)
        return error_set(error, ERROR_UNAVAILABLE, "%s sent the reply to another request", client->url.text);
    if (frame->code == ERROR_NONE)
        return true;
    if (frame->code == ERROR_UNAVAILABLE) // which is how a session's end shows
        set_session(client, 0);
    size_t length = frame->payload_size < sizeof error->message ? frame->payload_size : sizeof error->message;
    return error_set(error, frame->code <= ERROR_SYSTEM ? frame->code : ERROR_SYSTEM, "%.*s", (int)length,
                     (const char *)frame->payload);
}

static void on_reply(Call *call, nng_msg *message) {
    Error error;
    Frame frame;
    ProtobufCMessage *header;
    bool ok = open_reply(call, message, &frame, &error);
    if (ok && call->unsent) {
        uint64_t session = 0;
        memcpy(&session, frame.payload, frame.payload_size == sizeof session ? sizeof session : 0);
        set_session(call->client, session);
        ok = send_next(call, &error);
    } else if (ok && (ok = frame_unpack(&frame, call->method->reply, &header, &error))) {
        finish(call, &(RpcReply){header, frame.payload, frame.payload_size, message}, NULL);
        return;
    }
    nng_msg_free(message);
    if (!ok)
        finish(call, NULL, &error);
}

static void on_failure(Call *call, int status) {
    const char *url = call->client->url.text;
    Error error;
    if (status == NNG_ETIMEDOUT && call->is_sending && !rpc_client_connected(call->client))
        error_set(&error, ERROR_UNAVAILABLE, "%s is unreachable: no connection within %d ms", url, call->timeout_ms);
    else if (status == NNG_ETIMEDOUT)
        error_set(&error, ERROR_UNAVAILABLE, "%s did not answer within %d ms", url, call->timeout_ms);
    else
        error_set(&error, ERROR_UNAVAILABLE, "the connection to %s ended: %s", url, nng_strerror(status));
    if (call->is_sending)
        nng_msg_free(nng_aio_get_msg(call->aio));
    finish(call, NULL, &error);
}

static void on_completion(void *argument) {
    Call *call = argument;
    int status = nng_aio_result(call->aio);
    if (status != 0) {
        on_failure(call, status);
    } else if (call->is_sending) {
        call->is_sending = false;
        set_time_left(call);
        nng_ctx_recv(call->context, call->aio);
    } else {
        on_reply(call, nng_aio_get_msg(call->aio));
    }
}

// With the lock held.
static Call *take_spare(RpcClient *client) {
    Call *call = client->spares;
    if (call) {
        client->spares = call->next_spare;
        return call;
    }
    call = memory_zeroed(1, sizeof *call);
    if (nng_aio_alloc(&call->aio, on_completion, call) != 0 || nng_ctx_open(&call->context, client->socket) != 0) {
        nng_aio_free(call->aio);
        free(call);
        return NULL;
    }
    call->client = client;
    call->next = client->calls;
    client->calls = call;
    return call;
}

void rpc_call_start(RpcClient *client, const RpcMethod *method, const RpcMessage *request, int timeout_ms,
                    RpcDone *done, void *context) {
    pthread_mutex_lock(&client->lock);
    Call *call = client->is_closing ? NULL : take_spare(client);
    client->active += call != NULL;
    pthread_mutex_unlock(&client->lock);
    Error error;
    if (!call) {
        error_set(&error, ERROR_UNAVAILABLE, "the connection to %s is being closed", client->url.text);
        done(context, NULL, &error);
        return;
    }
    call->method = method;
    call->timeout_ms = timeout_ms;
    call->deadline = clock_now_ms() + timeout_ms;
    call->done = done;
    call->done_context = context;
    RpcMessage message = request ? *request : (RpcMessage){0};
    Frame frame = {.code = method->id, .payload_size = message.payload_size};
    call->unsent = frame_begin(&frame, message.header, client->key != NULL, &error);
    if (call->unsent && message.payload_size)
        memcpy(frame.payload, message.payload, message.payload_size);
    if (!call->unsent || !send_next(call, &error))
        finish(call, NULL, &error);
}

typedef struct {
    pthread_mutex_t lock;
    pthread_cond_t changed;
    bool is_done, ok;
    RpcReply reply;
    Error *error;
} Waiter;

static void wake(void *context, RpcReply *reply, const Error *error) {
    Waiter *waiter = context;
    pthread_mutex_lock(&waiter->lock);
    if (reply)
        waiter->reply = *reply;
    else
        *waiter->error = *error;
    waiter->ok = reply != NULL;
    waiter->is_done = true;
    pthread_cond_signal(&waiter->changed);
    pthread_mutex_unlock(&waiter->lock);
}

bool rpc_call(RpcClient *client, const RpcMethod *method, const RpcMessage *request, int timeout_ms, RpcReply *reply,
              Error *error) {
    Waiter waiter = {.lock = PTHREAD_MUTEX_INITIALIZER, .changed = PTHREAD_COND_INITIALIZER, .error = error};
    rpc_call_start(client, method, request, timeout_ms, wake, &waiter);
    pthread_mutex_lock(&waiter.lock);
    while (!waiter.is_done)
        pthread_cond_wait(&waiter.changed, &waiter.lock);
    pthread_mutex_unlock(&waiter.lock);
    if (reply)
        *reply = waiter.reply;
    else
        rpc_reply_free(&waiter.reply);
    return waiter.ok;
}

void rpc_reply_free(RpcReply *reply) {
    protobuf_c_message_free_unpacked((ProtobufCMessage *)reply->header, NULL);
    nng_msg_free(reply->frame);
    *reply = (RpcReply){0};
}

static void on_pipe(nng_pipe pipe, nng_pipe_ev event, void *argument) {
    RpcClient *client = argument;
    pthread_mutex_lock(&client->lock);
    if (event == NNG_PIPE_EV_REM_POST) {
        client->ticket.session = 0; // the next peer may be a new process
        for (int i = 0; i < client->pipe_count; i++)
            if (client->pipes[i].id == pipe.id)
                client->pipes[i] = client->pipes[--client->pipe_count];
    } else if (client->pipe_count < 2 * MAX_CONNECTIONS) {
        client->pipes[client->pipe_count++] = pipe;
    }
    pthread_mutex_unlock(&client->lock);
}

RpcClient *rpc_client_open(const RpcClientOptions *options, Error *error) {
    nng_socket socket;
    if (!address_check(options->url, error) || !frame_socket(nng_req0_open, &socket, error))
        return NULL;
    RpcClient *client = memory_zeroed(1, sizeof *client);
    *client = (RpcClient){.socket = socket, .lock = PTHREAD_MUTEX_INITIALIZER, .ticket.count = seal_random() / 2};
    (void)snprintf(client->url.text, URL_BYTES, "%s", options->url);
    if (options->key) {
        client->key_bytes = *options->key;
        client->key = &client->key_bytes;
    }
    // By default nng sends a request again on a new connection, and so may deliver it twice.
    nng_socket_set_ms(socket, NNG_OPT_REQ_RESENDTIME, NNG_DURATION_INFINITE);
    nng_socket_set_ms(socket, NNG_OPT_RECONNMINT, REDIAL_MIN_MS);
    nng_socket_set_ms(socket, NNG_OPT_RECONNMAXT, REDIAL_MAX_MS);
    // Not ADD_POST, which can come after the pipe's removal, or after its first reply.
    nng_pipe_notify(socket, NNG_PIPE_EV_ADD_PRE, on_pipe, client);
    nng_pipe_notify(socket, NNG_PIPE_EV_REM_POST, on_pipe, client);
    for (int i = 0; i == 0 || (i < options->connections && i < MAX_CONNECTIONS); i++) {
        int status = nng_dial(socket, options->url, NULL, NNG_FLAG_NONBLOCK);
        if (status != 0) {
            error_set(error, ERROR_INVALID, "cannot use %s: %s", options->url, nng_strerror(status));
            rpc_client_close(client);
            return NULL;
        }
    }
    return client;
}

void rpc_client_cancel(RpcClient *client) {
    pthread_mutex_lock(&client->lock);
    Call *first = client->active ? client->calls : NULL; // the list only grows, and at its head
    pthread_mutex_unlock(&client->lock);
    for (Call *call = first; call; call = call->next)
        nng_aio_cancel(call->aio);
}

void rpc_client_close(RpcClient *client) {
    if (!client)
        return;
    // A call that is between two operations misses a cancellation, so repeat until none is left.
    for (;; clock_sleep_ms(1)) {
        pthread_mutex_lock(&client->lock);
        client->is_closing = true;
        int active = client->active;
        pthread_mutex_unlock(&client->lock);
        if (!active)
            break;
        rpc_client_cancel(client);
    }
    for (Call *call = client->calls; call; call = call->next)
        nng_aio_stop(call->aio);
    nng_close(client->socket);
    for (Call *call = client->calls, *next; call; call = next) {
        next = call->next;
        nng_aio_free(call->aio);
        free(call);
    }
    free(client);
}

bool rpc_client_connected(RpcClient *client) {
    pthread_mutex_lock(&client->lock);
    bool connected = client->pipe_count > 0;
    pthread_mutex_unlock(&client->lock);
    return connected;
}

void rpc_client_reconnect(RpcClient *client) {
    nng_pipe pipes[2 * MAX_CONNECTIONS];
    pthread_mutex_lock(&client->lock);
    int count = client->pipe_count;
    memcpy(pipes, client->pipes, sizeof pipes);
    pthread_mutex_unlock(&client->lock);
    for (int i = 0; i < count; i++)
        nng_pipe_close(pipes[i]);
}
