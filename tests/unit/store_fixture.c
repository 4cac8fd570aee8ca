#include "tests/unit/store_fixture.h"

#include "common/clock.h"
#include "common/log.h"
#include "common/memory.h"
#include "tests/unit/check.h"

#include <stdio.h>

void bench_start(StoreBench *bench, int store) {
    Error error;
    CHECK_OK(bench->stores[store] = store_open(&bench->options[store], &error), error);
}

void bench_stop(StoreBench *bench, int store) {
    store_close(bench->stores[store]);
    bench->stores[store] = NULL;
}

void bench_connect(StoreBench *bench, int replicas) {
    store_client_close(bench->client);
    const char *urls[BENCH_STORES];
    StoreClientOptions options = {urls, 0, NULL, replicas, bench->model, "bench", bench->buffers};
    for (int i = 0; i < BENCH_STORES; i++)
        if (bench->stores[i])
            urls[options.url_count++] = bench->options[i].url;
    Error error;
    CHECK_OK(bench->client = store_client_open(&options, &error), error);
}

void bench_open(StoreBench *bench, int store_count, uint64_t capacity, size_t state_bytes, size_t token_bytes) {
    log_set_level(LOG_LEVEL_ERROR);
    *bench = (StoreBench){.model = {{7}, "q8", state_bytes, token_bytes}};
    bench->buffers = memory_alloc(store_client_buffer_bytes(&bench->model), 1);
    for (int i = 0; i < BENCH_STORES; i++) {
        char name[] = {(char)('a' + i), 0};
        const char *directory = check_temporary_path(name);
        bench->options[i] = (StoreOptions){.url = string_format("ipc://%s.socket", directory),
                                           .directory = directory,
                                           .capacity = capacity,
                                           .ttl_ms = 3600000,
                                           .response_quota = 1 << 20,
                                           .response_ttl_ms = 7200000};
        if (i < store_count)
            bench_start(bench, i);
    }
    bench_connect(bench, 0);
}

void bench_close(StoreBench *bench) {
    store_client_close(bench->client);
    for (int i = 0; i < BENCH_STORES; i++) {
        bench_stop(bench, i);
        free((char *)bench->options[i].url);
    }
    free(bench->buffers);
}

bool bench_ask(StoreBench *bench, int store, const RpcMethod *method, const RpcMessage *request, RpcReply *reply,
               Error *error) {
    RpcClient *client = rpc_client_open(&(RpcClientOptions){bench->options[store].url}, error);
    bool ok = client && rpc_call(client, method, request, BENCH_PATIENCE_MS, reply, error);
    rpc_client_close(client);
    return ok;
}

StoreSums bench_sums(StoreBench *bench, int store) {
    RpcReply reply;
    Error error;
    CHECK_OK(bench_ask(bench, store, &store_stats_method, NULL, &reply, &error), error);
    const Store__Stats *stats = reply.header;
    StoreSums sums = {0,           stats->pieces,  stats->used_bytes, stats->file_bytes, 0,
                      stats->hits, stats->evicted, stats->expired,    stats->damaged,    stats->responses};
    for (size_t i = 0; i < stats->n_groups; i++) {
        sums.checkpoints += stats->groups[i]->checkpoints;
        sums.unique_bytes += stats->groups[i]->unique_bytes;
    }
    rpc_reply_free(&reply);
    return sums;
}

void bench_await_checkpoints(StoreBench *bench, uint64_t count) {
    for (int64_t deadline_ms = clock_now_ms() + BENCH_PATIENCE_MS;; clock_sleep_ms(5)) {
        uint64_t sum = 0;
        for (int i = 0; i < BENCH_STORES; i++)
            sum += bench->stores[i] ? bench_sums(bench, i).checkpoints : 0;
        if (sum == count || clock_now_ms() > deadline_ms) {
            CHECK_EQUAL(sum, count);
            return;
        }
    }
}

