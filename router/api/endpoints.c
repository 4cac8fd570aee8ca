#include "router/api/endpoints.h"

#include "router/api/admin.h"
#include "router/api/protocols.h"
#include "router/exchange.h"
#include "router/limits.h"

#include <event2/http.h>

#define JSON "application/json"

typedef enum { ACCESS_TENANT, ACCESS_ANYONE, ACCESS_ADMIN } Access;

typedef struct {
    const char *method;
    const char *path;         // a final * stands for the name of a resource
    const Protocol *protocol; // for workers and nodes; or else
    AdminHandler *handler;    // for the loop, with the type of what it writes
    const char *type;
    Access access;
} Endpoint;

static const Endpoint endpoints[] = {
    {"POST", "/v1/chat/completions", &chat_protocol},
    {"POST", "/v1/completions", &completions_protocol},
    {"POST", "/v1/responses", &responses_protocol},
    {"GET", "/v1/responses/*", &retrieve_response_protocol},
    {"DELETE", "/v1/responses/*", &delete_response_protocol},
    {"POST", "/v1/messages", &messages_protocol},
    {"POST", "/v1/messages/count_tokens", &count_tokens_protocol},
    {"POST", "/tokenize", &tokenize_protocol},
    {"POST", "/detokenize", &detokenize_protocol},
    {"GET", "/v1/models", NULL, admin_models, JSON},
    {"GET", "/v1/models/*", NULL, admin_models, JSON},
    {"GET", "/health", NULL, admin_health, JSON, ACCESS_ANYONE},
    {"GET", "/metrics", NULL, admin_metrics, "text/plain; version=0.0.4; charset=utf-8", ACCESS_ADMIN},
    {"GET", "/admin/status", NULL, admin_status, JSON, ACCESS_ADMIN},
    {"POST", "/admin/drain", NULL, admin_drain, JSON, ACCESS_ADMIN},
    {"POST", "/admin/forget", NULL, admin_forget, JSON, ACCESS_ADMIN},
    {"GET", "/", NULL, admin_page, "text/html; charset=utf-8", ACCESS_ANYONE},
};

static bool matches(const char *pattern, const char *path) {
    size_t length = strcspn(pattern, "*");
    if (strncmp(pattern, path, length) != 0)
        return false;
    return pattern[length] ? path[length] : !path[length] || strcmp(path + length, "/") == 0;
}

static bool has_inner_path(const char *pattern, const char *path) {
    const char *star = strchr(pattern, '*');
    return star && strchr(path + (star - pattern), '/');
}

static const Endpoint *find_endpoint(HttpCall *call, Fault *fault) {
    const char *method = strcmp(http_method(call), "HEAD") == 0 ? "GET" : http_method(call), *path = http_path(call);
    const Endpoint *other = NULL;
    for (const Endpoint *endpoint = endpoints; endpoint < endpoints + COUNT_OF(endpoints); endpoint++) {
        // A model's name may have a slash, but one after a response's id leads to an endpoint that Baton lacks.
        if (!matches(endpoint->path, path) || (endpoint->protocol && has_inner_path(endpoint->path, path)))
            continue;
        if (strcmp(endpoint->method, method) == 0)
            return endpoint;
        other = endpoint;
    }
    if (other) {
        http_add_header(call, "Allow", other->method);
        fault_set(fault, FAULT_METHOD, "%.200s takes %s, not %s", path, other->method, method);
    } else {
        fault_set(fault, FAULT_NOT_FOUND, "There is no endpoint %.200s; chat is at /v1/chat/completions", path);
    }
    return NULL;
}

// Claude Code may send both headers, one of them with a key for somewhere else.
static Tenant *identify(const Gateway *gateway, const HttpCall *call, Fault *fault) {
    const char *authorization = http_header(call, "Authorization"), *key = http_header(call, "X-Api-Key");
    bool is_bearer = authorization && strncasecmp(authorization, "Bearer ", strlen("Bearer ")) == 0;
    const char *token = is_bearer ? authorization + strlen("Bearer ") : NULL;
    Tenant *tenant = tenants_find(gateway->tenants, token ? token + strspn(token, " ") : NULL);
    if (!tenant && !(tenant = tenants_find(gateway->tenants, key)))
        fault_set(fault, FAULT_KEY, "%s",
                  token || key ? "The API key is not known" : "An API key is needed: send 'Authorization: Bearer KEY'");
    return tenant;
}

