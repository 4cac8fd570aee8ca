// Which checkpoint a full store gives up first: the one with the lowest rank.
#pragma once

#include <stdbool.h>
#include <stdint.h>

// Age is measured in bytes written since, so the policy is the same at any rate of traffic. Least recently used goes
// first, but a checkpoint that has had two hits outlasts half a turnover of the store more. One hit proves nothing: it
// is mostly the next turn, whose own checkpoint then takes over.
static inline uint64_t eviction_rank(uint64_t written_bytes, uint64_t capacity, uint64_t hits) {
    return written_bytes + (hits > 1 ? capacity / 2 : 0);
}
