#include "cli/http.h"

#include <curl/curl.h>
#include <dlfcn.h>
#include <pthread.h>
#include <string.h>

#include "common/buffer.h"
#include "common/memory.h"
#include "common/version.h"

enum { CONNECT_TIMEOUT_S = 15, STALL_TIMEOUT_S = 120, MAX_REDIRECTS = 10, MAX_HELD_BYTES = 64 << 20 };

#define CURL_FUNCTIONS(X)                                                                                              \
    X(global_init)                                                                                                     \
    X(easy_init)                                                                                                       \
    X(easy_setopt) X(easy_perform) X(easy_getinfo) X(easy_cleanup) X(easy_strerror) X(slist_append) X(slist_free_all)

static struct {
#define DECLARE(name) __typeof__(curl_##name) *(name);
    CURL_FUNCTIONS(DECLARE)
} curl;

typedef struct {
    CURL *handle;
    const HttpRequest *request;
    HttpSink *sink;
    void *context;
    Error *error;
    bool sink_failed;
    Buffer refusal; // the body of an error status
} Transfer;

static void load_curl(void) {
    void *library = dlopen("libcurl.so.4", RTLD_NOW | RTLD_LOCAL);
    if (!library)
        return;
#define LOAD(name) curl.name = dlsym(library, "curl_" #name);
    CURL_FUNCTIONS(LOAD)
    curl.global_init(CURL_GLOBAL_DEFAULT);
}

char *http_endpoint(const char *base, const char *path) {
    Text root = text_skip_end(text_of_string(base), "/");
    root.length -= text_ends_with(root, TEXT("/v1")) ? strlen("/v1") : 0;
    return string_format("%.*s%s", (int)root.length, base, path);
}

static bool hold(void *context, int status, const char *bytes, size_t size, Error *error) {
    (void)status;
    Buffer *held = context;
    buffer_append(held, bytes, size);
    return held->size <= MAX_HELD_BYTES || error_set(error, ERROR_LIMIT, "the response is too large");
}

static int response_status(const Transfer *transfer) {
    long status = 0;
    curl.easy_getinfo(transfer->handle, CURLINFO_RESPONSE_CODE, &status);
    return (int)status;
}

static size_t on_body(char *bytes, size_t one, size_t size, void *argument) {
    (void)one;
    Transfer *transfer = argument;
    int status = response_status(transfer);
    transfer->sink_failed = status >= 400 ? !hold(&transfer->refusal, status, bytes, size, transfer->error)
                                          : !transfer->sink(transfer->context, status, bytes, size, transfer->error);
    return transfer->sink_failed ? 0 : size;
}

static int on_progress(void *argument, curl_off_t total_down, curl_off_t down, curl_off_t total_up, curl_off_t up) {
    (void)total_down, (void)down, (void)total_up, (void)up;
    const Transfer *transfer = argument;
    return transfer->request->cancelled && transfer->request->cancelled();
}

static void configure(Transfer *transfer, struct curl_slist *headers) {
    const HttpRequest *request = transfer->request;
    CURL *handle = transfer->handle;
    curl.easy_setopt(handle, CURLOPT_URL, request->url);
    curl.easy_setopt(handle, CURLOPT_CUSTOMREQUEST, request->method);
    curl.easy_setopt(handle, CURLOPT_HTTPHEADER, headers);
    curl.easy_setopt(handle, CURLOPT_USERAGENT, "baton/" BATON_VERSION);
    curl.easy_setopt(handle, CURLOPT_NOSIGNAL, 1L);
    curl.easy_setopt(handle, CURLOPT_FOLLOWLOCATION, 1L);
    curl.easy_setopt(handle, CURLOPT_MAXREDIRS, (long)MAX_REDIRECTS);
    curl.easy_setopt(handle, CURLOPT_CONNECTTIMEOUT, (long)CONNECT_TIMEOUT_S);
    curl.easy_setopt(handle, CURLOPT_BUFFERSIZE, (long)CURL_MAX_READ_SIZE);
    curl.easy_setopt(handle, CURLOPT_WRITEFUNCTION, on_body);
    curl.easy_setopt(handle, CURLOPT_WRITEDATA, transfer);
    curl.easy_setopt(handle, CURLOPT_NOPROGRESS, 0L);
    curl.easy_setopt(handle, CURLOPT_XFERINFOFUNCTION, on_progress);
    curl.easy_setopt(handle, CURLOPT_XFERINFODATA, transfer);
    if (request->body) {
        curl.easy_setopt(handle, CURLOPT_POSTFIELDS, request->body);
    } else { // only a download has no reason to be silent
        curl.easy_setopt(handle, CURLOPT_LOW_SPEED_LIMIT, 1L);
        curl.easy_setopt(handle, CURLOPT_LOW_SPEED_TIME, (long)STALL_TIMEOUT_S);
    }
    if (request->bearer) {
        curl.easy_setopt(handle, CURLOPT_HTTPAUTH, CURLAUTH_BEARER);
        curl.easy_setopt(handle, CURLOPT_XOAUTH2_BEARER, request->bearer);
    }
    if (request->first_byte) {
        char range[32];
        snprintf(range, sizeof range, "%lld-", (long long)request->first_byte);
        curl.easy_setopt(handle, CURLOPT_RANGE, range);
    }
    if (strstr(request->url, "://127.0.0.1:") || strstr(request->url, "://localhost:"))
        curl.easy_setopt(handle, CURLOPT_PROXY, ""); // a proxy's loopback is not ours
}

