#include "router/fleet.h"

#include "common/clock.h"
#include "common/log.h"
#include "common/signals.h"
#include "router/generate.h"

enum {
    BUCKETS = 1024,
    TICK_MS = 250,
    NEWCOMER_WAIT_MS = 2000, // rides out a node's restart, and is still a quick refusal
    MAX_LOSSES = 8,
    MAX_SETBACKS = 12,
    SETBACKS_PER_LOSS = 4, // so the third node in a row to die before giving a token is the last
};

TAILQ_HEAD(StreamList, Stream);

struct Fleet {
    LinkOwner owner;
    int failover_wait_ms;
    Roster *roster;
    const LinkList *links;
    ARRAY(Candidate *) candidates; // scratch
    Placement *placement;
    struct StreamList waiting;
    struct StreamList running[BUCKETS]; // by id
    uint64_t last_id;
    struct event *dispatcher, *ticker;
};

// ---- Where a stream is

static Stream *find_stream(Fleet *fleet, uint64_t id) {
    Stream *stream = TAILQ_FIRST(&fleet->running[id % BUCKETS]);
    while (stream && stream->id != id)
        stream = TAILQ_NEXT(stream, place);
    return stream;
}

static void wake_dispatcher(Fleet *fleet) {
    if (!TAILQ_EMPTY(&fleet->waiting))
        event_active(fleet->dispatcher, 0, 0);
}

static void detach(Fleet *fleet, Stream *stream) {
    if (stream->state == STREAM_WAITING) {
        TAILQ_REMOVE(&fleet->waiting, stream, place);
        stream->tenant->waiting--;
    } else if (stream->state == STREAM_RUNNING) {
        TAILQ_REMOVE(&fleet->running[stream->id % BUCKETS], stream, place);
        stream->tenant->running--;
        stream->link->streams--;
        wake_dispatcher(fleet);
    }
    stream->state = STREAM_IDLE;
}

void fleet_start(Fleet *fleet, Stream *stream) {
    if (stream->id) // it has waited its turn once
        TAILQ_INSERT_HEAD(&fleet->waiting, stream, place);
    else
        TAILQ_INSERT_TAIL(&fleet->waiting, stream, place);
    stream->state = STREAM_WAITING;
    stream->stranded_ms = 0;
    stream->tenant->waiting++;
    wake_dispatcher(fleet);
}

void fleet_cancel(Fleet *fleet, Stream *stream) {
    if (stream->state == STREAM_RUNNING && stream->link->is_up)
        link_cancel(stream->link, stream->id);
    detach(fleet, stream);
}

static void fail(Fleet *fleet, Stream *stream, FaultKind kind, const char *what, const char *why) {
    Fault fault = {0};
    fault_set(&fault, kind, "%s: %s", what, why);
    fleet_cancel(fleet, stream);
    stream->failed(stream, &fault);
}

// ---- Dispatch

static bool can_serve(const Link *link, const Stream *stream) {
    return link_is_ready(link) && link->model == stream->request->offer.model &&
           link->context > stream->prompt->tokens.count + stream->generated->count;
}

// Only this router's streams count, or a busier router could shut it out.
static bool has_free_slot(const Link *link) {
    return link_is_ready(link) && !link->is_resting && link->streams < link->candidate.slots;
}

static bool is_served(const Fleet *fleet, const Stream *stream, bool at_once) {
    for (size_t i = 0; i < fleet->links->count; i++)
        if (can_serve(fleet->links->items[i], stream) && (!at_once || has_free_slot(fleet->links->items[i])))
            return true;
    return false;
}

static Stream *next_stream(Fleet *fleet) {
    bool has_room = false;
    for (size_t i = 0; i < fleet->links->count; i++)
        has_room |= has_free_slot(fleet->links->items[i]);
    Stream *best = NULL;
    for (Stream *stream = TAILQ_FIRST(&fleet->waiting); has_room && stream; stream = TAILQ_NEXT(stream, place)) {
        if ((best && !stream->id && stream->tenant->running >= best->tenant->running) ||
            !is_served(fleet, stream, true))
            continue;
        best = stream;
        if (stream->id)
            break;
    }
    return best;
}

static Link *choose_link(Fleet *fleet, const Stream *stream) {
    fleet->candidates.count = 0;
    for (size_t i = 0; i < fleet->links->count; i++) {
        Link *link = fleet->links->items[i];
        link->candidate.load = link->streams + link->foreign_load;
        if (can_serve(link, stream) && !link->is_resting)
            array_push(&fleet->candidates, &link->candidate);
    }
    const Prompt *prompt = stream->prompt;
    Route route = {prompt->opening, prompt->waypoints.items, (int)prompt->waypoints.count};
    int chosen = placement_choose(fleet->placement, &route, fleet->candidates.items, (int)fleet->candidates.count,
                                  clock_seconds());
    return (Link *)((char *)fleet->candidates.items[chosen] - offsetof(Link, candidate));
}

