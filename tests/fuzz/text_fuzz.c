// Any bytes as a text to encode, as a chat template, and as a token and a merge of the vocabulary.
#include "common/memory.h"
#include "engine/text/chat.h"
#include "engine/text/unicode.h"
#include "tests/fuzz/fuzz.h"

static void encode(Text input) {
    TokenList tokens = {0};
    Buffer scratch = {0}, decoded = {0};
    bool is_encoded = tokenizer_encode(tiny_tokenizer(), input, MATCH_NONE, &tokens, &(Error){0});
    bool is_utf8 = unicode_normalize(&input, &scratch);
    for (int i = 0; i < tokens.count; i++)
        text_append(&decoded, tokenizer_bytes(tiny_tokenizer(), tokens.ids[i]));
    assert(is_encoded == is_utf8 && (!is_utf8 || text_equals(text_of_buffer(&decoded), input)));
    token_list_free(&tokens);
    buffer_free(&scratch);
    buffer_free(&decoded);
}

static void render(Text input) {
    ChatFormat *format = chat_format_open(tiny_tokenizer(), input, &(Error){0});
    ChatMessage messages[] = {{ROLE_SYSTEM, input}, {ROLE_ASSISTANT, input}, {ROLE_USER, input}, {ROLE_TOOL, input}};
    ChatPrompt prompt;
    if (format && chat_render(format, &(Conversation){messages, COUNT_OF(messages)}, &prompt, &(Error){0})) {
        assert(chat_prompt_mark(&prompt, MARK_ASSISTANT_HEADER) < prompt.tokens.count);
        chat_prompt_free(&prompt);
    }
    chat_format_close(format);
}

static void open_damaged(Text input, uint64_t seed) {
    Vocabulary vocabulary = *tiny_vocabulary();
    bool is_merge = seed % 2;
    size_t count = (size_t)(is_merge ? vocabulary.merge_count : vocabulary.token_count);
    const Text **list = is_merge ? &vocabulary.merges : &vocabulary.tokens;
    Text *copy = memory_copy(*list, count, sizeof *copy);
    copy[seed / 2 % count] = input;
    *list = copy;
    tokenizer_close(tokenizer_open(&vocabulary, &(Error){0}));
    free(copy);
}

static void fuzz(Text input, uint64_t seed) {
    encode(input);
    render(input);
    if (input.length < 16)
        open_damaged(input, seed);
}
