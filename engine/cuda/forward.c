#include "engine/cuda/layer.h"
#include "engine/cuda/products.h"

static Tokens step_tokens(const Pass *pass) {
    return (Tokens){pass->tables.tokens, pass->space->drawn};
}

static EmbedJob embed_job(const Pass *pass) {
    EmbedJob job = {pass->device->weights.embedding, pass->tables.trunk.rows, pass->tables.tokens,
                    pass->space->residual, .rotations = pass->space->rotations};
    for (int i = 0; i < ROTARY_SIZE / 2; i++)
        job.frequencies[i] = (float)pow(pass->shape->rope_base, -2.0 * i / ROTARY_SIZE);
    return job;
}

static HiddenJob hidden_job(const Pass *pass, const float *output_norm) {
    return (HiddenJob){output_norm, pass->shape->norm_epsilon, pass->device->states + state_hidden_offset(pass->shape),
                       pass->engine->plan.state_bytes / sizeof(float)};
}

static void join(const Pass *pass, const float *output_norm, int lag) {
    const Weights *weights = &pass->device->weights;
    JoinJob job = {
        embed_job(pass),    hidden_job(pass, output_norm), lag, weights->mtp.embedding_norm, weights->mtp.hidden_norm,
        pass->space->joined};
    launch_join(pass->queue, &job, pass->counts.rows);
}

// What was joined becomes the residual.
static void enter_mtp(const Pass *pass) {
    Product product = {pass->device->weights.mtp.projection, pass->space->joined,
                       .output = unsplit(pass->space->residual, pass->shape->width)};
    launch_products(pass->queue, &(ProductSet){{product}, 1, pass->counts.rows});
}

static SampleJob sample_job(const Pass *pass, int vocabulary, const uint32_t *usable, Sample *samples) {
    const Workspace *space = pass->space;
    return (SampleJob){
        .vocabulary = vocabulary,
        .history_stride = pass->shape->vocabulary_size,
        .logits = space->logits.values,
        .stride = space->logits.stride,
        .draws = pass->tables.trunk.draws,
        .usable = usable,
        .masks = space->masks,
        .histories = space->histories,
        .slices = space->slices,
        .step = step_tokens(pass),
        .samples = samples,
    };
}

// Norms the rows in `gather`, or all, and gives the logits of the first `vocabulary` tokens.
static void run_head(const Pass *pass, const float *output_norm, const int *gather, int vocabulary) {
    NormJob norm = pass->pending;
    norm.norm = output_norm;
    norm.gather = gather;
    launch_norm(pass->queue, &norm, pass->counts.draws);
    Product head = {pass->device->weights.output, pass->space->normed, .output = pass->space->logits};
    head.matrix.rows = vocabulary;
    launch_products(pass->queue, &(ProductSet){{head}, 1, pass->counts.draws});
    pass_tap(pass, TAP_LOGITS, (Tapped){pass->space->logits, .columns = vocabulary});
}

static void draft(const Pass *trunk, int index) {
    const Weights *weights = &trunk->device->weights;
    int rows = trunk->counts.decodes;
    BatchCounts counts = {rows, rows, .draws = rows, .decode_work = trunk->counts.pass_work, .merged_rows = rows};
    Pass pass = pass_start(trunk->engine, trunk->device, &counts, &trunk->tables);
    pass.tables.trunk = trunk->tables.passes[index];
    join(&pass, weights->mtp.output_norm, 0);
    enter_mtp(&pass);
    pass_layer(&pass, &pass.engine->model->mtp.layer, &weights->mtp.layer);
    SampleJob job = sample_job(&pass, trunk->counts.draft_vocabulary, weights->mtp.usable, NULL);
    run_head(&pass, weights->mtp.output_norm, NULL, job.vocabulary);
    launch_sample(pass.queue, &job, rows);
}

static void run_trunk(Pass *pass) {
    const Weights *weights = &pass->device->weights;
    EmbedJob embed = embed_job(pass);
    launch_embed(pass->queue, &embed, pass->counts.rows);
    for (pass->layer = 0; pass->layer < pass->shape->layer_count; pass->layer++)
        pass_layer(pass, &pass->engine->model->layers[pass->layer], &weights->layers[pass->layer]);
    pass_settle(pass, TAP_RESIDUAL);
    if (pass->counts.draws)
        run_head(pass, weights->output_norm, pass->tables.drawn_rows, pass->shape->vocabulary_size);
}

static void draw(const Pass *pass) {
    SampleJob job = sample_job(pass, pass->shape->vocabulary_size, pass->device->weights.usable, pass->device->samples);
    if (pass->counts.draws)
        launch_sample(pass->queue, &job, pass->counts.draws);
    if (pass->counts.passes)
        launch_accept(pass->queue, &(AcceptJob){job, pass->tables.tips, pass->counts.decodes, pass->device->accepted});
}

static void follow_with_mtp(Pass *pass) {
    const Weights *weights = &pass->device->weights;
    join(pass, weights->output_norm, 1);
    SaveJob save = {hidden_job(pass, weights->output_norm), pass->space->residual, pass->shape->width,
                    pass->tables.tips, step_tokens(pass)};
    launch_save_hidden(pass->queue, &save, pass->counts.tips);
    enter_mtp(pass);
    pass_store_kv(pass, &pass->engine->model->mtp.layer, &weights->mtp.layer);
}

void forward(const Engine *engine, const Device *device, const BatchCounts *counts, int stages) {
    BatchTables tables = batch_tables(counts, device->space.batch);
    Pass pass = pass_start(engine, device, counts, &tables);
    for (int index = 0; stages & STAGE_DRAFTS && index < counts->passes; index++)
        draft(&pass, index);
    if (stages & STAGE_TRUNK)
        run_trunk(&pass);
    if (stages & STAGE_DRAWS)
        draw(&pass);
}

void forward_finish(const Engine *engine, const Device *device, const BatchCounts *counts) {
    BatchTables tables = batch_tables(counts, device->space.batch);
    Pass pass = pass_start(engine, device, counts, &tables);
    CommitJob commit = {pass_gdn_job(&pass, device->weights.layers, 0), pass.shape->gdn_layer_count,
                        device->space.kept_rows, step_tokens(&pass)};
    if (counts->passes)
        launch_gdn_commit(pass.queue, &commit, counts->decodes);
    if (engine->plan.drafts)
        follow_with_mtp(&pass);
}
