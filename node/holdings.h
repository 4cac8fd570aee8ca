// Private to the scheduler: what a request holds in the cache, and the checkpoints made from it.
#pragma once

#include "node/scheduler.h"

void holdings_append_block(Request *request, Block *block);
void holdings_unpin(Scheduler *scheduler, Request *request);

// Turns a state at one of the request's positions into a checkpoint, which is returned with a pin in VRAM. Its last
// block is `stop->tail`, if that is set. Takes over the state and the tail. NULL if there is one of these tokens.
Checkpoint *holdings_checkpoint(Scheduler *scheduler, Request *request, const Stop *stop, double now);

// Gives back all but its slot, and leaves it waiting. With a `kind`, which a request that has run may have, its state
// becomes a checkpoint that is returned as above.
Checkpoint *holdings_release(Scheduler *scheduler, Request *request, const CheckpointKind *kind, double now);

// Those that wait for this request to take a checkpoint look again.
void holdings_wake_followers(Scheduler *scheduler, const Request *leader);
