#include "engine/text/bpe.h"

#include "common/memory.h"
#include "engine/text/text.h"

#include <sys/mman.h>
#include <unistd.h>

#define XXH_INLINE_ALL
#include <xxhash.h>

enum {
    SHORT_PIECE = 64,       // merged without allocating
    LONGEST_PIECE = 1 << 18 // a longer one is merged in parts, which bounds the memory
};

// Both tables are open-addressed, at most half full, and empty where the entry is zero.
typedef struct {
    uint64_t head; // the first eight bytes, so that most look-ups touch nothing else
    int32_t token;
    uint16_t length;
    bool is_reachable; // merging its bytes gives this token; real vocabularies have some that never come out
} Word;

typedef struct {
    int32_t left, right;
    uint32_t rank; // from 1
    int32_t token;
} Merge;

struct Bpe {
    const Text *bytes;
    int32_t byte_tokens[256];
    Word *words;
    Merge *merges;
    size_t word_mask, merge_mask;
};

// A part of a piece, kept at the offset of its first byte.
typedef struct {
    int32_t token, previous, next;
    uint32_t rank; // of the merge with the next part, or 0
    int32_t merged;
} Part;

// Ranks and offsets of the merges that may be made, least first. An entry whose part has changed since is skipped.
typedef struct {
    uint64_t *keys;
    size_t count;
} Heap;

static void heap_push(Heap *heap, uint64_t key) {
    size_t at = heap->count++;
    for (; at && heap->keys[(at - 1) / 2] > key; at = (at - 1) / 2)
        heap->keys[at] = heap->keys[(at - 1) / 2];
    heap->keys[at] = key;
}

static uint64_t heap_pop(Heap *heap) {
    uint64_t least = heap->keys[0], key = heap->keys[--heap->count];
    size_t at = 0;
    for (size_t child; (child = 2 * at + 1) < heap->count; at = child) {
        child += heap->keys[child + 1] < heap->keys[child]; // past the end is `key` itself
        if (key <= heap->keys[child])
            break;
        heap->keys[at] = heap->keys[child];
    }
    heap->keys[at] = key;
    return least;
}

static size_t spread(uint64_t key) {
    return (size_t)((key ^ key >> 29) * 0x9e3779b97f4a7c15U >> 36);
}

// Two overlapping loads, since a loop or a memcpy() of unknown length would cost more than the look-up.
static uint64_t head_of(Text text) {
    const uint8_t *bytes = (const uint8_t *)text.bytes;
    if (text.length < 4)
        return bytes[0] | (uint64_t)bytes[text.length / 2] << 8 | (uint64_t)bytes[text.length - 1] << 16;
    uint32_t low, high;
    memcpy(&low, bytes, 4);
    memcpy(&high, bytes + (text.length < 8 ? text.length - 4 : 4), 4);
    return (uint64_t)high << 32 | low;
}

static size_t word_slot(Text text, uint64_t head) {
    return spread(text.length <= 8 ? head + text.length : XXH3_64bits(text.bytes, text.length));
}

// The entry for these bytes, or the empty one where it would go.
static Word *find_word(const Bpe *bpe, Text text) {
    uint64_t head = head_of(text);
    for (size_t slot = word_slot(text, head);; slot++) {
        Word *word = &bpe->words[slot & bpe->word_mask];
        if (!word->length || (word->head == head && word->length == text.length &&
                              (text.length <= 8 || text_equals(bpe->bytes[word->token], text))))
            return word;
    }
}

static Merge *find_merge(const Bpe *bpe, int32_t left, int32_t right) {
    for (size_t slot = spread((uint64_t)left << 32 | (uint32_t)right);; slot++) {
        Merge *merge = &bpe->merges[slot & bpe->merge_mask];
        if (!merge->rank || (merge->left == left && merge->right == right))
            return merge;
    }
}

static void offer_merge(const Bpe *bpe, Part *parts, int32_t at, int32_t end, Heap *heap) {
    Part *part = &parts[at];
    part->rank = 0;
    if (part->next == end)
        return;
    const Merge *merge = find_merge(bpe, part->token, parts[part->next].token);
    part->rank = merge->rank;
    part->merged = merge->token;
    if (merge->rank)
        heap_push(heap, (uint64_t)merge->rank << 32 | (uint32_t)at);
}

