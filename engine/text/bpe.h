// The merges of a byte-level vocabulary, applied to each piece of text in O(n log n). Read-only once open.
#pragma once

#include "engine/text/tokenizer.h"

typedef struct Bpe Bpe;

// `bytes` has each token's own bytes and must outlive the result. Fails if a byte has no token, or if a merge is not
// of two ordinary tokens that make a third.
Bpe *bpe_open(const Vocabulary *vocabulary, const Text *bytes, Error *error);
void bpe_close(Bpe *bpe);

// Pieces of one text that were merged lately, and where their tokens are in its list. Starts as {0}.
typedef struct {
    struct {
        Text piece;
        int first, count;
    } entries[128];
} BpeMemo;

// Several at once, so that their reads of the tables overlap.
void bpe_encode(const Bpe *bpe, const Text *pieces, int count, BpeMemo *memo, TokenList *tokens);

// Turns the alphabet in which files spell tokens back into bytes, which are never more than the spelling's. Returns
// how many there are, or -1 for a character outside the alphabet.
long bpe_unspell(Text spelling, char *bytes);
