#include "engine/cuda/batch.h"

#include "engine/cuda/arena.h"

#include <sys/param.h>

enum {
    DECODE_BLOCKS_PER_MULTIPROCESSOR = 2,
    LEAST_PREFILL_SPAN = 256, // positions that are worth a block of their own
    MAX_PREFILL_SPLITS = 32,
    PREFILL_PARTIALS = 3072, // pieces of the prompts' rows in one step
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
    int work = decode_work_count(context, plan->slots), each = 1 + plan->drafts;
    return (BatchCounts){
        .rows = plan->step_tokens,
        .decodes = plan->slots,
        .prompts = plan->slots,
        .chunks = MIN(plan->step_tokens, plan->step_tokens / CHUNK_TOKENS + plan->slots * (MAX_CAPTURES + 1)),
        .tips = plan->slots * (MAX_CAPTURES + 1),
        .draws = MIN(plan->step_tokens, plan->slots * each),
        .masks = plan->slots,
        .draft_masks = plan->slots * plan->drafts,
        .decode_work = work * each,
        .prefill_work = tiles + PREFILL_PARTIALS,
        .partials = work * each + PREFILL_PARTIALS,
        .table_entries = plan->slots * howmany(plan->context, BLOCK_TOKENS),
        .passes = plan->drafts,
        .pass_work = work,
    };
}

static PassTables take_pass(Arena *arena, int rows, int draws, int work) {
    PassTables pass;
    ARENA_TAKE(arena, pass.rows, rows);
    ARENA_TAKE(arena, pass.draws, draws);
    ARENA_TAKE(arena, pass.decode_work, work);
    return pass;
}

BatchTables batch_tables(const BatchCounts *counts, uint8_t *base) {
    Arena arena = {base, 0};
    BatchTables tables = {take_pass(&arena, counts->rows, counts->draws, counts->decode_work)};
    for (int pass = 0; pass < counts->passes; pass++)
        tables.passes[pass] = take_pass(&arena, counts->decodes, counts->decodes, counts->pass_work);
    ARENA_TAKE(&arena, tables.tokens, counts->rows);
    ARENA_TAKE(&arena, tables.drawn_rows, counts->draws);
    ARENA_TAKE(&arena, tables.tips, counts->tips);
    ARENA_TAKE(&arena, tables.prefill_work, counts->prefill_work);
    ARENA_TAKE(&arena, tables.prompts, counts->prompts);
    ARENA_TAKE(&arena, tables.chunks, counts->chunks);
    ARENA_TAKE(&arena, tables.tables, counts->table_entries);
    ARENA_TAKE(&arena, tables.filled, counts->table_entries - counts->decode_entries);
    tables.bytes = arena.used;
    return tables;
}

typedef struct {
    const BatchContext *context;
    int decode_spans[MAX_DRAFTS + 1]; // positions in one piece of attention, for a token and each draft after it
    int prefill_splits;               // pieces of a prompt's, at most
    BatchTables tables;               // all NULL while counting
    uint32_t *masks;                  // likewise
    int first_draft_mask;
    BatchCounts counts;
    int pass_work[MAX_DRAFTS]; // so far
} Builder;

#define PUT(table, index, ...) ((table) ? (void)((table)[index] = (__VA_ARGS__)) : (void)0)
#define APPEND(builder, table, count, ...)                                                                             \
    (PUT((builder)->tables.table, (builder)->counts.count, __VA_ARGS__), (builder)->counts.count++)

// `offset` tokens into the item, whose first row is the builder's next.
static Row row_of(const Builder *builder, const StepItem *item, int offset) {
    return (Row){item->position + offset, builder->counts.table_entries, builder->counts.rows + offset,
                 offset ? -1 : item->state};
}

// Where the item's own mask goes, or -1.
static int own_mask(const Builder *builder, const StepItem *item) {
    return item->mask && item->sampler >= 0 ? builder->counts.masks * batch_mask_words(builder->context) : -1;
}

static Draw draw_after(const Builder *builder, const StepItem *item, const Row *row, bool is_wanted) {
    const SamplerSettings *settings = &builder->context->samplers[item->sampler];
    int drafts = item->draft_count ? row->position - item->position : 0;
    return (Draw){settings->sampling,
                  row->position + 1,
                  settings->has_history ? item->sampler : -1,
                  drafts ? -1 : own_mask(builder, item),
                  row->token,
                  drafts,
                  is_wanted};
}