// Servers put the reason in {"error": {"message": ...}}, in {"error": ...}, or in a line of text.
bool http_refused(const char *url, int status, const Buffer *refusal, Error *error) {
    const char *text = buffer_string(refusal);
    json_object *body = json_tokener_parse(text);
    if (body)
        text = json_text_at(body, json_at(body, "/error/message") ? "/error/message" : "/error");
    int length = *text == '<' ? 0 : (int)strcspn(text, "\r\n");
    ErrorStatus kind = status == 429 || status >= 500 ? ERROR_UNAVAILABLE : ERROR_INVALID;
    error_set(error, status == 404 ? ERROR_NOT_FOUND : kind, "%s answered %d%s%.*s", url, status, length ? ": " : "",
              length, text);
    json_object_put(body);
    return false;
}

bool http_stream(const HttpRequest *request, HttpSink *sink, void *context, Error *error) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, load_curl);
    Transfer transfer = {curl.easy_init ? curl.easy_init() : NULL, request, sink, context, error};
    if (!transfer.handle)
        return error_set(error, ERROR_SYSTEM, "this needs libcurl.so.4; install the package libcurl4");
    struct curl_slist *headers = curl.slist_append(NULL, "Expect:");
    if (request->body)
        headers = curl.slist_append(headers, "Content-Type: application/json");
    configure(&transfer, headers);

    CURLcode result = curl.easy_perform(transfer.handle);
    int status = response_status(&transfer);
    if (status >= 400)
        http_refused(request->url, status, &transfer.refusal, error);
    else if (result != CURLE_OK && !transfer.sink_failed)
        error_set(error, ERROR_UNAVAILABLE, "%s: %s", request->url, curl.easy_strerror(result));
    curl.easy_cleanup(transfer.handle);
    curl.slist_free_all(headers);
    buffer_free(&transfer.refusal);
    return result == CURLE_OK && status < 400;
}

json_object *http_json(const HttpRequest *request, Error *error) {
    Buffer body = {0};
    json_object *json = NULL;
    if (http_stream(request, hold, &body, error)) {
        json = json_tokener_parse(buffer_string(&body));
        if (!json)
            error_set(error, ERROR_CORRUPT, "%s did not answer with JSON", request->url);
    }
    buffer_free(&body);
    return json;
}

static bool read_event_line(HttpEventReader *reader, const char *line, Error *error) {
    if (strncmp(line, "data:", strlen("data:")) != 0)
        return true;
    json_object *event = json_tokener_parse(line + strlen("data:"));
    bool ok = !json_at(event, "/error");
    if (!event)
        reader->done |= strstr(line, "[DONE]") != NULL;
    else if (ok)
        reader->sink(reader->context, event);
    else
        error_set(error, ERROR_UNAVAILABLE, "the reply failed: %s", json_text_at(event, "/error/message"));
    json_object_put(event);
    return ok;
}

bool http_read_events(void *context, int status, const char *bytes, size_t size, Error *error) {
    HttpEventReader *reader = context;
    Buffer *line = &reader->unfinished_line;
    const char *end = bytes + size;
    for (const char *newline; (newline = memchr(bytes, '\n', (size_t)(end - bytes))); bytes = newline + 1) {
        buffer_append(line, bytes, (size_t)(newline - bytes));
        if (!read_event_line(reader, line->data, error))
            return false;
        buffer_truncate(line, 0);
    }
    return hold(line, status, bytes, (size_t)(end - bytes), error);
}

bool http_events(const HttpRequest *request, HttpEventSink *sink, void *context, Error *error) {
    HttpEventReader reader = {sink, context};
    bool ok = http_stream(request, http_read_events, &reader, error);
    buffer_free(&reader.unfinished_line);
    return ok && (reader.done || error_set(error, ERROR_UNAVAILABLE, "%s ended the stream early", request->url));
}
