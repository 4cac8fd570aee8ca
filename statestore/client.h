// What nodes and routers ask of the stores: checkpoints, and stored responses. Sharding, replicas, retries and repair
// are hidden here. Calls block, have deadlines, and may come from up to 60 threads at once. A store that is known
// to be down is not waited for. No failure here need cost more than a recomputation.
#pragma once

#include "proto/key.h"
#include "proto/seal.h"

typedef struct StoreClient StoreClient;

enum { STORE_MAX_FOUND = 4 };

// Names a piece by its content and its owner. All zero means "not known".
typedef Key Digest;

// A run of the state's bytes, or one KV block; the last block may be a prefix of its bytes.
typedef struct {
    enum { PIECE_STATE, PIECE_BLOCK } kind;
    int block;           // PIECE_BLOCK: its place in the sequence, from 0
    size_t offset, size; // within the state or the block; a block's offset is 0
} Piece;

typedef struct {
    const char *const *urls;
    int url_count;
    const ClusterKey *key; // or NULL
    int replicas;          // 0 means 2; never more than there are stores
    KeyModel model;        // zero for a client that moves no checkpoints
    const char *model_name;
    // store_client_buffer_bytes() of memory, pinned for a GPU, that outlives the client: the workers' buffers.
    void *buffers;
} StoreClientOptions;

size_t store_client_buffer_bytes(const KeyModel *model);

// Options are copied. Fails only on a bad URL: it waits a moment for the stores, logs those that it cannot reach, and
// keeps trying them.
StoreClient *store_client_open(const StoreClientOptions *options, Error *error);
// No call may be running.
void store_client_close(StoreClient *client);

// A sequence of tokens, and whose it is.
typedef struct {
    KeyOwner owner;
    const int32_t *tokens;
    int token_count;
    // Chooses the stores, and names the record that explains misses: key_conversation() of the tokens through the
    // first user message, or, for a checkpoint that lies before that, of the system turn.
    Key conversation;
    const int32_t *marks; // rising: where each message ends. May be empty. Those past token_count are ignored
    int mark_count;
} StoreSequence;

// ---- Finding

typedef struct {
    Key key;
    int position;
    int block_count;         // position / 256, rounded up
    const Digest *blocks;    // a block with the same digest has the same bytes
    struct Holding *holding; // the client's own
} StoreCheckpoint;

typedef enum {
    STORE_MISS_NONE,
    STORE_MISS_HISTORY_CHANGED, // the conversation is known, but differs from `changed_message` on
    STORE_MISS_EVICTED,         // a longer checkpoint of these tokens was stored once
    STORE_MISS_OTHER_WEIGHTS,   // these tokens were stored by other weights, or with another KV type
    STORE_MISS_UNREACHABLE,     // stores that could hold more did not answer
} StoreMiss;

typedef struct {
    StoreCheckpoint checkpoints[STORE_MAX_FOUND]; // longest first: try the next when a fetch fails
    int count;
    StoreMiss miss;      // why there is no longer one
    int changed_message; // an index into the marks
} StoreFound;

// One round trip: the longest checkpoints at positions above `after` and up to token_count. Fails, with
// ERROR_UNAVAILABLE, only when no store answers. Free `found` either way.
bool store_find(StoreClient *client, const StoreSequence *sequence, int after, StoreFound *found, Error *error);
void store_found_free(StoreFound *found);

// ---- Fetching

// Gets one checked piece, in one of the buffers. Runs on several workers at once, in any order. False ends the fetch.
typedef bool PieceWriter(void *context, const Piece *piece, const void *bytes, Error *error);

typedef struct {
    size_t bytes;      // of the pieces that moved, uncompressed
    size_t wire_bytes; // as sent, to or from all stores
} StoreTraffic;

// Delivers the whole state, and each block i unless skip_blocks[i] (NULL skips none). On failure, what was delivered
// is no use as a checkpoint; ERROR_CORRUPT means that no store has a good copy of some piece, and ERROR_NOT_FOUND that
// it was evicted meanwhile. Either way, no callback
// runs after the return. `traffic` may be NULL.
bool store_fetch(StoreClient *client, const StoreCheckpoint *checkpoint, const bool *skip_blocks, PieceWriter *write,
                 void *context, StoreTraffic *traffic, Error *error);

// ---- Putting

// Returns a piece's bytes: `buffer` once filled, or memory of the caller's that stays as it is until the put returns.
// Runs on several workers at once, in any order, and perhaps again for the same piece. NULL ends the put.
typedef const void *PieceReader(void *context, const Piece *piece, void *buffer, Error *error);

// Stores the checkpoint at sequence->token_count, whole or not at all, and succeeds once a store has it on disk.
// `blocks` has a digest for each block. One that is known, from a fetch or an earlier put of the very same bytes (a
// partly filled block has another for each length), is read only if a store lacks it. Zero ones are filled in as they
// are read, which is not at all if the stores have this checkpoint already. `traffic` may be NULL.
bool store_put(StoreClient *client, const StoreSequence *sequence, Digest *blocks, PieceReader *read, void *context,
               StoreTraffic *traffic, Error *error);

// ---- Stored responses: immutable, visible to their tenant alone, and kept for the stores' --response-ttl.

enum { STORE_MAX_RESPONSE_BYTES = 32 << 20 };

// Succeeds once a store has it on disk. ERROR_LIMIT past the size above, or the tenant's --response-quota.
bool store_response_put(StoreClient *client, const char *tenant, const char *id, const void *bytes, size_t size,
                        Error *error);
// The caller frees the bytes, which are followed by a NUL. ERROR_NOT_FOUND if it was never stored, has expired or was
// deleted; ERROR_UNAVAILABLE if it may be on stores that are down.
char *store_response_get(StoreClient *client, const char *tenant, const char *id, size_t *size, Error *error);
// Fails like a get.
bool store_response_delete(StoreClient *client, const char *tenant, const char *id, Error *error);
