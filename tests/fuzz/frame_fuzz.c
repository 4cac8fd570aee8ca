// What a daemon does with bytes from a peer: the frame, each kind of header, and the piece in the payload.
#include "proto/frame.h"
#include "proto/node.pb-c.h"
#include "statestore/codec.h"
#include "statestore/protocol.h"

#include <stdlib.h>

static void walk_manifest(const Store__Manifest *manifest) {
    if (!manifest_check(manifest, &(Error){0}))
        return;
    uint64_t bytes = 0;
    for (int i = 0; i < manifest_pieces(manifest); i++)
        bytes += manifest_piece(manifest, i).size;
    if (bytes != manifest_bytes(manifest))
        abort();
}

static void receive(const uint8_t *data, size_t size, const ClusterKey *key, const ProtobufCMessageDescriptor *kind) {
    nng_msg *message;
    if (nng_msg_alloc(&message, size) != 0)
        abort();
    if (size)
        memcpy(nng_msg_body(message), data, size);
    Frame frame;
    Error error;
    ProtobufCMessage *header;
    if (frame_open(message, key, false, &frame, &error) && frame_unpack(&frame, kind, &header, &error)) {
        if (key) // nobody can seal without the key
            abort();
        if (kind == &store__commit__descriptor)
            walk_manifest(((Store__Commit *)header)->manifest);
        if (!kind)
            codec_is_intact(&(Digest){0}, frame.payload, frame.payload_size);
        message_free(header);
    }
    nng_msg_free(message);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    const ProtobufCMessageDescriptor *const kinds[] = {NULL, &store__commit__descriptor, &store__remove__descriptor,
                                                       &node__generate__descriptor};
    for (size_t i = 0; i < sizeof kinds / sizeof(void *); i++)
        receive(data, size, NULL, kinds[i]);
    receive(data, size, &(ClusterKey){{1}}, NULL);
    return 0;
}
