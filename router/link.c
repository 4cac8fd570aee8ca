#include "router/link.h"

#include "common/log.h"
#include "proto/node_methods.h"

#include <xxhash.h>

enum {
    HEARTBEATS = 5, // in one timeout
    RETRY_MS = 100,
    DESCRIBE_TIMEOUT_MS = 10000, // the vocabulary is megabytes
};

// One call to the node, from its start on the loop, through nng's threads, and back.
typedef struct Call {
    Link *link;
    uint64_t epoch, request;
    void (*finish)(Link *link, const struct Call *call); // on the loop; may be NULL
    RpcReply reply;
    Error error;
    const ServedModel *model;
} Call;

static void describe(Link *link);
static void poll_events(Link *link);

static void forget_figures(Link *link) {
    for (size_t i = 0; i < link->figures.count; i++)
        free(link->figures.items[i].name);
    array_free(&link->figures);
}

static void release(Link *link) {
    if (link->client || link->calls)
        return;
    forget_figures(link);
    free(link->url);
    free(link->name);
    free(link->device);
    free(link);
}

static void finish_call(void *argument) {
    Call *call = argument;
    Link *link = call->link;
    if (link->client && call->finish && call->epoch == link->epoch)
        call->finish(link, call);
    rpc_reply_free(&call->reply);
    free(call);
    link->calls--;
    release(link);
}

static void adopt_model(void *argument) {
    Call *call = argument;
    call->model = catalog_adopt(call->link->owner->catalog, call->reply.header, &call->error);
    loop_post(call->link->owner->loop, finish_call, call);
}

static void on_reply(void *context, RpcReply *reply, const Error *error) {
    Call *call = context;
    if (error)
        call->error = *error;
    else
        call->reply = *reply;
    if (!error && !call->epoch) // only Describe is outside an epoch
        pool_submit(call->link->owner->workers, adopt_model, call);
    else
        loop_post(call->link->owner->loop, finish_call, call);
}

static void start_call(Link *link, const RpcMethod *method, const void *header, Call call) {
    call.link = link;
    call.epoch = link->epoch;
    link->calls++;
    rpc_call_start(link->client, method, &(RpcMessage){header},
                   link->epoch ? link->owner->timeout_ms : DESCRIBE_TIMEOUT_MS, on_reply,
                   memory_copy(&call, 1, sizeof call));
}

// ---- Joining and leaving

static void replace_string(char **string, const char *value) {
    free(*string);
    *string = string_copy(value ? value : "");
}

static void on_described(Link *link, const Call *call) {
    if (!call->model) {
        if (strcmp(link->trouble.message, call->error.message) != 0)
            log_warn("node %s is not ready: %s", link->name, call->error.message);
        link->trouble = call->error;
        // A connection to a machine that has vanished stays open for many minutes.
        if (call->error.status == ERROR_UNAVAILABLE && rpc_client_connected(link->client))
            rpc_client_reconnect(link->client);
        loop_schedule(link->retry, RETRY_MS);
        return;
    }
    const Node__Description *description = call->reply.header;
    replace_string(&link->name, description->name);
    replace_string(&link->device, description->device);
    link->model = call->model;
    link->context = (int)description->context;
    link->candidate.id = XXH3_64bits(link->name, strlen(link->name));
    link->candidate.slots = (int)description->slots;
    link->epoch = description->epoch;
    link->last_event = 0;
    link->foreign_load = 0;
    link->is_up = true;
    link->is_draining = link->is_resting = false;
    link->trouble = (Error){0};
    log_info("node %s at %s serves %s, with %d slots and a context of %d tokens", link->name, link->url,
             link->model->name, link->candidate.slots, link->context);
    poll_events(link);
    link->owner->joined(link->owner->context, link);
}

static void describe(Link *link) {
    DigestList known = {0};
    catalog_list_vocabularies(link->owner->catalog, &known);
    Node__Describe message = NODE__DESCRIBE__INIT;
    message.known_vocabularies = known.items;
    message.n_known_vocabularies = known.count;
    start_call(link, &node_describe_method, &message, (Call){.finish = on_described});
    array_free(&known);
}

static void on_retry(evutil_socket_t unused, short what, void *link) {
    (void)unused, (void)what;
    describe(link);
}

