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

void append_random_pieces(Buffer *out, const char *const *pieces, size_t count, int most, uint64_t *seed) {
    for (uint64_t left = check_random(seed) % (uint64_t)(most + 1); left; left--)
        buffer_append_string(out, pieces[check_random(seed) % count]);
}
