#include "common/error.h"

#include <stdarg.h>
#include <stdio.h>

bool error_set(Error *error, ErrorStatus status, const char *format, ...) {
    Error fresh = {.status = status}; // the arguments may point into the old message
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(fresh.message, sizeof fresh.message, format, arguments);
    va_end(arguments);
    *error = fresh;
    return false;
}

bool error_wrap(Error *error, const char *format, ...) {
    char context[sizeof error->message / 2]; // a long context must not push out the cause
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(context, sizeof context, format, arguments);
    va_end(arguments);
    return error_set(error, error->status, "%s: %s", context, error->message);
}
