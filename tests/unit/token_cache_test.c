#include "common/memory.h"
#include "router/token_cache.h"
#include "tests/unit/check.h"
#include "tests/unit/text_rig.h"

// The cache holds only a part of the texts, so they are found, evicted and added again.
TEST(cached_tokens_are_the_tokenizers) {
    static const char *const pieces[] = {"The quick brown fox ", "jumps", "\n\n", "é", "東京", "12345", "<|im_end|>"};
    TokenCache *cache = token_cache_create(16 << 10);
    uint64_t chooser = 1;
    for (int round = 0; round < 3000; round++) {
        uint64_t seed = check_random(&chooser) % 200;
        Buffer text = {0};
        append_random_pieces(&text, pieces, COUNT_OF(pieces), 40, &seed);
        TokenList cached = {0}, plain = {0};
        token_list_append(&cached, &round, 1);
        token_list_append(&plain, &round, 1);
        Error error;
        Key scope = {{(uint8_t)(round % 2)}};
        CHECK_OK(token_cache_encode(cache, &scope, tiny_tokenizer(), text_of_buffer(&text), &cached, &error), error);
        CHECK_OK(tokenizer_encode(tiny_tokenizer(), text_of_buffer(&text), MATCH_NONE, &plain, &error), error);
        CHECK_EQUAL(cached.count, plain.count);
        CHECK(memcmp(cached.ids, plain.ids, (size_t)plain.count * sizeof(int32_t)) == 0);
        token_list_free(&cached);
        token_list_free(&plain);
        buffer_free(&text);
    }
    token_cache_destroy(cache);
}
