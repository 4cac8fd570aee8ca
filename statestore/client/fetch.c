#include "common/memory.h"
#include "statestore/client/internal.h"
#include "statestore/codec.h"

#include <pthread.h>

typedef struct {
    const Holding *holding;
    const bool *skip_blocks;
    PieceWriter *write;
    void *context;
    pthread_mutex_t lock;
    StoreTraffic traffic;
    bool is_silent[MAX_MEMBERS];
    Digest suspects[MAX_MEMBERS];
} Fetch;

static bool download(Fetch *fetch, int holder, const Digest *digest, size_t size, void *buffer, Error *error) {
    Member *member = fetch->holding->holders.members[holder];
    Store__Name name = name_message(digest);
    RpcReply reply;
    bool ok = member_ask(member, &store_get_piece_method, &(RpcMessage){&name}, TRANSFER_TIMEOUT_MS, &reply, error) &&
              ((codec_decode(reply.payload, reply.payload_size, buffer, size) && codec_matches(digest, buffer, size)) ||
               error_set(error, ERROR_CORRUPT, "store %s: a piece is damaged", member->url.text));
    pthread_mutex_lock(&fetch->lock);
    fetch->traffic.wire_bytes += reply.payload_size;
    if (ok)
        fetch->traffic.bytes += size;
    else if (error->status == ERROR_CORRUPT || error->status == ERROR_NOT_FOUND)
        fetch->suspects[holder] = *digest;
    else
        fetch->is_silent[holder] = true;
    pthread_mutex_unlock(&fetch->lock);
    rpc_reply_free(&reply);
    return ok;
}

// Pieces take turns among the holders, so replicas add their bandwidth.
static bool fetch_piece(void *context, int index, void *buffer, Error *error) {
    Fetch *fetch = context;
    const Store__Manifest *manifest = fetch->holding->manifest;
    Piece piece = manifest_piece(manifest, index);
    if (piece.kind == PIECE_BLOCK && fetch->skip_blocks && fetch->skip_blocks[piece.block])
        return true;
    error_set(error, ERROR_UNAVAILABLE, "the stores that hold the checkpoint have stopped answering");
    int count = fetch->holding->holders.count;
    for (int i = 0; i < count; i++) {
        int holder = (index + i) % count;
        pthread_mutex_lock(&fetch->lock);
        bool is_silent = fetch->is_silent[holder];
        pthread_mutex_unlock(&fetch->lock);
        if (!is_silent && download(fetch, holder, manifest_digest(manifest, index), piece.size, buffer, error))
            return fetch->write(fetch->context, &piece, buffer, error);
    }
    return false;
}

bool store_fetch(StoreClient *client, const StoreCheckpoint *checkpoint, const bool *skip_blocks, PieceWriter *write,
                 void *context, StoreTraffic *traffic, Error *error) {
    const Holding *holding = checkpoint->holding;
    Fetch fetch = {holding, skip_blocks, write, context, PTHREAD_MUTEX_INITIALIZER};
    bool ok = crew_run(client->fetchers, manifest_pieces(holding->manifest), fetch_piece, &fetch, error);
    if (traffic)
        *traffic = fetch.traffic;
    if (ok) {
        client_tend(client, holding, true, fetch.suspects);
        return true;
    }
    // At once, so that the damaged checkpoint is gone by the time that its recomputed successor is put.
    for (int i = 0; i < holding->holders.count; i++)
        if (digest_is_known(&fetch.suspects[i]) &&
            member_audit(holding->holders.members[i], holding->manifest, &fetch.suspects[i]) &&
            error->status == ERROR_NOT_FOUND)
            error->status = ERROR_CORRUPT;
    return false;
}
