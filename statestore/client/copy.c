#include "statestore/client/copy.h"

#include "common/memory.h"
#include "common/units.h"
#include "statestore/client/crew.h"
#include "statestore/codec.h"

#include <sys/param.h>

enum { MAX_SENDERS = 8, BYTES_FOR_A_SENDER = 8 << 20 };

void *member_piece(void *member, const Digest *digest, size_t *size, Error *error) {
    Store__Name name = name_message(digest);
    RpcReply reply;
    if (!member_ask(member, &store_get_piece_method, &(RpcMessage){&name}, TRANSFER_TIMEOUT_MS, &reply, error))
        return NULL;
    *size = reply.payload_size;
    void *encoded = memory_copy(reply.payload, reply.payload_size, 1);
    rpc_reply_free(&reply);
    return encoded;
}

void *checked_piece(PieceSource *source, void *context, const Digest *digest, size_t *size, Error *error) {
    void *encoded = source(context, digest, size, error);
    if (!encoded || codec_is_intact(digest, encoded, *size))
        return encoded;
    free(encoded);
    error_set(error, ERROR_CORRUPT, "a piece is damaged");
    return NULL;
}

typedef struct {
    Member *to;
    const Store__Manifest *manifest;
    PieceSource *source;
    void *context;
    const Store__Missing *missing;
} Copy;

static bool copy_piece(void *context, int index, void *buffer, Error *error) {
    (void)buffer;
    const Copy *copy = context;
    int piece = (int)(copy->missing->pieces[index] % (uint32_t)manifest_pieces(copy->manifest));
    const Digest *digest = manifest_digest(copy->manifest, piece);
    Store__Name name = name_message(digest);
    size_t size = 0;
    void *encoded = checked_piece(copy->source, copy->context, digest, &size, error);
    bool ok = encoded && member_ask(copy->to, &store_put_piece_method, &(RpcMessage){&name, encoded, size},
                                    TRANSFER_TIMEOUT_MS, NULL, error);
    free(encoded);
    return ok;
}

// A store syncs its disk once for all the pieces that wait, so those of a large checkpoint go several at a time.
static bool copy_pieces(Copy *copy, Error *error) {
    int senders = (int)MIN(MAX(manifest_bytes(copy->manifest) / BYTES_FOR_A_SENDER, 1), MAX_SENDERS);
    Crew *crew = crew_create("store-copy", senders, NULL, 0);
    bool ok = crew_run(crew, (int)copy->missing->n_pieces, copy_piece, copy, error);
    crew_destroy(crew);
    return ok;
}

bool commit_gave_up(const Member *member, Error *error) {
    return error_set(error, ERROR_LIMIT,
                     "store %s evicts a checkpoint's pieces before all have come; raise its --capacity",
                     member->url.text);
}

bool copy_checkpoint(Member *to, const Store__Manifest *manifest, PieceSource *source, void *context, Error *error) {
    if (!member_can_hold(to, manifest, error))
        return false;
    Store__Commit commit = STORE__COMMIT__INIT;
    commit.manifest = (Store__Manifest *)manifest;
    commit.has_is_copy = commit.is_copy = source == member_piece;
    for (int round = 0; round < COMMIT_ROUNDS; round++) {
        RpcReply reply;
        if (!member_ask(to, &store_commit_method, &(RpcMessage){&commit}, TRANSFER_TIMEOUT_MS, &reply, error))
            return false;
        const Store__Missing *missing = reply.header;
        bool is_stored = missing->n_pieces == 0;
        bool ok = is_stored || copy_pieces(&(Copy){to, manifest, source, context, missing}, error);
        rpc_reply_free(&reply);
        if (!ok || is_stored)
            return ok;
    }
    return commit_gave_up(to, error);
}

bool member_can_hold(const Member *member, const Store__Manifest *manifest, Error *error) {
    return manifest_bytes(manifest) <= member->capacity ||
           error_set(error, ERROR_LIMIT, "a checkpoint of %s is more than the --capacity of store %s",
                     units_size(manifest_bytes(manifest)).text, member->url.text);
}
