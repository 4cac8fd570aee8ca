// An encoded piece is a Header and then each plane: as it is, if it has a plane's full size, else as one zstd frame.
#include "statestore/codec.h"

#include "common/memory.h"

#include <xxhash.h>
#include <zstd.h>

enum { MAX_PLANES = 4, CHECK_OFFSET = 24, SAMPLE_BYTES = 16384, LANES = 64 };

typedef struct {
    uint32_t size, plane_count;
    uint32_t plane_sizes[MAX_PLANES];
} Header;

Digest codec_digest(const Key *scope, const void *bytes, size_t size) {
    Digest digest = key_content(scope, bytes, size);
    uint64_t check = XXH3_64bits(bytes, size);
    memcpy(digest.bytes + CHECK_OFFSET, &check, sizeof check);
    return digest;
}

bool codec_matches(const Digest *digest, const void *bytes, size_t size) {
    uint64_t check = XXH3_64bits(bytes, size);
    return memcmp(digest->bytes + CHECK_OFFSET, &check, sizeof check) == 0;
}

// In splitting and joining, runs of a constant length are what lets the compiler use vectors.
static void split(const uint8_t *restrict bytes, size_t count, size_t length, size_t index, uint8_t *restrict plane) {
    size_t i = 0;
    for (; count == 2 && i + LANES <= length; i += LANES)
        for (size_t lane = 0; lane < LANES; lane++) {
            uint16_t value;
            memcpy(&value, bytes + (i + lane) * sizeof value, sizeof value);
            plane[i + lane] = (uint8_t)(value >> 8 * index);
        }
    for (; count == 4 && i + LANES <= length; i += LANES)
        for (size_t lane = 0; lane < LANES; lane++) {
            uint32_t value;
            memcpy(&value, bytes + (i + lane) * sizeof value, sizeof value);
            plane[i + lane] = (uint8_t)(value >> 8 * index);
        }
    for (; i < length; i++)
        plane[i] = bytes[i * count + index];
}

static inline void join_by(const uint8_t *restrict a, const uint8_t *restrict b, const uint8_t *restrict c,
                           const uint8_t *restrict d, size_t length, size_t stride, uint8_t *restrict bytes) {
    for (size_t i = 0; i < length; i++) {
        bytes[i * stride] = a[i];
        bytes[i * stride + 1] = b[i];
        if (stride == 4) {
            bytes[i * stride + 2] = c[i];
            bytes[i * stride + 3] = d[i];
        }
    }
}

static void join(const uint8_t *const *planes, size_t count, size_t length, uint8_t *bytes) {
    size_t i = 0;
    for (; count == 2 && i + LANES <= length; i += LANES)
        join_by(planes[0] + i, planes[1] + i, NULL, NULL, LANES, 2, bytes + 2 * i);
    for (; count == 4 && i + LANES <= length; i += LANES)
        join_by(planes[0] + i, planes[1] + i, planes[2] + i, planes[3] + i, LANES, 4, bytes + 4 * i);
    for (; i < length; i++)
        for (size_t plane = 0; plane < count; plane++)
            bytes[i * count + plane] = planes[plane][i];
}

// Returns the compressed size, or 0 if it would not save an eighth.
static size_t shrink(ZSTD_CCtx *zstd, const uint8_t *plane, size_t length, uint8_t *out) {
    size_t size = ZSTD_compress2(zstd, out, length - length / 8, plane, length);
    return ZSTD_isError(size) || size >= length ? 0 : size;
}

static size_t pack_plane(ZSTD_CCtx *zstd, const uint8_t *plane, size_t length, uint8_t *out) {
    bool promising = length <= SAMPLE_BYTES || shrink(zstd, plane + (length - SAMPLE_BYTES) / 2, SAMPLE_BYTES, out);
    size_t size = promising ? shrink(zstd, plane, length, out) : 0;
    if (!size)
        memcpy(out, plane, length);
    return size ? size : length;
}

void *codec_encode(const void *bytes, size_t size, int value_bytes, size_t *encoded_size) {
    size_t count = size % (size_t)value_bytes == 0 ? (size_t)value_bytes : 1, length = size / count;
    ZSTD_CCtx *zstd = ZSTD_createCCtx();
    if (!zstd)
        abort();
    ZSTD_CCtx_setParameter(zstd, ZSTD_c_compressionLevel, 1);
    if (count > 1) { // planes have no repeats to find: all but switch the search off, and keep the entropy coder
        ZSTD_CCtx_setParameter(zstd, ZSTD_c_hashLog, 6);
        ZSTD_CCtx_setParameter(zstd, ZSTD_c_minMatch, 7);
    }
    Header header = {(uint32_t)size, (uint32_t)count};
    uint8_t *encoded = memory_alloc(sizeof header + size, 1), *plane = memory_alloc(count > 1 ? length : 0, 1);
    *encoded_size = sizeof header;
    for (size_t i = 0; i < count; i++) {
        if (count > 1)
            split(bytes, count, length, i, plane);
        header.plane_sizes[i] = (uint32_t)pack_plane(zstd, count > 1 ? plane : bytes, length, encoded + *encoded_size);
        *encoded_size += header.plane_sizes[i];
    }
    memcpy(encoded, &header, sizeof header);
    free(plane);
    ZSTD_freeCCtx(zstd);
    return encoded;
}

static bool read_header(const void *encoded, size_t encoded_size, Header *header) {
    if (encoded_size < sizeof *header)
        return false;
    memcpy(header, encoded, sizeof *header);
    size_t count = header->plane_count, total = sizeof *header;
    for (size_t i = 0; i < MAX_PLANES; i++)
        total += header->plane_sizes[i];
    return (count == 1 || count == 2 || count == 4) && header->size <= CODEC_MAX_BYTES && header->size % count == 0 &&
           total == encoded_size && total <= sizeof *header + header->size;
}

size_t codec_size(const void *encoded, size_t encoded_size) {
    Header header;
    return read_header(encoded, encoded_size, &header) ? header.size : 0;
}

bool codec_decode(const void *encoded, size_t encoded_size, void *bytes, size_t size) {
    Header header;
    if (!read_header(encoded, encoded_size, &header) || header.size != size)
        return false;
    size_t count = header.plane_count, length = size / count;
    const uint8_t *planes[MAX_PLANES], *next = (const uint8_t *)encoded + sizeof header;
    uint8_t *inflated[MAX_PLANES] = {0};
    bool ok = true;
    for (size_t i = 0; i < count; next += header.plane_sizes[i++]) {
        planes[i] = next;
        if (header.plane_sizes[i] != length) {
            planes[i] = inflated[i] = memory_alloc(length, 1);
            ok = ok && ZSTD_decompress(inflated[i], length, next, header.plane_sizes[i]) == length;
        }
    }
    if (ok && count == 1)
        memcpy(bytes, planes[0], size);
    else if (ok)
        join(planes, count, length, bytes);
    for (size_t i = 0; i < count; i++)
        free(inflated[i]);
    return ok;
}

bool codec_is_intact(const Digest *digest, const void *encoded, size_t encoded_size) {
    size_t size = codec_size(encoded, encoded_size);
    void *bytes = memory_alloc(size, 1);
    bool ok = size && codec_decode(encoded, encoded_size, bytes, size) && codec_matches(digest, bytes, size);
    free(bytes);
    return ok;
}
