// A layer is six kernels deep for up to FEW_TOKENS rows, where the products also norm, route and add:
//     mixer input, mixer, mixer output, router and shared up, experts' up, combine
// With more rows, those jobs have kernels of their own, and a product's result waits for the next norm to add it.
#include "engine/cuda/layer.h"

#include "engine/cuda/products.h"

#include <sys/param.h>

enum {
    F32_ROWS = 128, // with more, the traffic of products' results counts, and they are kept in 16 bits
    MAX_SPLITS = 8,
};

// With few rows, memory would idle while the small kernels run, so they fetch ahead. More than this holds up
// the loads that are needed first.
enum { AHEAD_FOR_OUTPUT = 3 << 20, AHEAD_FOR_ROUTER = 9 << 20 };

void pass_tap(const Pass *pass, Tap which, Tapped values) {
    values.rows = which == TAP_LOGITS ? pass->counts.draws : pass->counts.rows;
    if (pass->engine->probe && pass->layer >= 0)
        probe_tap(pass->engine, pass->queue, pass->layer, which, &values);
}

static Partials in_splits(const Pass *pass, Partials output, const Matrix *matrix, int most) {
    int rows = pass->counts.rows, splits = product_splits(pass->queue, matrix, rows, most);
    while (splits * rows > pass->space->split_rows)
        splits /= 2;
    return (Partials){output.values, output.stride, splits, (size_t)rows * output.stride};
}

static NormJob nothing_pending(const Pass *pass) {
    return (NormJob){.residual = pass->space->residual,
                     .width = pass->shape->width,
                     .epsilon = pass->shape->norm_epsilon,
                     .normed = pass->space->normed};
}

void pass_settle(Pass *pass, Tap which) {
    if (pass->pending.added.splits)
        launch_norm(pass->queue, &pass->pending, pass->counts.rows);
    pass->pending = nothing_pending(pass);
    pass_tap(pass, which, (Tapped){unsplit(pass->space->residual, pass->shape->width), .columns = pass->shape->width});
}

// Brings the residual up to date, norms it, and multiplies that.
static void norm_and_multiply(Pass *pass, const float *weights, Tap residual_tap, ProductSet *set) {
    if (pass->engine->probe)
        pass_settle(pass, residual_tap);
    NormJob norm = pass->pending;
    norm.norm = weights;
    pass->pending = nothing_pending(pass);
    if (pass->few) {
        set->norm = norm;
        launch_matvec(pass->queue, set);
    } else {
        launch_norm(pass->queue, &norm, pass->counts.rows);
    }
    pass_tap(pass, residual_tap + 1, (Tapped){unsplit(norm.normed, norm.width), .columns = norm.width, .halves = true});
    if (!pass->few)
        launch_products(pass->queue, set);
}

// Returns the width of the outputs together.
static int add_projection(const Pass *pass, ProductSet *set, const Projection *projection, Partials output,
                          bool halves) {
    int width = 0;
    for (int i = 0; i < projection->count; i++) {
        Product *product = &set->products[set->count++];
        *product =
            (Product){projection->matrices[i], pass->space->normed, .kind = halves ? OUTPUT_F16 : OUTPUT_STORE, output};
        product->output.values += halves ? width / 2 : width;
        width += projection->matrices[i].rows;
    }
    return width;
}

// A product whose result goes to the residual, at once or with the next norm.
static Product into_residual(Pass *pass, const Matrix *matrix, const Half *input, const float *reach, int most_splits) {
    Product product = {*matrix, input, .reach = reach};
    if (pass->few) {
        product.kind = OUTPUT_ADD;
        product.output = unsplit(pass->space->residual, pass->shape->width);
    } else {
        product.output = pass->pending.added = in_splits(pass, pass->space->added, matrix, most_splits);
        pass->pending.added_is_bf16 = pass->counts.rows > F32_ROWS && product.output.splits == 1;
        product.kind = pass->pending.added_is_bf16 ? OUTPUT_BF16 : OUTPUT_STORE;
    }
    return product;
}

static Projected projected(const Pass *pass) {
    return (Projected){pass->space->projection.values, pass->space->projection.stride, pass->counts.rows > F32_ROWS};
}

GdnJob pass_gdn_job(const Pass *pass, const DeviceLayer *weights, int index) {
    const Shape *shape = pass->shape;
    const Workspace *space = pass->space;
    size_t kept = (size_t)index * space->kept_rows;
    return (GdnJob){
        .key_heads = shape->gdn_key_heads,
        .value_heads = shape->gdn_value_heads,
        .epsilon = shape->norm_epsilon,
        .conv = weights->conv,
        .a = weights->a,
        .dt_bias = weights->dt_bias,
        .norm = weights->gdn_norm,
        .projection = projected(pass),
        .matrices = pass->device->states + state_matrix_offset(shape, index),
        .histories = pass->device->states + state_conv_offset(shape, index),
        .state_floats = pass->engine->plan.state_bytes / sizeof(float),
        .mixed = space->mixed,
        .tips = pass->tables.tips,
        .changes = space->changes + kept * shape->gdn_value_heads,
        .conv_inputs = space->conv_inputs + kept * gdn_conv_channels(shape),
        .readers = space->readers + (size_t)index * pass->engine->plan.slots * 2 * shape->gdn_key_heads,
        .prompts = pass->tables.prompts,
        .chunks = pass->tables.chunks,
        .convolved = space->convolved,
        .factors = space->factors,
        .outputs = space->gdn_outputs,
    };
}

