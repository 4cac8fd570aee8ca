// A schema, as the content's and as a tool's. A random walk through the masks must never be stuck, and a content that
// it finishes must be JSON.
#include "engine/text/grammar/matcher.h"
#include "engine/text/json.h"
#include "tests/fuzz/fuzz.h"

#include <json-c/json_tokener.h>

enum { STEPS = 40 };

static int32_t choose(const uint32_t *mask, uint64_t *seed) {
    int size = tokenizer_size(tiny_tokenizer()), first = (int)(check_random(seed) % (uint64_t)size);
    for (int i = 0; i < size; i++) {
        int32_t token = (first + i) % size;
        if (mask[token / 32] >> token % 32 & 1)
            return token;
    }
    return -1;
}

static void walk(const Grammar *grammar, bool is_json, uint64_t seed) {
    static Lexicon *lexicon;
    if (!lexicon)
        lexicon = lexicon_open(tiny_tokenizer());
    Matcher *matcher = matcher_open(lexicon, grammar, false);
    Buffer text = {0};
    const uint32_t *mask;
    for (int step = 0; step < STEPS && (mask = matcher_mask(matcher, &(Error){0})); step++) {
        int32_t token = choose(mask, &seed);
        // Only a call can be stuck: where its schema demands a value with the tag that ends values.
        assert(token >= 0 || !is_json);
        if (token < 0)
            break;
        bool is_accepted = matcher_accept(matcher, token);
        assert(is_accepted);
        if (tokenizer_is_stop(tiny_tokenizer(), token)) {
            assert(!is_json || json_classify(text_of_buffer(&text)));
            break;
        }
        text_append(&text, tokenizer_bytes(tiny_tokenizer(), token));
    }
    buffer_free(&text);
    matcher_close(matcher);
}

static void fuzz(Text input, uint64_t seed) {
    static const char *const frames[] = {
        "{'schema': %.*s, 'tools': null, 'required': false}",
        "{'tools': [{'function': {'parameters': %.*s, 'name': 'f', 'strict': true}}], 'required': true}",
        "{'tools': [{'function': {'parameters': %.*s, 'name': 'f', 'strict': false}}], 'required': true}"};
    for (int i = 0; i < 3; i++) {
        Buffer text = {0};
        buffer_printf(&text, frames[i], (int)input.length, input.bytes);
        json_object *constraint = json_tokener_parse(text.data);
        Grammar *grammar = constraint ? grammar_compile(constraint, &(Error){0}) : NULL;
        if (grammar)
            walk(grammar, json_member(constraint, "schema") && !json_member(constraint, "tools"), seed);
        grammar_free(grammar);
        json_object_put(constraint);
        buffer_free(&text);
    }
}