// A browser sends some requests without asking first, so a page that is not allowed is refused, not just kept from
// reading. No page may manage the fleet; a browser names no origin when the status page reads its own.
static bool admit_origin(const Gateway *gateway, HttpCall *call, bool is_admin, Fault *fault) {
    const char *allowed = gateway->settings.allowed_origin, *origin = http_header(call, "Origin");
    if (origin && (is_admin || (strcmp(allowed, "*") != 0 && strcmp(allowed, origin) != 0)))
        return fault_set(fault, FAULT_FORBIDDEN, "Pages of this origin may not call %.200s", http_path(call));
    if (!is_admin) {
        http_add_header(call, "Access-Control-Allow-Origin", allowed);
        http_add_header(call, "Access-Control-Expose-Headers", "X-Request-Id, Retry-After");
    }
    return true;
}

static void answer_preflight(HttpCall *call) {
    const char *headers = http_header(call, "Access-Control-Request-Headers");
    http_add_header(call, "Access-Control-Allow-Methods", "GET, POST, DELETE, OPTIONS");
    http_add_header(call, "Access-Control-Allow-Headers", headers ? headers : "Authorization, Content-Type");
    http_add_header(call, "Access-Control-Max-Age", "7200");
    http_reply(call, HTTP_NOCONTENT, NULL, (Text){0});
}

// Leaves the call open only if it sets the fault.
static void serve(Gateway *gateway, HttpCall *call, const Endpoint *endpoint, FaultWriter *write_fault, Fault *fault) {
    Tenant *tenant = endpoint->access == ACCESS_ANYONE ? NULL : identify(gateway, call, fault);
    if (tenant && endpoint->access == ACCESS_ADMIN && !tenant->is_admin)
        fault_set(fault, FAULT_FORBIDDEN, "%s needs a key of the tenant 'admin'", endpoint->path);
    if (http_body_size(call) > MAX_BODY_BYTES)
        fault_set(fault, FAULT_TOO_LARGE, "The request body is larger than the %d MiB allowed", MAX_BODY_BYTES >> 20);
    if (endpoint->protocol == &retrieve_response_protocol && http_query_has(call, "stream=true"))
        fault_set(fault, FAULT_INVALID, "'stream' is not supported when a response is retrieved");
    if (fault->kind)
        return;
    size_t length = strcspn(endpoint->path, "*");
    char *resource = endpoint->path[length] ? evhttp_uridecode(http_path(call) + length, false, NULL) : NULL;
    if (endpoint->protocol) {
        ExchangeOptions options = {endpoint->path, endpoint->protocol, write_fault, tenant, resource};
        exchange_start(gateway, call, &options);
    } else {
        Buffer out = {0};
        endpoint->handler(gateway, call, resource, &out, fault);
        if (!fault->kind)
            http_reply(call, HTTP_OK, endpoint->type, text_of_buffer(&out));
        buffer_free(&out);
    }
    free(resource);
}

void endpoints_handle(void *context, HttpCall *call) {
    Gateway *gateway = context;
    bool is_anthropic = text_starts_with(text_of_string(http_path(call)), TEXT("/v1/messages"));
    bool is_preflight = strcmp(http_method(call), "OPTIONS") == 0;
    FaultWriter *write_fault = is_anthropic ? messages_write_fault : openai_write_fault;
    Fault fault = {0};
    const Endpoint *endpoint = is_preflight ? NULL : find_endpoint(call, &fault);
    bool is_admitted = admit_origin(gateway, call, endpoint && endpoint->access == ACCESS_ADMIN, &fault);
    if (is_admitted && is_preflight)
        answer_preflight(call);
    else if (is_admitted && endpoint)
        serve(gateway, call, endpoint, write_fault, &fault);
    if (fault.kind) {
        gateway->metrics.requests[fault_http_status(&fault)] += !endpoint || endpoint->protocol;
        exchange_refuse(call, write_fault, &fault);
    }
}
