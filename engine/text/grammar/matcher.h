// Holds one reply to a grammar, by saying which tokens may come next. The reasoning is free, except that the reply
// cannot end inside it. One thread at a time may use a Matcher; any may share its Lexicon and its Grammar.
#pragma once

#include "engine/text/grammar/grammar.h"
#include "engine/text/tokenizer.h"

typedef struct Lexicon Lexicon;
typedef struct Matcher Matcher;

// One for each vocabulary. The tokenizer must outlive it.
Lexicon *lexicon_open(const Tokenizer *tokenizer);
void lexicon_close(Lexicon *lexicon);

// The lexicon and the grammar must outlive the matcher. `in_reasoning` is ChatPrompt's.
Matcher *matcher_open(const Lexicon *lexicon, const Grammar *grammar, bool in_reasoning);
void matcher_close(Matcher *matcher);

// A bit for each token, as StepItem.mask has them; it lasts until the next call on this matcher. Stop tokens are in it
// once the reply is whole. The work for one mask is bounded: a grammar too ambiguous for that fails here.
const uint32_t *matcher_mask(Matcher *matcher, Error *error);

// The mask that would follow these tokens, which lasts as long; the matcher stays where it is. NULL if the grammar does
// not allow them. This work has a bound of its own, and once past that it always gives NULL, but the reply goes on.
const uint32_t *matcher_mask_after(Matcher *matcher, const int32_t *tokens, int count);

// Takes the next token. Returns false, and stays where it was, if the grammar does not allow it.
bool matcher_accept(Matcher *matcher, int32_t token);
