// Byte-level BPE as Hugging Face's Qwen3.5 tokenizer does it: added tokens, NFC, the split pattern, then merges.
// A Tokenizer is read-only and keeps nothing between calls, so any thread may use it and no caller can learn from its
// speed what another has sent.
#pragma once

#include "common/error.h"
#include "engine/model/vocabulary.h"

typedef struct Tokenizer Tokenizer;

enum { MAX_TOKEN_BYTES = 1024 };

// Starts as {0}; release it with token_list_free().
typedef struct {
    int32_t *ids;
    int count, capacity;
} TokenList;

// Which added tokens are recognised when their spelling occurs in a text. The others are encoded as ordinary text.
typedef enum {
    MATCH_NONE,
    MATCH_TAGS, // <think>, <tool_call> and the like (TOKEN_USER_DEFINED), which cannot end or open a turn
    MATCH_ALL,  // also <|im_end|> and the like: for a raw prompt, whose author writes the turns
} AddedMatch;

// Checks the vocabulary, which may come from anywhere, and copies what it needs.
Tokenizer *tokenizer_open(const Vocabulary *vocabulary, Error *error);
void tokenizer_close(Tokenizer *tokenizer);

// Appends the text's tokens. Fails if the text is not UTF-8. A word of over 256 KiB is merged in parts of that size.
bool tokenizer_encode(const Tokenizer *tokenizer, Text text, AddedMatch match, TokenList *tokens, Error *error);

int tokenizer_size(const Tokenizer *tokenizer);
// A token's bytes, which may begin or end inside a character. Empty for an unused token or an id out of range.
Text tokenizer_bytes(const Tokenizer *tokenizer, int32_t token);
// TOKEN_UNUSED for an id out of range.
TokenType tokenizer_type(const Tokenizer *tokenizer, int32_t token);
// The added token with this spelling, or -1.
int32_t tokenizer_added(const Tokenizer *tokenizer, const char *spelling);
// The first added token in the text that `match` recognises, with its offset; else -1, with the text's length.
int32_t tokenizer_find_added(const Tokenizer *tokenizer, Text text, AddedMatch match, size_t *offset);

// The tokens that end a reply: the file's own, <|im_end|> and <|endoftext|>. Returns how many there are.
enum { MAX_STOP_TOKENS = 3 };
int tokenizer_stop_tokens(const Tokenizer *tokenizer, int32_t stops[MAX_STOP_TOKENS]);
bool tokenizer_is_stop(const Tokenizer *tokenizer, int32_t token);

void token_list_append(TokenList *list, const int32_t *ids, int count);
void token_list_free(TokenList *list);

static inline void token_list_add(TokenList *list, int32_t id) {
    if (list->count < list->capacity)
        list->ids[list->count++] = id;
    else
        token_list_append(list, &id, 1);
}
