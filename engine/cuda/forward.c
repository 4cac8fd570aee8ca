// A layer is six kernels deep for up to FEW_TOKENS rows, where the products also norm, route and add:
//     mixer input, mixer, mixer output, router and shared up, experts' up, combine
// With more rows, those jobs have kernels of their own, and a product's result waits for the next norm to add it.
#include "engine/cuda/forward.h"

#include "engine/cuda/probe.h"

#include <sys/param.h>

enum {
    MATVEC_ROWS = 16,         // up to here, reading weights again for each tile beats the pipeline of a GEMM
    MATVEC_ROUTER_ROWS = 128, // the same for the router and the shared expert, which are small
    MATVEC_EXPERT_TOKENS = 6, // on average
    F32_PROJECTION_ROWS = 128,
    PREFETCH_BYTES = 12 << 20,
};

typedef struct {
    const Engine *engine;
    const Shape *shape;
    const Device *device;
    const Queue *queue;
    const Workspace *space;
    BatchCounts counts;
    BatchTables tables;
    bool few;
    int layer;
    NormJob pending; // the residual, and what is still to be added to it
} Step;

static void tap(const Step *step, Tap which, Tapped values) {
    values.rows = which == TAP_LOGITS ? step->counts.draws : step->counts.rows;
    if (step->engine->probe)
        probe_tap(step->engine, step->queue, step->layer, which, &values);
}

static Partials plain(void *values, int stride) {
    return (Partials){values, stride, 1, 0};
}

static Partials in_splits(const Step *step, Partials output, int splits) {
    while (splits * step->counts.rows > step->space->split_rows)
        splits /= 2;
    return (Partials){output.values, output.stride, splits, (size_t)step->counts.rows * output.stride};
}

static NormJob nothing_pending(const Step *step) {
    return (NormJob){.residual = step->space->residual,
                     .width = step->shape->width,
                     .epsilon = step->shape->norm_epsilon,
                     .normed = step->space->normed};
}

static void add_pending(Step *step, Tap which) {
    if (step->pending.added.splits)
        launch_norm(step->queue, &step->pending, step->counts.rows);
    step->pending = nothing_pending(step);
    tap(step, which, (Tapped){plain(step->space->residual, step->shape->width), .columns = step->shape->width});
}

static void multiply(const Step *step, ProductSet *set, int matvec_rows) {
    (set->rows <= matvec_rows ? launch_matvec : launch_gemm)(step->queue, set);
}

// Brings the residual up to date, norms it, and multiplies that.
static void norm_and_multiply(Step *step, const float *weights, Tap residual_tap, ProductSet *set, int matvec_rows) {
    if (step->engine->probe)
        add_pending(step, residual_tap);
    NormJob norm = step->pending;
    norm.norm = weights;
    step->pending = nothing_pending(step);
    if (step->few) {
        set->norm = norm;
        launch_matvec(step->queue, set);
    } else {
        launch_norm(step->queue, &norm, step->counts.rows);
    }
    tap(step, residual_tap + 1, (Tapped){plain(norm.normed, norm.width), .columns = norm.width, .halves = true});
    if (!step->few)
        multiply(step, set, matvec_rows);
}

// Returns the width of the outputs together.
static int add_projection(const Step *step, ProductSet *set, const Projection *projection, Partials output,
                          bool halves) {
    int width = 0;
    for (int i = 0; i < projection->count; i++) {
        Product *product = &set->products[set->count++];
        *product =
            (Product){projection->matrices[i], step->space->normed, .kind = halves ? OUTPUT_F16 : OUTPUT_STORE, output};
        product->output.values += halves ? width / 2 : width;
        width += projection->matrices[i].rows;
    }
    return width;
}

// A product whose result goes to the residual, at once or with the next norm.
static Product into_residual(Step *step, const Matrix *matrix, const Half *input, const float *reach, bool split) {
    Product product = {*matrix, input, .reach = reach};
    if (step->few) {
        product.kind = OUTPUT_ADD;
        product.output = plain(step->space->residual, step->shape->width);
    } else {
        int splits = split && step->counts.rows > MATVEC_ROWS ? gemm_splits(step->queue, matrix, step->counts.rows) : 1;
        product.output = step->pending.added = in_splits(step, step->space->added, splits);
    }
    return product;
}

static Projected projected(const Step *step) {
    return (Projected){step->space->projection.values, step->space->projection.stride,
                       step->counts.rows > F32_PROJECTION_ROWS};
}

