#include "node/service.h"

#include "common/clock.h"
#include "common/log.h"
#include "common/signals.h"
#include "proto/node_methods.h"

#include <sys/param.h>

enum { MAX_EPOCHS = 1024, MAX_EVENTS_IN_REPLY = 8192, MAX_TRACES = 4096, FIGURES_INTERVAL_MS = 500 };

typedef struct {
    uint64_t number;
    ARRAY(Node__Event *) events;
    ARRAY(uint64_t) traces;
    uint64_t confirmed; // events before those
    RpcCall *poll;      // held
    int64_t due_ms;     // to answer it; with none, to end the epoch
    int64_t figures_due_ms;
} Epoch;

typedef struct {
    uint64_t epoch;
    Node__Event *event;
} Report;

struct Service {
    ServiceOptions options;
    RpcServer *server;
    ARRAY(Report) reports; // not published yet

    pthread_mutex_t lock; // for the rest
    ARRAY(Epoch) epochs;
    Load load;
    int request_count;
    bool is_draining;
};

static Epoch *find_epoch(Service *service, uint64_t number) {
    for (size_t i = 0; i < service->epochs.count; i++)
        if (service->epochs.items[i].number == number)
            return &service->epochs.items[i];
    return NULL;
}

// Returns with the lock held, or ends the call.
static Epoch *lock_epoch(Service *service, RpcCall *call, uint64_t number) {
    pthread_mutex_lock(&service->lock);
    Epoch *epoch = find_epoch(service, number);
    if (epoch)
        return epoch;
    pthread_mutex_unlock(&service->lock);
    Error error;
    error_set(&error, ERROR_NOT_FOUND, "the node has restarted, or had given this router up for gone");
    rpc_reply_error(call, &error);
    return NULL;
}

static void reply_done(RpcCall *call) {
    rpc_reply(call, &(RpcMessage){&(Node__Done)NODE__DONE__INIT});
}

static void answer_poll(Service *service, Epoch *epoch) {
    int64_t now = clock_now_ms();
    Node__Load load = service->load.message;
    load.draining = service->is_draining;
    Node__Figure *figures[FIGURE_COUNT];
    if (now >= epoch->figures_due_ms) {
        for (int i = 0; i < FIGURE_COUNT; i++)
            figures[i] = &service->load.figures[i];
        load.figures = figures;
        load.n_figures = FIGURE_COUNT;
        epoch->figures_due_ms = now + FIGURES_INTERVAL_MS;
    }
    Node__Events events = NODE__EVENTS__INIT;
    events.n_events = MIN(epoch->events.count, MAX_EVENTS_IN_REPLY);
    events.events = epoch->events.items;
    events.last = epoch->confirmed + events.n_events;
    events.load = &load;
    events.traces = epoch->traces.items;
    events.n_traces = epoch->traces.count;
    rpc_reply(epoch->poll, &(RpcMessage){&events});
    epoch->traces.count = 0;
    epoch->poll = NULL;
    epoch->due_ms = now + NODE__LIMIT__EPOCH_TIMEOUT_MS;
}

static void confirm_events(Epoch *epoch, size_t count) {
    if (count == 0)
        return;
    for (size_t i = 0; i < count; i++)
        free(epoch->events.items[i]);
    epoch->events.count -= count;
    memmove(epoch->events.items, epoch->events.items + count, epoch->events.count * sizeof(Node__Event *));
    epoch->confirmed += count;
}

static void free_events(Epoch *epoch) {
    confirm_events(epoch, epoch->events.count);
    array_free(&epoch->events);
    array_free(&epoch->traces);
}

// ---- Calls

