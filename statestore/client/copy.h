// Giving a store a checkpoint whose pieces are encoded already: from another store, or from an export.
#pragma once

#include "statestore/client/members.h"

// Returns the encoded piece, unchecked, for the caller to free. Several threads may call it at once.
typedef void *PieceSource(void *context, const Digest *digest, size_t *size, Error *error);

// A source whose context is a Member.
void *member_piece(void *member, const Digest *digest, size_t *size, Error *error);
// Takes a piece from the source and checks it.
void *checked_piece(PieceSource *source, void *context, const Digest *digest, size_t *size, Error *error);

// Sends only what the store lacks. A checkpoint that has been removed since its making is refused.
bool copy_checkpoint(Member *to, const Store__Manifest *manifest, PieceSource *source, void *context, Error *error);

// How often a commit is tried: pieces can be evicted between being seen or sent and being named.
enum { COMMIT_ROUNDS = 4 };
// Always false.
bool commit_gave_up(const Member *member, Error *error);
// Sending one that is too large would only empty the store.
bool member_can_hold(const Member *member, const Store__Manifest *manifest, Error *error);
