// The one error convention: a function that can fail returns false (or NULL) and fills the caller's Error with a
// status and a message that names the cause and, where there is one, the remedy.
#pragma once

#include <stdbool.h>

typedef enum {
    ERROR_NONE,
    ERROR_INVALID,     // the input is wrong
    ERROR_NOT_FOUND,   // the thing named does not exist
    ERROR_LIMIT,       // past a stated limit, or out of room
    ERROR_UNAVAILABLE, // a peer or device is absent, dead or too slow
    ERROR_CORRUPT,     // stored or received bytes are damaged
    ERROR_SYSTEM,      // the operating system, a library or the GPU failed
} ErrorStatus;

typedef struct {
    ErrorStatus status;
    char message[512];
} Error;

// Both return false, so that `return error_set(...)` fails the caller.
bool error_set(Error *error, ErrorStatus status, const char *format, ...) __attribute__((format(printf, 3, 4)));
// Puts "CONTEXT: " in front of the message.
bool error_wrap(Error *error, const char *format, ...) __attribute__((format(printf, 2, 3)));
