// The cluster key, and what it does to a frame: AES-256-GCM under a key derived for that frame alone.
#pragma once

#include "common/error.h"

#include <stddef.h>
#include <stdint.h>

typedef struct {
    uint8_t bytes[32];
} ClusterKey;

// The file holds a secret of at least 32 characters. White space around it and a byte order mark do not count.
bool cluster_key_load(const char *path, ClusterKey *key, Error *error);

enum { SEAL_BYTES = 32 }; // a salt and a tag, which follow the sealed bytes

// Encrypts bytes[clear_size .. size) in place, authenticates all `size` bytes, and writes SEAL_BYTES after them.
bool seal(const ClusterKey *key, uint8_t *bytes, size_t clear_size, size_t size);
// The reverse. False, with the bytes ruined, if they were sealed under another key or changed since.
bool unseal(const ClusterKey *key, uint8_t *bytes, size_t clear_size, size_t size);

// Makes a sealed request good for one use at one run of one server. The server hands out the session; the client
// counts its requests.
typedef struct {
    uint64_t session, count;
} Ticket;

// The sessions of a server: the newest 16,384. Not for two threads at a time; free() it.
typedef struct Sessions Sessions;

Sessions *sessions_new(void);
// Returns a session, never 0, for counts above `count`.
uint64_t sessions_begin(Sessions *sessions, uint64_t count);
// True once for each ticket of a live session, in any order, unless 4,096 later ones have overtaken it.
bool sessions_admit(Sessions *sessions, Ticket ticket);

// From the system's secure source.
uint64_t seal_random(void);
