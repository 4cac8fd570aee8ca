// Remembers the tokens of recent messages, so that a conversation's next turn tokenises only what is new. It keeps
// digests, not text. Any thread may use it.
#pragma once

#include "engine/text/tokenizer.h"
#include "proto/key.h"

typedef struct TokenCache TokenCache;

// The least recently used go first.
TokenCache *token_cache_create(size_t capacity_bytes);
void token_cache_destroy(TokenCache *cache);

// Does what tokenizer_encode() does with MATCH_NONE. Texts are shared only within a `scope`, so that nobody can tell
// from the speed what another has sent. The tokenizer must outlive the cache.
bool token_cache_encode(TokenCache *cache, const Key *scope, const Tokenizer *tokenizer, Text text, TokenList *tokens,
                        Error *error);
