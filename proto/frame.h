// The bytes of one request or reply, and the socket that carries them. Only the transport uses this.
//
//   u8 version, u8 flags, u16 code, u32 header size, u32 payload size    little-endian
//   header, padded to 8 bytes; payload
//   if sealed: the ticket (a reply repeats its request's), salt and tag; all after the flags is encrypted
//
// A request's code is its method, where 0 asks for a session. A reply's is an ErrorStatus, with the message as payload.
#pragma once

#include "proto/rpc.h"

#include <nng/nng.h>

enum { METHOD_SESSION = 0 };

typedef struct {
    bool is_reply;
    uint16_t code;
    Ticket ticket;
    const uint8_t *header;
    size_t header_size;
    uint8_t *payload;
    size_t payload_size;
} Frame;

// Packs `header` (NULL for none), and points frame->payload at frame->payload_size bytes. They hold old memory, so the
// caller must fill them all.
nng_msg *frame_begin(Frame *frame, const ProtobufCMessage *header, bool sealed, Error *error);
// Seals the filled message. Frees it on failure.
bool frame_seal(nng_msg *message, const ClusterKey *key, Ticket ticket, Error *error);

// Checks a received message and unseals it in place. With a key, an unsealed one is refused.
bool frame_open(nng_msg *message, const ClusterKey *key, bool is_reply, Frame *frame, Error *error);
// Parses the header (to NULL without a descriptor) and aligns the payload, which may overwrite frame->header.
bool frame_unpack(Frame *frame, const ProtobufCMessageDescriptor *descriptor, ProtobufCMessage **header, Error *error);

size_t frame_largest(void);
// socket.c. Opens a REQ or REP socket that takes frames up to the limits and no more.
bool frame_socket(int (*open)(nng_socket *), nng_socket *socket, Error *error);
