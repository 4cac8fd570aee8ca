#include "engine/cuda/batch.h"

#include "engine/cuda/arena.h"

#include <sys/param.h>

enum {
    DECODE_BLOCKS_PER_MULTIPROCESSOR = 2,
    LEAST_PREFILL_SPAN = 256, // positions that are worth a block of their own
    MAX_PREFILL_SPLITS = 32,
};

static int group_size(const Shape *shape) {
    return shape->query_heads / shape->kv_heads;
}

static int length_of(const StepItem *item) {
    return item->position + item->token_count;
}

// A few rows fill the card once; many are cut finely enough to even out their depths.
static int decode_work_count(const BatchContext *context, int decodes) {
    int wave = MAX(DECODE_BLOCKS_PER_MULTIPROCESSOR * context->multiprocessors / context->shape->kv_heads, 32);
    return decodes == 0 ? 0 : decodes <= wave / 4 ? wave : decodes + 2 * wave;
}

static int tile_count(const Shape *shape, int tokens) {
    return howmany(tokens * group_size(shape), ATTENTION_TILE_PAIRS);
}

BatchCounts batch_limits(const BatchContext *context, const EnginePlan *plan) {
    int tiles = tile_count(context->shape, plan->step_tokens) + plan->slots;
    return (BatchCounts){
        .rows = plan->step_tokens,
        .decodes = plan->slots,
        .prompts = plan->slots,
        .chunks = MIN(plan->step_tokens, plan->step_tokens / CHUNK_TOKENS + plan->slots * (MAX_CAPTURES + 1)),
        .draws = plan->slots,
        .masks = plan->slots,
        .decode_work = decode_work_count(context, plan->slots),
        .prefill_work = tiles + MAX_PARTIALS,
        .table_entries = plan->slots * howmany(plan->context, BLOCK_TOKENS),
    };
}

BatchTables batch_tables(const BatchCounts *counts, uint8_t *base) {
    Arena arena = {base, 0};
    BatchTables tables;
    ARENA_TAKE(&arena, tables.rows, counts->rows);
    ARENA_TAKE(&arena, tables.draws, counts->draws);
    ARENA_TAKE(&arena, tables.drawn_rows, counts->draws);
    ARENA_TAKE(&arena, tables.decode_work, counts->decode_work);
    ARENA_TAKE(&arena, tables.prefill_work, counts->prefill_work);
    ARENA_TAKE(&arena, tables.prompts, counts->prompts);
    ARENA_TAKE(&arena, tables.chunks, counts->chunks);
    ARENA_TAKE(&arena, tables.tables, counts->table_entries);
    tables.bytes = arena.used;
    return tables;
}

typedef struct {
    const BatchContext *context;
    int decode_span;    // positions in one piece of a decode's attention
    int prefill_splits; // pieces of a prompt's, at most
    BatchTables tables; // all NULL while counting
    BatchCounts counts;
    int partials;
} Builder;

#define APPEND(builder, table, count, ...)                                                                             \
    ((builder)->tables.table ? (void)((builder)->tables.table[(builder)->counts.count] = (__VA_ARGS__)) : (void)0,     \
     (builder)->counts.count++)

static void add_rows(Builder *builder, const StepItem *item, int pieces) {
    Row row = {.table = builder->counts.table_entries,
               .state = item->state,
               .capture = item->capture_count ? item->captures[0].state : -1,
               .partial_count = pieces};
    for (int i = 0; i < item->token_count; i++, builder->partials += pieces) {
        row.token = item->tokens[i];
        row.position = item->position + i;
        row.first_partial = builder->partials;
        APPEND(builder, rows, rows, row);
    }
    if (pieces)
        builder->counts.merged_rows = builder->counts.rows;
    int blocks = howmany(length_of(item), BLOCK_TOKENS);
    if (builder->tables.tables)
        memcpy(builder->tables.tables + builder->counts.table_entries, item->blocks, blocks * sizeof *item->blocks);
    builder->counts.table_entries += blocks;
}

static void add_decode(Builder *builder, const StepItem *item) {
    int span = builder->decode_span, pieces = howmany(length_of(item), span);
    AttentionWork work = {.row = builder->counts.rows, .count = 1, .table = builder->counts.table_entries};
    for (; work.split < pieces; work.split++) {
        work.begin = work.split * span;
        work.end = MIN(work.begin + span, length_of(item));
        APPEND(builder, decode_work, decode_work, work);
    }
    add_rows(builder, item, pieces);
    builder->counts.decodes++;
}

