// A trace as the chats that routers would see, repeated under new ids.
//
// A trace tells only which whole blocks two prompts share. So the first block stands for the system turn, and a
// prompt's last assistant header is put at the start of its last block. No reply is ever repeated token for token.
// All copies share their first blocks, as a fleet shares its system prompts.
//
// A token's id is the number of its KV block, from 1, and so names the whole prefix before it. Replies have id 0.
#pragma once

#include "cli/mooncake.h"
#include "router/placement.h"

enum { REPLY_TOKEN = 0 };

typedef struct {
    ARRAY(int32_t) tokens;
    ARRAY(Waypoint) waypoints; // the headers of this turn and the earlier ones; the first names the conversation
    int system_end;            // or 0
    int reply_tokens;
} Turn;

typedef struct Workload Workload;

// Each copy starts at a seeded time within the first minute. The trace must outlive the workload.
Workload *workload_create(const MooncakeTrace *trace, int copies, uint64_t seed, Error *error);
void workload_destroy(Workload *workload);
// All token ids are below this.
int workload_vocabulary_size(const Workload *workload);

// A turn that is due by `now` and has not been given yet, valid until the next call; or NULL. Time must not go back.
const Turn *workload_next(Workload *workload, double now);
bool workload_is_over(const Workload *workload);
