#include "engine/text/tokenizer.h"

#include "common/memory.h"
#include "engine/text/bpe.h"
#include "engine/text/unicode.h"

#define PCRE2_CODE_UNIT_WIDTH 8
#include <pcre2.h>

enum { MAX_TOKENS = 1 << 20, MAX_MERGES = 1 << 22, MAX_ADDED = 1024, MAX_TEXT_BYTES = 1 << 28, PIECES_AT_ONCE = 32 };

// Unicode's White_Space. PCRE2's \s also takes U+180E.
#define SPACE "\\t-\\r \\x85\\xa0\\x{1680}\\x{2000}-\\x{200a}\\x{2028}\\x{2029}\\x{202f}\\x{205f}\\x{3000}"
static const char split_pattern[] = "'(?i:s|t|re|ve|m|ll|d)"
                                    "|[^\\r\\n\\p{L}\\p{N}]?[\\p{L}\\p{M}]+"
                                    "|\\p{N}"
                                    "| ?[^" SPACE "\\p{L}\\p{M}\\p{N}]+[\\r\\n]*"
                                    "|[" SPACE "]*[\\r\\n]"
                                    "|[" SPACE "]+(?![^" SPACE "])"
                                    "|[" SPACE "]+";

struct Tokenizer {
    int size;
    Text *bytes;
    uint8_t *types;
    char *storage; // of `bytes`
    Bpe *bpe;
    pcre2_code *split;
    pcre2_match_context *split_limits;
    int32_t added[MAX_ADDED];
    int added_count;
    bool starts_added[256];
    int32_t stops[MAX_STOP_TOKENS];
    int stop_count;
};

void token_list_append(TokenList *list, const int32_t *ids, int count) {
    if (count > list->capacity - list->count) {
        list->capacity = 2 * list->count + count + 64;
        list->ids = memory_resize(list->ids, (size_t)list->capacity, sizeof *ids);
    }
    if (count)
        memcpy(list->ids + list->count, ids, (size_t)count * sizeof *ids);
    list->count += count;
}

void token_list_free(TokenList *list) {
    free(list->ids);
    *list = (TokenList){0};
}

static bool check_sizes(const Vocabulary *vocabulary, size_t *byte_count, Error *error) {
    if (vocabulary->token_count < 256 || vocabulary->token_count > MAX_TOKENS)
        return error_set(error, ERROR_INVALID, "%d tokens, not 256 to %d", vocabulary->token_count, MAX_TOKENS);
    if (vocabulary->merge_count < 0 || vocabulary->merge_count > MAX_MERGES)
        return error_set(error, ERROR_INVALID, "%d merges, not 0 to %d", vocabulary->merge_count, MAX_MERGES);
    if (vocabulary->eos_token < 0 || vocabulary->eos_token >= vocabulary->token_count)
        return error_set(error, ERROR_INVALID, "the end token, %d, does not exist", vocabulary->eos_token);
    for (int token = 0; token < vocabulary->token_count; token++) {
        size_t length = vocabulary->tokens[token].length;
        if (length > MAX_TOKEN_BYTES || (!length && vocabulary->token_types[token] != TOKEN_UNUSED))
            return error_set(error, ERROR_INVALID, "token %d has %zu bytes, not 1 to %d", token, length,
                             MAX_TOKEN_BYTES);
        *byte_count += length;
    }
    return true;
}

// Returns how many bytes the token has, or -1.
static long read_token(Tokenizer *tokenizer, int32_t token, int32_t type, Text spelling, char *bytes) {
    tokenizer->types[token] = (uint8_t)type;
    if (type == TOKEN_UNUSED)
        return 0;
    if (type == TOKEN_NORMAL)
        return bpe_unspell(spelling, bytes);
    if ((type != TOKEN_CONTROL && type != TOKEN_USER_DEFINED) || tokenizer->added_count == MAX_ADDED)
        return -1;
    tokenizer->added[tokenizer->added_count++] = token;
    tokenizer->starts_added[(uint8_t)spelling.bytes[0]] = true;
    memcpy(bytes, spelling.bytes, spelling.length);
    return (long)spelling.length;
}

