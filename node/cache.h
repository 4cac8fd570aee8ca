// The checkpoints in a node's own memory, the KV blocks that they and the requests share, and the pools behind both.
// It is bookkeeping only, for the scheduler's thread: bytes are moved by jobs (job.h), which it leaves in `jobs`.
//
// A checkpoint's state and blocks never change. It is in VRAM, in RAM or in both, each time whole; once it is in
// neither, it is gone. There are a few thousand at most, since each has a state, so searches just go through them all.
#pragma once

#include "common/array.h"
#include "node/free_list.h"
#include "node/sequence.h"
#include "statestore/client.h"

typedef enum { VRAM, RAM, MEMORY_COUNT } Memory;

typedef struct {
    int listings;            // checkpoints that name it
    int users;               // requests that read or write it
    int holds[MEMORY_COUNT]; // users, and checkpoints in that memory
    int index[MEMORY_COUNT]; // while held: the engine's block, or a page of RAM
    // The rest is set when a checkpoint first names it. Nothing is written to its KV after that.
    int token_count;
    Key key; // of the prefix that ends with it
    Digest digest;
    int32_t tokens[BLOCK_TOKENS];
} Block;

typedef enum {
    CHECKPOINT_SYSTEM,   // after the system turn
    CHECKPOINT_BRANCH,   // where a prompt left known tokens
    CHECKPOINT_HEADER,   // after an assistant header, or just before a raw prompt's end
    CHECKPOINT_INTERVAL, // part of the way through a long prompt
    CHECKPOINT_END,      // at a reply's end
    CHECKPOINT_PAUSE,    // of a request that was set aside or handed over, and will go on from here
} CheckpointKind;

typedef enum {
    STANDING_CURRENT,
    STANDING_OLDER, // its conversation has moved on, but an edit could come back to it
    STANDING_STALE, // the first to go
} Standing;

typedef enum { COPY_ABSENT, COPY_FILLING, COPY_READY } CopyState;
typedef enum { STORAGE_NONE, STORAGE_QUEUED, STORAGE_WRITING, STORAGE_DONE } Storage;

typedef struct {
    Origin *origin;
    Key key;
    int position;
    Block **blocks; // the last is its own when partly filled
    int block_count;

    CopyState copies[MEMORY_COUNT];
    int pins[MEMORY_COUNT]; // keep that copy, and the struct
    int state;              // in VRAM
    int *state_pages;       // in RAM
    bool is_forgotten;      // matches nothing, and goes with its last pin

    CheckpointKind kind;
    Standing standing;
    int trunk; // END: the position of its request's HEADER
    int hits;
    int turns; // hits along its ancestors
    double used_at;
    Storage storage;
    int stored_ancestor; // the position of the nearest one known
} Checkpoint;

typedef struct {
    int state_count, block_count;
    int page_count; // of RAM; a page is the size of a block
    size_t state_bytes, token_bytes;
} CacheSize;

typedef ARRAY(Checkpoint *) Checkpoints;
typedef ARRAY(struct Job *) Jobs;

typedef struct {
    CacheSize size;
    FreeList states, blocks, pages;
    int pages_per_state;
    int blocks_in_use; // by requests
    Checkpoints checkpoints;
    Jobs jobs; // for the owner to start
} Cache;

void cache_init(Cache *cache, const CacheSize *size);
// No request or job may be left.
void cache_free(Cache *cache);

// ---- A request's blocks

// Takes a free one, and uses it.
Block *cache_new_block(Cache *cache);
// The block must be in VRAM.
void cache_use_block(Cache *cache, Block *block);
void cache_leave_block(Cache *cache, Block *block);

// ---- Checkpoints

// Lists a checkpoint that is in no memory yet, with one pin in VRAM. NULL entries of `blocks` become new blocks.
Checkpoint *cache_add(Cache *cache, Sequence *sequence, int position, Block *const *blocks, CheckpointKind kind,
                      double now);
// Blocks or pages that a copy in `memory` would take, for its KV.
int cache_blocks_lacking(const Checkpoint *checkpoint, Memory memory);
// Takes the room for a copy, which starts as COPY_FILLING. In VRAM, the caller sets `state`.
void cache_hold(Cache *cache, Checkpoint *checkpoint, Memory memory);
// These three may free the checkpoint.
void cache_drop(Cache *cache, Checkpoint *checkpoint, Memory memory);
void cache_unpin(Cache *cache, Checkpoint *checkpoint, Memory memory);
void cache_forget(Cache *cache, Checkpoint *checkpoint);

// How many tokens the two have in common, from the start.
int checkpoint_overlap(const Checkpoint *checkpoint, Sequence *sequence);
Checkpoint *cache_find_key(const Cache *cache, const Key *key);

typedef struct {
    Checkpoint *longest; // that the sequence can go on from, or NULL
    Checkpoint *nearest; // ready in VRAM and with the most tokens in common, or NULL
    int known;           // tokens in common with any checkpoint
} Match;

// One token at least is left to compute. Checkpoints that are still on their way from a store count if `is_patient`.
Match cache_match(const Cache *cache, Sequence *sequence, bool is_patient);
