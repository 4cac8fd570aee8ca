// The tiny model's tokenizer for tests, and seeded text.
#pragma once

#include "engine/text/text.h"
#include "engine/text/tokenizer.h"

// Both last as long as the program.
const Vocabulary *tiny_vocabulary(void);
const Tokenizer *tiny_tokenizer(void);

// A text that is refused fails the test.
TokenList tiny_tokens(Text text, AddedMatch match);
// A token for each added token in the text, and for each other byte.
TokenList tiny_tokens_by_bytes(Text text);

// Appends up to `most` of the `count` pieces, chosen at random.
void append_random_pieces(Buffer *out, const char *const *pieces, size_t count, int most, uint64_t *seed);
