#include "statestore/client/copy.h"

#include "common/memory.h"
#include "common/units.h"
#include "statestore/codec.h"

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

static bool copy_piece(Member *to, const Digest *digest, PieceSource *source, void *context, Error *error) {
    Store__Name name = name_message(digest);
    size_t size = 0;
    void *encoded = checked_piece(source, context, digest, &size, error);
    bool ok = encoded && member_ask(to, &store_put_piece_method, &(RpcMessage){&name, encoded, size},
                                    TRANSFER_TIMEOUT_MS, NULL, error);
    free(encoded);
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
        bool ok = true, is_stored = missing->n_pieces == 0;
        for (size_t i = 0; ok && i < missing->n_pieces && missing->pieces[i] < (uint32_t)manifest_pieces(manifest); i++)
            ok = copy_piece(to, manifest_digest(manifest, (int)missing->pieces[i]), source, context, error);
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