// Each merge takes one key from the heap and adds at most two, so it needs room for two keys a byte.
static void merge_parts(const Bpe *bpe, Text piece, Part *parts, Heap heap, TokenList *tokens) {
    int32_t end = (int32_t)piece.length;
    for (int32_t at = end - 1; at >= 0; at--) {
        parts[at] = (Part){.token = bpe->byte_tokens[(uint8_t)piece.bytes[at]], .previous = at - 1, .next = at + 1};
        offer_merge(bpe, parts, at, end, &heap);
    }
    while (heap.count) {
        uint64_t key = heap_pop(&heap);
        int32_t at = (int32_t)(uint32_t)key;
        Part *part = &parts[at];
        if (part->rank != key >> 32)
            continue;
        parts[part->next].rank = 0;
        part->next = parts[part->next].next;
        part->token = part->merged;
        if (part->next < end)
            parts[part->next].previous = at;
        offer_merge(bpe, parts, at, end, &heap);
        if (at)
            offer_merge(bpe, parts, part->previous, end, &heap);
    }
    for (int32_t at = 0; at < end; at = parts[at].next)
        token_list_add(tokens, parts[at].token);
}

static void merge_piece(const Bpe *bpe, Text piece, TokenList *tokens) {
    if (piece.length <= SHORT_PIECE) {
        Part parts[SHORT_PIECE];
        uint64_t keys[2 * SHORT_PIECE];
        merge_parts(bpe, piece, parts, (Heap){keys, 0}, tokens);
        return;
    }
    size_t most = piece.length < LONGEST_PIECE ? piece.length : LONGEST_PIECE;
    Part *parts = memory_alloc(most, sizeof *parts);
    uint64_t *keys = memory_alloc(2 * most, sizeof *keys);
    for (size_t length; (length = piece.length < most ? piece.length : most); piece = text_from(piece, length))
        merge_parts(bpe, text_before(piece, length), parts, (Heap){keys, 0}, tokens);
    free(parts);
    free(keys);
}

static void recall_or_merge(const Bpe *bpe, Text piece, BpeMemo *memo, TokenList *tokens) {
    __auto_type entry = &memo->entries[word_slot(piece, head_of(piece)) % COUNT_OF(memo->entries)];
    if (text_equals(entry->piece, piece)) {
        for (int i = 0; i < entry->count; i++)
            token_list_add(tokens, tokens->ids[entry->first + i]);
        return;
    }
    entry->piece = piece;
    entry->first = tokens->count;
    merge_piece(bpe, piece, tokens);
    entry->count = tokens->count - entry->first;
}

void bpe_encode(const Bpe *bpe, const Text *pieces, int count, BpeMemo *memo, TokenList *tokens) {
    for (int i = 0; i < count; i++)
        __builtin_prefetch(&bpe->words[word_slot(pieces[i], head_of(pieces[i])) & bpe->word_mask]);
    for (int i = 0; i < count; i++) {
        const Word *word = find_word(bpe, pieces[i]);
        if (word->is_reachable)
            token_list_add(tokens, word->token);
        else
            recall_or_merge(bpe, pieces[i], memo, tokens);
    }
}

long bpe_unspell(Text spelling, char *bytes) {
    const uint8_t *in = (const uint8_t *)spelling.bytes;
    long count = 0;
    for (size_t at = 0; at < spelling.length; at++) {
        int code = in[at];
        if (code >= 0x80) {
            if (code < 0xc2 || code > 0xc5 || ++at == spelling.length || (in[at] & 0xc0) != 0x80)
                return -1;
            code = (code & 0x1f) << 6 | (in[at] & 0x3f);
        }
        // The bytes that are not printable (0 to 32, 127 to 160, and 173) are spelt from U+0100 on.
        if (code <= 32 || (code >= 127 && code <= 160) || code == 173 || code > 0x143)
            return -1;
        bytes[count++] = (char)(code < 0x100 ? code : code <= 0x120 ? code - 0x100 : code < 0x143 ? code - 0xa2 : 173);
    }
    return count;
}

