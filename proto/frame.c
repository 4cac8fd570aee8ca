#include "proto/frame.h"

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

size_t frame_largest(void) {
    return frame_size(RPC_MAX_HEADER, RPC_MAX_PAYLOAD, true);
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
    memset(bytes + sizeof prefix + header_size, 0, payload_offset(header_size) - sizeof prefix - header_size);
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
