// A reply, in no protocol's terms. Tokens go in; it keeps the whole, and tells a streaming protocol of each addition.
#pragma once

#include "engine/text/reply.h"
#include "router/request.h"

enum { ANSWER_ID_BYTES = 25 }; // 96 random bits in hexadecimal

typedef enum { PART_REASONING, PART_CONTENT, PART_CALL } PartKind;

typedef struct {
    PartKind kind;
    char id[ANSWER_ID_BYTES + 8];
    Buffer text; // of a call, its arguments
    Buffer name; // of a call's function
    int call;    // among the choice's calls
} Part;

typedef enum { ENDING_NONE, ENDING_STOP, ENDING_STOP_STRING, ENDING_CALLS, ENDING_LENGTH } Ending;

typedef struct {
    float logprob;
    int offset; // the characters that the tokens before it spell
} TokenDetail;

typedef struct {
    struct Answer *answer;
    int index;
    const Prompt *prompt;
    ARRAY(Part) parts;
    TokenList tokens;
    ARRAY(TokenDetail) details;     // if log-probabilities were asked for: one for each token,
    ARRAY(TokenValue) alternatives; // and Sampling.top_logprobs for each token
    Ending ending;
    int stop; // with ENDING_STOP_STRING, which
    int reasoning_tokens;

    // What the node said last.
    Node__Report report; // without its miss
    char *node, *miss;
    int miss_reason;

    ReplyParser *parser;
    int tokens_told, characters, call_count;
    bool has_extra_call;
} Choice;

// A choice's events are CHOICE_BEGIN, then its parts one after the other, then CHOICE_END. Those of different choices
// may be mixed. The last event is END or, at any time, FAULT.
typedef enum {
    ANSWER_CHOICE_BEGIN,
    ANSWER_PART_BEGIN,
    ANSWER_TEXT,
    ANSWER_SILENT_TOKEN, // a token gave no text, or not yet
    ANSWER_PART_END,
    ANSWER_CHOICE_END,
    ANSWER_END,
    ANSWER_FAULT,
} AnswerEventKind;

typedef struct {
    AnswerEventKind kind;
    const Choice *choice; // NULL for END and FAULT
    const Part *part;     // the choice's last, or NULL
    Text text;            // TEXT
    int first_token;      // it carries the choice's tokens from this one on; only TEXT and SILENT_TOKEN carry any
    const Fault *fault;   // FAULT
} AnswerEvent;

typedef struct Answer Answer;
typedef void AnswerWriter(Answer *answer, const AnswerEvent *event);

struct Answer {
    char id[ANSWER_ID_BYTES];
    int64_t created_s;
    const Request *request;
    Choice *choices; // for each prompt in turn
    int choice_count;
    AnswerWriter *write; // NULL when the reply is not streamed
    Buffer out;          // what has been written and not yet sent
    int sequence;        // the writer's own

    // In milliseconds from the request's arrival.
    double prepared_ms, first_token_ms, total_ms;
    int failovers;
    bool is_kept;
};

typedef struct {
    int prompt_tokens, cached_tokens, completion_tokens, reasoning_tokens;
} Usage;

// Gives a zeroed answer its id and its time.
void answer_name(Answer *answer);
// Once the request is prepared. The request must outlive the answer.
void answer_begin(Answer *answer, const Request *request, AnswerWriter *write);
void answer_free(Answer *answer);

// Takes a node's event. The choice may end by it, also where the node would go on.
void answer_add(Choice *choice, const Node__Event *event, const char *node);

Usage answer_usage(const Answer *answer);
const char *answer_tier_name(Node__Tier tier);
// Appends a comma and the "baton" member: where the reply was made, what was cached, and how long it took.
void answer_write_report(const Answer *answer, Buffer *out);
