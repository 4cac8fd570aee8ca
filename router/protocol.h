// A wire protocol is a thin translation: from its JSON to a Request, and from an Answer to its JSON. Those in api/ do
// nothing else. Readers run on workers, and leave failures in the request's fault; writers run on the loop.
#pragma once

#include "router/answer.h"

// Writes the body of an error reply.
typedef void FaultWriter(const Fault *fault, Buffer *out);

typedef struct {
    // For a protocol that generates. The model has been chosen when `read` runs.
    void (*read)(const Field *body, Request *request);
    AnswerWriter *stream;                // appends server-sent events to the answer's `out`
    void (*write_whole)(Answer *answer); // appends the unstreamed reply
    const char *bulk;                    // the member of the body that only `read` needs, and is large
    bool bulk_may_be_ids;                // an array of token ids
    // If the request `keeps`: runs on a worker when the choices have ended, before the client is told so.
    void (*keep)(Answer *answer);
    bool streams_overflow; // in a stream, an overlong prompt is an event and not a status

    // In place of those, for one that needs no node: a worker does it all.
    void (*serve)(const Field *body, Request *request, Buffer *out);

    bool waits_for_store; // so its workers must not be those that tokenise for everybody
} Protocol;

// A worker's part: reads the body into a request of which only the first fields are set, and prepares its prompts; or,
// if the protocol serves, appends the reply to `out`.
void protocol_read(const Protocol *protocol, Text body, Request *request, Buffer *out);
