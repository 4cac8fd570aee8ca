#include "router/token_cache.h"

#include "common/memory.h"

#include <openssl/evp.h>
#include <pthread.h>
#include <sys/queue.h>

enum {
    SHORTEST_TEXT = 64, // below it, tokenising is as fast as looking up
    BYTES_PER_BUCKET = 1024,
};

typedef struct Entry {
    Key key;
    LIST_ENTRY(Entry) in_bucket;
    TAILQ_ENTRY(Entry) by_use;
    int count;
    int32_t ids[];
} Entry;

LIST_HEAD(Bucket, Entry);

struct TokenCache {
    EVP_MD *sha256;
    pthread_mutex_t lock;
    struct Bucket *buckets;
    TAILQ_HEAD(, Entry) by_use; // oldest first
    size_t bucket_count, bytes, capacity_bytes;
};

static size_t entry_bytes(int count) {
    return sizeof(Entry) + (size_t)count * sizeof(int32_t);
}

static void evict_down_to(TokenCache *cache, size_t bytes) {
    for (Entry *entry = TAILQ_FIRST(&cache->by_use), *next; cache->bytes > bytes; entry = next) {
        next = TAILQ_NEXT(entry, by_use);
        TAILQ_REMOVE(&cache->by_use, entry, by_use);
        LIST_REMOVE(entry, in_bucket);
        cache->bytes -= entry_bytes(entry->count);
        free(entry);
    }
}

TokenCache *token_cache_create(size_t capacity_bytes) {
    TokenCache *cache = memory_alloc(1, sizeof *cache);
    *cache = (TokenCache){.sha256 = EVP_MD_fetch(NULL, "SHA256", NULL),
                          .lock = PTHREAD_MUTEX_INITIALIZER,
                          .bucket_count = capacity_bytes / BYTES_PER_BUCKET + 1,
                          .capacity_bytes = capacity_bytes};
    cache->buckets = memory_zeroed(cache->bucket_count, sizeof(struct Bucket));
    TAILQ_INIT(&cache->by_use);
    return cache;
}

void token_cache_destroy(TokenCache *cache) {
    evict_down_to(cache, 0);
    EVP_MD_free(cache->sha256);
    free(cache->buckets);
    free(cache);
}

static Key key_of(const TokenCache *cache, const Key *scope, const Tokenizer *tokenizer, Text text) {
    Key key;
    uintptr_t identity = (uintptr_t)tokenizer;
    EVP_MD_CTX *digest = EVP_MD_CTX_new();
    if (!digest || !EVP_DigestInit_ex(digest, cache->sha256, NULL) || !EVP_DigestUpdate(digest, scope, sizeof *scope) ||
        !EVP_DigestUpdate(digest, &identity, sizeof identity) || !EVP_DigestUpdate(digest, text.bytes, text.length) ||
        !EVP_DigestFinal_ex(digest, key.bytes, NULL))
        abort(); // only for want of memory, as in common/memory.h
    EVP_MD_CTX_free(digest);
    return key;
}

static struct Bucket *bucket_of(const TokenCache *cache, const Key *key) {
    size_t bits;
    memcpy(&bits, key->bytes, sizeof bits);
    return &cache->buckets[bits % cache->bucket_count];
}

static Entry *find(const TokenCache *cache, const Key *key) {
    Entry *entry = LIST_FIRST(bucket_of(cache, key));
    while (entry && !key_equal(&entry->key, key))
        entry = LIST_NEXT(entry, in_bucket);
    return entry;
}

static bool recall(TokenCache *cache, const Key *key, TokenList *tokens) {
    pthread_mutex_lock(&cache->lock);
    Entry *entry = find(cache, key);
    if (entry) {
        token_list_append(tokens, entry->ids, entry->count);
        TAILQ_REMOVE(&cache->by_use, entry, by_use);
        TAILQ_INSERT_TAIL(&cache->by_use, entry, by_use);
    }
    pthread_mutex_unlock(&cache->lock);
    return entry;
}

static void remember(TokenCache *cache, const Key *key, const int32_t *ids, int count) {
    pthread_mutex_lock(&cache->lock);
    if (entry_bytes(count) <= cache->capacity_bytes / 16 && !find(cache, key)) {
        Entry *entry = memory_alloc(1, entry_bytes(count));
        *entry = (Entry){.key = *key, .count = count};
        memcpy(entry->ids, ids, (size_t)count * sizeof *ids);
        LIST_INSERT_HEAD(bucket_of(cache, key), entry, in_bucket);
        TAILQ_INSERT_TAIL(&cache->by_use, entry, by_use);
        cache->bytes += entry_bytes(count);
        evict_down_to(cache, cache->capacity_bytes);
    }
    pthread_mutex_unlock(&cache->lock);
}

bool token_cache_encode(TokenCache *cache, const Key *scope, const Tokenizer *tokenizer, Text text, TokenList *tokens,
                        Error *error) {
    if (text.length < SHORTEST_TEXT)
        return tokenizer_encode(tokenizer, text, MATCH_NONE, tokens, error);
    Key key = key_of(cache, scope, tokenizer, text);
    if (recall(cache, &key, tokens))
        return true;
    int start = tokens->count;
    if (!tokenizer_encode(tokenizer, text, MATCH_NONE, tokens, error))
        return false;
    remember(cache, &key, tokens->ids + start, tokens->count - start);
    return true;
}
