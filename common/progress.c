#include "common/progress.h"

#include <stdio.h>
#include <unistd.h>

#include "common/clock.h"
#include "common/log.h"
#include "common/units.h"

enum { TERMINAL_INTERVAL_MS = 200, LOG_INTERVAL_MS = 10000 };

Progress progress_start(const char *activity, int64_t total) {
    int64_t now_ms = clock_now_ms();
    return (Progress){activity, total, .started_ms = now_ms, .shown_ms = now_ms, .on_terminal = isatty(STDERR_FILENO)};
}

void progress_advance(Progress *progress, int64_t worked, int64_t reached) {
    int64_t now_ms = clock_now_ms(), total = progress->total;
    progress->worked += worked;
    if (now_ms - progress->shown_ms < (progress->on_terminal ? TERMINAL_INTERVAL_MS : LOG_INTERVAL_MS))
        return;
    progress->shown_ms = now_ms;
    double bytes_per_ms = (double)progress->worked / (double)(now_ms - progress->started_ms);
    char line[160];
    snprintf(line, sizeof line, "%s: %d%% of %s, %s/s, %s left", progress->activity, (int)(100 * reached / total),
             units_size((uint64_t)total).text, units_size((uint64_t)(bytes_per_ms * 1000)).text,
             units_duration((int64_t)((double)(total - reached) / bytes_per_ms)).text);
    progress->line_open = progress->on_terminal;
    if (progress->on_terminal)
        fprintf(stderr, "\r%s\033[K", line);
    else
        log_info("%s", line);
}

void progress_clear(Progress *progress) {
    if (progress->line_open)
        fputs("\r\033[K", stderr);
    progress->line_open = false;
}
