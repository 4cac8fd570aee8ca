#include "common/memory.h"
#include "engine/text/unicode.h"
#include "tests/unit/check.h"
#include "tests/unit/text_rig.h"

#define PCRE2_CODE_UNIT_WIDTH 8
#include <pcre2.h>
#include <utf8proc.h>

static void check_round_trip(Text text, Text expected) {
    TokenList tokens = tiny_tokens(text, MATCH_ALL);
    Buffer decoded = {0};
    for (int i = 0; i < tokens.count; i++)
        text_append(&decoded, tokenizer_bytes(tiny_tokenizer(), tokens.ids[i]));
    CHECK(text_equals(text_of_buffer(&decoded), expected));
    buffer_free(&decoded);
    token_list_free(&tokens);
}

static void append_code(Buffer *out, int32_t code) {
    uint8_t bytes[4];
    buffer_append(out, bytes, (size_t)utf8proc_encode_char(code, bytes));
}

static void append_repeated(Buffer *out, const char *unit, int count) {
    for (int i = 0; i < count; i++)
        buffer_append_string(out, unit);
}

static void check_normal_form(Buffer *text) {
    Buffer scratch = {0};
    Text normal = text_of_buffer(text);
    char *expected = (char *)utf8proc_NFC((const uint8_t *)buffer_string(text));
    CHECK(unicode_normalize(&normal, &scratch));
    CHECK_STRING(normal.bytes, expected);
    free(expected);
    buffer_free(&scratch);
    buffer_free(text);
}

TEST(every_character_is_normalised_as_utf8proc_does) {
    for (int32_t code = 1; code < 0x30000; code++) {
        if (!utf8proc_codepoint_valid(code) || code == 0x11a7)
            continue;
        Buffer text = {0};
        for (const int32_t *before = (int32_t[]){'a', 0xac00, 0x304b, 0x301, 0}; *before; before++) {
            append_code(&text, *before);
            append_code(&text, code);
        }
        check_normal_form(&text);
    }
}

TEST(runs_of_marks_are_normalised_as_utf8proc_does) {
    static const char *const pieces[] = {"a",      "e",      "<",      " ",      "\u0301", "\u0323", "\u0338",
                                         "\u0345", "\u0344", "\u1100", "\u1161", "\u11a8", "\u304b", "\u3099",
                                         "\u212b", "\u0f73", "\u1f82", "\u0e38", "\u09c7", "\u09be", "\U0001d160"};
    for (uint64_t seed = 0, round = 0; round < 20000; round++) {
        Buffer text = {0};
        append_random_pieces(&text, pieces, COUNT_OF(pieces), 12, &seed);
        check_normal_form(&text);
    }
    check_round_trip(TEXT("\uac00\u11a7"), TEXT("\uac00\u11a7"));
}

// The definition, by the spellings: join the leftmost pair that comes earliest in the list, until none is in it.
static void merge_slowly(const char *word, Buffer *spaced) {
    for (; *word; word++)
        buffer_printf(spaced, " %c", *word);
    buffer_append_byte(spaced, ' ');
    for (int rank = 0; rank < tiny_vocabulary()->merge_count; rank++) {
        Text merge = tiny_vocabulary()->merges[rank];
        char *pair = string_format(" %.*s ", (int)merge.length, merge.bytes), *found = strstr(spaced->data, pair);
        free(pair);
        if (found) {
            char *space = strchr(found + 1, ' ');
            memmove(space, space + 1, strlen(space));
            rank = -1;
        }
    }
}

