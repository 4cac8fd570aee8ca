#include "statestore/server/writer.h"

#include "common/clock.h"
#include "common/log.h"
#include "common/pool.h"
#include "common/units.h"
#include "statestore/codec.h"
#include "statestore/tables/history.h"
#include "statestore/tables/pieces.h"
#include "statestore/tables/upkeep.h"

#include <pthread.h>

enum {
    MAX_QUEUED_BYTES = 1 << 30,
    MAX_BATCH_BYTES = 64 << 20,
    BATCH_SHARE = 32, // a batch is at most this fraction of the capacity, so that it fits in the file's slack
    MAX_RECORD_BYTES = 1 << 20,
    ATTEMPTS = 6,
    WARNING_GAP_MS = 10000,
};

typedef struct Job {
    RpcCall *call; // NULL for a use, which is answered at once
    void (*apply)(Txn *txn, struct Job *job, int64_t now_ms);
    uint64_t bytes;
    PieceNumbers missing;
    bool is_removed, is_hit;
    Key used;
} Job;

typedef ARRAY(Job) Jobs;

struct Writer {
    const Directory *directory;
    Sieve *sieve;
    uint64_t capacity;
    Pool *thread;
    int64_t next_warning_ms;
    pthread_mutex_t lock;
    Jobs queue;
    uint64_t queued_bytes;
};

static void apply_piece(Txn *txn, Job *job, int64_t now_ms) {
    const RpcMessage *request = rpc_request(job->call);
    const Store__Name *name = request->header;
    piece_add(txn, field_key(name->key), (Bytes){request->payload, request->payload_size}, now_ms);
}

static void apply_commit(Txn *txn, Job *job, int64_t now_ms) {
    const Store__Commit *commit = rpc_request(job->call)->header;
    job->missing.count = 0;
    // A removal from a machine whose clock is ahead must not refuse all that is new until then.
    job->is_removed = removals_cover(txn, commit->manifest, commit->is_copy ? INT64_MAX : now_ms);
    if (job->is_removed)
        return;
    checkpoint_add(txn, commit->manifest, now_ms, &job->missing);
    if (commit->record && !job->missing.count)
        record_put(txn, field_key(commit->manifest->conversation), commit->record, now_ms);
}

static void apply_use(Txn *txn, Job *job, int64_t now_ms) {
    checkpoint_touch(txn, &job->used, job->is_hit, now_ms);
}

static void apply_all(Txn *txn, void *context) {
    Jobs *batch = context;
    int64_t now_ms = clock_wall_ms();
    for (size_t i = 0; i < batch->count; i++)
        batch->items[i].apply(txn, &batch->items[i], now_ms);
}

static void apply_uses(Txn *txn, void *context) {
    Jobs *batch = context;
    for (size_t i = 0; i < batch->count; i++)
        if (batch->items[i].apply == apply_use)
            apply_use(txn, &batch->items[i], clock_wall_ms());
}

static bool has_use(const Jobs *batch) {
    for (size_t i = 0; i < batch->count; i++)
        if (batch->items[i].apply == apply_use)
            return true;
    return false;
}

// A commit that only learns which pieces to send promises nothing, and need not wait for the disk.
static bool stores_checkpoint(const Jobs *batch) {
    for (size_t i = 0; i < batch->count; i++)
        if (batch->items[i].apply == apply_commit && !batch->items[i].missing.count)
            return true;
    return false;
}

// A full disk refuses what is new, and evicts nothing. The file may have free pages enough, though.
static bool check_disk(const Writer *writer, uint64_t bytes, Error *error) {
    Txn txn;
    database_read(writer->directory->checkpoints, &txn);
    uint64_t needed = used_bytes(&txn) + bytes;
    return database_read_end(&txn, error) &&
           (needed + needed / 16 <= directory_room(writer->directory) ||
            error_set(error, ERROR_SYSTEM, "the disk is full: make room on it, or lower --capacity"));
}

// Freed pages can be used only two transactions later, and may be scattered, so a write can find the file full
// although the bytes fit. The first retry evicts one entry, so that a transaction passes; later ones evict ever more.
static bool write_batch(Writer *writer, Jobs *batch, uint64_t bytes, Error *error) {
    for (int attempt = 0; attempt < ATTEMPTS; attempt++) {
        uint64_t extra = attempt < 2 ? (uint64_t)attempt : (bytes + writer->capacity / 1024) << (attempt - 2);
        if (!upkeep_make_room(writer->directory->checkpoints, bytes, extra, error) || !check_disk(writer, bytes, error))
            return false;
        if (database_write(writer->directory->checkpoints, apply_all, batch, false, error))
            return !stores_checkpoint(batch) || database_sync(writer->directory->checkpoints, error);
        if (error->status != ERROR_LIMIT)
            return false;
    }
    return false;
}