static void add_draw(Builder *builder, const StepItem *item, const Row *row) {
    Draw draw = draw_after(builder, item, row, item->draft_count == 0);
    if (item->mask && draw.drafts)
        draw.mask = (builder->first_draft_mask + builder->counts.draft_masks++) * batch_mask_words(builder->context);
    PUT(builder->tables.drawn_rows, builder->counts.draws, row->token);
    APPEND(builder, trunk.draws, draws, draw);
}

static void finish_item(Builder *builder, const StepItem *item) {
    int blocks = howmany(length_of(item) + item->draft_count, BLOCK_TOKENS), mask = own_mask(builder, item);
    if (builder->tables.tables) {
        memcpy(builder->tables.tables + builder->counts.table_entries, item->blocks, blocks * sizeof *item->blocks);
        memcpy(builder->tables.tokens + builder->counts.rows, item->tokens, item->token_count * sizeof *item->tokens);
        if (mask >= 0)
            memcpy(builder->masks + mask, item->mask, batch_mask_words(builder->context) * sizeof *item->mask);
    }
    builder->counts.table_entries += blocks;
    builder->counts.masks += mask >= 0;
    builder->counts.rows += item->token_count + item->draft_count;
}

// Cuts a row's attention into pieces from work[first] on. The pieces' results have the same numbers.
static int put_decode_row(const PassTables *pass, int index, Row row, int span, int first) {
    row.first_partial = first;
    for (int begin = 0; begin <= row.position; begin += span, row.partial_count++)
        PUT(pass->decode_work, first + row.partial_count,
            (AttentionWork){index, 1, 0, begin, MIN(begin + span, row.position + 1), row.partial_count, row.table});
    PUT(pass->rows, index, row);
    return row.partial_count;
}

static void add_decode(Builder *builder, const StepItem *item) {
    BatchCounts *counts = &builder->counts;
    APPEND(builder, tips, tips,
           (Tip){counts->rows, item->draft_count, item->position, item->state,
                 item->capture_count ? item->captures[0].state : -1, counts->draws});
    for (int offset = 0; offset <= item->draft_count; offset++) {
        Row row = row_of(builder, item, offset);
        counts->decode_work +=
            put_decode_row(&builder->tables.trunk, row.token, row, builder->decode_spans[offset], counts->decode_work);
        if (item->sampler >= 0)
            add_draw(builder, item, &row);
    }
    // An item that wants no more drafts marks time at its last position, whose KV the trunk's h replaces anyway.
    for (int index = 0; index < counts->passes; index++) {
        const PassTables *pass = &builder->tables.passes[index];
        Row row = row_of(builder, item, MIN(index, item->draft_count));
        builder->pass_work[index] +=
            put_decode_row(pass, counts->decodes, row, builder->decode_spans[index], builder->pass_work[index]);
        PUT(pass->draws, counts->decodes,
            index < item->draft_count ? draw_after(builder, item, &row, true) : (Draw){.history = -1, .mask = -1});
    }
    finish_item(builder, item);
    counts->decodes++;
    counts->decode_entries = counts->table_entries;
    counts->merged_rows = counts->rows;
    counts->partials = counts->decode_work;
}

static void add_tip(Builder *builder, int tokens, int state) {
    APPEND(builder, tips, tips, (Tip){builder->counts.rows + tokens - 1, .state = state, .capture = -1});
}

static void add_chunks(Builder *builder, const StepItem *item) {
    Prompt prompt = {builder->counts.rows, item->token_count, item->position, item->state, builder->counts.chunks, 0};
    const Capture *capture = item->captures, *last = item->captures + item->capture_count;
    for (int first = 0, end; first < item->token_count; first = end, prompt.chunk_count++) {
        end = MIN(first + CHUNK_TOKENS, capture < last ? capture->tokens : item->token_count);
        int state = capture < last && capture->tokens == end ? capture++->state : -1;
        APPEND(builder, chunks, chunks, (Chunk){prompt.row + first, end - first, builder->counts.prompts, state});
        if (state >= 0)
            add_tip(builder, end, state);
    }
    add_tip(builder, item->token_count, item->state);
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
    Row row = {0};
    for (int offset = 0; offset < item->token_count; offset++) {
        row = row_of(builder, item, offset);
        row.first_partial = builder->counts.partials;
        builder->counts.partials += row.partial_count = pieces > 1 ? pieces : 0;
        PUT(builder->tables.trunk.rows, row.token, row);
    }
    if (item->sampler >= 0)
        add_draw(builder, item, &row);
    int entry = builder->counts.table_entries - builder->counts.decode_entries;
    for (int left = length_of(item); left > 0; left -= BLOCK_TOKENS, entry++)
        PUT(builder->tables.filled, entry, MIN(left, BLOCK_TOKENS));
    finish_item(builder, item);
    builder->counts.merged_rows = pieces > 1 ? builder->counts.rows : builder->counts.merged_rows;
}

