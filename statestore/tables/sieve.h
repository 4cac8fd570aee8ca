// A bit for each checkpoint's key, in memory, so that most keys that are absent cost one read of memory and no search
// of a table. Bits are never cleared: one absent key in 67 passes for each million added. Any thread may use it.
#pragma once

#include "proto/key.h"

#include <stdatomic.h>

enum { SIEVE_WORDS = 1 << 20 };

// Starts as zeros.
typedef struct {
    _Atomic uint64_t words[SIEVE_WORDS];
} Sieve;

static inline void sieve_add(Sieve *sieve, const Key *key) {
    sieve->words[key_short(*key) / 64 % SIEVE_WORDS] |= 1ULL << key_short(*key) % 64;
}

static inline bool sieve_may_have(const Sieve *sieve, const Key *key) {
    return sieve->words[key_short(*key) / 64 % SIEVE_WORDS] >> key_short(*key) % 64 & 1;
}
