#include "statestore/tables/checkpoints.h"

#include "common/buffer.h"
#include "statestore/eviction.h"
#include "statestore/tables/pieces.h"

typedef struct {
    Key base;
    uint8_t offset;
} Position;

_Static_assert(KEY_BLOCK_TOKENS == UINT8_MAX + 1, "an offset is one byte");

Store__Manifest *checkpoint_get(Txn *txn, const Key *key) {
    Store__Manifest *manifest =
        row_message(txn_get(txn, TABLE_CHECKPOINTS, BYTES_OF(key)), &store__manifest__descriptor);
    Error error;
    if (manifest && manifest_check(manifest, &error) && key_equal(manifest_key(manifest), key))
        return manifest;
    message_free(manifest);
    return NULL;
}

Use checkpoint_use(Txn *txn, const Key *key) {
    Use use = {0};
    txn_get_struct(txn, TABLE_USES, BYTES_OF(key), &use, sizeof use);
    return use;
}

void checkpoints_fill_sieve(Txn *txn, Sieve *sieve) {
    for (Walk walk = {TABLE_USES}; txn_next(txn, &walk);)
        sieve_add(sieve, (const Key *)walk.key);
}

// Only the offsets where some checkpoint lies are hashed and looked up: 256 at most, however many share the base.
size_t checkpoints_find(Txn *txn, const Sieve *sieve, const Key *root, const int32_t *tokens, int token_count,
                        int after, Store__Manifest *found[STORE_MAX_FOUND]) {
    KeyChain chain;
    key_chain_init(&chain, root);
    size_t count = 0;
    for (int start = token_count / KEY_BLOCK_TOKENS * KEY_BLOCK_TOKENS;
         start >= 0 && start + KEY_BLOCK_TOKENS > after && count < STORE_MAX_FOUND; start -= KEY_BLOCK_TOKENS) {
        Key base = key_chain_at(&chain, tokens, start);
        int positions[KEY_BLOCK_TOKENS], position_count = 0;
        Walk walk = walk_after(TABLE_POSITIONS, BYTES_OF(&base));
        while (position_count < KEY_BLOCK_TOKENS && txn_next(txn, &walk) && key_equal((const Key *)walk.key, &base))
            positions[position_count++] = start + walk.key[KEY_BYTES];
        while (position_count > 0 && count < STORE_MAX_FOUND) {
            int position = positions[--position_count];
            if (position <= after || position > token_count)
                continue;
            Key key = key_chain_at(&chain, tokens, position);
            found[count] = sieve_may_have(sieve, &key) ? checkpoint_get(txn, &key) : NULL;
            count += found[count] != NULL;
        }
    }
    key_chain_free(&chain);
    return count;
}

uint64_t checkpoint_cost(size_t manifest_bytes) {
    return row_cost(manifest_bytes) + row_cost(sizeof(Use)) + 3 * row_cost(0);
}

static void count_position(Txn *txn, const Store__Manifest *manifest, int64_t change) {
    Position position = {*field_key(manifest->base_key), (uint8_t)(manifest->position % KEY_BLOCK_TOKENS)};
    int64_t count = 0;
    txn_get_struct(txn, TABLE_POSITIONS, BYTES_OF(&position), &count, sizeof count);
    count += change;
    if (count > 0)
        txn_put(txn, TABLE_POSITIONS, BYTES_OF(&position), BYTES_OF(&count));
    else
        txn_delete(txn, TABLE_POSITIONS, BYTES_OF(&position));
}

// Adds the sums of `change`, times `sign`, to the manifest's group.
static void count_in_group(Txn *txn, const Store__Manifest *manifest, const Store__Group *change, int sign) {
    Buffer name = {0};
    buffer_printf(&name, "%s%c%s", manifest->kv_type, 0, manifest->tenant);
    Key key = key_content(field_key(manifest->fingerprint), name.data, name.size);
    buffer_free(&name);
    Store__Group *old = row_message(txn_get(txn, TABLE_GROUPS, BYTES_OF(&key)), &store__group__descriptor);
    Store__Group group = old ? *old : (Store__Group)STORE__GROUP__INIT;
    group.fingerprint = manifest->fingerprint;
    group.model = manifest->model;
    group.kv_type = manifest->kv_type;
    group.tenant = manifest->tenant;
    uint64_t times = (uint64_t)sign;
    group.checkpoints += times * change->checkpoints;
    group.logical_bytes += times * change->logical_bytes;
    group.unique_bytes += times * change->unique_bytes;
    group.stored_bytes += times * change->stored_bytes;
    group.hits += times * change->hits;
    if ((int64_t)group.checkpoints > 0)
        txn_put_message(txn, TABLE_GROUPS, BYTES_OF(&key), &group);
    else
        txn_delete(txn, TABLE_GROUPS, BYTES_OF(&key));
    message_free(old);
}