static bool read_tokens(Tokenizer *tokenizer, const Vocabulary *vocabulary, Error *error) {
    size_t byte_count = 0;
    if (!check_sizes(vocabulary, &byte_count, error))
        return false;
    tokenizer->size = vocabulary->token_count;
    tokenizer->bytes = memory_zeroed((size_t)tokenizer->size, sizeof *tokenizer->bytes);
    tokenizer->types = memory_zeroed((size_t)tokenizer->size, 1);
    char *bytes = tokenizer->storage = memory_zeroed(byte_count + 1, 1);
    for (int32_t token = 0; token < tokenizer->size; token++) {
        int32_t type = vocabulary->token_types[token];
        long length = read_token(tokenizer, token, type, vocabulary->tokens[token], bytes);
        if (length < 0)
            return error_set(error, ERROR_INVALID,
                             "token %d, of type %d, is not byte-level BPE or one of at most %d added tokens", token,
                             type, MAX_ADDED);
        tokenizer->bytes[token] = (Text){bytes, (size_t)length};
        bytes += length;
    }
    tokenizer->bpe = bpe_open(vocabulary, tokenizer->bytes, error);
    return tokenizer->bpe != NULL;
}

static bool compile_split(Tokenizer *tokenizer, Error *error) {
    int code;
    size_t offset;
    tokenizer->split = pcre2_compile((PCRE2_SPTR)split_pattern, PCRE2_ZERO_TERMINATED, PCRE2_UTF | PCRE2_ANCHORED,
                                     &code, &offset, NULL);
    if (!tokenizer->split || (code = pcre2_jit_compile(tokenizer->split, PCRE2_JIT_COMPLETE)))
        return error_set(error, ERROR_SYSTEM, "PCRE2 error %d: the tokenizer needs its Unicode and JIT support", code);
    // The pattern is linear, but the default limit would refuse a long run of spaces.
    tokenizer->split_limits = pcre2_match_context_create(NULL);
    if (!tokenizer->split_limits)
        return error_set(error, ERROR_LIMIT, "out of memory");
    pcre2_set_match_limit(tokenizer->split_limits, UINT32_MAX);
    return true;
}

static void add_stop(Tokenizer *tokenizer, int32_t token) {
    if (token >= 0 && !tokenizer_is_stop(tokenizer, token))
        tokenizer->stops[tokenizer->stop_count++] = token;
}

Tokenizer *tokenizer_open(const Vocabulary *vocabulary, Error *error) {
    Tokenizer *tokenizer = memory_zeroed(1, sizeof *tokenizer);
    if (!read_tokens(tokenizer, vocabulary, error) || !compile_split(tokenizer, error)) {
        error_wrap(error, "the model's vocabulary");
        tokenizer_close(tokenizer);
        return NULL;
    }
    add_stop(tokenizer, vocabulary->eos_token);
    add_stop(tokenizer, tokenizer_added(tokenizer, "<|im_end|>"));
    add_stop(tokenizer, tokenizer_added(tokenizer, "<|endoftext|>"));
    return tokenizer;
}

void tokenizer_close(Tokenizer *tokenizer) {
    if (!tokenizer)
        return;
    pcre2_match_context_free(tokenizer->split_limits);
    pcre2_code_free(tokenizer->split);
    bpe_close(tokenizer->bpe);
    free(tokenizer->storage);
    free(tokenizer->types);
    free(tokenizer->bytes);
    free(tokenizer);
}

static bool is_letter(uint8_t byte) {
    return (uint8_t)((byte | ' ') - 'a') < 26;
}

// Half of all pieces are ASCII letters, perhaps after a space or a sign, for which a call of PCRE2 costs too much.
// Returns the length of such a match of the pattern's second alternative, or 0.
static size_t plain_word_length(Text text) {
    const uint8_t *bytes = (const uint8_t *)text.bytes;
    if (*bytes < ' ' || *bytes >= 0x80 || *bytes == '\'' || (*bytes >= '0' && *bytes <= '9'))
        return 0;
    size_t length = 1;
    while (length < text.length && is_letter(bytes[length]))
        length++;
    return is_letter(bytes[length - 1]) && (length == text.length || bytes[length] < 0x80) ? length : 0;
}