static void mix_gdn(const Pass *pass, const DeviceLayer *weights, int index) {
    GdnJob job = pass_gdn_job(pass, weights, index);
    if (pass->counts.decodes)
        launch_gdn_step(pass->queue, &job, pass->counts.decodes);
    if (pass->counts.prompts)
        launch_gdn_chunks(pass->queue, &job, pass->counts.prompts, pass->counts.chunks);
}

static AttentionJob attention_job(const Pass *pass, const DeviceLayer *weights, int index) {
    const EnginePlan *plan = &pass->engine->plan;
    const Workspace *space = pass->space;
    return (AttentionJob){
        .query_heads = pass->shape->query_heads,
        .kv_heads = pass->shape->kv_heads,
        .epsilon = pass->shape->norm_epsilon,
        .kv_type = plan->kv_type,
        .q_norm = weights->q_norm,
        .k_norm = weights->k_norm,
        .projection = projected(pass),
        .rotations = space->rotations,
        .kv = pass->device->kv + kv_layer_offset(pass->shape, plan->kv_type, index),
        .token_bytes = plan->token_bytes,
        .rows = pass->tables.trunk.rows,
        .tables = pass->tables.tables,
        .first_entry = pass->counts.decode_entries,
        .filled = pass->tables.filled,
        .unpacked = space->unpacked_kv,
        .work = pass->tables.trunk.decode_work,
        .queries = space->queries,
        .partials = space->partials,
        .partial_sums = space->partial_sums,
        .mixed = space->mixed,
    };
}

// Prompts whose KV is together too long to unpack take the portable kernel, which reads it as it is.
static void attend_to_prompts(const Pass *pass, AttentionJob job) {
    int blocks = pass->counts.table_entries - job.first_entry;
    job.work = pass->tables.prefill_work;
    if (blocks <= pass->space->unpacked_blocks)
        launch_attention_hopper(pass->queue, &job, blocks, pass->counts.prefill_work);
    else
        launch_attention_prefill(pass->queue, &job, pass->counts.prefill_work);
}

static void mix_attention(const Pass *pass, const DeviceLayer *weights, int index) {
    AttentionJob job = attention_job(pass, weights, index);
    launch_attention_store(pass->queue, &job, pass->counts.rows);
    if (pass->counts.decodes)
        launch_attention_decode(pass->queue, &job, pass->counts.decode_work);
    if (pass->counts.prompts)
        attend_to_prompts(pass, job);
    if (pass->counts.merged_rows)
        launch_attention_merge(pass->queue, &job, pass->counts.merged_rows);
}

static Bytes fetch_ahead(Pass *pass, size_t size) {
    const Matrix *head = &pass->device->weights.output;
    if (!pass->few || !pass->shape->expert_count || pass->layer < 0)
        return (Bytes){0};
    Bytes bytes = {pass->ahead, MIN(size, (size_t)(head->units + head->expert_bytes - pass->ahead))};
    pass->ahead += bytes.size;
    return bytes;
}

static void run_mixer(Pass *pass, const Layer *layer, const DeviceLayer *weights) {
    const Workspace *space = pass->space;
    ProductSet input = {.rows = pass->counts.rows}, output = input;
    int width = add_projection(pass, &input, &weights->mixer_input, space->projection, projected(pass).halves);
    norm_and_multiply(pass, weights->mixer_norm, TAP_RESIDUAL, &input);
    pass_tap(pass, TAP_PROJECTION, (Tapped){space->projection, .columns = width, .halves = projected(pass).halves});
    (layer->is_attention ? mix_attention : mix_gdn)(pass, weights, layer->mixer_index);
    width = weights->mixer_output.columns;
    pass_tap(pass, TAP_MIXED, (Tapped){unsplit(space->mixed, width), .columns = width, .halves = true});
    output.products[output.count++] = into_residual(pass, &weights->mixer_output, space->mixed, NULL, MAX_SPLITS);
    pass->ahead = weights->mixer_output.units + weights->mixer_output.expert_bytes;
    output.prefetch = fetch_ahead(pass, AHEAD_FOR_OUTPUT);
    launch_products(pass->queue, &output);
}

static Product up_product(const Pass *pass, const DeviceFeedForward *ffn, Half *hidden, bool routed) {
    return (Product){ffn->up,    pass->space->normed, routed,
                     ffn->reach, OUTPUT_SWIGLU,       unsplit(hidden, ffn->down.columns)};
}

