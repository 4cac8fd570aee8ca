// Sends streamed requests to an OpenAI endpoint, each on a connection of its own and all from one event loop, and notes
// when their tokens arrive. Times are those of clock_seconds().
//
// It does not use libcurl, as cli/http.h does. Unless set up in a way that needs 7.87, that reads the trusted
// certificates again for each HTTPS connection, which would count towards every first token and stall the other
// streams.
#pragma once

#include "cli/bench_body.h"

#include <event2/event.h>

typedef struct Client Client;

typedef struct {
    double seconds;
    int tokens; // so far. Without token ids, an event counts as one
} Arrival;

typedef struct Completion {
    // The caller's. Only `on_end` may free the completion.
    void (*on_first_token)(void *context); // may be NULL
    void (*on_end)(void *context);
    void *context;

    double sent_seconds, end_seconds;
    ARRAY(Arrival) arrivals;
    int prompt_tokens, completion_tokens, cached_tokens; // as the server reports them, else -1
    char tier[16];
    Error error; // has a status if it failed

    struct Call *call;
} Completion;

// Fails unless the server answers a short request, which also warms it up.
Client *client_open(const BenchSettings *settings, Error *error);
// After all its completions are freed.
void client_close(Client *client);
// Completions advance while the caller runs this loop.
struct event_base *client_loop(const Client *client);

// The completion is zeroed but for the caller's fields, and must not move.
void client_send(Client *client, Completion *completion, const BenchPrompt *prompt, int max_tokens, bool wants_ids);
// Runs the loop for completions that were sent with no `on_end`, until all have ended or one has failed.
bool client_wait(Client *client, Error *error);

// When its first token came; its end, if no event held one.
double completion_first_seconds(const Completion *completion);
// The tokens that each one counted in `arrivals` stands for, by the server's own count.
double completion_scale(const Completion *completion);
// Hangs up if it has not ended.
void completion_free(Completion *completion);
