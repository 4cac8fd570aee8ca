#include "proto/key.h"

#include "common/memory.h"

// The one-shot and EVP forms look the algorithm up on each call, which costs more than hashing a short tail.
#define OPENSSL_SUPPRESS_DEPRECATED
#include <openssl/sha.h>
#include <stdlib.h>
#include <xxhash.h>

_Static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "keys hash integers as they lie in memory");

// Raise it when the meaning of a checkpoint's bytes changes: older checkpoints then miss.
enum { KEY_FORMAT = 1 };

static void add_number(SHA256_CTX *hash, uint64_t number) {
    SHA256_Update(hash, &number, sizeof number);
}

// The length goes first, so that no two lists of fields hash alike.
static void add_field(SHA256_CTX *hash, const void *bytes, size_t size) {
    add_number(hash, size);
    SHA256_Update(hash, bytes, size);
}

static void add_text(SHA256_CTX *hash, const char *text) {
    add_field(hash, text, text ? strlen(text) : 0);
}

static void begin_owned(SHA256_CTX *hash, const char *purpose, const KeyOwner *owner) {
    SHA256_Init(hash);
    add_text(hash, purpose);
    add_text(hash, owner->tenant);
    add_field(hash, owner->salt, owner->salt_size);
}

static Key finish(SHA256_CTX *hash) {
    Key key;
    SHA256_Final(key.bytes, hash);
    return key;
}

Key key_root(const KeyModel *model, const KeyOwner *owner) {
    SHA256_CTX hash;
    begin_owned(&hash, "root", owner);
    add_number(&hash, KEY_FORMAT);
    add_field(&hash, model->fingerprint, KEY_BYTES);
    add_text(&hash, model->kv_type);
    add_number(&hash, model->state_bytes);
    add_number(&hash, model->token_bytes);
    return finish(&hash);
}

Key key_conversation(const KeyOwner *owner, const int32_t *tokens, int token_count) {
    SHA256_CTX hash;
    begin_owned(&hash, "conversation", owner);
    add_field(&hash, tokens, (size_t)token_count * sizeof *tokens);
    return finish(&hash);
}

Key key_content(const Key *scope, const void *bytes, size_t size) {
    SHA256_CTX hash;
    SHA256_Init(&hash);
    add_text(&hash, "content");
    add_field(&hash, scope->bytes, KEY_BYTES);
    add_field(&hash, bytes, size);
    return finish(&hash);
}

Key key_after(const Key *base, const int32_t *tokens, int count) {
    if (count == 0)
        return *base;
    SHA256_CTX hash;
    SHA256_Init(&hash);
    SHA256_Update(&hash, base->bytes, KEY_BYTES);
    SHA256_Update(&hash, tokens, (size_t)count * sizeof *tokens);
    return finish(&hash);
}

void key_chain_init(KeyChain *chain, const Key *root) {
    *chain = (KeyChain){.bases = memory_zeroed(1, sizeof(Key)), .count = 1, .capacity = 1};
    chain->bases[0] = *root;
}

void key_chain_free(KeyChain *chain) {
    free(chain->bases);
    *chain = (KeyChain){0};
}

Key key_chain_at(KeyChain *chain, const int32_t *tokens, int position) {
    if (position == 0)
        return chain->bases[0];
    int block = position / KEY_BLOCK_TOKENS;
    if (block >= chain->capacity) {
        chain->capacity = 2 * block;
        chain->bases = memory_resize(chain->bases, (size_t)chain->capacity, sizeof(Key));
    }
    for (; chain->count <= block; chain->count++) {
        size_t last = (size_t)chain->count - 1;
        chain->bases[last + 1] = key_after(&chain->bases[last], tokens + last * KEY_BLOCK_TOKENS, KEY_BLOCK_TOKENS);
    }
    return key_after(&chain->bases[block], tokens + (size_t)block * KEY_BLOCK_TOKENS, position % KEY_BLOCK_TOKENS);
}

char *key_format(const Key *key, char text[KEY_TEXT_BYTES]) {
    static const char digits[] = "0123456789abcdef";
    for (size_t i = 0; i < KEY_BYTES; i++) {
        text[2 * i] = digits[key->bytes[i] >> 4];
        text[2 * i + 1] = digits[key->bytes[i] & 15];
    }
    text[KEY_TEXT_BYTES - 1] = 0;
    return text;
}

uint64_t key_score(const Key *key, const void *member, size_t member_size) {
    return XXH3_64bits_withSeed(key->bytes, KEY_BYTES, XXH3_64bits(member, member_size));
}
