// Which checkpoints give way. The least valuable leave VRAM for RAM, and RAM for good.
#pragma once

#include "node/cache.h"

typedef enum {
    ROOM_READY,
    ROOM_SOON, // checkpoints are on their way to RAM: ask again when a job has finished
    ROOM_NONE, // requests and jobs hold too much
} Room;

// The work that keeping it is likely to save, for each byte and second.
double checkpoint_value(const Cache *cache, const Checkpoint *checkpoint, double now);

// Evicts until so many states and blocks are free in VRAM.
Room eviction_make_room(Cache *cache, int states, int blocks, double now);

// A conversation has reached `newest`, a checkpoint of `sequence`. Lowers the standing of those that it leaves
// behind, so that their spacing widens with distance, but not of the one at `anchor`, to which a tool loop returns.
// It also takes the place of those among them that are waiting to be written.
void eviction_thin(Cache *cache, const Checkpoint *newest, Sequence *sequence, int anchor, double now);
