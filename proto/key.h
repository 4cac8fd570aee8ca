// Prefix keys: SHA-256 names for "these tokens, read by these weights, for this tenant". Equal keys mean that a
// checkpoint of one serves the other. They are stored, so docs/cache.md defines them byte for byte.
#pragma once

#include "common/error.h"

#include <stddef.h>
#include <stdint.h>
#include <string.h>

enum {
    KEY_BYTES = 32,
    KEY_TEXT_BYTES = 2 * KEY_BYTES + 1,
    KEY_BLOCK_TOKENS = 256, // a link of the chain, and a KV block
};

typedef struct {
    uint8_t bytes[KEY_BYTES];
} Key;

// All that decides what a checkpoint's bytes mean, but for the tokens.
typedef struct {
    uint8_t fingerprint[KEY_BYTES]; // of the weights
    const char *kv_type;            // as --kv spells it
    size_t state_bytes, token_bytes;
} KeyModel;

// Who may share. Either may be empty.
typedef struct {
    const char *tenant;
    const void *salt; // a request's cache_salt
    size_t salt_size;
} KeyOwner;

// The key of the empty prefix.
Key key_root(const KeyModel *model, const KeyOwner *owner);

// Names a conversation, whatever the weights, by its opening: the tokens through its first user message.
Key key_conversation(const KeyOwner *owner, const int32_t *tokens, int token_count);

// Names any bytes, differently in each scope.
Key key_content(const Key *scope, const void *bytes, size_t size);

// The key `count` tokens (0 to KEY_BLOCK_TOKENS) after `base`, which is the key at a multiple of KEY_BLOCK_TOKENS.
Key key_after(const Key *base, const int32_t *tokens, int count);

// The keys at the block boundaries of a sequence, from which any other is one short hash away. Plain data.
typedef struct {
    Key *bases; // bases[i] is the key at i * KEY_BLOCK_TOKENS; bases[0] is the root
    int count, capacity;
} KeyChain;

void key_chain_init(KeyChain *chain, const Key *root);
void key_chain_free(KeyChain *chain);
// The key of tokens[0 .. position). It hashes each block once, so every call must be given the same sequence, which
// may have grown. Not for two threads at a time.
Key key_chain_at(KeyChain *chain, const int32_t *tokens, int position);

static inline bool key_equal(const Key *a, const Key *b) {
    return memcmp(a->bytes, b->bytes, KEY_BYTES) == 0;
}

// For qsort() and its kin.
static inline int key_order(const void *a, const void *b) {
    return memcmp(a, b, KEY_BYTES);
}

// Eight bytes of it, for where a rare collision does no harm.
static inline uint64_t key_short(Key key) {
    uint64_t value;
    memcpy(&value, key.bytes, sizeof value);
    return value;
}

// Lower-case hexadecimal. Returns `text`.
char *key_format(const Key *key, char text[KEY_TEXT_BYTES]);

// Rendezvous hashing: among members, the one with the highest score owns the key. The same on every machine.
uint64_t key_score(const Key *key, const void *member, size_t member_size);
