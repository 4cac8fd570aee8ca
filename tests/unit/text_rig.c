#include "tests/unit/text_rig.h"

#include "engine/model/model.h"
#include "tests/unit/check.h"

const Vocabulary *tiny_vocabulary(void) {
    static Model *model;
    Error error;
    CHECK_OK(model || (model = model_open(TINY_MODEL_PATH, &error)), error);
    return &model->vocabulary;
}

const Tokenizer *tiny_tokenizer(void) {
    static Tokenizer *tokenizer;
    Error error;
    CHECK_OK(tokenizer || (tokenizer = tokenizer_open(tiny_vocabulary(), &error)), error);
    return tokenizer;
}

TokenList tiny_tokens(Text text, AddedMatch match) {
    TokenList tokens = {0};
    Error error;
    CHECK_OK(tokenizer_encode(tiny_tokenizer(), text, match, &tokens, &error), error);
    return tokens;
}

static int32_t byte_token(char byte) {
    static int32_t tokens[256];
    int32_t *token = &tokens[(uint8_t)byte];
    while (!text_equals(tokenizer_bytes(tiny_tokenizer(), *token), (Text){&byte, 1}))
        ++*token;
    return *token;
}

TokenList tiny_tokens_by_bytes(Text text) {
    TokenList tokens = {0};
    while (text.length) {
        size_t offset;
        int32_t added = tokenizer_find_added(tiny_tokenizer(), text, MATCH_ALL, &offset);
        for (size_t at = 0; at < offset; at++)
            token_list_add(&tokens, byte_token(text.bytes[at]));
        if (added >= 0)
            token_list_add(&tokens, added);
        text = text_from(text, offset + tokenizer_bytes(tiny_tokenizer(), added).length);
    }
    return tokens;
}

void append_random_pieces(Buffer *out, const char *const *pieces, size_t count, int most, uint64_t *seed) {
    for (uint64_t left = check_random(seed) % (uint64_t)(most + 1); left; left--)
        buffer_append_string(out, pieces[check_random(seed) % count]);
}
