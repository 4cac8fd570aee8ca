// Tokens, their prefix keys, and whose they are. One thread at a time.
#pragma once

#include "engine/plan.h"
#include "proto/key.h"

// What a request's checkpoints keep of it. Only the count of references changes.
typedef struct {
    int references;
    KeyOwner owner;
    Key root, conversation;
    int32_t *message_ends;    // positions, rising
    int32_t *message_numbers; // as the client counts them
    int message_count;
} Origin;

typedef struct {
    Origin *origin;
    int32_t *tokens;
    int count;
    KeyChain chain;
} Sequence;

// Copies the owner, and has room for `message_limit` messages.
Origin *origin_create(const KeyModel *model, const KeyOwner *owner, int message_limit);
Origin *origin_share(Origin *origin);
void origin_release(Origin *origin);

// Takes over one reference to `origin`.
void sequence_init(Sequence *sequence, Origin *origin, int capacity);
void sequence_free(Sequence *sequence);
Key sequence_key(Sequence *sequence, int position);