static void dispatch(evutil_socket_t unused, short what, void *argument) {
    (void)unused, (void)what;
    Fleet *fleet = argument;
    for (Stream *stream; (stream = next_stream(fleet));) {
        detach(fleet, stream);
        stream->link = choose_link(fleet, stream);
        stream->id = ++fleet->last_id;
        stream->state = STREAM_RUNNING;
        TAILQ_INSERT_TAIL(&fleet->running[stream->id % BUCKETS], stream, place);
        stream->tenant->running++;
        stream->link->streams++;
        generate_send(stream);
    }
}

static Stream *find_stranded(Fleet *fleet, int64_t now_ms) {
    for (Stream *stream = TAILQ_FIRST(&fleet->waiting); stream; stream = TAILQ_NEXT(stream, place)) {
        if (is_served(fleet, stream, false))
            stream->stranded_ms = 0;
        else if (!stream->stranded_ms)
            stream->stranded_ms = now_ms;
        else if (now_ms - stream->stranded_ms >= (stream->id ? fleet->failover_wait_ms : NEWCOMER_WAIT_MS))
            return stream;
    }
    return NULL;
}

static void on_tick(evutil_socket_t unused, short what, void *fleet) {
    (void)unused, (void)what;
    for (Stream *stream; (stream = find_stranded(fleet, clock_now_ms()));)
        fail(fleet, stream, FAULT_UNAVAILABLE,
             stream->id ? "The request lost its node, and no other is ready for the model"
                        : "No node is ready for the model",
             stream->request->offer.model->name);
}

// ---- What the links report

// For a running stream whose node has let go of it.
static void move_on(Fleet *fleet, Stream *stream, const char *why) {
    Node__Finish finish = NODE__FINISH__INIT;
    finish.reason = generate_finish_due(stream);
    detach(fleet, stream);
    log_debug("a reply has left node %s after %d tokens", stream->link->name, stream->generated->count);
    if (finish.reason)
        stream->event(stream, &(Node__Event){.finish = &finish}, stream->link->name);
    else if (stream->setbacks >= MAX_SETBACKS || stream->losses >= MAX_LOSSES)
        fail(fleet, stream, stream->losses ? FAULT_FAILED : FAULT_UNAVAILABLE,
             "The request was given up, as one node after another failed on it", why);
    else
        fleet_start(fleet, stream);
}

static void on_finish(Fleet *fleet, Stream *stream, const Node__Finish *finish) {
    if (finish->reason == NODE__FINISH__REASON__FAILED) {
        detach(fleet, stream);
        fail(fleet, stream, FAULT_FAILED, "The node could not go on", finish->message ? finish->message : "no reason");
        return;
    }
    stream->link->is_draining |= finish->reason == NODE__FINISH__REASON__HANDED_OVER;
    stream->moves++;
    stream->setbacks++;
    move_on(fleet, stream, "the last one was draining");
}

static bool on_event(void *context, const Node__Event *event) {
    Fleet *fleet = context;
    Stream *stream = find_stream(fleet, event->request);
    if (!stream)
        return false;
    if (!generate_event_is_whole(stream, event)) {
        fail(fleet, stream, FAULT_FAILED, "A node sent a malformed event", stream->link->name);
        return true;
    }
    Node__Event passed = *event;
    if (event->n_tokens)
        stream->setbacks = 0;
    if (event->finish && event->finish->reason <= NODE__FINISH__REASON__LENGTH)
        detach(fleet, stream);
    else
        passed.finish = NULL;
    stream->event(stream, &passed, stream->link->name);
    // The owner may have ended it, at a stop string.
    if (event->finish && (stream = find_stream(fleet, event->request)))
        on_finish(fleet, stream, event->finish);
    return true;
}

static bool on_answered(void *context, uint64_t request, const Error *refusal) {
    Fleet *fleet = context;
    Stream *stream = find_stream(fleet, request);
    if (stream && refusal && refusal->status == ERROR_INVALID) {
        fail(fleet, stream, FAULT_INVALID, "The node refused the request", refusal->message);
    } else if (stream && refusal) {
        stream->setbacks++;
        move_on(fleet, stream, refusal->message);
    }
    return stream;
}

static void on_polled(void *context, Link *link, const Node__Events *events) {
    Fleet *fleet = context;
    for (size_t i = 0; i < events->n_traces; i++)
        placement_learn(fleet->placement, events->traces[i], &link->candidate);
    wake_dispatcher(fleet);
}

