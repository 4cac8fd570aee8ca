// The stores that a client knows. A thread follows DNS, greets each store every second, and tells one that was away
// of the removals it missed before anyone may use it again. Any thread may call these.
#pragma once

#include "proto/address.h"
#include "statestore/protocol.h"

#include <stdatomic.h>

enum {
    MAX_MEMBERS = 128,
    DEFAULT_REPLICAS = 2,
    LOOKUP_TIMEOUT_MS = 2000,
    TRANSFER_TIMEOUT_MS = 30000, // for one piece, or one commit
};

typedef struct {
    Url url;
    RpcClient *control, *bulk; // pieces have connections of their own, so that lookups do not wait behind them
    _Atomic uint64_t id, capacity;
    atomic_bool is_up;
    atomic_int references;
} Member;

typedef struct Members Members;

// `connections` is for the pieces, to each store. Fails only on a bad URL.
Members *members_open(const char *const *urls, int url_count, const ClusterKey *key, int connections, Error *error);
// Takes NULL.
void members_close(Members *members);

// Some members, which stay valid until roster_release().
typedef struct {
    Member *members[MAX_MEMBERS];
    int count;
    int down_count;
} Roster;

// Those that are up. With none, it fails and says why.
bool members_roster(Members *members, Roster *roster, Error *error);
void roster_add(Roster *roster, Member *member);
bool roster_has(const Roster *roster, const Member *member);
// Puts the key's homes first, and returns how many it has.
int roster_rank(Roster *roster, const Key *key, int replicas);
void roster_release(Roster *roster);

// Like rpc_call(). A store that does not answer is down until it is greeted again.
bool member_ask(Member *member, const RpcMethod *method, const RpcMessage *request, int timeout_ms, RpcReply *reply,
                Error *error);

typedef struct {
    bool ok;
    RpcReply reply;
    Error error;
} Answer;

// The same of several at once. Returns an answer for each.
Answer *members_ask(Member *const *members, int count, const RpcMethod *method, const RpcMessage *request,
                    int timeout_ms);
void answers_free(Answer *answers, int count);
