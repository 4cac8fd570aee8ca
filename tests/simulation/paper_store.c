#include "tests/simulation/paper_store.h"

#include "statestore/client/internal.h"
#include "statestore/eviction.h"
#include "tests/simulation/workload.h"

#include <bsd/sys/tree.h>
#include <sys/param.h>

typedef struct Entry {
    RB_ENTRY(Entry) by_rank, by_prefix;
    uint64_t prefix; // its last token and its position, which name it
    uint64_t rank, hits;
    int32_t last_block; // of those that it shares, or 0
    size_t own_bytes;   // the state, and the blocks after those
} Entry;

typedef struct {
    int32_t parent, references; // from checkpoints that end in it, and from blocks that follow it
} SharedBlock;

struct PaperStore {
    PaperStoreOptions options;
    PaperStoreCounts counts;
    RB_HEAD(Ranks, Entry) ranks;
    RB_HEAD(Prefixes, Entry) prefixes;
    SharedBlock *blocks; // by token
    uint32_t reply_count;
};

static int compare_prefixes(const Entry *a, const Entry *b) {
    return (a->prefix > b->prefix) - (a->prefix < b->prefix);
}

static int compare_ranks(const Entry *a, const Entry *b) {
    return a->rank == b->rank ? compare_prefixes(a, b) : a->rank > b->rank ? 1 : -1;
}

RB_GENERATE_INTERNAL(Ranks, Entry, by_rank, compare_ranks, __attribute__((unused)) static)
RB_GENERATE_INTERNAL(Prefixes, Entry, by_prefix, compare_prefixes, __attribute__((unused)) static)

static uint64_t prefix_of(int32_t last_token, int position) {
    return (uint64_t)last_token << 32 | (uint32_t)position;
}

static int32_t last_token(const Block *block) {
    return block->tokens[block->token_count - 1];
}

static Entry *find_entry(PaperStore *store, const Checkpoint *checkpoint) {
    Entry wanted = {.prefix =
                        prefix_of(last_token(checkpoint->blocks[checkpoint->block_count - 1]), checkpoint->position)};
    return RB_FIND(Prefixes, &store->prefixes, &wanted);
}

static Digest digest_of(int32_t token) {
    Digest digest = {0};
    memcpy(digest.bytes, &token, sizeof token);
    return digest;
}

static void rank(PaperStore *store, Entry *entry) {
    uint64_t written = store->counts.written_bytes;
    entry->rank = store->options.is_plain_lru ? written : eviction_rank(written, store->options.capacity, entry->hits);
    RB_INSERT(Ranks, &store->ranks, entry);
}

static void touch(PaperStore *store, Entry *entry, bool is_hit) {
    RB_REMOVE(Ranks, &store->ranks, entry);
    entry->hits += is_hit;
    rank(store, entry);
}

static void evict(PaperStore *store) {
    Entry *entry = RB_MIN(Ranks, &store->ranks);
    RB_REMOVE(Ranks, &store->ranks, entry);
    RB_REMOVE(Prefixes, &store->prefixes, entry);
    store->counts.used_bytes -= entry->own_bytes;
    for (int32_t block = entry->last_block; block && --store->blocks[block].references == 0;
         block = store->blocks[block].parent)
        store->counts.used_bytes -= BLOCK_TOKENS * store->options.token_bytes;
    free(entry);
}

static void count_lookup(PaperStore *store, int token_count) {
    store->counts.lookups++;
    store->counts.lookup_bytes += (uint64_t)token_count * sizeof(int32_t);
}

// The digests lie behind the holding, and are freed with it.
static void add_found(Job *job, int position) {
    Holding *holding = memory_zeroed(1, sizeof *holding + (size_t)blocks_for(position) * sizeof(Digest));
    Digest *digests = (Digest *)(holding + 1);
    for (int i = 0; i < position / BLOCK_TOKENS; i++)
        digests[i] = digest_of(job->tokens[i * BLOCK_TOKENS]);
    job->found.checkpoints[job->found.count++] =
        (StoreCheckpoint){{{0}}, position, blocks_for(position), digests, holding};
}