void talk_init(Talk *talk, const char *tenant, uint64_t seed, int shared) {
    *talk = (Talk){.sequence = {{tenant}, talk->tokens, 0, .marks = talk->marks, .mark_count = COUNT_OF(talk->marks)}};
    for (int i = 0; i < BENCH_TOKENS; i++)
        talk->tokens[i] = i < shared ? i : (int32_t)(check_random(&seed) % 200000);
    for (int i = 0; i < talk->sequence.mark_count; i++)
        talk->marks[i] = 100 * (i + 1);
    talk->sequence.conversation = key_conversation(&talk->sequence.owner, talk->tokens, shared + 100);
}

uint8_t *talk_bytes(const Talk *talk, const Piece *piece) {
    int left = talk->sequence.token_count - piece->block * KEY_BLOCK_TOKENS;
    int end = piece->block * KEY_BLOCK_TOKENS + (left < KEY_BLOCK_TOKENS ? left : KEY_BLOCK_TOKENS);
    Key key =
        key_conversation(&(KeyOwner){0}, talk->tokens, piece->kind == PIECE_STATE ? talk->sequence.token_count : end);
    uint64_t seed = key_short(key) + piece->offset * 977 + piece->kind;
    uint64_t *words = memory_alloc(piece->size / 8 + 1, 8);
    for (size_t i = 0; i <= piece->size / 8; i++) // a float's top byte takes few values
        words[i] = check_random(&seed) & (piece->kind == PIECE_STATE ? 0x83ffffff83ffffff : UINT64_MAX);
    return (uint8_t *)words;
}

static const void *read_piece(void *context, const Piece *piece, void *buffer, Error *error) {
    (void)error;
    Talk *talk = context;
    uint8_t *bytes = talk_bytes(talk, piece);
    memcpy(buffer, bytes, piece->size);
    free(bytes);
    talk->pieces_moved++;
    return buffer;
}

bool talk_check_piece(void *context, const Piece *piece, const void *bytes, Error *error) {
    Talk *talk = context;
    uint8_t *expected = talk_bytes(talk, piece);
    bool same = memcmp(bytes, expected, piece->size) == 0;
    free(expected);
    talk->pieces_moved++;
    return same || error_set(error, ERROR_SYSTEM, "wrong bytes were delivered");
}

bool talk_try_put(StoreBench *bench, Talk *talk, int position, Error *error) {
    talk->sequence.token_count = position;
    talk->pieces_moved = 0;
    Digest blocks[COUNT_OF(talk->blocks)] = {0};
    size_t whole = (size_t)position / KEY_BLOCK_TOKENS * sizeof(Digest);
    memcpy(blocks, talk->blocks, whole);
    bool ok = store_put(bench->client, &talk->sequence, blocks, read_piece, talk, &talk->traffic, error);
    memcpy(talk->blocks, blocks, whole);
    return ok;
}

void talk_put(StoreBench *bench, Talk *talk, int position) {
    Error error;
    CHECK_OK(talk_try_put(bench, talk, position, &error), error);
}

int talk_resume(StoreBench *bench, Talk *talk, int limit, StoreMiss *miss) {
    StoreFound found;
    Error error;
    talk->sequence.token_count = limit;
    CHECK_OK(store_find(bench->client, &talk->sequence, 0, &found, &error), error);
    int position = 0;
    for (int i = 0; i < found.count && !position; i++) {
        const StoreCheckpoint *checkpoint = &found.checkpoints[i];
        talk->sequence.token_count = checkpoint->position;
        if (store_fetch(bench->client, checkpoint, NULL, talk_check_piece, talk, &talk->traffic, &error))
            position = checkpoint->position;
        else
            CHECK_OK(error.status != ERROR_SYSTEM, error);
    }
    if (position)
        CHECK_EQUAL(talk->traffic.bytes, bench->model.state_bytes + (size_t)position * bench->model.token_bytes);
    if (miss)
        *miss = found.miss;
    store_found_free(&found);
    return position;
}
