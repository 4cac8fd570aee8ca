// What a client is told when its request fails. Each protocol spells it in its own way.
#pragma once

#include "common/error.h"

typedef enum {
    FAULT_NONE,
    FAULT_INVALID,
    FAULT_CONTEXT, // the prompt is too long: agents answer this one by compacting their history
    FAULT_KEY,
    FAULT_FORBIDDEN,
    FAULT_NOT_FOUND,
    FAULT_MODEL,
    FAULT_METHOD,
    FAULT_TOO_LARGE,
    FAULT_BUSY,
    FAULT_FAILED,
    FAULT_UNAVAILABLE,
} FaultKind;

typedef struct {
    FaultKind kind;
    char field[128]; // the part of the request that is to blame, or empty
    char message[768];
    int prompt_tokens, context; // FAULT_CONTEXT only
} Fault;

// The first fault stands, so a reader may go on after one and look only at its end. Both return false.
bool fault_set(Fault *fault, FaultKind kind, const char *format, ...) __attribute__((format(printf, 3, 4)));
bool fault_from_error(Fault *fault, const Error *error);

int fault_http_status(const Fault *fault);
