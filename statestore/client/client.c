#include "common/memory.h"
#include "common/thread.h"
#include "statestore/client/internal.h"

// A fetcher waits for the network about half of the time, so even a small machine has several.
enum { MIN_FETCHERS = 4, MAX_FETCHERS = 12, PUTTERS = 4, BUFFER_ALIGNMENT = 4096 };

static int fetcher_count(void) {
    int cpus = thread_cpu_count();
    return cpus < MIN_FETCHERS ? MIN_FETCHERS : cpus > MAX_FETCHERS ? MAX_FETCHERS : cpus;
}

static size_t piece_buffer_bytes(const KeyModel *model) {
    size_t block = model->token_bytes * KEY_BLOCK_TOKENS, size = block > STATE_PIECE_BYTES ? block : STATE_PIECE_BYTES;
    return (size + BUFFER_ALIGNMENT - 1) / BUFFER_ALIGNMENT * BUFFER_ALIGNMENT;
}

size_t store_client_buffer_bytes(const KeyModel *model) {
    return (size_t)(fetcher_count() + PUTTERS) * piece_buffer_bytes(model);
}

StoreClient *store_client_open(const StoreClientOptions *options, Error *error) {
    bool moves_checkpoints = options->model.token_bytes > 0;
    int fetchers = moves_checkpoints ? fetcher_count() : 1;
    Members *members = members_open(options->urls, options->url_count, options->key, fetchers, error);
    if (!members)
        return NULL;
    StoreClient *client = memory_zeroed(1, sizeof *client);
    client->members = members;
    client->replicas = options->replicas > 0 ? options->replicas : DEFAULT_REPLICAS;
    if (moves_checkpoints) {
        protocol_keep_memory();
        size_t buffer_bytes = piece_buffer_bytes(&options->model);
        client->model = options->model;
        client->model.kv_type = string_copy(options->model.kv_type);
        client->model_name = string_copy(options->model_name ? options->model_name : "");
        client->putters = crew_create("store-put", PUTTERS, options->buffers, buffer_bytes);
        client->fetchers =
            crew_create("store-fetch", fetchers, (char *)options->buffers + PUTTERS * buffer_bytes, buffer_bytes);
        client->repairer = pool_create("store-repair", 1);
    }
    return client;
}

void store_client_close(StoreClient *client) {
    if (!client)
        return;
    client->is_closing = true;
    pool_destroy(client->repairer);
    crew_destroy(client->fetchers);
    crew_destroy(client->putters);
    members_close(client->members);
    free((char *)client->model.kv_type);
    free(client->model_name);
    free(client);
}
