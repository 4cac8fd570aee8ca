// One line an event on standard error: "TIME LEVEL NAME: message". Any thread may log. The whole message is escaped,
// so untrusted text may be passed to %s as it is.
#pragma once

typedef enum { LOG_LEVEL_DEBUG, LOG_LEVEL_INFO, LOG_LEVEL_WARN, LOG_LEVEL_ERROR } LogLevel;

// Call these before starting threads. `name` says which process speaks.
void log_set_name(const char *name);
void log_set_level(LogLevel lowest);
// The level, as --log-level spells it.
const char *log_level_name(void);

void log_write(LogLevel level, const char *format, ...) __attribute__((format(printf, 2, 3)));

#define log_debug(...) log_write(LOG_LEVEL_DEBUG, __VA_ARGS__)
#define log_info(...) log_write(LOG_LEVEL_INFO, __VA_ARGS__)
#define log_warn(...) log_write(LOG_LEVEL_WARN, __VA_ARGS__)
#define log_error(...) log_write(LOG_LEVEL_ERROR, __VA_ARGS__)
