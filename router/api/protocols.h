// The wire protocols, a file or two for each. docs/api.md says what they take.
#pragma once

#include "router/protocol.h"

extern const Protocol chat_protocol, completions_protocol;
extern const Protocol responses_protocol, retrieve_response_protocol, delete_response_protocol;
extern const Protocol messages_protocol, count_tokens_protocol;
extern const Protocol tokenize_protocol, detokenize_protocol;

FaultWriter openai_write_fault, messages_write_fault;

// What a chat would be sent to the model as, for /tokenize.
void chat_read_conversation(const Field *body, Request *request);
