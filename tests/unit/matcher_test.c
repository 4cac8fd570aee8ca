#include "engine/text/grammar/matcher.h"
#include "tests/unit/check.h"
#include "tests/unit/text_rig.h"

#include <json-c/json_tokener.h>

static bool has(const uint32_t *mask, int32_t token) {
    return mask && mask[token / 32] >> token % 32 & 1;
}

// Also checks that a steady token leaves the mask as it was.
static bool is_accepted_after(const Lexicon *lexicon, const Grammar *grammar, const TokenList *tokens, int count,
                              int32_t token, const uint32_t *mask) {
    Matcher *matcher = matcher_open(lexicon, grammar, false);
    for (int i = 0; i < count; i++)
        CHECK(matcher_accept(matcher, tokens->ids[i]));
    bool is_steady = has(matcher_steady(matcher), token), is_accepted = matcher_accept(matcher, token);
    Error error;
    CHECK(!is_steady || memcmp(matcher_mask(matcher, &error), mask, (size_t)tokenizer_size(tiny_tokenizer()) / 8) == 0);
    matcher_close(matcher);
    return is_accepted;
}

// A mask is made with a trie and ready-made parts. It must be what trying each token's bytes gives.
static void check_masks(const char *constraint_text, Text reply) {
    int steady_count = 0;
    Error error;
    json_object *constraint = json_tokener_parse(constraint_text);
    Grammar *grammar = grammar_compile(constraint, &error);
    json_object_put(constraint);
    CHECK_OK(grammar, error);
    Lexicon *lexicon = lexicon_open(tiny_tokenizer());
    Matcher *matcher = matcher_open(lexicon, grammar, false);
    TokenList tokens = {0};
    CHECK_OK(tokenizer_encode(tiny_tokenizer(), reply, MATCH_ALL, &tokens, &error), error);
    for (int count = 0; count < tokens.count; count++) {
        const uint32_t *mask = matcher_mask(matcher, &error);
        CHECK_OK(mask, error);
        for (int32_t token = 0; token < tokenizer_size(tiny_tokenizer()); token++)
            if (has(mask, token) != is_accepted_after(lexicon, grammar, &tokens, count, token, mask))
                FAIL("token %d after %d tokens", token, count);
        steady_count += matcher_steady(matcher) != NULL;
        CHECK(matcher_accept(matcher, tokens.ids[count]));
    }
    CHECK(steady_count > 0);
    token_list_free(&tokens);
    matcher_close(matcher);
    lexicon_close(lexicon);
    grammar_free(grammar);
}

TEST(masks_in_json) {
    check_masks("{'schema': {'additionalProperties': {'maxLength': 6}}}",
                TEXT("{\"a\U0001f642\\n\": \"the\u4f60\", \"\": [1.5]}<|im_end|>"));
}

TEST(masks_in_a_call) {
    check_masks(
        "{'tools': [{'function': {'name': 'f', 'parameters': {'additionalProperties': {'type': 'string'}}}}]}",
        TEXT("a<tool_call>\n<function=f>\n<parameter=k>\n<b>x\n</parameter>\n</function>\n</tool_call><|im_end|>"));
}
