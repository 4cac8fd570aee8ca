#include "common/signals.h"

#include <errno.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include "common/clock.h"

static sigset_t stop_signals;
static bool stopping;

void signals_hold(void) {
    sigemptyset(&stop_signals);
    sigaddset(&stop_signals, SIGTERM);
    sigaddset(&stop_signals, SIGINT);
    pthread_sigmask(SIG_BLOCK, &stop_signals, NULL);
    signal(SIGPIPE, SIG_IGN);
}

void signals_announce_ready(void) {
    static const char message[] = "READY=1";
    const char *path = getenv("NOTIFY_SOCKET");
    if (!path)
        return;
    struct sockaddr_un address = {.sun_family = AF_UNIX};
    snprintf(address.sun_path, sizeof address.sun_path, "%s", path);
    socklen_t size = (socklen_t)SUN_LEN(&address);
    if (*path == '@') // an abstract socket
        address.sun_path[0] = '\0';
    int sender = socket(AF_UNIX, SOCK_DGRAM | SOCK_CLOEXEC, 0);
    sendto(sender, message, sizeof message - 1, MSG_DONTWAIT, (struct sockaddr *)&address, size);
    close(sender);
}

bool signals_wait_stop(int64_t timeout_ms) {
    struct timespec timeout = clock_timespec(timeout_ms);
    while (!stopping) {
        stopping = sigtimedwait(&stop_signals, NULL, timeout_ms == SIGNALS_FOREVER ? NULL : &timeout) > 0;
        if (!stopping && errno != EINTR)
            break;
    }
    return stopping;
}

void signals_request_stop(void) {
    kill(getpid(), SIGTERM);
}
