#include "engine/cuda/workspace.h"

#include <sys/param.h>

enum { SPLIT_ROWS = 2048 }; // what small steps may use for the splits of a product

static Partials take_output(Arena *arena, size_t rows, int columns) {
    Partials output = {.stride = roundup(columns, UNIT_ROWS), .splits = 1};
    ARENA_TAKE(arena, output.values, rows * output.stride);
    return output;
}

static void take_for_mixers(Workspace *space, Arena *arena, const Shape *shape, const BatchCounts *limits) {
    size_t rows = limits->rows;
    int values = shape->gdn_value_heads * GDN_HEAD_SIZE, queries = shape->query_heads * HEAD_SIZE;
    space->projection = take_output(arena, rows,
                                    MAX(gdn_conv_channels(shape) + values + 2 * shape->gdn_value_heads,
                                        2 * queries + 2 * shape->kv_heads * HEAD_SIZE));
    ARENA_TAKE(arena, space->mixed, rows * MAX(values, queries));
    ARENA_TAKE(arena, space->readers, (size_t)shape->gdn_layer_count * limits->decodes * 2 * shape->gdn_key_heads);
    ARENA_TAKE(arena, space->convolved, rows * gdn_conv_channels(shape));
    ARENA_TAKE(arena, space->factors, (size_t)limits->chunks * shape->gdn_value_heads);
    ARENA_TAKE(arena, space->gdn_outputs, rows * values);
    ARENA_TAKE(arena, space->rotations, rows * ROTARY_SIZE);
    ARENA_TAKE(arena, space->queries, rows * queries);
    ARENA_TAKE(arena, space->partials, (size_t)limits->partials * queries);
    ARENA_TAKE(arena, space->partial_sums, (size_t)limits->partials * shape->query_heads * 2);
}

static void take_for_experts(Workspace *space, Arena *arena, const Shape *shape, size_t rows) {
    size_t slots = rows * shape->experts_used;
    space->router = take_output(arena, space->split_rows, shape->expert_count + 1);
    ARENA_TAKE(arena, space->routing.tiles, shape->expert_count + slots / MATVEC_TOKENS);
    ARENA_TAKE(arena, space->routing.members, rows * shape->expert_count);
    ARENA_TAKE(arena, space->routing.counts, MAX_EXPERTS + 1);
    ARENA_TAKE(arena, space->routing.weights, slots + rows);
    ARENA_TAKE(arena, space->expert_hidden, slots * shape->expert_width);
    ARENA_TAKE(arena, space->expert_outputs, slots * shape->width);
}

Workspace workspace_take(Arena *arena, const Shape *shape, const EnginePlan *plan, const BatchCounts *limits,
                         const Queue *queue) {
    size_t rows = limits->rows, draws = limits->draws;
    Workspace space = {.split_rows = MAX(limits->rows, SPLIT_ROWS)};
    ARENA_TAKE(arena, space.batch, batch_tables(limits, NULL).bytes);
    ARENA_TAKE(arena, space.masks, (size_t)(limits->masks + limits->draft_masks) * howmany(shape->vocabulary_size, 32));
    ARENA_TAKE(arena, space.residual, rows * shape->width);
    ARENA_TAKE(arena, space.normed, rows * shape->width);
    space.added = take_output(arena, space.split_rows, shape->width);
    take_for_mixers(&space, arena, shape, limits);
    if (queue->is_hopper)
        space.unpacked_blocks = howmany(plan->context, BLOCK_TOKENS) + plan->slots;
    ARENA_TAKE(arena, space.unpacked_kv,
               (size_t)space.unpacked_blocks * BLOCK_TOKENS * kv_layer_offset(shape, KV_F16, 1));
    ARENA_TAKE(arena, space.shared_hidden, rows * shape->shared_width);
    take_for_experts(&space, arena, shape, rows);
    space.logits = take_output(arena, draws, shape->vocabulary_size);
    ARENA_TAKE(arena, space.slices, draws * howmany(shape->vocabulary_size, SLICE_TOKENS));
    ARENA_TAKE(arena, space.histories, (size_t)plan->slots * shape->vocabulary_size);
    ARENA_TAKE(arena, space.drawn, draws);
    if (plan->drafts) {
        size_t kept = (size_t)shape->gdn_layer_count * (space.kept_rows = limits->draws);
        ARENA_TAKE(arena, space.joined, 2 * rows * shape->width);
        ARENA_TAKE(arena, space.changes, kept * shape->gdn_value_heads);
        ARENA_TAKE(arena, space.conv_inputs, kept * gdn_conv_channels(shape));
    }
    return space;
}