static void tap_hidden(const Pass *pass, Tap which, const Product *up, int choices, const Partials *logits) {
    int columns = choices * up->output.stride;
    pass_tap(pass, which,
             (Tapped){unsplit(up->output.values, columns), .columns = columns, .halves = true, .reach = up->reach,
                      .router = logits});
}

static void run_dense(Pass *pass, const DeviceLayer *weights) {
    const DeviceFeedForward *ffn = &weights->shared;
    ProductSet up = {{up_product(pass, ffn, pass->space->shared_hidden, false)}, 1, pass->counts.rows};
    norm_and_multiply(pass, weights->ffn_norm, TAP_FFN_RESIDUAL, &up);
    tap_hidden(pass, TAP_SHARED_HIDDEN, up.products, 1, NULL);
    ProductSet down = {
        {into_residual(pass, &ffn->down, pass->space->shared_hidden, ffn->reach, MAX_SPLITS)}, 1, up.rows};
    launch_products(pass->queue, &down);
}

static Routing plan_routing(const Pass *pass, const DeviceFeedForward *experts, Partials logits) {
    Routing routing = pass->few ? (Routing){0} : pass->space->routing;
    int count = pass->shape->expert_count, slots = pass->counts.rows * pass->shape->experts_used;
    routing.logits = logits;
    routing.expert_count = count;
    routing.experts_used = pass->shape->experts_used;
    routing.tile_tokens =
        pass->few ? MATVEC_TOKENS : expert_tile_tokens(pass->queue, &experts->up, &experts->down, count, slots);
    routing.tile_count = pass->few ? slots : MIN(slots, count + slots / routing.tile_tokens);
    return routing;
}

static void run_experts(Pass *pass, const DeviceLayer *weights) {
    const Workspace *space = pass->space;
    const DeviceFeedForward *shared = &weights->shared, *experts = &weights->experts;
    int rows = pass->counts.rows, used = pass->shape->experts_used;
    Partials logits = in_splits(pass, space->router, weights->router.matrices, ROUTER_SPLITS);
    ProductSet first = {.rows = rows, .prefetch = fetch_ahead(pass, AHEAD_FOR_ROUTER)};
    int width = add_projection(pass, &first, &weights->router, logits, false);
    first.products[first.count++] = up_product(pass, shared, space->shared_hidden, false);
    norm_and_multiply(pass, weights->ffn_norm, TAP_FFN_RESIDUAL, &first);
    pass_tap(pass, TAP_ROUTER, (Tapped){logits, .columns = width});
    tap_hidden(pass, TAP_SHARED_HIDDEN, &first.products[first.count - 1], 1, NULL);

    ProductSet set = {
        {up_product(pass, experts, space->expert_hidden, true)}, 1, rows, plan_routing(pass, experts, logits)};
    if (!pass->few)
        launch_route(pass->queue, &set.routing, rows);
    launch_products(pass->queue, &set);
    tap_hidden(pass, TAP_EXPERT_HIDDEN, set.products, used, &logits);

    set.products[0] =
        (Product){experts->down,  space->expert_hidden, true,
                  experts->reach, OUTPUT_BF16,          unsplit(space->expert_outputs, pass->shape->width)};
    set.products[set.count++] = into_residual(pass, &shared->down, space->shared_hidden, shared->reach, 1);
    if (pass->few) {
        launch_combine(pass->queue, &(CombineJob){set.products[0], set.products[1], set.routing, space->residual},
                       rows);
        return;
    }
    launch_products(pass->queue, &set);
    pass->pending.expert_outputs = space->expert_outputs;
    pass->pending.expert_weights = set.routing.weights;
    pass->pending.experts_used = used;
}

Pass pass_start(const Engine *engine, const Device *device, const BatchCounts *counts, const BatchTables *tables) {
    const Shape *shape = &engine->model->shape;
    Pass pass = {engine, shape, device, &device->queue, &device->space, *counts, *tables, .layer = -1};
    pass.few = counts->rows <= FEW_TOKENS && (!shape->expert_count || combine_fits(pass.queue, shape));
    pass.pending = nothing_pending(&pass);
    return pass;
}

void pass_layer(Pass *pass, const Layer *layer, const DeviceLayer *weights) {
    run_mixer(pass, layer, weights);
    (pass->shape->expert_count ? run_experts : run_dense)(pass, weights);
}

// The queries that come with it are made from stale values, and never used.
void pass_store_kv(Pass *pass, const Layer *layer, const DeviceLayer *weights) {
    ProductSet set = {.rows = pass->counts.rows};
    add_projection(pass, &set, &weights->mixer_input, pass->space->projection, projected(pass).halves);
    memmove(set.products, set.products + 1, --set.count * sizeof *set.products);
    norm_and_multiply(pass, weights->mixer_norm, TAP_RESIDUAL, &set);
    AttentionJob job = attention_job(pass, weights, layer->mixer_index);
    launch_attention_store(pass->queue, &job, pass->counts.rows);
}
