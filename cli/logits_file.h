// Saved distributions, in the format of llama-perplexity's --kl-divergence-base, so that either program can be compared
// with the other: "_logits_"; the chunk's length, the vocabulary's size and the number of chunks; the tokens; then a
// record for each scored token. A record is a scale, a floor and a 16-bit code for each token, whose log-probability
// is floor + scale * code. The floor is at most LOGITS_RANGE below the best, and code 0 stands for anything down there.
#pragma once

#include "common/error.h"

#include <stddef.h>
#include <stdint.h>

enum { LOGITS_RANGE = 16 };

// A text cut into chunks. The first half of each is context only; from there on, each token's successor is scored.
typedef struct {
    int32_t chunk_tokens, vocabulary_size, chunk_count;
    int32_t *tokens;
} Chunks;

static inline int chunk_first_scored(const Chunks *chunks) {
    return chunks->chunk_tokens / 2;
}

static inline int chunk_scored_count(const Chunks *chunks) {
    return chunks->chunk_tokens - 1 - chunk_first_scored(chunks);
}

typedef struct LogitsFile LogitsFile;

// Fills `chunks`, whose tokens the caller frees.
LogitsFile *logits_file_open(const char *path, Chunks *chunks, Error *error);
// Nothing is at `path` before logits_file_finish().
LogitsFile *logits_file_create(const char *path, const Chunks *chunks, Error *error);
bool logits_file_finish(LogitsFile *file, Error *error);
// Takes NULL.
void logits_file_close(LogitsFile *file);

// Any thread may call these. `index` counts the scored tokens. Reading gives -inf for what is at the floor.
bool logits_file_read(const LogitsFile *file, size_t index, float *logprobs, Error *error);
bool logits_file_write(const LogitsFile *file, size_t index, const float *logprobs, Error *error);
