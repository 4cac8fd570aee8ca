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

Progress progress_start_bytes(const char *activity, int64_t total) {
    Progress progress = progress_start(activity, total);
    progress.is_bytes = true;
    return progress;
}

void progress_advance(Progress *progress, int64_t worked, int64_t reached) {
    int64_t now_ms = clock_now_ms(), total = progress->total;
    progress->worked += worked;
    if (!progress->worked || reached >= total ||
        now_ms - progress->shown_ms < (progress->on_terminal ? TERMINAL_INTERVAL_MS : LOG_INTERVAL_MS))
        return;
    progress->shown_ms = now_ms;
    double per_ms = (double)progress->worked / (double)(now_ms - progress->started_ms);
    char sizes[64] = "", line[160];
    if (progress->is_bytes)
        snprintf(sizes, sizeof sizes, " of %s, %s/s", units_size((uint64_t)total).text,
                 units_size((uint64_t)(per_ms * 1000)).text);
    snprintf(line, sizeof line, "%s: %d%%%s, %s left", progress->activity, (int)(100 * reached / total), sizes,
             units_duration((int64_t)((double)(total - reached) / per_ms)).text);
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
