// The requests that a store answers, and the helpers that both ends use on the messages of proto/store.proto.
#pragma once

#include "proto/rpc.h"
#include "proto/store.pb-c.h"
#include "statestore/client.h"

extern const RpcMethod store_hello_method, store_find_method, store_commit_method, store_use_method;
// A piece travels encoded, as the payload.
extern const RpcMethod store_has_piece_method, store_get_piece_method, store_put_piece_method;
extern const RpcMethod store_stats_method, store_list_method, store_scrub_method, store_audit_method;
extern const RpcMethod store_remove_method, store_removals_method;
extern const RpcMethod store_get_response_method, store_put_response_method, store_count_responses_method;

enum { STORE_MAX_TOKENS = 1 << 22, STORE_MAX_NAME_BYTES = 1024 };

// For a process that moves pieces. Each has a message of its own, and by default malloc hands that memory back to the
// system at once, only to fault it in again for the next.
void protocol_keep_memory(void);

// NULL unless the field has a key's length.
static inline const Key *field_key(ProtobufCBinaryData field) {
    return field.len == KEY_BYTES ? (const Key *)field.data : NULL;
}

static inline ProtobufCBinaryData key_field(const Key *key) {
    return (ProtobufCBinaryData){KEY_BYTES, (uint8_t *)key};
}

static inline Store__Name name_message(const Key *key) {
    Store__Name name = STORE__NAME__INIT;
    name.key = key_field(key);
    return name;
}

// The scope of a tenant's stored responses.
static inline Key tenant_key(const char *tenant) {
    return key_conversation(&(KeyOwner){tenant}, NULL, 0);
}

// For what protobuf-c unpacked. Takes NULL.
static inline void message_free(void *message) {
    protobuf_c_message_free_unpacked(message, NULL);
}
// A deep copy, to free with message_free().
void *message_copy(const void *message);

// The functions below trust a manifest that has passed this.
bool manifest_check(const Store__Manifest *manifest, Error *error);
int manifest_state_pieces(const Store__Manifest *manifest);
int manifest_pieces(const Store__Manifest *manifest);
Piece manifest_piece(const Store__Manifest *manifest, int index);
uint64_t manifest_bytes(const Store__Manifest *manifest);

static inline const Key *manifest_key(const Store__Manifest *manifest) {
    return (const Key *)manifest->key.data;
}

static inline Digest *manifest_digest(const Store__Manifest *manifest, int index) {
    return (Digest *)manifest->digests.data + index;
}

bool filter_matches(const Store__Filter *filter, const Store__Manifest *manifest, int64_t used_ms);
