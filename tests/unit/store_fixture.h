// Real stores in this process, and a client whose checkpoints are seeded bytes that depend only on the tokens before
// them, as a model's do.
#pragma once

#include "statestore/client.h"
#include "statestore/protocol.h"
#include "statestore/store.h"

enum { BENCH_STORES = 4, BENCH_TOKENS = 4096, BENCH_PATIENCE_MS = 30000 };

typedef struct {
    KeyModel model;
    StoreOptions options[BENCH_STORES];
    Store *stores[BENCH_STORES];
    StoreClient *client;
    void *buffers;
} StoreBench;

// Tokens from `seed`, but the first `shared` are the same for all. A message ends every 100 tokens.
typedef struct {
    StoreSequence sequence;
    int32_t tokens[BENCH_TOKENS], marks[BENCH_TOKENS / 100];
    Digest blocks[BENCH_TOKENS / KEY_BLOCK_TOKENS];
    _Atomic int pieces_moved;
    StoreTraffic traffic;
} Talk;

// Starts `store_count` stores and a client of them all.
void bench_open(StoreBench *bench, int store_count, uint64_t capacity, size_t state_bytes, size_t token_bytes);
void bench_close(StoreBench *bench);
void bench_start(StoreBench *bench, int store);
void bench_stop(StoreBench *bench, int store);
// A new client, of the stores that are running.
void bench_connect(StoreBench *bench, int replicas);

// One request to a store. The caller frees the reply.
bool bench_ask(StoreBench *bench, int store, const RpcMethod *method, const RpcMessage *request, RpcReply *reply,
               Error *error);

typedef struct {
    uint64_t checkpoints, pieces, used_bytes, file_bytes, unique_bytes, hits, evicted, expired, damaged, responses;
} StoreSums;

StoreSums bench_sums(StoreBench *bench, int store);
// Waits for the running stores to hold this many checkpoints together.
void bench_await_checkpoints(StoreBench *bench, uint64_t count);

void talk_init(Talk *talk, const char *tenant, uint64_t seed, int shared);
bool talk_try_put(StoreBench *bench, Talk *talk, int position, Error *error);
void talk_put(StoreBench *bench, Talk *talk, int position);
// Fetches the longest checkpoint that can be fetched up to `limit`, checks every byte, and returns its position or 0.
int talk_resume(StoreBench *bench, Talk *talk, int limit, StoreMiss *miss);
// The bytes of a piece of the checkpoint at talk->sequence.token_count. The caller frees them.
uint8_t *talk_bytes(const Talk *talk, const Piece *piece);
PieceWriter talk_check_piece;