TEST(merges_follow_their_definition) {
    static const char *const pieces[] = {"a", "e", "t", "h", "s", "l", "the", "ing", "tion", "aaa", "para", "meter"};
    for (uint64_t seed = 0, round = 0; round < 100; round++) {
        Buffer word = {0}, expected = {0}, actual = {0};
        append_random_pieces(&word, pieces, COUNT_OF(pieces), round % 10 ? 6 : 60, &seed);
        merge_slowly(buffer_string(&word), &expected);
        TokenList tokens = tiny_tokens(text_of_buffer(&word), MATCH_NONE);
        for (int i = 0; i < tokens.count; i++) {
            buffer_append_byte(&actual, ' ');
            text_append(&actual, tokenizer_bytes(tiny_tokenizer(), tokens.ids[i]));
        }
        buffer_append_byte(&actual, ' ');
        CHECK_STRING(actual.data, expected.data);
        token_list_free(&tokens);
        buffer_free(&word);
        buffer_free(&expected);
        buffer_free(&actual);
    }
}

// The pattern is spelt as the model's tokenizer.json has it.
TEST(a_text_is_its_pieces_encoded_one_by_one) {
    static const char pattern[] = "(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\\r\\n\\p{L}\\p{N}]?[\\p{L}\\p{M}]+|\\p{N}"
                                  "| ?[^\\s\\p{L}\\p{M}\\p{N}]+[\\r\\n]*|\\s*[\\r\\n]+|\\s+(?!\\S)|\\s+";
    static const char *const pieces[] = {"the", "t", "he", "S",  " ", " ",      "\n", "\t",
                                         "'",   "1", ".",  "</", "=", "\u00e9", "ing"};
    pcre2_code *split =
        pcre2_compile((PCRE2_SPTR)pattern, PCRE2_ZERO_TERMINATED, PCRE2_UTF | PCRE2_UCP, &(int){0}, &(size_t){0}, NULL);
    pcre2_match_data *found = pcre2_match_data_create(1, NULL);
    const size_t *bounds = pcre2_get_ovector_pointer(found);
    for (uint64_t seed = 0, round = 0; round < 500; round++) {
        Buffer text = {0};
        append_random_pieces(&text, pieces, COUNT_OF(pieces), 100, &seed);
        TokenList whole = tiny_tokens(text_of_buffer(&text), MATCH_NONE);
        int done = 0;
        for (size_t at = 0; at < text.size; at = bounds[1]) {
            CHECK(pcre2_match(split, (PCRE2_SPTR)text.data, text.size, at, PCRE2_ANCHORED, found, NULL) > 0);
            TokenList piece = tiny_tokens((Text){text.data + at, bounds[1] - at}, MATCH_NONE);
            for (int i = 0; i < piece.count; i++)
                CHECK(done < whole.count && whole.ids[done++] == piece.ids[i]);
            token_list_free(&piece);
        }
        CHECK_EQUAL(done, whole.count);
        token_list_free(&whole);
        buffer_free(&text);
    }
    pcre2_match_data_free(found);
    pcre2_code_free(split);
}

TEST(any_text_decodes_to_itself) {
    static const char *const pieces[] = {"the", " ",  "\n", "\r\n",   "'S",      "12",         "\u4f60", "\U0001f642",
                                         "\t",  "<|", "<",  "\u180e", "<think>", "<|im_end|>", "\u00ad", "\x7f"};
    for (uint64_t seed = 0, round = 0; round < 5000; round++) {
        Buffer text = {0};
        append_random_pieces(&text, pieces, COUNT_OF(pieces), 20, &seed);
        check_round_trip(text_of_buffer(&text), text_of_buffer(&text));
        buffer_free(&text);
    }
    check_round_trip(TEXT("a\0b"), TEXT("a\0b"));
}

// Each of these would take minutes if any stage were quadratic.
TEST(long_runs) {
    static const char *const units[] = {"the", " ", "\n ", "<", "\u4f60"};
    for (size_t i = 0; i < COUNT_OF(units); i++) {
        Buffer text = {0};
        append_repeated(&text, units[i], 300000);
        check_round_trip(text_of_buffer(&text), text_of_buffer(&text));
        buffer_free(&text);
    }
    Buffer marks = {0}, sorted = {0};
    append_repeated(&marks, "\u0301\u0323", 200000);
    append_repeated(&sorted, "\u0323", 200000);
    append_repeated(&sorted, "\u0301", 200000);
    check_round_trip(text_of_buffer(&marks), text_of_buffer(&sorted));
    buffer_free(&marks);
    buffer_free(&sorted);
}

