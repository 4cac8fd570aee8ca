// Encoded pieces, each kept once, for as long as a checkpoint names it. A new piece is loose until one does.
#pragma once

#include "statestore/tables/schema.h"

typedef struct {
    uint32_t size, encoded_size;
    uint64_t references;
    int64_t loose_since_ms; // 0 once it has been referenced
} PieceRow;

bool piece_find(Txn *txn, const Digest *digest, PieceRow *row);
// Fills row->encoded_size bytes. False if some are missing.
bool piece_read(Txn *txn, const Digest *digest, const PieceRow *row, void *encoded);
// Whether it is there, decodes and has its checksum.
bool piece_is_intact(Txn *txn, const Digest *digest);

uint64_t piece_cost(size_t encoded_size);
// Does nothing if it is there already.
void piece_add(Txn *txn, const Digest *digest, Bytes encoded, int64_t now_ms);
// Whatever its references.
void piece_delete(Txn *txn, const Digest *digest);

// Each gives the piece's row, and returns true for the first reference, or for the last, which deletes the piece.
bool piece_retain(Txn *txn, const Digest *digest, PieceRow *row);
bool piece_release(Txn *txn, const Digest *digest, PieceRow *row);

// To count references afresh: begin, retain each, and end, which deletes the pieces that nothing wants.
void pieces_recount_begin(Txn *txn);
void pieces_recount_end(Txn *txn);
