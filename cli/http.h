// A blocking HTTP(S) client for the commands; any thread may use it. It loads libcurl on first use, so that the
// daemons start on a machine without it.
#pragma once

#include <json-c/json.h>
#include <stdint.h>

#include "common/buffer.h"
#include "common/error.h"
#include "engine/text/json.h"

// Takes the next bytes of a successful response. False ends the transfer, with the sink's own error.
typedef bool HttpSink(void *context, int status, const char *bytes, size_t size, Error *error);

typedef struct {
    const char *url;
    const char *method;      // NULL for GET, or for POST if there is a body
    const char *body;        // JSON, or NULL
    const char *bearer;      // a token for the URL's own host, or NULL
    int64_t first_byte;      // asks for the rest from here; the server may send it all, with status 200 instead of 206
    bool (*cancelled)(void); // if not NULL, polled at least once a second
} HttpRequest;

// The URL of `path` on a server, for the caller to free. People paste the base that their SDK takes, so it may end in
// /v1.
char *http_endpoint(const char *base, const char *path);

// Follows redirects. A status of 400 or more is an error that carries the server's message: ERROR_NOT_FOUND for 404,
// ERROR_INVALID for other refusals, and ERROR_UNAVAILABLE for 429 and 5xx, as for a connection that fails or stalls.
bool http_stream(const HttpRequest *request, HttpSink *sink, void *context, Error *error);
// That error, for a response that came by another way. Returns false.
bool http_refused(const char *url, int status, const Buffer *refusal, Error *error);
// The whole response, which the caller releases with json_object_put().
json_object *http_json(const HttpRequest *request, Error *error);

// Takes the JSON of one server-sent event, which lives until it returns.
typedef void HttpEventSink(void *context, json_object *event);
// Reads an OpenAI-style event stream. It is an error if an event reports one, or if the stream ends before [DONE].
bool http_events(const HttpRequest *request, HttpEventSink *sink, void *context, Error *error);

// The same for bytes that come by another way: http_read_events() is a sink whose context is a reader.
typedef struct {
    HttpEventSink *sink;
    void *context;
    Buffer unfinished_line; // the caller frees it
    bool done;
} HttpEventReader;
HttpSink http_read_events;