static void lose(Link *link, const Error *error) {
    log_write(link->is_draining ? LOG_LEVEL_INFO : LOG_LEVEL_WARN, "node %s is gone: %s", link->name, error->message);
    link->trouble = *error;
    link->is_up = false;
    link->epoch = 0;
    link->load = (Node__Load){0};
    forget_figures(link);
    rpc_client_reconnect(link->client);
    loop_schedule(link->retry, RETRY_MS);
    link->owner->lost(link->owner->context, link);
}

Link *link_open(const LinkOwner *owner, const char *url, Error *error) {
    RpcClient *client = rpc_client_open(&(RpcClientOptions){.url = url, .key = owner->key}, error);
    if (!client)
        return NULL;
    Link *link = memory_alloc(1, sizeof *link);
    *link = (Link){.url = string_copy(url), .name = string_copy(url), .owner = owner, .client = client};
    error_set(&link->trouble, ERROR_UNAVAILABLE, "it has not answered yet");
    link->retry = evtimer_new(loop_base(owner->loop), on_retry, link);
    describe(link);
    return link;
}

void link_close(Link *link) {
    event_free(link->retry);
    rpc_client_close(link->client);
    link->client = NULL;
    release(link);
}

// ---- Polling

static void note_load(Link *link, const Node__Load *load) {
    // One less, since the figure may be half a second old: a request that has just ended should turn nobody away.
    int foreign = (int)(load->running + load->waiting) - link->streams - 1;
    link->foreign_load = foreign > 0 ? foreign : 0;
    link->load = *load;
    link->load.n_figures = 0;
    link->load.figures = NULL;
    if (load->n_figures)
        forget_figures(link);
    for (size_t i = 0; i < load->n_figures; i++)
        array_push(&link->figures, (NodeFigure){string_copy(load->figures[i]->name), load->figures[i]->value});
}

static void on_polled(Link *link, const Call *call) {
    if (call->error.status) {
        lose(link, &call->error);
        return;
    }
    const Node__Events *events = call->reply.header;
    link->last_event = events->last;
    link->is_draining |= events->load->draining;
    link->is_resting = false;
    poll_events(link);
    for (size_t i = 0; i < events->n_events; i++)
        if (!link->owner->event(link->owner->context, events->events[i]) && !events->events[i]->finish)
            link_cancel(link, events->events[i]->request);
    note_load(link, events->load);
    link->owner->polled(link->owner->context, link, events);
}

static void poll_events(Link *link) {
    Node__Poll message = NODE__POLL__INIT;
    message.epoch = link->epoch;
    message.after = link->last_event;
    int wait_ms = link->owner->timeout_ms / HEARTBEATS;
    message.wait_ms = wait_ms < NODE__LIMIT__MAX_POLL_WAIT_MS ? wait_ms : NODE__LIMIT__MAX_POLL_WAIT_MS;
    start_call(link, &node_poll_method, &message, (Call){.finish = on_polled});
}

// ---- Requests

static void on_answered(Link *link, const Call *call) {
    const Error *refusal = call->error.status ? &call->error : NULL;
    link->is_resting |= refusal && refusal->status != ERROR_INVALID;
    // A cancellation may have overtaken its request.
    if (!link->owner->answered(link->owner->context, call->request, refusal) && !refusal)
        link_cancel(link, call->request);
}

void link_generate(Link *link, Node__Generate *message) {
    message->epoch = link->epoch;
    start_call(link, &node_generate_method, message, (Call){.request = message->request, .finish = on_answered});
}

void link_cancel(Link *link, uint64_t request) {
    Node__Cancel message = NODE__CANCEL__INIT;
    message.epoch = link->epoch;
    message.request = request;
    start_call(link, &node_cancel_method, &message, (Call){0});
}

void link_drain(Link *link) {
    Node__Drain message = NODE__DRAIN__INIT;
    message.epoch = link->epoch;
    link->is_draining = true;
    start_call(link, &node_drain_method, &message, (Call){0});
}

void link_forget(Link *link, Node__Forget *message) {
    message->epoch = link->epoch;
    start_call(link, &node_forget_method, message, (Call){0});
}