static void add_chunks(Builder *builder, const StepItem *item) {
    Prompt prompt = {builder->counts.rows, item->token_count, item->position, item->state, builder->counts.chunks, 0};
    const Capture *capture = item->captures, *last = item->captures + item->capture_count;
    for (int first = 0, end; first < item->token_count; first = end, prompt.chunk_count++) {
        end = MIN(first + CHUNK_TOKENS, capture < last ? capture->tokens : item->token_count);
        int state = capture < last && capture->tokens == end ? capture++->state : -1;
        APPEND(builder, chunks, chunks, (Chunk){prompt.row + first, end - first, builder->counts.prompts, state});
    }
    APPEND(builder, prompts, prompts, prompt);
}

// Only the positions before the prompt are shared out, so that every piece has some for every tile.
static void add_prompt(Builder *builder, const StepItem *item) {
    const Shape *shape = builder->context->shape;
    int span = roundup(MAX(howmany(length_of(item), builder->prefill_splits), LEAST_PREFILL_SPAN), ATTENTION_SPAN);
    int pieces = item->position / span + 1;
    AttentionWork work = {builder->counts.rows, item->token_count, .table = builder->counts.table_entries};
    // The last tiles see the most, so they start first.
    for (int tile = tile_count(shape, item->token_count) - 1; tile >= 0; tile--) {
        work.first_pair = tile * ATTENTION_TILE_PAIRS;
        int tokens = MIN(howmany(work.first_pair + ATTENTION_TILE_PAIRS, group_size(shape)), item->token_count);
        for (work.split = 0; work.split < pieces; work.split++) {
            work.begin = work.split * span;
            work.end = work.split == pieces - 1 ? item->position + tokens : work.begin + span;
            APPEND(builder, prefill_work, prefill_work, work);
        }
    }
    add_chunks(builder, item);
    add_rows(builder, item, pieces > 1 ? pieces : 0);
}

static void add_draw(Builder *builder, const StepItem *item) {
    const SamplerSettings *settings = &builder->context->samplers[item->sampler];
    if (builder->tables.drawn_rows)
        builder->tables.drawn_rows[builder->counts.draws] = builder->counts.rows - 1;
    int mask = item->mask ? builder->counts.masks++ : -1;
    APPEND(builder, draws, draws,
           (Draw){settings->sampling, length_of(item), settings->has_history ? item->sampler : -1, mask});
}

static void add_items(Builder *builder, const StepItem *items, int item_count, int decodes) {
    for (int i = 0; i < item_count; i++) {
        (i < decodes ? add_decode : add_prompt)(builder, &items[i]);
        if (items[i].sampler >= 0)
            add_draw(builder, &items[i]);
    }
    while (builder->counts.decode_work < decode_work_count(builder->context, decodes))
        APPEND(builder, decode_work, decode_work, (AttentionWork){0});
}

BatchCounts batch_build(const BatchContext *context, const StepItem *items, int item_count, uint8_t *base) {
    int decodes = 0, tiles = 0, prompt_rows = 0;
    int64_t positions = 0;
    for (; decodes < item_count && items[decodes].token_count == 1; decodes++)
        positions += length_of(&items[decodes]);
    for (int i = decodes; i < item_count; i++) {
        tiles += tile_count(context->shape, items[i].token_count);
        prompt_rows += items[i].token_count;
    }
    Builder builder = {.context = context};
    int decode_work = decode_work_count(context, decodes);
    if (decodes)
        builder.decode_span = (int)roundup(howmany(positions, decode_work - decodes), ATTENTION_SPAN);
    if (tiles) {
        int splits = MIN(context->multiprocessors / (tiles * context->shape->kv_heads), MAX_PREFILL_SPLITS);
        builder.prefill_splits = MAX(MIN(splits, (MAX_PARTIALS - decode_work) / prompt_rows), 1);
    }
    Builder counter = builder;
    add_items(&counter, items, item_count, decodes);
    builder.tables = batch_tables(&counter.counts, base);
    add_items(&builder, items, item_count, decodes);
    return builder.counts;
}
