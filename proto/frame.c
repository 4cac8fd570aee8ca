#include "proto/frame.h"

#include <errno.h>
#include <string.h>

enum { FRAME_VERSION = 1, FLAG_REPLY = 1, FLAG_SEALED = 2, CLEAR_BYTES = 2, ALIGNMENT = 8 };

// Twelve bytes, after nng's four, leave the payload aligned.
typedef struct {
    uint8_t version, flags;
    uint16_t code;
    uint32_t header_size, payload_size;
} Prefix;

static size_t payload_offset(size_t header_size) {
    return sizeof(Prefix) + (header_size + ALIGNMENT - 1) / ALIGNMENT * ALIGNMENT;
}

static size_t frame_size(size_t header_size, size_t payload_size, bool sealed) {
    return payload_offset(header_size) + payload_size + (sealed ? sizeof(Ticket) + SEAL_BYTES : 0);
}

nng_msg *frame_begin(Frame *frame, const ProtobufCMessage *header, bool sealed, Error *error) {
    size_t header_size = header ? protobuf_c_message_get_packed_size(header) : 0;
    if (header_size > RPC_MAX_HEADER || frame->payload_size > RPC_MAX_PAYLOAD) {
        error_set(error, ERROR_LIMIT, "a message of %zu and %zu bytes is over the limit of %d and %d", header_size,
                  frame->payload_size, RPC_MAX_HEADER, RPC_MAX_PAYLOAD);
        return NULL;
    }
    nng_msg *message;
    if (nng_msg_alloc(&message, frame_size(header_size, frame->payload_size, sealed)) != 0) {
        error_set(error, ERROR_LIMIT, "out of memory for a message");
        return NULL;
    }
    Prefix prefix = {FRAME_VERSION, (frame->is_reply ? FLAG_REPLY : 0) | (sealed ? FLAG_SEALED : 0), frame->code,
                     (uint32_t)header_size, (uint32_t)frame->payload_size};
    uint8_t *bytes = nng_msg_body(message);
    memcpy(bytes, &prefix, sizeof prefix);
    if (header)
        protobuf_c_message_pack(header, bytes + sizeof prefix);
    frame->payload = bytes + payload_offset(header_size);
    return message;
}

bool frame_seal(nng_msg *message, const ClusterKey *key, Ticket ticket, Error *error) {
    uint8_t *bytes = nng_msg_body(message);
    size_t size = nng_msg_len(message) - SEAL_BYTES;
    memcpy(bytes + size - sizeof ticket, &ticket, sizeof ticket);
    if (seal(key, bytes, CLEAR_BYTES, size))
        return true;
    nng_msg_free(message);
    return error_set(error, ERROR_SYSTEM, "OpenSSL could not seal a message");
}

bool frame_open(nng_msg *message, const ClusterKey *key, bool is_reply, Frame *frame, Error *error) {
    uint8_t *bytes = nng_msg_body(message);
    size_t size = nng_msg_len(message);
    if (size < sizeof(Prefix) || bytes[0] != FRAME_VERSION || ((bytes[1] & FLAG_REPLY) != 0) != is_reply)
        return error_set(error, ERROR_INVALID, "the peer does not speak version %d of Baton's framing", FRAME_VERSION);
    bool sealed = bytes[1] & FLAG_SEALED;
    if (sealed != (key != NULL) ||
        (sealed && (size < frame_size(0, 0, true) || !unseal(key, bytes, CLEAR_BYTES, size - SEAL_BYTES))))
        return error_set(error, ERROR_UNAVAILABLE, "the two ends do not have the same --cluster-key");
    Prefix prefix;
    memcpy(&prefix, bytes, sizeof prefix);
    if (prefix.header_size > RPC_MAX_HEADER || size != frame_size(prefix.header_size, prefix.payload_size, sealed))
        return error_set(error, ERROR_INVALID, "a message's sizes do not add up");
    *frame = (Frame){.is_reply = is_reply,
                     .code = prefix.code,
                     .header = bytes + sizeof prefix,
                     .header_size = prefix.header_size,
                     .payload = bytes + payload_offset(prefix.header_size),
                     .payload_size = prefix.payload_size};
    if (sealed)
        memcpy(&frame->ticket, frame->payload + frame->payload_size, sizeof frame->ticket);
    return true;
}

bool frame_unpack(Frame *frame, const ProtobufCMessageDescriptor *descriptor, ProtobufCMessage **header, Error *error) {
    *header = descriptor ? protobuf_c_message_unpack(descriptor, NULL, frame->header_size, frame->header) : NULL;
    if (descriptor && !*header)
        return error_set(error, ERROR_INVALID, "a message is not a valid %s", descriptor->short_name);
    size_t excess = (uintptr_t)frame->payload % ALIGNMENT;
    if (excess)
        frame->payload = memmove(frame->payload - excess, frame->payload, frame->payload_size);
    return true;
}

// nng 1.5 turns EPIPE into the code that means "this listener, or dialer, has been closed". So one peer that leaves
// during the handshake stops a server from accepting, or a client from redialling, for good (nng's issue 1518). The
// linker sends nng's translations of errno through here.
// NOLINTBEGIN(bugprone-reserved-identifier)
int __real_nni_plat_errno(int number);

int __wrap_nni_plat_errno(int number) {
    return __real_nni_plat_errno(number == EPIPE ? ECONNRESET : number);
}

// When a connection is closed between two parts of a message, nng 1.5 drops the next read or write without completing
// it. The one thread that frees connections then waits for it for ever, and so does nng_close() (nng's issue 1636).
// These complete what it drops.
int __real_nni_aio_begin(nng_aio *aio);
void __real_nng_stream_recv(nng_stream *stream, nng_aio *aio);
void __real_nng_stream_send(nng_stream *stream, nng_aio *aio);

static _Thread_local bool was_dropped;

int __wrap_nni_aio_begin(nng_aio *aio) {
    int status = __real_nni_aio_begin(aio);
    was_dropped = status != 0;
    return status;
}

static void transfer(void (*start)(nng_stream *, nng_aio *), nng_stream *stream, nng_aio *aio) {
    was_dropped = false;
    start(stream, aio);
    if (was_dropped)
        nng_aio_finish(aio, NNG_ECLOSED);
}

void __wrap_nng_stream_recv(nng_stream *stream, nng_aio *aio) {
    transfer(__real_nng_stream_recv, stream, aio);
}

void __wrap_nng_stream_send(nng_stream *stream, nng_aio *aio) {
    transfer(__real_nng_stream_send, stream, aio);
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
    nng_socket_set_size(*socket, NNG_OPT_RECVMAXSZ, frame_size(RPC_MAX_HEADER, RPC_MAX_PAYLOAD, true) + ROUTING_BYTES);
    nng_socket_set_bool(*socket, NNG_OPT_TCP_KEEPALIVE, true);
    return true;
}
