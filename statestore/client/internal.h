// What the client's files share.
#pragma once

#include "common/pool.h"
#include "statestore/client/crew.h"
#include "statestore/client/members.h"

enum { STATE_PIECE_BYTES = 2 << 20 };

struct StoreClient {
    Members *members;
    int replicas;
    KeyModel model;
    char *model_name;
    Crew *fetchers, *putters;
    Pool *repairer;
    atomic_int repair_count;
    atomic_bool is_closing;
};

// One manifest, and the stores that have it bit for bit.
typedef struct Holding {
    Store__Manifest *manifest;
    Roster holders;
} Holding;

// Whether so many stores are silent that every copy of something could be on them.
static inline bool client_may_be_blind(const StoreClient *client, int silent_count) {
    return silent_count >= client->replicas;
}

// Tells the holders that it was used, and in the background gives a copy to each of its homes that has none. `suspects`
// is NULL, or has for each holder a piece that it failed to deliver (else zeros), which that holder is asked to check.
void client_tend(StoreClient *client, const Holding *holding, bool is_hit, const Digest *suspects);
// Has a store check a piece of the checkpoint, and drop what is damaged. Returns whether anything was.
bool member_audit(Member *member, const Store__Manifest *manifest, const Digest *suspect);

static inline bool digest_is_known(const Digest *digest) {
    return !key_equal(digest, &(Digest){0});
}
