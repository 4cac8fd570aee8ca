#include "tests/simulation/workload.h"

#include "engine/layout.h"
#include "engine/sampling.h"

#include <sys/param.h>

enum { PARTS = MOONCAKE_BLOCK_TOKENS / BLOCK_TOKENS, SPREAD_MS = 60000 };

typedef struct {
    int64_t id;
    const int64_t *parent; // NULL for a first block
    size_t header_from;    // the first request whose last header comes after this block, counting from 1; or 0
} TraceBlock;

typedef struct {
    double delay_ms;
    size_t next;
} Copy;

struct Workload {
    const MooncakeTrace *trace;
    ARRAY(TraceBlock) blocks; // by id
    Copy *copies;
    int copy_count, current;
    size_t turns_left;
    uint64_t seed;
    Turn turn;
};

static int by_id(const void *left, const void *right) {
    int64_t a = ((const TraceBlock *)left)->id, b = ((const TraceBlock *)right)->id;
    return (a > b) - (a < b);
}

static TraceBlock *find_block(const Workload *workload, int64_t id) {
    return bsearch(&(TraceBlock){id}, workload->blocks.items, workload->blocks.count, sizeof(TraceBlock), by_id);
}

static bool index_blocks(Workload *workload, Error *error) {
    const MooncakeTrace *trace = workload->trace;
    for (const MooncakeRequest *request = trace->items; request < trace->items + trace->count; request++)
        for (int i = 0; i < request->block_count; i++)
            array_push(&workload->blocks, (TraceBlock){request->block_ids[i], i ? &request->block_ids[i - 1] : NULL});
    if (workload->blocks.count == 0)
        return error_set(error, ERROR_INVALID, "the trace is empty");
    TraceBlock *blocks = workload->blocks.items, *last = blocks;
    qsort(blocks, workload->blocks.count, sizeof *blocks, by_id);
    for (const TraceBlock *block = blocks; block < blocks + workload->blocks.count; block++) {
        if (block->id != last->id)
            *++last = *block;
        else if (block->parent && last->parent ? *block->parent != *last->parent : block->parent != last->parent)
            return error_set(error, ERROR_INVALID, "the trace has the id %lld after different prefixes",
                             (long long)block->id);
    }
    workload->blocks.count = (size_t)(last - blocks) + 1;
    for (size_t i = trace->count; i-- > 0;)
        if (trace->items[i].block_count > 2)
            find_block(workload, trace->items[i].block_ids[trace->items[i].block_count - 2])->header_from = i + 1;
    return workload->blocks.count * PARTS * (size_t)workload->copy_count < INT32_MAX ||
           error_set(error, ERROR_LIMIT, "so many copies of the trace have more blocks than there are token ids");
}

Workload *workload_create(const MooncakeTrace *trace, int copies, uint64_t seed, Error *error) {
    Workload *workload = memory_alloc(1, sizeof *workload);
    *workload = (Workload){trace, .copies = memory_alloc((size_t)copies, sizeof(Copy)), .copy_count = copies,
                           .turns_left = trace->count * (size_t)copies, .seed = mix_bits(seed)};
    if (!index_blocks(workload, error)) {
        workload_destroy(workload);
        return NULL;
    }
    for (int i = 0; i < copies; i++)
        workload->copies[i] = (Copy){(double)(mix_bits(workload->seed + i) % SPREAD_MS) - trace->items[0].arrival_ms};
    return workload;
}

void workload_destroy(Workload *workload) {
    array_free(&workload->blocks);
    array_free(&workload->turn.tokens);
    array_free(&workload->turn.waypoints);
    free(workload->copies);
    free(workload);
}

int workload_vocabulary_size(const Workload *workload) {
    return 1 + (int)workload->blocks.count * PARTS * workload->copy_count;
}

static void add_waypoint(Workload *workload, int position) {
    Turn *turn = &workload->turn;
    array_push(&turn->waypoints, (Waypoint){mix_bits(workload->seed + turn->tokens.items[position - 1]), position});
}

static void render(Workload *workload, int copy, size_t number) {
    const MooncakeRequest *request = &workload->trace->items[number];
    Turn *turn = &workload->turn;
    turn->tokens.count = turn->waypoints.count = 0;
    array_reserve(&turn->tokens, (size_t)request->block_count * MOONCAKE_BLOCK_TOKENS);
    for (int i = 0; i < request->block_count; i++) {
        const TraceBlock *block = find_block(workload, request->block_ids[i]);
        size_t place = (i ? copy * workload->blocks.count : 0) + (size_t)(block - workload->blocks.items);
        int32_t *tokens = turn->tokens.items + i * MOONCAKE_BLOCK_TOKENS, first = 1 + (int32_t)place * PARTS;
        for (int j = 0; j < MOONCAKE_BLOCK_TOKENS; j++)
            tokens[j] = first + j / BLOCK_TOKENS;
        if (block->header_from && block->header_from <= number + 1 && i < request->block_count - 1)
            add_waypoint(workload, (i + 1) * MOONCAKE_BLOCK_TOKENS);
    }
    if (request->block_count <= 2)
        add_waypoint(workload, request->input_tokens);
    turn->tokens.count = (size_t)request->input_tokens;
    turn->system_end = request->block_count > 1 ? MOONCAKE_BLOCK_TOKENS : 0;
    turn->reply_tokens = MAX(request->output_tokens, 1);
}

const Turn *workload_next(Workload *workload, double now) {
    for (int tried = 0; tried < workload->copy_count; tried++) {
        Copy *copy = &workload->copies[workload->current];
        if (copy->next < workload->trace->count &&
            workload->trace->items[copy->next].arrival_ms + copy->delay_ms <= now * 1000) {
            render(workload, workload->current, copy->next++);
            workload->turns_left--;
            return &workload->turn;
        }
        workload->current = (workload->current + 1) % workload->copy_count;
    }
    return NULL;
}

bool workload_is_over(const Workload *workload) {
    return workload->turns_left == 0;
}
