// A daemon's dealings with whoever started it: saying that it is ready, and waiting for SIGTERM or SIGINT.
#pragma once

#include <stdbool.h>
#include <stdint.h>

#define SIGNALS_FOREVER INT64_C(-1)

// A daemon calls this before it starts any thread. From then on the two signals are held for signals_wait_stop,
// and SIGPIPE is ignored.
void signals_hold(void);
// Tells `baton serve` or systemd, if one of them listens (sd_notify's protocol), that the daemon now does its job.
void signals_announce_ready(void);
// Whether the order to stop has come, waiting up to `timeout_ms` for it (0 only looks). Once true, always true. One
// thread at a time.
bool signals_wait_stop(int64_t timeout_ms);
// Gives the order from inside the process; any thread.
void signals_request_stop(void);
