// What turns text into tokens and back, as plain data. A node sends it to the routers, which have no model file.
#pragma once

#include <stddef.h>
#include <stdint.h>

typedef struct {
    const char *bytes; // not terminated
    size_t length;
} Text;

// The values are GGUF's.
typedef enum { TOKEN_NORMAL = 1, TOKEN_CONTROL = 3, TOKEN_USER_DEFINED = 4, TOKEN_UNUSED = 5 } TokenType;

typedef struct {
    int token_count;
    const Text *tokens;         // ordinary ones are spelt in the byte-level alphabet, as in the file
    const int32_t *token_types; // TokenType
    int merge_count;
    const Text *merges; // two pieces with a space between, earliest first
    Text chat_template; // empty when the file has none
    int32_t eos_token;
} Vocabulary;
