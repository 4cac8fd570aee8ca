// Fetches one file whose size and digest are known. It resumes, retries, shows progress and verifies.
#pragma once

#include <stdint.h>

#include "common/error.h"

typedef struct {
    const char *url;
    const char *bearer; // or NULL
    const char *label;  // what messages call it
    int64_t size;
    const char *digest; // hexadecimal: SHA-256, or Git's SHA-1 of a blob
} Download;

// `path` appears only once it is whole and verified; until then the bytes are in PATH.incomplete. Processes that
// want the same path take turns, and only the first downloads.
bool download_file(const Download *download, const char *path, Error *error);