static Stream *find_on_link(struct StreamList *bucket, const Link *link) {
    Stream *stream = TAILQ_FIRST(bucket);
    while (stream && stream->link != link)
        stream = TAILQ_NEXT(stream, place);
    return stream;
}

static void on_lost(void *context, Link *link) {
    Fleet *fleet = context;
    for (int bucket = 0; bucket < BUCKETS; bucket++) {
        for (Stream *stream; (stream = find_on_link(&fleet->running[bucket], link));) {
            stream->moves++;
            stream->losses++;
            stream->setbacks += SETBACKS_PER_LOSS;
            move_on(fleet, stream, link->trouble.message);
        }
    }
}

static void on_joined(void *context, Link *link) {
    Fleet *fleet = context;
    fleet->candidates.count = 0;
    for (size_t i = 0; i < fleet->links->count; i++) {
        Link *other = fleet->links->items[i];
        if (other == link || !link_is_ready(other))
            continue;
        if (other->model == link->model)
            array_push(&fleet->candidates, &other->candidate);
        else if (strcmp(other->model->name, link->model->name) == 0)
            log_warn("nodes %s and %s hold different weights under the name %s; only one kind is used at a time",
                     other->name, link->name, link->model->name);
        // Placement knows nodes by name, so that routers agree whatever URLs they use.
        if (other->candidate.id == link->candidate.id) {
            log_warn("the nodes at %s and %s are both named %s; give each its own --name", other->url, link->url,
                     link->name);
            link->candidate.id = key_score(&(Key){0}, link->url, strlen(link->url));
        }
    }
    signals_announce_ready();
    placement_welcome(&link->candidate, fleet->candidates.items, (int)fleet->candidates.count, clock_seconds());
    wake_dispatcher(fleet);
}

// ---- The fleet

static int count_ready(const Fleet *fleet, const ServedModel *model) {
    int count = 0;
    for (size_t i = 0; i < fleet->links->count; i++)
        count += fleet->links->items[i]->model == model && link_is_ready(fleet->links->items[i]);
    return count;
}

void fleet_list_offers(const Fleet *fleet, OfferList *offers) {
    for (size_t i = 0; i < fleet->links->count; i++) {
        const Link *link = fleet->links->items[i];
        if (!link->model)
            continue;
        Offer own = {link->model, link->context, link_is_ready(link)};
        size_t index = 0;
        while (index < offers->count && strcmp(offers->items[index].model->name, own.model->name) != 0)
            index++;
        if (index == offers->count)
            array_push(offers, own);
        Offer *offer = &offers->items[index];
        bool is_better = own.model == offer->model ? own.context > offer->context
                                                   : count_ready(fleet, own.model) > count_ready(fleet, offer->model);
        if (own.is_ready && (is_better || !offer->is_ready))
            *offer = own;
    }
}

const LinkList *fleet_links(const Fleet *fleet) {
    return fleet->links;
}

Fleet *fleet_open(Loop *loop, Pool *workers, const FleetOptions *options, Error *error) {
    Fleet *fleet = memory_zeroed(1, sizeof *fleet);
    fleet->owner = (LinkOwner){.loop = loop,
                               .workers = workers,
                               .catalog = catalog_create(),
                               .key = options->key,
                               .timeout_ms = options->timeout_ms,
                               .context = fleet,
                               .joined = on_joined,
                               .lost = on_lost,
                               .event = on_event,
                               .answered = on_answered,
                               .polled = on_polled};
    fleet->failover_wait_ms = options->failover_wait_ms;
    fleet->placement = placement_create(PLACEMENT_TRACES);
    TAILQ_INIT(&fleet->waiting);
    for (int bucket = 0; bucket < BUCKETS; bucket++)
        TAILQ_INIT(&fleet->running[bucket]);
    fleet->dispatcher = event_new(loop_base(loop), -1, 0, dispatch, fleet);
    fleet->ticker = event_new(loop_base(loop), -1, EV_PERSIST, on_tick, fleet);
    loop_schedule(fleet->ticker, TICK_MS);
    fleet->roster = roster_open(&fleet->owner, options->urls, error);
    if (!fleet->roster) {
        fleet_close(fleet);
        return NULL;
    }
    fleet->links = roster_links(fleet->roster);
    return fleet;
}

void fleet_close(Fleet *fleet) {
    if (fleet->roster)
        roster_close(fleet->roster);
    event_free(fleet->dispatcher);
    event_free(fleet->ticker);
    catalog_destroy(fleet->owner.catalog);
    placement_destroy(fleet->placement);
    array_free(&fleet->candidates);
    free(fleet);
}
