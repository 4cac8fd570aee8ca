// How a piece is named and packed, losslessly. Any thread may call these.
#pragma once

#include "statestore/client.h"

enum { CODEC_MAX_BYTES = 32 << 20 };

// 24 bytes of SHA-256, which make the name unique, then 8 of XXH3, which a reader checks ten times faster.
Digest codec_digest(const Key *scope, const void *bytes, size_t size);
// Whether the bytes are undamaged.
bool codec_matches(const Digest *digest, const void *bytes, size_t size);

// Splits 1 to CODEC_MAX_BYTES bytes into planes, one for each byte of a value of `value_bytes` (1, 2 or 4), and
// compresses those that shrink enough to be worth a reader's time. The caller frees the result.
void *codec_encode(const void *bytes, size_t size, int value_bytes, size_t *encoded_size);

// The size that was encoded, or 0 if these are not the bytes of an encoded piece.
size_t codec_size(const void *encoded, size_t encoded_size);
// Fills exactly `size` bytes. Safe on any input, but only codec_matches() tells that the result is right.
bool codec_decode(const void *encoded, size_t encoded_size, void *bytes, size_t size);
// Decodes to memory of its own, only to check.
bool codec_is_intact(const Digest *digest, const void *encoded, size_t encoded_size);