// Work that is left over is empty, so that its amount depends only on the numbers of decodes and drafts.
static void add_items(Builder *builder, const StepItem *items, int item_count, int decodes) {
    BatchCounts *counts = &builder->counts;
    for (int i = 0; i < decodes; i++)
        add_decode(builder, &items[i]);
    for (int i = decodes; i < item_count; i++)
        add_prompt(builder, &items[i]);
    while (counts->decode_work < counts->pass_work * (1 + counts->passes))
        APPEND(builder, trunk.decode_work, decode_work, (AttentionWork){0});
    for (int pass = 0; pass < counts->passes; pass++)
        for (int index = builder->pass_work[pass]; index < counts->pass_work; index++)
            PUT(builder->tables.passes[pass].decode_work, index, (AttentionWork){0});
}

// Returns the number of decodes. A draft's pieces are those of a plain step at its position, and so are its bits.
static int plan_decodes(Builder *builder, const StepItem *items, int item_count) {
    BatchCounts *counts = &builder->counts;
    int decodes = 0, vocabulary = builder->context->shape->vocabulary_size;
    int64_t positions = 0;
    for (const StepItem *item = items; decodes < item_count && item->token_count == 1; item++, decodes++) {
        positions += length_of(item);
        counts->passes = MAX(counts->passes, item->draft_count);
        if (item->draft_count)
            counts->draft_vocabulary =
                MAX(counts->draft_vocabulary,
                    item->draft_vocabulary ? MIN(item->draft_vocabulary, vocabulary) : vocabulary);
    }
    counts->pass_work = decode_work_count(builder->context, decodes);
    for (int offset = 0; offset <= counts->passes; offset++, positions += decodes)
        builder->decode_spans[offset] =
            (int)roundup(howmany(positions, MAX(counts->pass_work - decodes, 1)), ATTENTION_SPAN);
    return decodes;
}

static int prefill_splits(const BatchContext *context, const StepItem *prompts, int count) {
    int tiles = 0, rows = 0;
    for (int i = 0; i < count; i++) {
        tiles += tile_count(context->shape, prompts[i].token_count);
        rows += prompts[i].token_count;
    }
    int splits = MIN(context->multiprocessors / MAX(tiles * context->shape->kv_heads, 1), MAX_PREFILL_SPLITS);
    return MAX(MIN(splits, PREFILL_PARTIALS / MAX(rows, 1)), 1);
}

BatchCounts batch_build(const BatchContext *context, const StepItem *items, int item_count, uint8_t *base,
                        uint32_t *masks) {
    Builder builder = {.context = context};
    int decodes = plan_decodes(&builder, items, item_count);
    builder.prefill_splits = prefill_splits(context, items + decodes, item_count - decodes);
    Builder counter = builder;
    add_items(&counter, items, item_count, decodes);
    builder.tables = batch_tables(&counter.counts, base);
    builder.masks = masks;
    builder.first_draft_mask = counter.counts.masks;
    add_items(&builder, items, item_count, decodes);
    return builder.counts;
}

// From a refused draft on, the masks are empty. Those rows then yield no token, so their drafts are not accepted.
void batch_mask_drafts(const BatchContext *context, const StepItem *items, const BatchCounts *counts,
                       const BatchTables *tables, uint32_t *masks) {
    size_t size = batch_mask_words(context) * sizeof *masks;
    for (int i = 0; i < counts->decodes; i++) {
        const StepItem *item = &items[i];
        const Tip *tip = &tables->tips[i];
        const uint32_t *mask = item->mask;
        for (int count = 1; item->mask && count <= item->draft_count; count++) {
            uint32_t *place = masks + tables->trunk.draws[tip->draw + count].mask;
            mask = mask ? item->mask_after(item->mask_context, tables->tokens + tip->row + 1, count) : NULL;
            if (mask)
                memcpy(place, mask, size);
            else
                memset(place, 0, size);
        }
    }
}