static void mix_gdn(const Step *step, const DeviceLayer *weights, int index) {
    const Shape *shape = step->shape;
    const Workspace *space = step->space;
    GdnJob job = {
        .key_heads = shape->gdn_key_heads,
        .value_heads = shape->gdn_value_heads,
        .epsilon = shape->norm_epsilon,
        .conv = weights->conv,
        .a = weights->a,
        .dt_bias = weights->dt_bias,
        .norm = weights->gdn_norm,
        .projection = projected(step),
        .matrices = step->device->states + state_matrix_offset(shape, index),
        .histories = step->device->states + state_conv_offset(shape, index),
        .state_floats = step->engine->plan.state_bytes / sizeof(float),
        .mixed = space->mixed,
        .rows = step->tables.rows,
        .readers = space->readers + (size_t)index * step->engine->plan.slots * 2 * shape->gdn_key_heads,
        .prompts = step->tables.prompts,
        .chunks = step->tables.chunks,
        .convolved = space->convolved,
        .factors = space->factors,
        .outputs = space->gdn_outputs,
    };
    if (step->counts.decodes)
        launch_gdn_step(step->queue, &job, step->counts.decodes);
    if (step->counts.prompts)
        launch_gdn_chunks(step->queue, &job, step->counts.prompts, step->counts.chunks);
}

static void mix_attention(const Step *step, const DeviceLayer *weights, int index) {
    const EnginePlan *plan = &step->engine->plan;
    const Workspace *space = step->space;
    AttentionJob job = {
        .query_heads = step->shape->query_heads,
        .kv_heads = step->shape->kv_heads,
        .epsilon = step->shape->norm_epsilon,
        .kv_type = plan->kv_type,
        .q_norm = weights->q_norm,
        .k_norm = weights->k_norm,
        .projection = projected(step),
        .rotations = space->rotations,
        .kv = step->device->kv + kv_layer_offset(step->shape, plan->kv_type, index),
        .token_bytes = plan->token_bytes,
        .rows = step->tables.rows,
        .tables = step->tables.tables,
        .work = step->tables.decode_work,
        .queries = space->queries,
        .partials = space->partials,
        .partial_sums = space->partial_sums,
        .mixed = space->mixed,
    };
    launch_attention_store(step->queue, &job, step->counts.rows);
    if (step->counts.decodes)
        launch_attention_decode(step->queue, &job, step->counts.decode_work);
    job.work = step->tables.prefill_work;
    if (step->counts.prompts)
        (step->queue->is_hopper ? launch_attention_hopper : launch_attention_prefill)(step->queue, &job,
                                                                                      step->counts.prefill_work);
    if (step->counts.merged_rows)
        launch_attention_merge(step->queue, &job, step->counts.merged_rows);
}

// `next` is the first matrix of the next layer. Memory idles while the router runs, so that is when it is fetched.
static void run_mixer(Step *step, const Layer *layer, const DeviceLayer *weights, const Matrix *next) {
    const Workspace *space = step->space;
    ProductSet input = {.rows = step->counts.rows}, output = input;
    int width = add_projection(step, &input, &weights->mixer_input, space->projection, projected(step).halves);
    norm_and_multiply(step, weights->mixer_norm, TAP_RESIDUAL, &input, MATVEC_ROWS);
    tap(step, TAP_PROJECTION, (Tapped){space->projection, .columns = width, .halves = projected(step).halves});
    (layer->is_attention ? mix_attention : mix_gdn)(step, weights, layer->mixer_index);
    width = weights->mixer_output.columns;
    tap(step, TAP_MIXED, (Tapped){plain(space->mixed, width), .columns = width, .halves = true});
    output.products[output.count++] = into_residual(step, &weights->mixer_output, space->mixed, NULL, true);
    if (step->few && step->shape->expert_count) {
        output.prefetch = next->units;
        output.prefetch_bytes = MIN(next->expert_bytes, PREFETCH_BYTES);
    }
    multiply(step, &output, MATVEC_ROWS);
}

static Product up_product(const Step *step, const DeviceFeedForward *ffn, Half *hidden, bool routed) {
    return (Product){ffn->up, step->space->normed, routed, ffn->reach, OUTPUT_SWIGLU, plain(hidden, ffn->down.columns)};
}

static void tap_hidden(const Step *step, Tap which, const Product *up, int choices, const Partials *logits) {
    int columns = choices * up->output.stride;
    tap(step, which,
        (Tapped){plain(up->output.values, columns), .columns = columns, .halves = true, .reach = up->reach,
                 .router = logits});
}

static void run_dense(Step *step, const DeviceLayer *weights) {
    const DeviceFeedForward *ffn = &weights->shared;
    ProductSet up = {{up_product(step, ffn, step->space->shared_hidden, false)}, 1, step->counts.rows};
    norm_and_multiply(step, weights->ffn_norm, TAP_FFN_RESIDUAL, &up, MATVEC_ROWS);
    tap_hidden(step, TAP_SHARED_HIDDEN, up.products, 1, NULL);
    ProductSet down = {{into_residual(step, &ffn->down, step->space->shared_hidden, ffn->reach, true)}, 1, up.rows};
    multiply(step, &down, MATVEC_ROWS);
}

