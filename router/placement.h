// Which node serves a request. Plain functions over plain data, with the time passed in.
//
// Each request leaves a trace at the place where its next turn will pick up. A request that passes a trace goes to
// the node named there; any other goes by a rendezvous hash of its opening, on which all routers agree. Both give way
// to load. A trace wears out with use, so a prefix that many conversations share attracts nobody.
#pragma once

#include <stdbool.h>
#include <stdint.h>

// A place in a prompt where an earlier turn's prompt may have ended.
typedef struct {
    uint64_t key; // a hash of the tenant and of the tokens before it
    int position;
} Waypoint;

typedef struct {
    uint64_t opening;          // equal for all turns of a conversation
    const Waypoint *waypoints; // at least one, by rising position; the last is this request's own
    int waypoint_count;
} Route;

// A node, as placement sees it.
typedef struct {
    uint64_t id; // equal on all routers, and across restarts
    int slots;
    int load;                    // requests running or waiting, from all routers
    double arrivals, arrivals_s; // placement's own: a fading count of the conversations it was given, and when
} Candidate;

typedef struct Placement Placement;

enum { PLACEMENT_TRACES = 1 << 18 }; // what a router remembers

// Remembers about `trace_count` turns.
Placement *placement_create(int trace_count);
void placement_destroy(Placement *placement);

// Chooses among `count` candidates, at least one, and returns the index. The caller adds the request to its load.
int placement_choose(Placement *placement, const Route *route, Candidate *const *candidates, int count, double now_s);

// Another router has placed a request, whose last waypoint had this key, on that node.
void placement_learn(Placement *placement, uint64_t key, const Candidate *node);

// Call it when a node joins, or it would be given every new conversation until it had caught up with the others.
void placement_welcome(Candidate *newcomer, Candidate *const *others, int count, double now_s);
