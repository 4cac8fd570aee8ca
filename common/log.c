#include "common/log.h"

#include <stdio.h>
#include <string.h>

#include "common/buffer.h"
#include "common/clock.h"

enum { MESSAGE_LIMIT = 2048 };

static const char *const level_names[] = {"debug", "info", "warn", "error"};
static char process_name[64] = "baton";
static LogLevel lowest_level = LOG_LEVEL_INFO;

void log_set_name(const char *name) {
    snprintf(process_name, sizeof process_name, "%s", name);
}

void log_set_level(LogLevel lowest) {
    lowest_level = lowest;
}

const char *log_level_name(void) {
    return level_names[lowest_level];
}

static void append_time(Buffer *line) {
    struct timespec now = clock_timespec(clock_wall_ms());
    struct tm fields;
    char date[32];
    strftime(date, sizeof date, "%Y-%m-%dT%H:%M:%S", gmtime_r(&now.tv_sec, &fields));
    buffer_printf(line, "%s.%03ldZ", date, now.tv_nsec / 1000000);
}

void log_write(LogLevel level, const char *format, ...) {
    if (level < lowest_level)
        return;
    char message[MESSAGE_LIMIT];
    int start = snprintf(message, sizeof message, "%s: ", process_name);
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(message + start, sizeof message - (size_t)start, format, arguments);
    va_end(arguments);

    Buffer line = {0};
    append_time(&line);
    buffer_printf(&line, " %-5s ", level_names[level]);
    buffer_append_escaped(&line, message, strlen(message));
    buffer_append_byte(&line, '\n');
    fwrite(line.data, 1, line.size, stderr); // one write, so that processes sharing a terminal do not interleave
    buffer_free(&line);
}