static void on_describe(void *context, RpcCall *call, const RpcMessage *request) {
    Service *service = context;
    const Node__Describe *describe = request->header;
    Node__Description description = service->options.description->message;
    description.epoch = seal_random() | 1;
    for (size_t i = 0; i < describe->n_known_vocabularies; i++)
        if (describe->known_vocabularies[i].len == KEY_BYTES &&
            memcmp(describe->known_vocabularies[i].data, description.vocabulary_digest.data, KEY_BYTES) == 0)
            description.vocabulary = NULL;

    pthread_mutex_lock(&service->lock);
    bool has_room = service->epochs.count < MAX_EPOCHS;
    if (has_room)
        array_push(&service->epochs,
                   (Epoch){description.epoch, .due_ms = clock_now_ms() + NODE__LIMIT__EPOCH_TIMEOUT_MS});
    pthread_mutex_unlock(&service->lock);
    if (has_room) {
        rpc_reply(call, &(RpcMessage){&description});
        return;
    }
    Error error;
    error_set(&error, ERROR_LIMIT, "the node has %d routers already", MAX_EPOCHS);
    rpc_reply_error(call, &error);
}

static bool accept_request(Service *service, Request *request, Error *error) {
    if (service->is_draining)
        return error_set(error, ERROR_UNAVAILABLE, "the node is draining");
    if (service->request_count >= NODE__LIMIT__MAX_QUEUED_REQUESTS)
        return error_set(error, ERROR_LIMIT, "the node has %d requests already", NODE__LIMIT__MAX_QUEUED_REQUESTS);
    service->request_count++;
    inbox_post(service->options.inbox, (Mail){MAIL_REQUEST, .request = request});
    return true;
}

static void pass_trace_on(Service *service, const Node__Generate *generate) {
    for (size_t i = 0; i < service->epochs.count && generate->has_trace; i++) {
        Epoch *epoch = &service->epochs.items[i];
        if (epoch->number == generate->epoch || epoch->traces.count == MAX_TRACES)
            continue;
        array_push(&epoch->traces, generate->trace);
        if (epoch->poll)
            answer_poll(service, epoch);
    }
}

static void on_generate(void *context, RpcCall *call, const RpcMessage *message) {
    Service *service = context;
    Error error;
    Request *request = request_create(message->header, &service->options.limits, clock_seconds(), &error);
    if (!request) {
        rpc_reply_error(call, &error);
        return;
    }
    if (!lock_epoch(service, call, request->epoch)) {
        request_destroy(request);
        return;
    }
    bool is_accepted = accept_request(service, request, &error);
    if (is_accepted)
        pass_trace_on(service, message->header);
    pthread_mutex_unlock(&service->lock);
    if (is_accepted) {
        reply_done(call);
        return;
    }
    request_destroy(request);
    rpc_reply_error(call, &error);
}

static void on_cancel(void *context, RpcCall *call, const RpcMessage *request) {
    Service *service = context;
    const Node__Cancel *cancel = request->header;
    if (!lock_epoch(service, call, cancel->epoch))
        return;
    inbox_post(service->options.inbox, (Mail){MAIL_CANCEL, .epoch = cancel->epoch, .id = cancel->request});
    pthread_mutex_unlock(&service->lock);
    reply_done(call);
}

static void on_poll(void *context, RpcCall *call, const RpcMessage *request) {
    Service *service = context;
    const Node__Poll *poll = request->header;
    Epoch *epoch = lock_epoch(service, call, poll->epoch);
    if (!epoch)
        return;
    if (poll->after < epoch->confirmed || poll->after - epoch->confirmed > epoch->events.count) {
        Error error;
        error_set(&error, ERROR_INVALID, "the poll asks for events that are gone, or after some that were never sent");
        rpc_reply_error(call, &error);
    } else {
        if (epoch->poll)
            answer_poll(service, epoch);
        confirm_events(epoch, poll->after - epoch->confirmed);
        epoch->poll = call;
        epoch->due_ms = clock_now_ms() + MIN(poll->wait_ms, NODE__LIMIT__MAX_POLL_WAIT_MS);
        if (epoch->events.count || epoch->traces.count || poll->wait_ms == 0)
            answer_poll(service, epoch);
    }
    pthread_mutex_unlock(&service->lock);
}

