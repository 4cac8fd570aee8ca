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