static Routing plan_routing(const Step *step, const DeviceFeedForward *experts, Partials logits) {
    Routing routing = step->few ? (Routing){0} : step->space->routing;
    int count = step->shape->expert_count, slots = step->counts.rows * step->shape->experts_used;
    routing.logits = logits;
    routing.expert_count = count;
    routing.experts_used = step->shape->experts_used;
    routing.tile_tokens = step->few || slots <= count * MATVEC_EXPERT_TOKENS
                              ? MATVEC_TOKENS
                              : gemm_tile_tokens(step->queue, &experts->up, &experts->down, slots / count);
    routing.tile_count = step->few ? slots : MIN(slots, count + slots / routing.tile_tokens);
    return routing;
}

static void run_experts(Step *step, const DeviceLayer *weights) {
    const Workspace *space = step->space;
    const DeviceFeedForward *shared = &weights->shared, *experts = &weights->experts;
    int rows = step->counts.rows, used = step->shape->experts_used;
    const Matrix *router = weights->router.matrices;
    Partials logits =
        in_splits(step, space->router,
                  rows <= MATVEC_ROUTER_ROWS ? matvec_splits(step->queue, router)
                                             : MIN(gemm_splits(step->queue, router, rows), ROUTER_SPLITS));
    ProductSet first = {.rows = rows};
    int width = add_projection(step, &first, &weights->router, logits, false);
    first.products[first.count++] = up_product(step, shared, space->shared_hidden, false);
    norm_and_multiply(step, weights->ffn_norm, TAP_FFN_RESIDUAL, &first, MATVEC_ROUTER_ROWS);
    tap(step, TAP_ROUTER, (Tapped){logits, .columns = width});
    tap_hidden(step, TAP_SHARED_HIDDEN, &first.products[first.count - 1], 1, NULL);

    ProductSet set = {
        {up_product(step, experts, space->expert_hidden, true)}, 1, rows, plan_routing(step, experts, logits)};
    int matvec_rows = set.routing.tile_tokens == MATVEC_TOKENS ? rows : 0;
    if (!step->few)
        launch_route(step->queue, &set.routing, rows);
    multiply(step, &set, matvec_rows);
    tap_hidden(step, TAP_EXPERT_HIDDEN, set.products, used, &logits);

    set.products[0] = (Product){experts->down,  space->expert_hidden, true,
                                experts->reach, OUTPUT_BF16,          plain(space->expert_outputs, step->shape->width)};
    set.products[set.count++] = into_residual(step, &shared->down, space->shared_hidden, shared->reach, false);
    if (step->few) {
        launch_combine(step->queue, &(CombineJob){set.products[0], set.products[1], set.routing, space->residual},
                       rows);
        return;
    }
    multiply(step, &set, matvec_rows);
    step->pending.expert_outputs = space->expert_outputs;
    step->pending.expert_weights = set.routing.weights;
    step->pending.experts_used = used;
}

static void run_embedding(const Step *step) {
    EmbedJob job = {step->device->weights.embedding, step->tables.rows, step->space->residual,
                    .rotations = step->space->rotations};
    for (int i = 0; i < ROTARY_SIZE / 2; i++)
        job.frequencies[i] = (float)pow(step->shape->rope_base, -2.0 * i / ROTARY_SIZE);
    launch_embed(step->queue, &job, step->counts.rows);
}

static void run_head(const Step *step) {
    const Weights *weights = &step->device->weights;
    const Workspace *space = step->space;
    NormJob norm = nothing_pending(step);
    norm.norm = weights->output_norm;
    norm.gather = step->tables.drawn_rows;
    launch_norm(step->queue, &norm, step->counts.draws);
    ProductSet set = {{{weights->output, space->normed, .output = space->logits}}, 1, step->counts.draws};
    multiply(step, &set, MATVEC_TOKENS);
    tap(step, TAP_LOGITS, (Tapped){space->logits, .columns = step->shape->vocabulary_size});
    SampleJob job = {
        .vocabulary = step->shape->vocabulary_size,
        .logits = space->logits.values,
        .stride = space->logits.stride,
        .draws = step->tables.draws,
        .usable = weights->usable,
        .masks = space->masks,
        .histories = space->histories,
        .slices = space->slices,
        .samples = step->device->samples,
    };
    launch_sample(step->queue, &job, step->counts.draws);
}

void forward(const Engine *engine, const Device *device, const BatchCounts *counts) {
    const Shape *shape = &engine->model->shape;
    Step step = {engine,
                 shape,
                 device,
                 &device->queue,
                 &device->space,
                 *counts,
                 batch_tables(counts, device->space.batch),
                 .few = counts->rows <= FEW_TOKENS};
    step.pending = nothing_pending(&step);
    run_embedding(&step);
    for (; step.layer < shape->layer_count; step.layer++) {
        const DeviceLayer *weights = &device->weights.layers[step.layer];
        const Matrix *next =
            step.layer + 1 < shape->layer_count ? weights[1].mixer_input.matrices : &device->weights.output;
        run_mixer(&step, &engine->model->layers[step.layer], weights, next);
        (shape->expert_count ? run_experts : run_dense)(&step, weights);
    }
    add_pending(&step, TAP_RESIDUAL);
    if (counts->draws)
        run_head(&step);
}