// Encodes normalised text in which no added token is recognised.
static bool encode_pieces(const Tokenizer *tokenizer, Text text, pcre2_match_data *found, TokenList *tokens) {
    const size_t *bounds = pcre2_get_ovector_pointer(found);
    BpeMemo memo = {0};
    while (text.length) {
        Text pieces[PIECES_AT_ONCE];
        int count = 0;
        for (; count < PIECES_AT_ONCE && text.length; count++) {
            size_t length = plain_word_length(text);
            if (!length && pcre2_jit_match(tokenizer->split, (PCRE2_SPTR)text.bytes, text.length, 0, 0, found,
                                           tokenizer->split_limits) < 0)
                return false;
            pieces[count] = text_before(text, length ? length : bounds[1]);
            text = text_from(text, pieces[count].length);
        }
        bpe_encode(tokenizer->bpe, pieces, count, &memo, tokens);
    }
    return true;
}

bool tokenizer_encode(const Tokenizer *tokenizer, Text text, AddedMatch match, TokenList *tokens, Error *error) {
    if (text.length + (size_t)tokens->count > MAX_TEXT_BYTES)
        return error_set(error, ERROR_LIMIT, "the text has over %d MiB", MAX_TEXT_BYTES >> 20);
    pcre2_match_data *found = pcre2_match_data_create(1, NULL);
    Buffer scratch = {0};
    bool ok = found || error_set(error, ERROR_LIMIT, "out of memory");
    while (ok && text.length) {
        size_t offset;
        int32_t added = tokenizer_find_added(tokenizer, text, match, &offset);
        Text plain = text_before(text, offset);
        if (!unicode_normalize(&plain, &scratch))
            ok = error_set(error, ERROR_INVALID, "the text is not valid UTF-8");
        else if (!encode_pieces(tokenizer, plain, found, tokens))
            ok = error_set(error, ERROR_SYSTEM, "PCRE2 could not split the text");
        else if (added >= 0)
            token_list_add(tokens, added);
        text = text_from(text, offset + tokenizer_bytes(tokenizer, added).length);
    }
    buffer_free(&scratch);
    pcre2_match_data_free(found);
    return ok;
}

// The longest added token that the text starts with, or -1.
static int32_t added_at(const Tokenizer *tokenizer, Text text, AddedMatch match) {
    int32_t best = -1;
    for (int i = 0; i < tokenizer->added_count; i++) {
        int32_t token = tokenizer->added[i];
        Text bytes = tokenizer->bytes[token];
        if ((match == MATCH_ALL || tokenizer->types[token] == TOKEN_USER_DEFINED) && bytes.length <= text.length &&
            bytes.bytes[bytes.length - 1] == text.bytes[bytes.length - 1] && text_starts_with(text, bytes) &&
            bytes.length > tokenizer_bytes(tokenizer, best).length)
            best = token;
    }
    return best;
}

int32_t tokenizer_find_added(const Tokenizer *tokenizer, Text text, AddedMatch match, size_t *offset) {
    for (size_t at = 0; match != MATCH_NONE && at < text.length; at++) {
        if (!tokenizer->starts_added[(uint8_t)text.bytes[at]])
            continue;
        int32_t token = added_at(tokenizer, text_from(text, at), match);
        if (token >= 0) {
            *offset = at;
            return token;
        }
    }
    *offset = text.length;
    return -1;
}

int32_t tokenizer_added(const Tokenizer *tokenizer, const char *spelling) {
    int32_t token = added_at(tokenizer, text_of_string(spelling), MATCH_ALL);
    return tokenizer_bytes(tokenizer, token).length == strlen(spelling) ? token : -1;
}

int tokenizer_size(const Tokenizer *tokenizer) {
    return tokenizer->size;
}

Text tokenizer_bytes(const Tokenizer *tokenizer, int32_t token) {
    return token >= 0 && token < tokenizer->size ? tokenizer->bytes[token] : TEXT("");
}

TokenType tokenizer_type(const Tokenizer *tokenizer, int32_t token) {
    return token >= 0 && token < tokenizer->size ? (TokenType)tokenizer->types[token] : TOKEN_UNUSED;
}

int tokenizer_stop_tokens(const Tokenizer *tokenizer, int32_t stops[MAX_STOP_TOKENS]) {
    memcpy(stops, tokenizer->stops, sizeof tokenizer->stops);
    return tokenizer->stop_count;
}

bool tokenizer_is_stop(const Tokenizer *tokenizer, int32_t token) {
    for (int i = 0; i < tokenizer->stop_count; i++)
        if (tokenizer->stops[i] == token)
            return true;
    return false;
}
