// A put first reads and names the pieces whose digests are not known, sending each to the homes that lack it. Then it
// commits the manifest, which a store either takes or answers with the pieces that it still lacks.
#include "common/array.h"
#include "common/clock.h"
#include "statestore/client/copy.h"
#include "statestore/client/internal.h"
#include "statestore/client/record.h"
#include "statestore/codec.h"

#include <pthread.h>

enum { LINEAGE_MARKS = 16 };

typedef struct {
    Member *member;
    enum { TARGET_OPEN, TARGET_STORED, TARGET_FAILED } state;
    bool *wants; // for each piece
} Target;

typedef struct {
    StoreClient *client;
    Key root, key, base_key;
    Store__Manifest manifest;
    uint64_t lineage[STORE_MAX_FOUND + LINEAGE_MARKS];
    PieceReader *read;
    void *context;
    int target_count;
    pthread_mutex_t lock; // for the rest, and the targets' states
    Target targets[MAX_MEMBERS];
    Error failure; // of the last target to fail
    StoreTraffic traffic;
} Put;

// Some of the targets.
typedef struct {
    Target *targets[MAX_MEMBERS];
    Member *members[MAX_MEMBERS];
    int count;
} Audience;

// The open targets that want this piece, or all open ones for -1. Fails once none is open or has it stored.
static bool gather(Put *put, int piece, Audience *audience, Error *error) {
    bool has_hope = false;
    audience->count = 0;
    pthread_mutex_lock(&put->lock);
    for (Target *target = put->targets; target < put->targets + put->target_count; target++) {
        has_hope = has_hope || target->state != TARGET_FAILED;
        if (target->state == TARGET_OPEN && (piece < 0 || target->wants[piece])) {
            audience->targets[audience->count] = target;
            audience->members[audience->count++] = target->member;
        }
    }
    if (!has_hope)
        *error = put->failure;
    pthread_mutex_unlock(&put->lock);
    return has_hope;
}

// A target that fails drops out, and the others go on.
static Answer *ask(Put *put, const Audience *audience, const RpcMethod *method, const RpcMessage *request) {
    Answer *answers = members_ask(audience->members, audience->count, method, request, TRANSFER_TIMEOUT_MS);
    pthread_mutex_lock(&put->lock);
    for (int i = 0; i < audience->count; i++)
        if (!answers[i].ok) {
            audience->targets[i]->state = TARGET_FAILED;
            put->failure = answers[i].error;
        }
    pthread_mutex_unlock(&put->lock);
    return answers;
}

static void ask_who_wants(Put *put, const Audience *audience, int index) {
    Store__Name name = name_message(manifest_digest(&put->manifest, index));
    Answer *answers = ask(put, audience, &store_has_piece_method, &(RpcMessage){&name});
    for (int i = 0; i < audience->count; i++)
        audience->targets[i]->wants[index] =
            answers[i].ok && !((const Store__Presence *)answers[i].reply.header)->is_present;
    answers_free(answers, audience->count);
}

static void send_piece(Put *put, const Audience *audience, int index, const Piece *piece, const void *bytes) {
    int value_bytes = piece->kind == PIECE_STATE ? 4 : strcmp(put->manifest.kv_type, "f16") == 0 ? 2 : 1;
    size_t size;
    void *encoded = codec_encode(bytes, piece->size, value_bytes, &size);
    Store__Name name = name_message(manifest_digest(&put->manifest, index));
    answers_free(ask(put, audience, &store_put_piece_method, &(RpcMessage){&name, encoded, size}), audience->count);
    free(encoded);
    pthread_mutex_lock(&put->lock);
    put->traffic.bytes += piece->size;
    put->traffic.wire_bytes += size * (size_t)audience->count;
    pthread_mutex_unlock(&put->lock);
}

static bool put_piece(void *context, int index, void *buffer, Error *error) {
    Put *put = context;
    Digest *digest = manifest_digest(&put->manifest, index);
    bool is_named = digest_is_known(digest);
    Audience audience;
    if (!gather(put, is_named ? index : -1, &audience, error))
        return false;
    if (!audience.count)
        return true;
    Piece piece = manifest_piece(&put->manifest, index);
    const void *bytes = put->read(put->context, &piece, buffer, error);
    if (!bytes)
        return false;
    if (is_named && !codec_matches(digest, bytes, piece.size))
        return error_set(error, ERROR_INVALID, "a piece of a checkpoint is not what its digest says");
    if (!is_named) {
        *digest = codec_digest(&put->root, bytes, piece.size);
        ask_who_wants(put, &audience, index);
        if (!gather(put, index, &audience, error))
            return false;
    }
    if (audience.count)
        send_piece(put, &audience, index, &piece, bytes);
    return true;
}