TEST(added_tokens_are_matched_only_on_request) {
    for (AddedMatch match = MATCH_NONE; match <= MATCH_ALL; match++) {
        TokenList tokens = tiny_tokens(TEXT("<<think><|im_end|>[PAD1017]"), match);
        int added = 0;
        for (int i = 0; i < tokens.count; i++)
            added += tokenizer_type(tiny_tokenizer(), tokens.ids[i]) != TOKEN_NORMAL;
        CHECK_EQUAL(added, match);
        token_list_free(&tokens);
    }
    int32_t stops[MAX_STOP_TOKENS];
    CHECK_EQUAL(tokenizer_stop_tokens(tiny_tokenizer(), stops), 2);
    CHECK(stops[0] == 1010 && stops[1] == 1008 && !tokenizer_is_stop(tiny_tokenizer(), 1009));
    CHECK_EQUAL(tokenizer_added(tiny_tokenizer(), "<think>x"), -1);
    CHECK_EQUAL(tokenizer_bytes(tiny_tokenizer(), 1020).length + tokenizer_bytes(tiny_tokenizer(), 1024).length, 0);
}

TEST(text_that_is_not_utf8_is_refused) {
    static const char *const texts[] = {"a\xff", "\xe4\xbd", "\xed\xa0\x80", "\xc0\x80", "\u0301\x80"};
    for (size_t i = 0; i < COUNT_OF(texts); i++) {
        TokenList tokens = {0};
        Error error;
        CHECK_FAILS(tokenizer_encode(tiny_tokenizer(), text_of_string(texts[i]), MATCH_ALL, &tokens, &error), error,
                    "UTF-8");
        token_list_free(&tokens);
    }
}

TEST(a_damaged_vocabulary_is_refused) {
    Vocabulary bad = *tiny_vocabulary();
    Text *tokens = memory_copy(bad.tokens, (size_t)bad.token_count, sizeof *tokens);
    Text *merges = memory_copy(bad.merges, (size_t)bad.merge_count, sizeof *merges);
    int32_t *types = memory_copy(bad.token_types, (size_t)bad.token_count, sizeof *types);
    bad.tokens = tokens, bad.merges = merges, bad.token_types = types;
    Error error;
    const Text bad_merges[] = {TEXT(""),      TEXT("ab"),  TEXT("a "),    TEXT(" a"),
                               TEXT("a b c"), TEXT("~ Q"), TEXT("a \xc4")};
    for (size_t i = 0; i < COUNT_OF(bad_merges); i++) {
        merges[5] = bad_merges[i];
        CHECK_FAILS(tokenizer_open(&bad, &error), error, "merge 5");
    }
    types[7] = TOKEN_UNUSED;
    CHECK_FAILS(tokenizer_open(&bad, &error), error, "no token is the byte");
    tokens[300] = tokens[299];
    CHECK_FAILS(tokenizer_open(&bad, &error), error, "are the same");
    tokens[300] = TEXT("\u2581a");
    CHECK_FAILS(tokenizer_open(&bad, &error), error, "token 300");
    types[9] = 6;
    CHECK_FAILS(tokenizer_open(&bad, &error), error, "token 9, of type 6");
    tokens[3] = TEXT("");
    CHECK_FAILS(tokenizer_open(&bad, &error), error, "token 3 has 0 bytes");
    bad.eos_token = bad.token_count;
    CHECK_FAILS(tokenizer_open(&bad, &error), error, "end token");
    bad.token_count = -1;
    CHECK_FAILS(tokenizer_open(&bad, &error), error, "-1 tokens");
    free(tokens);
    free(merges);
    free(types);
}