// Enters a checkpoint in the references, positions and sums (sign 1), or takes it out (-1).
static void count_checkpoint(Txn *txn, const Store__Manifest *manifest, uint64_t hits, int sign) {
    Store__Group change = {.checkpoints = 1, .logical_bytes = manifest_bytes(manifest), .hits = hits};
    for (int i = 0; i < manifest_pieces(manifest); i++) {
        PieceRow row;
        if ((sign > 0 ? piece_retain : piece_release)(txn, manifest_digest(manifest, i), &row)) {
            change.unique_bytes += row.size;
            change.stored_bytes += row.encoded_size;
        }
    }
    count_in_group(txn, manifest, &change, sign);
    count_position(txn, manifest, sign);
    txn->counters[COUNTER_USED_BYTES] += (uint64_t)sign * checkpoint_cost(store__manifest__get_packed_size(manifest));
}

static void put_use(Txn *txn, const Key *key, const Use *use) {
    txn_put(txn, TABLE_USES, BYTES_OF(key), BYTES_OF(use));
    txn_index_add(txn, TABLE_RANKS, use->rank, key);
    txn_index_add(txn, TABLE_AGES, (uint64_t)use->used_ms, key);
}

static Use take_use(Txn *txn, const Key *key) {
    Use use = checkpoint_use(txn, key);
    txn_delete(txn, TABLE_USES, BYTES_OF(key));
    txn_index_delete(txn, TABLE_RANKS, use.rank, key);
    txn_index_delete(txn, TABLE_AGES, (uint64_t)use.used_ms, key);
    return use;
}

static void renew(Txn *txn, const Key *key, bool is_hit, int64_t now_ms) {
    uint64_t hits = take_use(txn, key).hits + is_hit;
    uint64_t rank = eviction_rank(txn->counters[COUNTER_WRITTEN_BYTES], txn->counters[COUNTER_CAPACITY], hits);
    put_use(txn, key, &(Use){now_ms, hits, rank});
}

void checkpoint_touch(Txn *txn, const Key *key, bool is_hit, int64_t now_ms) {
    Store__Manifest *manifest = checkpoint_get(txn, key);
    if (!manifest)
        return;
    renew(txn, key, is_hit, now_ms);
    count_in_group(txn, manifest, &(Store__Group){.hits = is_hit}, 1);
    txn->counters[COUNTER_HITS] += is_hit;
    message_free(manifest);
}

void checkpoint_add(Txn *txn, const Store__Manifest *manifest, int64_t now_ms, PieceNumbers *missing) {
    const Key *key = manifest_key(manifest);
    Store__Manifest *existing = checkpoint_get(txn, key);
    if (existing) {
        renew(txn, key, false, now_ms);
        message_free(existing);
        return;
    }
    PieceRow row;
    for (int i = 0; i < manifest_pieces(manifest); i++)
        if (!piece_find(txn, manifest_digest(manifest, i), &row))
            array_push(missing, (uint32_t)i);
    if (missing->count)
        return;
    checkpoint_delete(txn, key); // an unreadable one may be in its place
    txn_put_message(txn, TABLE_CHECKPOINTS, BYTES_OF(key), manifest);
    count_checkpoint(txn, manifest, 0, 1);
    renew(txn, key, false, now_ms);
}

void checkpoint_delete(Txn *txn, const Key *key) {
    if (!txn_get(txn, TABLE_CHECKPOINTS, BYTES_OF(key)).data)
        return;
    Store__Manifest *manifest = checkpoint_get(txn, key);
    Use use = take_use(txn, key);
    txn_delete(txn, TABLE_CHECKPOINTS, BYTES_OF(key));
    if (manifest) {
        count_checkpoint(txn, manifest, use.hits, -1);
    } else {
        txn->counters[COUNTER_DAMAGED]++;
        txn->counters[COUNTER_NEEDS_REBUILD] = 1;
    }
    message_free(manifest);
}

bool checkpoint_is_whole(Txn *txn, const Key *key, const KeyList *bad) {
    Store__Manifest *manifest = checkpoint_get(txn, key);
    bool whole = manifest != NULL;
    PieceRow row;
    for (int i = 0; whole && i < manifest_pieces(manifest); i++) {
        const Digest *digest = manifest_digest(manifest, i);
        whole = piece_find(txn, digest, &row) &&
                !(bad->count && bsearch(digest, bad->items, bad->count, sizeof(Key), key_order));
    }
    message_free(manifest);
    return whole;
}

void checkpoints_rebuild(Txn *txn) {
    static const int derived[] = {TABLE_POSITIONS, TABLE_RANKS, TABLE_AGES, TABLE_GROUPS};
    for (size_t i = 0; i < COUNT_OF(derived); i++)
        txn_clear(txn, derived[i]);
    txn->counters[COUNTER_USED_BYTES] = 0;
    pieces_recount_begin(txn);
    for (Walk walk = {TABLE_CHECKPOINTS}; txn_next(txn, &walk);) {
        const Key *key = (const Key *)walk.key;
        Store__Manifest *manifest = checkpoint_is_whole(txn, key, &(KeyList){0}) ? checkpoint_get(txn, key) : NULL;
        Use use = take_use(txn, key);
        if (manifest) {
            count_checkpoint(txn, manifest, use.hits, 1);
            put_use(txn, key, &use);
        } else {
            txn_delete(txn, TABLE_CHECKPOINTS, walk_key(&walk));
            txn->counters[COUNTER_DAMAGED]++;
        }
        message_free(manifest);
    }
    pieces_recount_end(txn);
    txn->counters[COUNTER_NEEDS_REBUILD] = 0;
}
