// Writes the bodies of the streamed requests that `baton bench` sends: completions of token ids, or with --chat, chats
// in which a common word stands for each token.
#pragma once

#include "cli/bench.h"
#include "common/buffer.h"

// Between the tokens of a prompt, where a chat passes from the user to the assistant or back.
enum { NEXT_MESSAGE = -1 };

typedef ARRAY(int32_t) BenchPrompt;

// Adds the next `count` tokens of the random text numbered `text`.
void prompt_extend(BenchPrompt *prompt, uint64_t text, int count, int token_limit);

// The fields that all requests share, which the caller frees.
char *body_fields(const BenchSettings *settings, Error *error);
// With `wants_ids` a server gives the reply's token ids, but also the prompt's, which takes time.
void body_write(Buffer *body, const char *fields, bool is_chat, const BenchPrompt *prompt, int max_tokens,
                bool wants_ids);