static void find(PaperStore *store, Job *job) {
    count_lookup(store, job->token_count);
    for (int block = blocks_for(job->token_count) - 1; block >= job->after / BLOCK_TOKENS; block--) {
        int32_t token = job->tokens[block * BLOCK_TOKENS];
        Entry *beyond =
            RB_NFIND(Prefixes, &store->prefixes, &(Entry){.prefix = prefix_of(token, job->token_count + 1)});
        for (Entry *entry = beyond ? RB_PREV(Prefixes, &store->prefixes, beyond) : RB_MAX(Prefixes, &store->prefixes);
             entry && entry->prefix > prefix_of(token, job->after) && job->found.count < STORE_MAX_FOUND;
             entry = RB_PREV(Prefixes, &store->prefixes, entry))
            add_found(job, (int)(uint32_t)entry->prefix);
    }
}

size_t job_bytes(const Job *job, size_t state_bytes, size_t token_bytes) {
    size_t tokens = 0;
    for (int i = 0; i < job->checkpoint->block_count; i++)
        tokens += job->skip_blocks[i] ? 0 : (size_t)job->checkpoint->blocks[i]->token_count;
    return state_bytes + tokens * token_bytes;
}

static void fetch(PaperStore *store, Job *job) {
    Entry *entry = find_entry(store, job->checkpoint);
    if (!entry) {
        job->error.status = ERROR_NOT_FOUND;
        return;
    }
    touch(store, entry, true);
    job->traffic.bytes = job_bytes(job, store->options.state_bytes, store->options.token_bytes);
    store->counts.fetched_bytes += job->traffic.bytes;
}

// Returns the bytes of those that were lacking.
static size_t share_blocks(PaperStore *store, Block *const *blocks, int count) {
    int first = count;
    while (first > 0 && store->blocks[last_token(blocks[first - 1])].references++ == 0)
        first--;
    for (int i = MAX(first, 1); i < count; i++)
        store->blocks[last_token(blocks[i])].parent = last_token(blocks[i - 1]);
    return (size_t)(count - first) * BLOCK_TOKENS * store->options.token_bytes;
}

static void put(PaperStore *store, Job *job) {
    const Checkpoint *checkpoint = job->checkpoint;
    count_lookup(store, checkpoint->position);
    Entry *entry = find_entry(store, checkpoint);
    if (entry) {
        touch(store, entry, false);
        return;
    }
    int shared = 0;
    for (; shared < checkpoint->position / BLOCK_TOKENS && last_token(checkpoint->blocks[shared]) != REPLY_TOKEN;
         shared++)
        job->digests[shared] = digest_of(last_token(checkpoint->blocks[shared]));
    int32_t last = last_token(checkpoint->blocks[checkpoint->block_count - 1]);
    entry = memory_alloc(1, sizeof *entry);
    *entry = (Entry){
        // Replies differ, so each has a name of its own, past any position.
        .prefix = prefix_of(last, last == REPLY_TOKEN ? -(int)++store->reply_count : checkpoint->position),
        .last_block = shared ? last_token(checkpoint->blocks[shared - 1]) : 0,
        .own_bytes = store->options.state_bytes +
                     (size_t)(checkpoint->position - shared * BLOCK_TOKENS) * store->options.token_bytes,
    };
    job->traffic.bytes = entry->own_bytes + share_blocks(store, checkpoint->blocks, shared);
    store->counts.written_bytes += job->traffic.bytes;
    store->counts.used_bytes += job->traffic.bytes;
    RB_INSERT(Prefixes, &store->prefixes, entry);
    rank(store, entry);
    while (store->counts.used_bytes > store->options.capacity)
        evict(store);
}

void paper_store_run(PaperStore *store, Job *job) {
    (job->kind == JOB_FIND ? find : job->kind == JOB_FETCH ? fetch : put)(store, job);
}

PaperStore *paper_store_create(const PaperStoreOptions *options) {
    PaperStore *store = memory_alloc(1, sizeof *store);
    *store = (PaperStore){*options, .blocks = memory_zeroed((size_t)options->vocabulary_size, sizeof(SharedBlock))};
    return store;
}

void paper_store_destroy(PaperStore *store) {
    while (!RB_EMPTY(&store->ranks))
        evict(store);
    assert(store->counts.used_bytes == 0);
    free(store->blocks);
    free(store);
}

PaperStoreCounts paper_store_counts(const PaperStore *store) {
    return store->counts;
}
