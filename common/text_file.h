// Reads a text file that a person wrote, however their editor saved it.
#pragma once

#include "common/buffer.h"
#include "common/error.h"

// Fills the empty `text` with valid UTF-8 that has no byte order mark, no NUL and only "\n" line ends. The file may be
// UTF-8 or UTF-16, and at most `size_limit` bytes. On failure `text` stays empty, and the message names the path.
bool text_file_read(const char *path, size_t size_limit, Buffer *text, Error *error);
