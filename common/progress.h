// How far a long job has come, on standard error: a line that is redrawn at a terminal, and otherwise a log
// line now and then. A short job shows nothing. One thread at a time.
#pragma once

#include <stdbool.h>
#include <stdint.h>

typedef struct {
    const char *activity; // such as "downloading"; shown as it is
    int64_t total, worked, started_ms, shown_ms;
    bool is_bytes, on_terminal, line_open;
} Progress;

Progress progress_start(const char *activity, int64_t total);
// The same for a job that also shows its size and speed.
Progress progress_start_bytes(const char *activity, int64_t total);
// `worked` more units, which count towards the speed, have brought the job to `reached`.
void progress_advance(Progress *progress, int64_t worked, int64_t reached);
// Takes the line off the terminal, at the end or before other output.
void progress_clear(Progress *progress);
