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

// The tokens that are known to leave the matcher where it is, so that drafts can go on past them under the same mask:
// most tokens in reasoning, in free content and in a string with no limits. Else NULL. It lasts as long as the lexicon.
const uint32_t *matcher_steady(const Matcher *matcher);

// Takes the next token. Returns false, and stays where it was, if the grammar does not allow it.
bool matcher_accept(Matcher *matcher, int32_t token);
