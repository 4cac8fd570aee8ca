// Opens nng's sockets, and mends nng: the faults that a peer can set off by leaving, and one waste. The Makefile has
// the linker send nng's own calls through the wrappers here.
#include "proto/frame.h"

#include <errno.h>
#include <stdlib.h>

// nng 1.5 turns EPIPE into the code that means "this listener, or dialer, has been closed". So one peer that leaves
// during the handshake stops a server from accepting, or a client from redialling, for good (nng's issue 1518).
// NOLINTBEGIN(bugprone-reserved-identifier)
int __real_nni_plat_errno(int number);

int __wrap_nni_plat_errno(int number) {
    return __real_nni_plat_errno(number == EPIPE ? ECONNRESET : number);
}

// nng drops an operation that is begun on a closed connection, without completing it.
int __real_nni_aio_begin(nng_aio *aio);

static _Thread_local nng_aio *dropped;

int __wrap_nni_aio_begin(nng_aio *aio) {
    int status = __real_nni_aio_begin(aio);
    dropped = status != 0 ? aio : NULL;
    return status;
}

static bool is_dropped(void (*start)(void *, nng_aio *), void *target, nng_aio *aio) {
    dropped = NULL;
    start(target, aio);
    bool was_dropped = dropped == aio;
    dropped = NULL;
    return was_dropped;
}

// The one thread that frees connections would wait for a dropped read or write for ever, and so would nng_close()
// (nng's issue 1636).
static void complete(nng_aio *aio) {
    nng_aio_finish(aio, NNG_ECLOSED);
}

// A message on its way to a connection, or from one to the socket's queue, would never be freed.
static void discard(nng_aio *aio) {
    nng_msg_free(nng_aio_get_msg(aio));
    nng_aio_set_msg(aio, NULL);
}

#define WRAP(start, remedy)                                                                                            \
    void __real_##start(void *target, nng_aio *aio);                                                                   \
    void __wrap_##start(void *target, nng_aio *aio) {                                                                  \
        if (is_dropped(__real_##start, target, aio))                                                                   \
            remedy(aio);                                                                                               \
    }

WRAP(nng_stream_recv, complete)
WRAP(nng_stream_send, complete)
WRAP(nni_pipe_send, discard)
WRAP(nni_msgq_aio_put, discard)

// nng zeroes each message that it allocates, though a read or frame_begin()'s caller is about to fill it.
int __real_nni_msg_alloc(nng_msg **message, size_t size);
void *__real_nni_zalloc(size_t size);

static _Thread_local bool is_making_message;

int __wrap_nni_msg_alloc(nng_msg **message, size_t size) {
    is_making_message = true;
    int status = __real_nni_msg_alloc(message, size);
    is_making_message = false;
    return status;
}

void *__wrap_nni_zalloc(size_t size) {
    enum { SURELY_A_BODY = 4096 }; // the message's own structure is far smaller, and must be zeroed
    return is_making_message && size >= SURELY_A_BODY ? malloc(size) : __real_nni_zalloc(size);
}

#ifdef __SANITIZE_ADDRESS__
// nng forgets a connection whose handshake ends just as its socket is closed.
const char *__lsan_default_suppressions(void) {
    return "leak:ipc_pipe_alloc\nleak:tcptran_pipe_alloc\n";
}
#endif
// NOLINTEND(bugprone-reserved-identifier)

bool frame_socket(int (*open)(nng_socket *), nng_socket *socket, Error *error) {
    int status = open(socket);
    if (status != 0)
        return error_set(error, ERROR_SYSTEM, "cannot open a socket: %s", nng_strerror(status));
    enum { ROUTING_BYTES = 64 };
    nng_socket_set_size(*socket, NNG_OPT_RECVMAXSZ, frame_largest() + ROUTING_BYTES);
    nng_socket_set_bool(*socket, NNG_OPT_TCP_KEEPALIVE, true);
    return true;
}