static size_t table_size(int entries) {
    size_t size = 2;
    while (size < 2 * (size_t)entries)
        size *= 2;
    return size;
}

// The real ones have 8 MiB each and are read at random, so in small pages nearly every read would miss the TLB.
static void *new_table(size_t size) {
    char *table = memory_zeroed(size, 1);
    madvise(table - (uintptr_t)table % (uintptr_t)getpagesize(), size, MADV_HUGEPAGE);
    return table;
}

static bool add_words(Bpe *bpe, const Vocabulary *vocabulary, Error *error) {
    for (int32_t token = 0; token < vocabulary->token_count; token++) {
        if (vocabulary->token_types[token] != TOKEN_NORMAL)
            continue;
        Text text = bpe->bytes[token];
        Word *word = find_word(bpe, text);
        if (word->length)
            return error_set(error, ERROR_INVALID, "tokens %d and %d are the same", word->token, token);
        *word = (Word){.head = head_of(text), .token = token, .length = (uint16_t)text.length};
    }
    for (int byte = 0; byte < 256; byte++) {
        const Word *word = find_word(bpe, (Text){&(char){(char)byte}, 1});
        if (!word->length)
            return error_set(error, ERROR_INVALID, "no token is the byte %d, so it is not byte-level BPE", byte);
        bpe->byte_tokens[byte] = word->token;
    }
    return true;
}

static bool add_merge(Bpe *bpe, Text spelling, uint32_t rank) {
    char bytes[4 * MAX_TOKEN_BYTES];
    size_t space = text_find(spelling, TEXT(" "));
    if (space == spelling.length || spelling.length > sizeof bytes)
        return false;
    long first = bpe_unspell(text_before(spelling, space), bytes);
    long second = first > 0 ? bpe_unspell(text_from(spelling, space + 1), bytes + first) : -1;
    if (second <= 0)
        return false;
    const Word *left = find_word(bpe, (Text){bytes, (size_t)first});
    const Word *right = find_word(bpe, (Text){bytes + first, (size_t)second});
    const Word *whole = find_word(bpe, (Text){bytes, (size_t)(first + second)});
    if (!left->length || !right->length || !whole->length)
        return false;
    *find_merge(bpe, left->token, right->token) = (Merge){left->token, right->token, rank, whole->token};
    return true;
}

static bool add_merges(Bpe *bpe, const Vocabulary *vocabulary, Error *error) {
    for (int i = 0; i < vocabulary->merge_count; i++)
        if (!add_merge(bpe, vocabulary->merges[i], (uint32_t)i + 1))
            return error_set(error, ERROR_INVALID, "merge %d is not two tokens that make a third", i);
    return true;
}

static void find_reachable(Bpe *bpe) {
    TokenList tokens = {0};
    for (Word *word = bpe->words; word <= bpe->words + bpe->word_mask; word++) {
        tokens.count = 0;
        if (word->length)
            merge_piece(bpe, bpe->bytes[word->token], &tokens);
        word->is_reachable = tokens.count == 1;
    }
    token_list_free(&tokens);
}

Bpe *bpe_open(const Vocabulary *vocabulary, const Text *bytes, Error *error) {
    Bpe *bpe = memory_zeroed(1, sizeof *bpe);
    bpe->bytes = bytes;
    bpe->word_mask = table_size(vocabulary->token_count) - 1;
    bpe->merge_mask = table_size(vocabulary->merge_count) - 1;
    bpe->words = new_table((bpe->word_mask + 1) * sizeof *bpe->words);
    bpe->merges = new_table((bpe->merge_mask + 1) * sizeof *bpe->merges);
    if (!add_words(bpe, vocabulary, error) || !add_merges(bpe, vocabulary, error)) {
        bpe_close(bpe);
        return NULL;
    }
    find_reachable(bpe);
    return bpe;
}

void bpe_close(Bpe *bpe) {
    if (!bpe)
        return;
    free(bpe->words);
    free(bpe->merges);
    free(bpe);
}
