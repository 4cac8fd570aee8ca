#include "router/fault.h"

#include <stdarg.h>
#include <stdio.h>

bool fault_set(Fault *fault, FaultKind kind, const char *format, ...) {
    if (fault->kind)
        return false;
    fault->kind = kind;
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(fault->message, sizeof fault->message, format, arguments);
    va_end(arguments);
    return false;
}

bool fault_from_error(Fault *fault, const Error *error) {
    static const FaultKind kinds[] = {
        [ERROR_NONE] = FAULT_FAILED,   [ERROR_INVALID] = FAULT_INVALID,         [ERROR_NOT_FOUND] = FAULT_NOT_FOUND,
        [ERROR_LIMIT] = FAULT_INVALID, [ERROR_UNAVAILABLE] = FAULT_UNAVAILABLE, [ERROR_CORRUPT] = FAULT_FAILED,
        [ERROR_SYSTEM] = FAULT_FAILED,
    };
    return fault_set(fault, kinds[error->status], "%s", error->message);
}

int fault_http_status(const Fault *fault) {
    static const int statuses[] = {
        [FAULT_NONE] = 200,      [FAULT_INVALID] = 400,   [FAULT_CONTEXT] = 400, [FAULT_KEY] = 401,
        [FAULT_FORBIDDEN] = 403, [FAULT_NOT_FOUND] = 404, [FAULT_MODEL] = 404,   [FAULT_METHOD] = 405,
        [FAULT_TOO_LARGE] = 413, [FAULT_BUSY] = 429,      [FAULT_FAILED] = 500,  [FAULT_UNAVAILABLE] = 503,
    };
    return statuses[fault->kind];
}