static void on_drain(void *context, RpcCall *call, const RpcMessage *request) {
    Service *service = context;
    const Node__Drain *drain = request->header;
    if (!lock_epoch(service, call, drain->epoch))
        return;
    pthread_mutex_unlock(&service->lock);
    reply_done(call);
    signals_request_stop();
}

static void on_forget(void *context, RpcCall *call, const RpcMessage *request) {
    Service *service = context;
    const Node__Forget *forget = request->header;
    if (!lock_epoch(service, call, forget->epoch))
        return;
    inbox_post(service->options.inbox, (Mail){MAIL_FORGET, .call = call});
    pthread_mutex_unlock(&service->lock);
}

// ---- The owner's side

Service *service_open(const ServiceOptions *options, Error *error) {
    static const RpcRoute routes[] = {
        {&node_describe_method, on_describe}, {&node_generate_method, on_generate}, {&node_cancel_method, on_cancel},
        {&node_poll_method, on_poll},         {&node_drain_method, on_drain},       {&node_forget_method, on_forget},
    };
    Service *service = memory_alloc(1, sizeof *service);
    *service = (Service){*options, .lock = PTHREAD_MUTEX_INITIALIZER, .load = options->load};
    RpcServerOptions server = {options->url, options->key, routes, COUNT_OF(routes), service};
    service->server = rpc_server_open(&server, error);
    if (service->server)
        return service;
    free(service);
    return NULL;
}

const char *service_url(const Service *service) {
    return rpc_server_url(service->server);
}

void service_close(Service *service) {
    rpc_server_close(service->server);
    for (size_t i = 0; i < service->epochs.count; i++)
        free_events(&service->epochs.items[i]);
    array_free(&service->epochs);
    array_free(&service->reports);
    free(service);
}

void service_report(void *context, const Request *request, bool is_end, double now) {
    Service *service = context;
    array_push(&service->reports, (Report){request->epoch, event_create(request, is_end, now)});
}

void service_publish(Service *service, const Load *load) {
    pthread_mutex_lock(&service->lock);
    service->load = *load;
    for (size_t i = 0; i < service->reports.count; i++) {
        Node__Event *event = service->reports.items[i].event;
        service->request_count -= event->finish != NULL;
        Epoch *epoch = find_epoch(service, service->reports.items[i].epoch);
        if (epoch)
            array_push(&epoch->events, event);
        else
            free(event);
    }
    service->reports.count = 0;
    for (size_t i = 0; i < service->epochs.count; i++)
        if (service->epochs.items[i].poll && service->epochs.items[i].events.count)
            answer_poll(service, &service->epochs.items[i]);
    pthread_mutex_unlock(&service->lock);
}

void service_tick(Service *service) {
    int64_t now = clock_now_ms();
    pthread_mutex_lock(&service->lock);
    for (size_t i = service->epochs.count; i-- > 0;) {
        Epoch *epoch = &service->epochs.items[i];
        if (now < epoch->due_ms)
            continue;
        if (epoch->poll) {
            answer_poll(service, epoch);
            continue;
        }
        log_info("a router has stopped polling: cancelling any requests of its own");
        inbox_post(service->options.inbox, (Mail){MAIL_EPOCH_ENDED, .epoch = epoch->number});
        free_events(epoch);
        array_remove(&service->epochs, i);
    }
    pthread_mutex_unlock(&service->lock);
}

void service_drain(Service *service) {
    pthread_mutex_lock(&service->lock);
    service->is_draining = true;
    inbox_post(service->options.inbox, (Mail){MAIL_DRAIN});
    for (size_t i = 0; i < service->epochs.count; i++)
        if (service->epochs.items[i].poll)
            answer_poll(service, &service->epochs.items[i]);
    pthread_mutex_unlock(&service->lock);
}

bool service_has_events(Service *service) {
    bool has_events = false;
    pthread_mutex_lock(&service->lock);
    for (size_t i = 0; i < service->epochs.count; i++)
        has_events |= service->epochs.items[i].events.count > 0;
    pthread_mutex_unlock(&service->lock);
    return has_events;
}