static void answer(Job *job) {
    Store__Missing missing = STORE__MISSING__INIT;
    missing.pieces = job->missing.items;
    missing.n_pieces = job->missing.count;
    if (job->is_removed)
        rpc_reply_error(job->call, &(Error){ERROR_NOT_FOUND, "the checkpoint has been removed"});
    else
        rpc_reply(job->call, &(RpcMessage){job->apply == apply_commit ? &missing : NULL});
}

static uint64_t take_batch(Writer *writer, Jobs *batch) {
    uint64_t bytes = 0, share = writer->capacity / BATCH_SHARE,
             limit = share < MAX_BATCH_BYTES ? share : MAX_BATCH_BYTES;
    pthread_mutex_lock(&writer->lock);
    while (writer->queue.count && (!batch->count || bytes + writer->queue.items[0].bytes <= limit)) {
        bytes += writer->queue.items[0].bytes;
        array_push(batch, writer->queue.items[0]);
        array_remove(&writer->queue, 0);
    }
    writer->queued_bytes -= bytes;
    pthread_mutex_unlock(&writer->lock);
    return bytes;
}

// Runs once for each job, and finds nothing if an earlier run took that job along.
static void flush(void *argument) {
    Writer *writer = argument;
    Jobs batch = {0};
    uint64_t bytes = take_batch(writer, &batch);
    Error error;
    bool ok = !batch.count || write_batch(writer, &batch, bytes, &error);
    if (!ok && has_use(&batch)) // or what is in use would expire while the disk is full
        database_write(writer->directory->checkpoints, apply_uses, &batch, false, &(Error){0});
    if (!ok && clock_now_ms() >= writer->next_warning_ms) {
        log_warn("refusing writes: %s", error.message);
        writer->next_warning_ms = clock_now_ms() + WARNING_GAP_MS;
    }
    for (size_t i = 0; i < batch.count; i++) {
        if (!batch.items[i].call)
            continue;
        if (ok)
            answer(&batch.items[i]);
        else
            rpc_reply_error(batch.items[i].call, &error);
        array_free(&batch.items[i].missing);
    }
    array_free(&batch);
}

static bool enqueue(Writer *writer, Job job, Error *error) {
    if (job.bytes > writer->capacity)
        return error_set(error, ERROR_LIMIT, "%s is more than the store's --capacity", units_size(job.bytes).text);
    pthread_mutex_lock(&writer->lock);
    bool fits = writer->queued_bytes + job.bytes <= MAX_QUEUED_BYTES;
    if (fits) {
        writer->queued_bytes += job.bytes;
        array_push(&writer->queue, job);
    }
    pthread_mutex_unlock(&writer->lock);
    if (fits)
        pool_submit(writer->thread, flush, writer);
    return fits || error_set(error, ERROR_LIMIT, "the store's disk is not keeping up with its writes");
}

bool writer_put_piece(Writer *writer, RpcCall *call, Error *error) {
    const RpcMessage *request = rpc_request(call);
    const Store__Name *name = request->header;
    if (!field_key(name->key) || !codec_size(request->payload, request->payload_size))
        return error_set(error, ERROR_INVALID, "a piece is malformed");
    return enqueue(writer, (Job){call, apply_piece, piece_cost(request->payload_size)}, error);
}

bool writer_commit(Writer *writer, RpcCall *call, Error *error) {
    const Store__Commit *commit = rpc_request(call)->header;
    size_t record_bytes = commit->record ? store__record__get_packed_size(commit->record) : 0;
    if (record_bytes > MAX_RECORD_BYTES)
        return error_set(error, ERROR_LIMIT, "a conversation's record is over %d bytes", MAX_RECORD_BYTES);
    uint64_t bytes = checkpoint_cost(store__manifest__get_packed_size(commit->manifest)) + 2 * row_cost(record_bytes);
    if (!manifest_check(commit->manifest, error))
        return false;
    sieve_add(writer->sieve, manifest_key(commit->manifest));
    return enqueue(writer, (Job){call, apply_commit, bytes}, error);
}

bool writer_use(Writer *writer, RpcCall *call, Error *error) {
    const Store__Use *use = rpc_request(call)->header;
    if (!field_key(use->key))
        return error_set(error, ERROR_INVALID, "a key is malformed");
    if (!enqueue(writer, (Job){NULL, apply_use, row_cost(0), .is_hit = use->is_hit, .used = *field_key(use->key)},
                 error))
        return false;
    rpc_reply(call, NULL);
    return true;
}

Writer *writer_create(const Directory *directory, Sieve *sieve, uint64_t capacity) {
    Writer *writer = memory_alloc(1, sizeof *writer);
    *writer = (Writer){directory, sieve, capacity, pool_create("store-write", 1), .lock = PTHREAD_MUTEX_INITIALIZER};
    return writer;
}

void writer_destroy(Writer *writer) {
    if (!writer)
        return;
    pool_destroy(writer->thread);
    array_free(&writer->queue);
    free(writer);
}