// Returns how many targets still lack pieces.
static int commit(Put *put, const Audience *audience, Store__Record *record) {
    Store__Commit request = STORE__COMMIT__INIT;
    request.manifest = &put->manifest;
    request.record = record;
    Answer *answers = ask(put, audience, &store_commit_method, &(RpcMessage){&request});
    int open_count = 0;
    uint32_t piece_count = (uint32_t)manifest_pieces(&put->manifest);
    for (int i = 0; i < audience->count; i++) {
        const Store__Missing *missing = answers[i].reply.header;
        Target *target = audience->targets[i];
        memset(target->wants, 0, piece_count);
        for (size_t j = 0; missing && j < missing->n_pieces; j++)
            target->wants[missing->pieces[j] % piece_count] = true;
        if (missing && !missing->n_pieces)
            target->state = TARGET_STORED;
        open_count += target->state == TARGET_OPEN;
    }
    answers_free(answers, audience->count);
    return open_count;
}

static bool send_all(Put *put, const StoreSequence *sequence, Error *error) {
    RecordDraft draft;
    record_draft(&draft, sequence, &put->root);
    Audience audience;
    for (int round = 0; round < COMMIT_ROUNDS; round++) {
        if (!crew_run(put->client->putters, manifest_pieces(&put->manifest), put_piece, put, error) ||
            !gather(put, -1, &audience, error))
            return false;
        if (commit(put, &audience, &draft.record) == 0)
            return gather(put, -1, &audience, error);
    }
    for (int i = 0; i < put->target_count; i++)
        if (put->targets[i].state == TARGET_STORED)
            return true;
    return commit_gave_up(put->targets[0].member, error);
}

// All but the digests. The lineage has the stored ancestors, and the last marks, where one may be stored later.
static void describe(Put *put, const StoreSequence *sequence, const StoreFound *ancestors) {
    const StoreClient *client = put->client;
    Store__Manifest *manifest = &put->manifest;
    store__manifest__init(manifest);
    KeyChain chain;
    key_chain_init(&chain, &put->root);
    put->key = key_chain_at(&chain, sequence->tokens, sequence->token_count);
    put->base_key = chain.bases[sequence->token_count / KEY_BLOCK_TOKENS];
    manifest->lineage = put->lineage;
    for (int i = 0; i < ancestors->count; i++)
        put->lineage[manifest->n_lineage++] = key_short(ancestors->checkpoints[i].key);
    for (int i = sequence->mark_count - 1; i >= 0 && manifest->n_lineage < COUNT_OF(put->lineage); i--)
        if (sequence->marks[i] > 0 && sequence->marks[i] < sequence->token_count)
            put->lineage[manifest->n_lineage++] = key_short(key_chain_at(&chain, sequence->tokens, sequence->marks[i]));
    key_chain_free(&chain);
    manifest->key = key_field(&put->key);
    manifest->base_key = key_field(&put->base_key);
    manifest->position = (uint32_t)sequence->token_count;
    manifest->state_bytes = client->model.state_bytes;
    manifest->state_piece_bytes = STATE_PIECE_BYTES;
    manifest->token_bytes = (uint32_t)client->model.token_bytes;
    manifest->fingerprint = key_field((const Key *)client->model.fingerprint);
    manifest->model = client->model_name;
    manifest->kv_type = (char *)client->model.kv_type;
    manifest->tenant = (char *)(sequence->owner.tenant ? sequence->owner.tenant : "");
    manifest->conversation = key_field(&sequence->conversation);
    manifest->created_ms = clock_wall_ms();
}

static bool put_new(Put *put, const StoreSequence *sequence, Digest *blocks, Error *error) {
    Roster roster;
    if (!members_roster(put->client->members, &roster, error))
        return false;
    Store__Manifest *manifest = &put->manifest;
    size_t piece_count = (size_t)manifest_pieces(manifest), first_block = (size_t)manifest_state_pieces(manifest);
    Digest *digests = memory_zeroed(piece_count, sizeof *digests);
    memcpy(digests + first_block, blocks, (piece_count - first_block) * sizeof *blocks);
    manifest->digests = (ProtobufCBinaryData){piece_count * sizeof *digests, (uint8_t *)digests};
    size_t home_count = (size_t)roster_rank(&roster, &sequence->conversation, put->client->replicas);
    bool *wants = memory_zeroed(home_count, piece_count);
    for (size_t i = 0; i < home_count; i++)
        if (member_can_hold(roster.members[i], manifest, &put->failure))
            put->targets[put->target_count++] = (Target){roster.members[i], TARGET_OPEN, wants + i * piece_count};
    bool ok = manifest_check(manifest, error) && send_all(put, sequence, error);
    memcpy(blocks, digests + first_block, (piece_count - first_block) * sizeof *blocks);
    free(wants);
    free(digests);
    roster_release(&roster);
    return ok;
}

bool store_put(StoreClient *client, const StoreSequence *sequence, Digest *blocks, PieceReader *read, void *context,
               StoreTraffic *traffic, Error *error) {
    Put put = {.client = client,
               .root = key_root(&client->model, &sequence->owner),
               .read = read,
               .context = context,
               .lock = PTHREAD_MUTEX_INITIALIZER};
    StoreFound found;
    bool ok = store_find(client, sequence, 0, &found, error);
    if (ok && found.count && found.checkpoints[0].position == sequence->token_count) {
        client_tend(client, found.checkpoints[0].holding, false, NULL);
    } else if (ok) {
        describe(&put, sequence, &found);
        ok = put_new(&put, sequence, blocks, error);
    }
    store_found_free(&found);
    if (traffic)
        *traffic = put.traffic;
    return ok;
}
