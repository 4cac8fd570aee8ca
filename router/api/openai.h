// What OpenAI's chat and plain completions share.
#pragma once

#include "router/api/protocols.h"

// "n", "stop", "stream_options" and the like, besides input_read_options().
void openai_read_options(const Field *body, Request *request);

// Opens a reply or a chunk, as far as the array of choices.
void openai_open(Answer *answer, const char *id_prefix, const char *object);
// Closes it, after that array, with the usage.
void openai_close_with_usage(Answer *answer);
// For ANSWER_END and ANSWER_FAULT.
void openai_end_stream(Answer *answer, const AnswerEvent *event, const char *id_prefix, const char *object);

// NULL while the choice goes on.
const char *openai_finish_reason(Ending ending);
const char *openai_fault_code(const Fault *fault);

// Appends the bytes that the tokens spell.
void openai_spell(Buffer *out, const Request *request, const TokenList *tokens);

// Each of these appends one JSON value.
void openai_write_ids(Buffer *out, const TokenList *tokens, int first);
void openai_write_token(Buffer *out, const Request *request, int32_t token);
void openai_write_logprob(Buffer *out, float logprob);
