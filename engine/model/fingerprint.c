// Pieces of the weights are hashed in parallel at memory speed, and their hashes go into one SHA-256. The result is
// part of every cache key, so changing how it is computed empties every store.
#include "common/memory.h"
#include "common/parallel.h"
#include "common/thread.h"
#include "engine/model/seeded.h"
#include "engine/model/tensors.h"

#include <openssl/sha.h>
#include <stdlib.h>
#include <xxhash.h>

enum { PIECE_BYTES = 4 << 20 };

typedef struct {
    const uint8_t *bytes;
    size_t size;
} Piece;

typedef struct {
    Piece *pieces;
    XXH128_hash_t *hashes;
} Hashing;

static void hash_piece(void *context, size_t task, int thread) {
    (void)thread;
    const Hashing *hashing = context;
    hashing->hashes[task] = XXH3_128bits(hashing->pieces[task].bytes, hashing->pieces[task].size);
}

static XXH128_hash_t hash_shape(const Shape *shape) {
    // The tensors' names and sizes say the rest. The context is left out: it changes no result.
    const uint32_t values[] = {(uint32_t)shape->experts_used, (uint32_t)shape->gdn_key_heads,
                               float_bits(shape->norm_epsilon), float_bits(shape->rope_base)};
    return XXH3_128bits(values, sizeof values);
}

static XXH128_hash_t hash_description(const Tensor *tensor) {
    uint64_t values[] = {
        tensor->type, (uint64_t)tensor->columns, (uint64_t)tensor->rows, (uint64_t)tensor->experts, 0, 0, 0};
    if (!tensor->data) {
        values[4] = SEEDED_VERSION;
        values[5] = tensor->seed;
        values[6] = float_bits(tensor->deviation);
    }
    return XXH3_128bits_withSeed(values, sizeof values, XXH3_64bits(tensor->name, strlen(tensor->name)));
}

// Fills `pieces` unless it is NULL, and returns their number.
static size_t cut(const TensorEntry *entries, int entry_count, Piece *pieces) {
    size_t count = 0;
    for (int i = 0; i < entry_count; i++) {
        const Tensor *tensor = entries[i].tensor;
        size_t size = tensor->data ? tensor_bytes(tensor) : 0;
        for (size_t at = 0; at < size; at += PIECE_BYTES, count++)
            if (pieces)
                pieces[count] = (Piece){tensor->data + at, size - at < PIECE_BYTES ? size - at : PIECE_BYTES};
    }
    return count;
}

void model_fingerprint(const Model *model, uint8_t fingerprint[FINGERPRINT_BYTES]) {
    const TensorEntry *entries;
    int entry_count = model_tensors(model, &entries);
    size_t count = cut(entries, entry_count, NULL);
    Hashing hashing = {memory_zeroed(count, sizeof(Piece)),
                       memory_zeroed(count + (size_t)entry_count + 1, sizeof(XXH128_hash_t))};
    cut(entries, entry_count, hashing.pieces);
    Parallel *parallel = parallel_create(thread_cpu_count());
    parallel_for(parallel, count, hash_piece, &hashing);
    parallel_destroy(parallel);
    for (int i = 0; i < entry_count; i++)
        hashing.hashes[count++] = hash_description(entries[i].tensor);
    hashing.hashes[count++] = hash_shape(&model->shape);
    SHA256((const uint8_t *)hashing.hashes, count * sizeof(XXH128_hash_t), fingerprint);
    free(hashing.pieces);
    free(hashing.hashes);
}
