#include "engine/text/grammar/lexicon.h"

#include "engine/text/grammar/matcher.h"
#include "engine/text/unicode.h"

typedef struct {
    Text text;
    int32_t token;
} Entry;
typedef ARRAY(Entry) Entries;

static int compare_entries(const void *a, const void *b) {
    Text one = ((const Entry *)a)->text, other = ((const Entry *)b)->text;
    int order = memcmp(one.bytes, other.bytes, one.length < other.length ? one.length : other.length);
    return order ? order : (int)one.length - (int)other.length;
}

// The entries are sorted, and no two are the same.
static void build_trie(Trie *trie, const Entries *entries) {
    size_t path[MAX_TOKEN_BYTES];
    Text last = TEXT("");
    for (size_t i = 0; i <= entries->count; i++) {
        Entry entry = i < entries->count ? entries->items[i] : (Entry){TEXT(""), -1};
        size_t shared = 0;
        while (shared < last.length && shared < entry.text.length && last.bytes[shared] == entry.text.bytes[shared])
            shared++;
        for (size_t depth = shared; depth < last.length; depth++)
            trie->items[path[depth]].after = (uint32_t)trie->count;
        for (size_t depth = shared; depth < entry.text.length; depth++) {
            path[depth] = trie->count;
            int32_t token = depth + 1 == entry.text.length ? entry.token : -1;
            array_push(trie, (TrieNode){(uint8_t)entry.text.bytes[depth], (uint16_t)depth, token, 0});
        }
        last = entry.text;
    }
}

enum { NEVER = -1, NOT_PLAIN = 0 };

// How many characters a plain token has, counting an unfinished one. The brackets of VALUE_END_TAG are not plain.
static int count_plain(Text text, RunKind run) {
    int count = 0;
    for (size_t at = 0; at < text.length; count++) {
        uint8_t lead = (uint8_t)text.bytes[at++];
        if (lead == '>' || (run == RUN_JSON ? lead == '"' || lead == '\\' : lead == '<'))
            return NOT_PLAIN;
        if (!utf8_length(lead) || (run == RUN_JSON && lead < ' '))
            return NEVER;
        for (int taken = 1; taken < utf8_length(lead) && at < text.length; taken++)
            if (!utf8_continues(lead, taken, (uint8_t)text.bytes[at++]))
                return NEVER;
    }
    return count;
}

static void sort_out_run(Lexicon *lexicon, RunKind run, const Entries *entries) {
    RunTokens *tokens = &lexicon->runs[run];
    for (int n = 0; n <= COUNTED_CHARACTERS; n++)
        tokens->plain[n] = memory_zeroed(lexicon->mask_words, sizeof(uint32_t));
    Entries others = {0};
    for (size_t i = 0; i < entries->count; i++) {
        int count = count_plain(entries->items[i].text, run);
        if (count == NOT_PLAIN)
            array_push(&others, entries->items[i]);
        for (int n = 0; count > 0 && n <= COUNTED_CHARACTERS; n++)
            mask_set(tokens->plain[n], entries->items[i].token, n == 0 || n >= count);
    }
    build_trie(&tokens->others, &others);
    array_free(&others);
}

Lexicon *lexicon_open(const Tokenizer *tokenizer) {
    Lexicon *lexicon = memory_zeroed(1, sizeof *lexicon);
    lexicon->tokenizer = tokenizer;
    lexicon->mask_words = ((size_t)tokenizer_size(tokenizer) + 31) / 32;
    lexicon->think_end = tokenizer_added(tokenizer, "</think>");
    lexicon->call = tokenizer_added(tokenizer, "<tool_call>");
    lexicon->call_end = tokenizer_added(tokenizer, "</tool_call>");
    Entries entries = {0};
    array_reserve(&entries, (size_t)tokenizer_size(tokenizer));
    for (int32_t token = 0; token < tokenizer_size(tokenizer); token++) {
        Text text = tokenizer_bytes(tokenizer, token);
        if (tokenizer_type(tokenizer, token) == TOKEN_NORMAL)
            array_push(&entries, (Entry){text, token});
        lexicon->longest = (int)text.length > lexicon->longest ? (int)text.length : lexicon->longest;
    }
    qsort(entries.items, entries.count, sizeof *entries.items, compare_entries);
    build_trie(&lexicon->all, &entries);
    sort_out_run(lexicon, RUN_JSON, &entries);
    sort_out_run(lexicon, RUN_RAW, &entries);
    array_free(&entries);
    return lexicon;
}

void lexicon_close(Lexicon *lexicon) {
    if (!lexicon)
        return;
    for (RunTokens *run = lexicon->runs; run < lexicon->runs + RUN_KIND_COUNT; run++) {
        for (int n = 0; n <= COUNTED_CHARACTERS; n++)
            free(run->plain[n]);
        array_free(&run->others);
    }
    array_free(&lexicon->all);
    free(lexicon);
}
