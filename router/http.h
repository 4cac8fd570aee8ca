// The HTTP server: libevent's evhttp, with replies that may come late, stream, or find their client gone.
// Everything here belongs to the loop's thread, unless noted.
#pragma once

#include "engine/model/vocabulary.h"
#include "router/loop.h"

typedef struct HttpServer HttpServer;
typedef struct HttpCall HttpCall;

// Must lead to http_reply() or http_stream_end(), at once or later, even if the client leaves.
typedef void HttpHandler(void *context, HttpCall *call);

typedef struct {
    const char *host;
    int port;                          // 0 takes a free one
    bool may_be_public;                // else only a loopback address is accepted
    const char *certificate, *tls_key; // PEM files for HTTPS, or NULL
    HttpHandler *handler;
    void *context;
} HttpOptions;

HttpServer *http_open(Loop *loop, const HttpOptions *options, Error *error);
// With the port that was bound.
const char *http_url(const HttpServer *server);
// Connections that are open may still send requests.
void http_stop_listening(HttpServer *server);
// Every call must have ended.
void http_close(HttpServer *server);

// These four are for the handler, and last until it returns or the call ends.
const char *http_method(const HttpCall *call);
const char *http_path(const HttpCall *call);
bool http_query_has(const HttpCall *call, const char *pair);     // such as "stream=true"
const char *http_header(const HttpCall *call, const char *name); // NULL if absent

size_t http_body_size(const HttpCall *call);
// Any one thread may read the body, which is not moved until then, and drop it early.
Text http_body(HttpCall *call);
void http_drop_body(HttpCall *call);

// `leave` runs at once when the client goes away. From then on, what is sent is dropped.
void http_on_leave(HttpCall *call, LoopTask *leave, void *argument);

void http_add_header(HttpCall *call, const char *name, const char *value);
// Ends the call. `type` is NULL when there is no body.
void http_reply(HttpCall *call, int status, const char *type, Text body);

// Server-sent events, with status 200.
void http_stream_start(HttpCall *call);
void http_stream_send(HttpCall *call, Text bytes);
// Ends the call.
void http_stream_end(HttpCall *call);
