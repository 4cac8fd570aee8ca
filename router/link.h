// The router's line to one node: it learns what the node serves, keeps one poll open, and dials again for as long as
// the node is away. proto/node.proto is the other half of this manual. Belongs to the loop's thread.
#pragma once

#include "common/pool.h"
#include "proto/rpc.h"
#include "router/catalog.h"
#include "router/loop.h"
#include "router/placement.h"

typedef struct Link Link;

// Shared by all links, and outlives them. The handlers are never called from inside a link_ function.
typedef struct {
    Loop *loop;
    Pool *workers;
    Catalog *catalog;
    const ClusterKey *key;
    int timeout_ms; // of silence, after which a node counts as lost
    void *context;
    void (*joined)(void *context, Link *link);
    void (*lost)(void *context, Link *link); // its requests went with it
    // These two return whether anybody still wants the request; if not, the link cancels it.
    bool (*event)(void *context, const Node__Event *event);
    bool (*answered)(void *context, uint64_t request, const Error *refusal); // NULL when the node took it
    void (*polled)(void *context, Link *link, const Node__Events *events);   // after its events
} LinkOwner;

typedef struct {
    char *name;
    double value;
} NodeFigure;

// The owner may read the first part. What a node last said of itself stays while it is down.
struct Link {
    char *url, *name, *device; // the name is the URL until the node has answered
    const ServedModel *model;  // NULL until then
    int context;
    bool is_up, is_draining;
    bool is_resting;  // it has refused a request since its last poll
    Error trouble;    // why it is not up
    int streams;      // this router's; the owner counts them
    int foreign_load; // requests of other routers
    Candidate candidate;
    Node__Load load; // without its figures
    ARRAY(NodeFigure) figures;

    const LinkOwner *owner;
    RpcClient *client; // NULL once closed
    uint64_t epoch, last_event;
    struct event *retry;
    int calls; // in flight; a closed link is freed after the last
};

Link *link_open(const LinkOwner *owner, const char *url, Error *error);
// No handler is called afterwards. The memory goes once the loop has run what the workers and nng have posted.
void link_close(Link *link);

static inline bool link_is_ready(const Link *link) {
    return link->is_up && !link->is_draining;
}

// Only while it is up. `message` gets its epoch here, and is copied.
void link_generate(Link *link, Node__Generate *message);
void link_cancel(Link *link, uint64_t request);
void link_drain(Link *link);
void link_forget(Link *link, Node__Forget *message);
