#include "statestore/protocol.h"

#include "common/memory.h"
#include "statestore/codec.h"

#include <malloc.h>

const RpcMethod store_hello_method = {100, NULL, &store__hello__descriptor},
                store_find_method = {101, &store__find__descriptor, &store__found__descriptor},
                store_commit_method = {102, &store__commit__descriptor, &store__missing__descriptor},
                store_use_method = {103, &store__use__descriptor, NULL},
                store_has_piece_method = {104, &store__name__descriptor, &store__presence__descriptor},
                store_get_piece_method = {105, &store__name__descriptor, NULL},
                store_put_piece_method = {106, &store__name__descriptor, NULL},
                store_stats_method = {107, NULL, &store__stats__descriptor},
                store_list_method = {108, &store__list__descriptor, &store__listing__descriptor},
                store_scrub_method = {109, &store__scrub__descriptor, &store__scrubbed__descriptor},
                store_audit_method = {110, &store__audit__descriptor, &store__audited__descriptor},
                store_remove_method = {111, &store__remove__descriptor, &store__removed__descriptor},
                store_removals_method = {112, NULL, &store__removals__descriptor},
                store_get_response_method = {113, &store__name__descriptor, &store__response__descriptor},
                store_put_response_method = {114, &store__response_put__descriptor, NULL},
                store_count_responses_method = {115, &store__name__descriptor, &store__count__descriptor};

enum { MAX_PIECES = 32768, MAX_LINEAGE = 1024, MIN_FINGERPRINT_DIGITS = 8 };

void protocol_keep_memory(void) {
    mallopt(M_MMAP_THRESHOLD, 8 << 20);
    mallopt(M_TRIM_THRESHOLD, 32 << 20);
}

void *message_copy(const void *message) {
    const ProtobufCMessage *original = message;
    uint8_t *bytes = memory_alloc(protobuf_c_message_get_packed_size(original), 1);
    void *copy = protobuf_c_message_unpack(original->descriptor, NULL, protobuf_c_message_pack(original, bytes), bytes);
    free(bytes);
    return copy;
}

bool manifest_check(const Store__Manifest *manifest, Error *error) {
    bool ok = field_key(manifest->key) && field_key(manifest->base_key) && field_key(manifest->fingerprint) &&
              field_key(manifest->conversation) && manifest->position > 0 && manifest->position <= STORE_MAX_TOKENS &&
              manifest->state_piece_bytes > 0 && manifest->state_piece_bytes <= CODEC_MAX_BYTES &&
              manifest->state_bytes / manifest->state_piece_bytes < MAX_PIECES / 2 && manifest->token_bytes > 0 &&
              manifest->token_bytes <= CODEC_MAX_BYTES / KEY_BLOCK_TOKENS && manifest->n_lineage <= MAX_LINEAGE &&
              manifest->digests.len == (size_t)manifest_pieces(manifest) * KEY_BYTES &&
              strlen(manifest->model) <= STORE_MAX_NAME_BYTES && strlen(manifest->kv_type) <= STORE_MAX_NAME_BYTES &&
              strlen(manifest->tenant) <= STORE_MAX_NAME_BYTES;
    return ok || error_set(error, ERROR_INVALID, "a checkpoint's manifest is malformed, or past the store's limits");
}

int manifest_state_pieces(const Store__Manifest *manifest) {
    return (int)((manifest->state_bytes + manifest->state_piece_bytes - 1) / manifest->state_piece_bytes);
}

int manifest_pieces(const Store__Manifest *manifest) {
    return manifest_state_pieces(manifest) + (int)(manifest->position + KEY_BLOCK_TOKENS - 1) / KEY_BLOCK_TOKENS;
}

Piece manifest_piece(const Store__Manifest *manifest, int index) {
    int block = index - manifest_state_pieces(manifest);
    if (block < 0) {
        size_t whole = manifest->state_piece_bytes, offset = (size_t)index * whole;
        size_t left = manifest->state_bytes - offset;
        return (Piece){.kind = PIECE_STATE, .offset = offset, .size = left < whole ? left : whole};
    }
    size_t left = manifest->position - (size_t)block * KEY_BLOCK_TOKENS;
    size_t tokens = left < KEY_BLOCK_TOKENS ? left : KEY_BLOCK_TOKENS;
    return (Piece){.kind = PIECE_BLOCK, .block = block, .size = tokens * manifest->token_bytes};
}

uint64_t manifest_bytes(const Store__Manifest *manifest) {
    return manifest->state_bytes + (uint64_t)manifest->position * manifest->token_bytes;
}

static bool starts_with_digits(const Key *key, const char *digits) {
    char text[KEY_TEXT_BYTES];
    return *digits && strncasecmp(key_format(key, text), digits, strlen(digits)) == 0;
}

bool filter_matches(const Store__Filter *filter, const Store__Manifest *manifest, int64_t used_ms) {
    if ((filter->tenant && strcmp(filter->tenant, manifest->tenant) != 0) ||
        (filter->has_used_before_ms && used_ms >= filter->used_before_ms))
        return false;
    if (filter->model && strcmp(filter->model, manifest->model) != 0 &&
        !(strlen(filter->model) >= MIN_FINGERPRINT_DIGITS &&
          starts_with_digits(field_key(manifest->fingerprint), filter->model)))
        return false;
    for (size_t i = 0; i < filter->n_keys; i++)
        if (starts_with_digits(manifest_key(manifest), filter->keys[i]))
            return true;
    return filter->n_keys == 0;
}
