// The nodes, and the streams that run on them. A stream waits here until a node has a free slot, the tenant with the
// fewest running going first. If its node is lost or drains, it goes on from another, and its owner sees no break.
// Belongs to the loop's thread.
#pragma once

#include "router/request.h"
#include "router/roster.h"
#include "router/tenants.h"

#include <sys/queue.h>

typedef struct Fleet Fleet;
typedef struct Stream Stream;

// One reply being generated. Its owner fills in the first part, zeroes the rest, and keeps it until it has ended.
// The handlers are never called from inside a fleet_ function, and may call any of them, or free the stream.
struct Stream {
    const Request *request;
    const Prompt *prompt;
    uint64_t seed;
    const TokenList *generated; // the owner adds every token that it is given
    Tenant *tenant;
    // The event's arrays are as long as the request asks. If it has a finish, the stream has ended, by STOP or LENGTH.
    void (*event)(Stream *stream, const Node__Event *event, const char *node);
    void (*failed)(Stream *stream, const Fault *fault); // it has ended
    void *context;

    int moves; // the times that it lost its node; the owner may read it
    enum { STREAM_IDLE, STREAM_WAITING, STREAM_RUNNING } state;
    Link *link;
    uint64_t id;
    int losses, setbacks; // nodes that died under it; and those, with refusals, since its last token
    int64_t stranded_ms;  // since when no node could take it, or 0
    TAILQ_ENTRY(Stream) place;
};

typedef struct {
    const StringList *urls; // these two must outlive the fleet
    const ClusterKey *key;  // or NULL
    int timeout_ms;         // a node that is silent for so long is lost
    int failover_wait_ms;   // how long a stream that has lost its node waits for another
} FleetOptions;

Fleet *fleet_open(Loop *loop, Pool *workers, const FleetOptions *options, Error *error);
// Once the loop and every stream have ended.
void fleet_close(Fleet *fleet);

const LinkList *fleet_links(const Fleet *fleet);
// Appends one offer for each model's name. Where nodes hold different weights under one name, it is for those that
// most ready nodes have, the earliest in the list on a tie.
void fleet_list_offers(const Fleet *fleet, OfferList *offers);

void fleet_start(Fleet *fleet, Stream *stream);
// Ends the stream, and frees its slot. Does nothing to one that has ended or was never started.
void fleet_cancel(Fleet *fleet, Stream *stream);
