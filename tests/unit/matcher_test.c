#include "common/memory.h"
#include "engine/text/grammar/matcher.h"
#include "tests/unit/check.h"
#include "tests/unit/text_rig.h"

#include <json-c/json_tokener.h>

enum { LAG = 2 };

static bool has(const uint32_t *mask, int32_t token) {
    return mask && mask[token / 32] >> token % 32 & 1;
}

static size_t mask_bytes(void) {
    return (size_t)tokenizer_size(tiny_tokenizer()) / 8;
}

static Grammar *compile(const char *text) {
    Error error;
    json_object *constraint = json_tokener_parse(text);
    Grammar *grammar = grammar_compile(constraint, &error);
    json_object_put(constraint);
    CHECK_OK(grammar, error);
    return grammar;
}

// Also checks that `ahead`, which is up to LAG tokens behind, foresees the mask that follows.
static bool is_accepted_after(const Lexicon *lexicon, const Grammar *grammar, const TokenList *tokens, int count,
                              int32_t token, Matcher *ahead) {
    Matcher *matcher = matcher_open(lexicon, grammar, false);
    for (int i = 0; i < count; i++)
        CHECK(matcher_accept(matcher, tokens->ids[i]));
    bool is_accepted = matcher_accept(matcher, token);
    int32_t drafts[LAG + 1];
    int behind = count < LAG ? count : LAG;
    memcpy(drafts, tokens->ids + count - behind, (size_t)behind * sizeof *drafts);
    drafts[behind] = token;
    const uint32_t *foreseen = matcher_mask_after(ahead, drafts, behind + 1);
    CHECK_EQUAL(foreseen != NULL, is_accepted);
    CHECK(!foreseen || memcmp(foreseen, matcher_mask(matcher, &(Error){0}), mask_bytes()) == 0);
    matcher_close(matcher);
    return is_accepted;
}

// A mask is made with a trie and ready-made parts. It must be what trying each token's bytes gives.
static void check_masks(const char *constraint_text, Text reply) {
    Error error;
    Grammar *grammar = compile(constraint_text);
    Lexicon *lexicon = lexicon_open(tiny_tokenizer());
    Matcher *matcher = matcher_open(lexicon, grammar, false), *ahead = matcher_open(lexicon, grammar, false);
    TokenList tokens = tiny_tokens(reply, MATCH_ALL);
    for (int count = 0; count < tokens.count; count++) {
        const uint32_t *mask = matcher_mask(matcher, &error);
        CHECK_OK(mask, error);
        for (int32_t token = 0; token < tokenizer_size(tiny_tokenizer()); token++)
            if (has(mask, token) != is_accepted_after(lexicon, grammar, &tokens, count, token, ahead))
                FAIL("token %d after %d tokens", token, count);
        CHECK(matcher_accept(matcher, tokens.ids[count]));
        CHECK(count < LAG || matcher_accept(ahead, tokens.ids[count - LAG]));
    }
    matcher_close(ahead);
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

TEST(a_look_ahead_passes_the_end_of_reasoning_and_leaves_the_matcher_inside) {
    Grammar *grammar = compile("{'schema': {'const': 5}}");
    Lexicon *lexicon = lexicon_open(tiny_tokenizer());
    Matcher *matcher = matcher_open(lexicon, grammar, true);
    TokenList tokens = tiny_tokens(TEXT("x</think>\n\n5"), MATCH_ALL);
    int32_t letter = tokens.ids[0];
    CHECK(has(matcher_mask_after(matcher, tokens.ids, 1), letter));
    const uint32_t *mask = matcher_mask_after(matcher, tokens.ids, tokens.count - 1);
    CHECK(has(mask, tokens.ids[tokens.count - 1]) && !has(mask, letter));
    CHECK(has(matcher_mask(matcher, &(Error){0}), letter));
    token_list_free(&tokens);
    matcher_close(matcher);
    lexicon_close(lexicon);
    grammar_free(grammar);
}

TEST(drafts_that_are_too_ambiguous_do_not_fail_the_reply) {
    Grammar *grammar = compile("{'schema': {'anyOf': [{'type': 'array', 'items': {'$ref': '#'}, 'maxItems': 2},"
                               "{'type': 'array', 'items': {'$ref': '#'}, 'maxItems': 3}]}}");
    Lexicon *lexicon = lexicon_open(tiny_tokenizer());
    Matcher *matcher = matcher_open(lexicon, grammar, false);
    TokenList bracket = tiny_tokens(TEXT("["), MATCH_ALL), reply = tiny_tokens(TEXT("[[], [[]]]<|im_end|>"), MATCH_ALL);
    int32_t drafts[40];
    for (size_t i = 0; i < COUNT_OF(drafts); i++)
        drafts[i] = bracket.ids[0];
    CHECK(matcher_mask_after(matcher, drafts, 2));
    CHECK(!matcher_mask_after(matcher, drafts, COUNT_OF(drafts)));
    for (int i = 0; i < reply.count; i++)
        CHECK(has(matcher_mask(matcher, &(Error){0}), reply.ids[i]) && matcher_accept(matcher, reply.ids[i]));
    token_list_free(&bracket);
    token_list_free(&reply);
    matcher_close(matcher);
    lexicon_close(lexicon);
    grammar_free(grammar);
}
