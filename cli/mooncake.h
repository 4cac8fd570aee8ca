// Reads a trace of requests in Mooncake's format, which has one JSON object a line:
//
//     {"timestamp": 3000, "input_length": 1200, "output_length": 500, "hash_ids": [0, 14, 15]}
//
// An id stands for a block of the prompt together with all that comes before it. The last block may be partly filled.
#pragma once

#include "common/array.h"
#include "common/error.h"

#include <stdint.h>

enum { MOONCAKE_BLOCK_TOKENS = 512, MOONCAKE_MAX_TOKENS = 1 << 24 };

typedef struct {
    double arrival_ms;
    int input_tokens;  // 1 or more
    int output_tokens; // may be 0
    int block_count;   // just enough for input_tokens
    int64_t *block_ids;
} MooncakeRequest;

typedef ARRAY(MooncakeRequest) MooncakeTrace;

// Fills the empty `trace` with one request or more, in order of arrival; a file that is out of order is refused. On
// failure it stays empty, and the message names the path and the line. The file may have up to 1 GiB.
bool mooncake_read(const char *path, MooncakeTrace *trace, Error *error);
void mooncake_free(MooncakeTrace *trace);
