#include "statestore/tables/pieces.h"

#include "common/memory.h"
#include "statestore/codec.h"

// Values of one size, 64 pages with LMDB's header, fit each other's holes; whole pieces would fragment the file.
enum { CHUNK_BYTES = 64 * 4096 - 16 };

typedef struct {
    Digest digest;
    uint8_t number;
} ChunkKey;

_Static_assert(CODEC_MAX_BYTES / CHUNK_BYTES < UINT8_MAX, "a chunk's number is one byte");

static size_t chunk_size(size_t encoded_size, size_t offset) {
    return encoded_size - offset < CHUNK_BYTES ? encoded_size - offset : CHUNK_BYTES;
}

bool piece_find(Txn *txn, const Digest *digest, PieceRow *row) {
    return txn_get_struct(txn, TABLE_PIECES, BYTES_OF(digest), row, sizeof *row) &&
           row->encoded_size <= RPC_MAX_PAYLOAD;
}

bool piece_read(Txn *txn, const Digest *digest, const PieceRow *row, void *encoded) {
    ChunkKey key = {*digest};
    for (size_t offset = 0; offset < row->encoded_size; offset += CHUNK_BYTES, key.number++)
        if (!txn_get_struct(txn, TABLE_CHUNKS, BYTES_OF(&key), (uint8_t *)encoded + offset,
                            chunk_size(row->encoded_size, offset)))
            return false;
    return true;
}

bool piece_is_intact(Txn *txn, const Digest *digest) {
    PieceRow row;
    if (!piece_find(txn, digest, &row))
        return false;
    void *encoded = memory_alloc(row.encoded_size, 1);
    bool ok = piece_read(txn, digest, &row, encoded) && codec_is_intact(digest, encoded, row.encoded_size);
    free(encoded);
    return ok;
}

uint64_t piece_cost(size_t encoded_size) {
    return row_cost(sizeof(PieceRow)) + encoded_size / CHUNK_BYTES * row_cost(CHUNK_BYTES) +
           row_cost(encoded_size % CHUNK_BYTES);
}

void piece_add(Txn *txn, const Digest *digest, Bytes encoded, int64_t now_ms) {
    PieceRow row;
    if (piece_find(txn, digest, &row))
        return;
    ChunkKey key = {*digest};
    for (size_t offset = 0; offset < encoded.size; offset += CHUNK_BYTES, key.number++)
        txn_put(txn, TABLE_CHUNKS, BYTES_OF(&key),
                (Bytes){(const uint8_t *)encoded.data + offset, chunk_size(encoded.size, offset)});
    row = (PieceRow){(uint32_t)codec_size(encoded.data, encoded.size), (uint32_t)encoded.size, 0, now_ms};
    txn_put(txn, TABLE_PIECES, BYTES_OF(digest), BYTES_OF(&row));
    txn_index_add(txn, TABLE_LOOSE, (uint64_t)now_ms, digest);
    txn->counters[COUNTER_USED_BYTES] += piece_cost(encoded.size);
    txn->counters[COUNTER_WRITTEN_BYTES] += encoded.size;
}

void piece_delete(Txn *txn, const Digest *digest) {
    PieceRow row;
    if (piece_find(txn, digest, &row)) {
        txn_index_delete(txn, TABLE_LOOSE, (uint64_t)row.loose_since_ms, digest);
        txn->counters[COUNTER_USED_BYTES] -= piece_cost(row.encoded_size);
    }
    txn_delete(txn, TABLE_PIECES, BYTES_OF(digest));
    Walk walk = walk_after(TABLE_CHUNKS, BYTES_OF(digest));
    while (txn_next(txn, &walk) && memcmp(walk.key, digest, sizeof *digest) == 0)
        txn_delete(txn, TABLE_CHUNKS, walk_key(&walk));
}

bool piece_retain(Txn *txn, const Digest *digest, PieceRow *row) {
    if (!piece_find(txn, digest, row))
        return false;
    if (row->loose_since_ms)
        txn_index_delete(txn, TABLE_LOOSE, (uint64_t)row->loose_since_ms, digest);
    row->loose_since_ms = 0;
    row->references++;
    txn_put(txn, TABLE_PIECES, BYTES_OF(digest), BYTES_OF(row));
    return row->references == 1;
}

bool piece_release(Txn *txn, const Digest *digest, PieceRow *row) {
    if (!piece_find(txn, digest, row) || row->references == 0) {
        txn->counters[COUNTER_NEEDS_REBUILD] = 1;
        return false;
    }
    if (--row->references == 0)
        piece_delete(txn, digest);
    else
        txn_put(txn, TABLE_PIECES, BYTES_OF(digest), BYTES_OF(row));
    return row->references == 0;
}

void pieces_recount_begin(Txn *txn) {
    txn_clear(txn, TABLE_LOOSE);
    for (Walk walk = {TABLE_PIECES}; txn_next(txn, &walk);) {
        const Digest *digest = (const Digest *)walk.key;
        PieceRow row;
        if (!piece_find(txn, digest, &row)) {
            txn_delete(txn, TABLE_PIECES, walk_key(&walk));
            continue;
        }
        row.references = 0;
        txn_put(txn, TABLE_PIECES, BYTES_OF(digest), BYTES_OF(&row));
        if (row.loose_since_ms)
            txn_index_add(txn, TABLE_LOOSE, (uint64_t)row.loose_since_ms, digest);
        txn->counters[COUNTER_USED_BYTES] += piece_cost(row.encoded_size);
    }
}

void pieces_recount_end(Txn *txn) {
    PieceRow row;
    for (Walk walk = {TABLE_PIECES}; txn_next(txn, &walk);)
        if (piece_find(txn, (const Digest *)walk.key, &row) && !row.references && !row.loose_since_ms)
            piece_delete(txn, (const Digest *)walk.key);
    for (Walk walk = {TABLE_CHUNKS}; txn_next(txn, &walk);)
        if (!piece_find(txn, (const Digest *)walk.key, &row))
            txn_delete(txn, TABLE_CHUNKS, walk_key(&walk));
}
