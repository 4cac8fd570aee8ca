// The one transport between daemons: requests and replies over nng REQ/REP contexts. A message is a protobuf header
// and a raw payload. A request is delivered at most once, and every call completes exactly once.
//
// Handlers and completions run on nng's threads, several at a time, and must not block: hand slow work to a thread of
// your own. They may start calls and send replies. Unless noted, any thread may use any function here.
#pragma once

#include "common/error.h"
#include "proto/seal.h"

#include <protobuf-c/protobuf-c.h>

enum { RPC_MAX_HEADER = 8 << 20, RPC_MAX_PAYLOAD = 48 << 20 }; // more is refused by the sender, with ERROR_LIMIT

// One for each kind of request, shared by both ends. A NULL descriptor means that there is no header that way.
typedef struct {
    uint16_t id; // never 0, never reused: nodes have 1 to 99, stores 100 to 199
    const ProtobufCMessageDescriptor *request, *reply;
} RpcMethod;

// `header` points to the generated struct of the method's descriptor. A received payload is 8-byte aligned.
typedef struct {
    const void *header;
    const void *payload;
    size_t payload_size;
} RpcMessage;

// ---- Serving

typedef struct RpcServer RpcServer;
typedef struct RpcCall RpcCall;

// Must lead to exactly one reply to `call`: at once, or at any later time from any thread, as a long poll does.
// `request` lives until that reply. A reply to a caller that has gone is dropped.
typedef void RpcHandler(void *context, RpcCall *call, const RpcMessage *request);

typedef struct {
    const RpcMethod *method;
    RpcHandler *handler;
} RpcRoute;

typedef struct {
    const char *url;        // tcp://HOST:PORT (port 0 takes a free one) or ipc://PATH, which only its owner can use
    const ClusterKey *key;  // copied. Without one, only loopback and ipc addresses are accepted
    const RpcRoute *routes; // must outlive the server
    int route_count;
    void *context;
    int max_calls; // awaiting their replies; further requests wait in the network. 0 means 4096
    // For large replies. nng's REP writes each under the socket's lock, so all connections together move no more than
    // one core can copy. Its raw mode writes them in parallel, but drops a reply that finds 64 others waiting on its
    // connection: set this only if no client has that many calls in flight.
    bool replies_in_parallel;
} RpcServerOptions;

// Handlers may run before this returns.
RpcServer *rpc_server_open(const RpcServerOptions *options, Error *error);
// With the port that was bound.
const char *rpc_server_url(const RpcServer *server);
// On return no handler is running and none will; new requests get ERROR_UNAVAILABLE. Held calls can still be answered.
void rpc_server_stop(RpcServer *server);
// Stops, gives sent replies a moment to leave, and frees everything, unanswered calls included.
void rpc_server_close(RpcServer *server);

// The request that the handler was given.
const RpcMessage *rpc_request(const RpcCall *call);
// Each of these ends the call. The reply is copied; NULL is an empty one.
void rpc_reply(RpcCall *call, const RpcMessage *reply);
void rpc_reply_error(RpcCall *call, const Error *error);

// A reply whose payload is written in place: fill all that begin returns, then end the call with rpc_reply_end() or
// rpc_reply_error(). After NULL, only with the latter.
void *rpc_reply_begin(RpcCall *call, const void *header, size_t payload_size, Error *error);
void rpc_reply_end(RpcCall *call);

// ---- Calling

typedef struct RpcClient RpcClient;

typedef struct {
    const char *url;
    const ClusterKey *key; // copied; NULL for none
    int connections;       // 0 means 1. Calls overlap on one too, but a large message holds up those behind it
} RpcClientOptions;

// A received reply, which its receiver frees, on any thread.
typedef struct {
    const void *header;
    const void *payload;
    size_t payload_size;
    void *frame;
} RpcReply;

// Gets either a reply or an error: the handler's own, or ERROR_UNAVAILABLE, naming the URL, when the deadline passed
// or the connection broke (which is noticed at once). `reply` itself is on the stack: copy the struct to keep it.
typedef void RpcDone(void *context, RpcReply *reply, const Error *error);

// Fails only on a bad URL. It connects, and reconnects, in the background.
RpcClient *rpc_client_open(const RpcClientOptions *options, Error *error);
// Fails the calls in flight and waits for their completions, so not from one. Calls that those start fail at once.
void rpc_client_close(RpcClient *client);
bool rpc_client_connected(RpcClient *client);
// Drops the connections, which fails the calls in flight, and dials again: for a peer that has gone silent.
void rpc_client_reconnect(RpcClient *client);
// Fails the calls in flight, but for one that is just then moving from sending to receiving.
void rpc_client_cancel(RpcClient *client);

// The request is copied; NULL is an empty one. The timeout covers waiting for a connection too. `done` may run before
// this returns, on this thread, so hold no lock that it takes.
void rpc_call_start(RpcClient *client, const RpcMethod *method, const RpcMessage *request, int timeout_ms,
                    RpcDone *done, void *context);
// Blocks, so not from a handler or a completion. `reply` may be NULL.
bool rpc_call(RpcClient *client, const RpcMethod *method, const RpcMessage *request, int timeout_ms, RpcReply *reply,
              Error *error);
// Also takes a zeroed reply.
void rpc_reply_free(RpcReply *reply);
