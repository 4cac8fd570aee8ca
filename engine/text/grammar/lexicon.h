// A vocabulary arranged for making masks: as a trie, so that a whole branch is ruled out by one byte, and with the
// masks for the inside of a string ready made, where nearly every token is allowed. Read-only once open.
#pragma once

#include "engine/text/grammar/program.h"
#include "engine/text/tokenizer.h"

// The nodes are in depth-first order.
typedef struct {
    uint8_t byte;
    uint16_t depth; // bytes before this one
    int32_t token;  // that ends here, or -1
    uint32_t after; // the first node that is not below this one
} TrieNode;
typedef ARRAY(TrieNode) Trie;

enum { COUNTED_CHARACTERS = 16 };

// A token is plain for a kind of run if it can be nothing but characters of that run.
typedef struct {
    uint32_t *plain[COUNTED_CHARACTERS + 1]; // [n] has those of at most n characters, but [0] has them all
    Trie others;                             // that might be allowed in the run
} RunTokens;

typedef struct Lexicon {
    const Tokenizer *tokenizer;
    size_t mask_words;
    int longest; // token, in bytes
    Trie all;
    RunTokens runs[RUN_KIND_COUNT];
    int32_t think_end, call, call_end; // -1 if absent
} Lexicon;

static inline void mask_set(uint32_t *mask, int32_t token, bool is_allowed) {
    if (token >= 0)
        mask[token / 32] = (mask[token / 32] & ~(1U << token % 32)) | (uint32_t)is_allowed << token % 32;
}
