#include "tests/gpu/compare.h"

#include "common/memory.h"
#include "engine/model/half.h"
#include "engine/ranking.h"
#include "tests/unit/rig.h"
#include "tests/unit/stored_kv.h"

#include <stdio.h>

// Of the spread of a token's router logits.
static const float near_tie = 0.1f;

typedef struct {
    float *values;
    int rows, columns;
    bool is_met;
} Recorded;

// What the reference did in one step.
typedef struct {
    Recorded (*taps)[TAP_COUNT]; // for each layer, and one more
    Result results[MAX_SEQUENCES];
} Recording;

typedef struct {
    const Pair *pair;
    const Cast *cast;
    Recording *recording;
    Scores *scores;
    const char *mode;
    int step;
} Trial;

static void set_place(const Trial *trial, const char *what, int number) {
    snprintf(trial->scores->place, sizeof trial->scores->place, "%s, %s, step %d, %s %d", trial->cast->scenario->name,
             trial->mode, trial->step, what, number);
}

// A card may hold projections as halves, and that rounding can tip a 4-bit code to its far-off neighbour. Given halves,
// both back ends must store the same codes, and their attention is judged on the same KV.
static void round_to_halves(float *values, size_t count) {
    for (size_t i = 0; i < count; i++) {
        uint8_t half[2];
        half_store(half, values[i]);
        values[i] = half_at(half);
    }
}

static void record(void *context, int layer, Tap tap, float *values, int rows, int columns) {
    const Trial *trial = context;
    if (tap == TAP_PROJECTION && trial->pair->model->layers[layer].is_attention &&
        engine_plan(trial->pair->reference)->kv_type == KV_Q8Q4)
        round_to_halves(values, (size_t)rows * columns);
    trial->recording->taps[layer][tap] =
        (Recorded){memory_copy(values, (size_t)rows * columns, sizeof(float)), rows, columns};
}

// NULL if there is nothing to compare.
static const float *recorded(const Trial *trial, int layer, Tap tap, int rows, int columns) {
    Recorded *found = &trial->recording->taps[layer][tap];
    set_place(trial, "layer", layer);
    found->is_met = true;
    if (found->rows == rows && (found->columns == columns || rows == 0))
        return found->values;
    scores_fault(trial->scores, "tap %d is %d x %d, not %d x %d", tap, rows, columns, found->rows, found->columns);
    return NULL;
}

static Score score_of(const Model *model, int layer, Tap tap) {
    bool is_attention = layer < model->shape.layer_count && model->layers[layer].is_attention;
    const Score scores[TAP_COUNT] = {
        [TAP_RESIDUAL] = layer == 0 ? SCORE_EMBEDDING : SCORE_FFN_OUTPUT,
        [TAP_MIXER_INPUT] = SCORE_NORM,
        [TAP_PROJECTION] = is_attention ? SCORE_ATTENTION_PROJECTION : SCORE_GDN_PROJECTION,
        [TAP_MIXED] = is_attention ? SCORE_ATTENTION_MIXED : SCORE_GDN_MIXED,
        [TAP_FFN_RESIDUAL] = is_attention ? SCORE_ATTENTION_OUTPUT : SCORE_GDN_OUTPUT,
        [TAP_FFN_INPUT] = SCORE_NORM,
        [TAP_ROUTER] = SCORE_ROUTER,
        [TAP_SHARED_HIDDEN] = SCORE_SHARED_HIDDEN,
        [TAP_EXPERT_HIDDEN] = SCORE_EXPERT_HIDDEN,
        [TAP_LOGITS] = SCORE_LOGITS,
    };
    return scores[tap];
}

static void judge_and_overwrite(void *context, int layer, Tap tap, float *values, int rows, int columns) {
    const Trial *trial = context;
    const float *expected = recorded(trial, layer, tap, rows, columns);
    if (!expected)
        return;
    const float *base = tap == TAP_FFN_RESIDUAL            ? trial->recording->taps[layer][TAP_RESIDUAL].values
                        : tap == TAP_RESIDUAL && layer > 0 ? trial->recording->taps[layer - 1][TAP_FFN_RESIDUAL].values
                                                           : NULL;
    scores_compare(trial->scores, score_of(trial->pair->model, layer, tap), values, expected, base, (size_t)rows,
                   (size_t)columns);
    memcpy(values, expected, (size_t)rows * columns * sizeof(float));
}

static void pin_row(const Shape *shape, float *logits, const float *expected, Scores *scores) {
    int chosen[MAX_EXPERTS_USED] = {0}, wanted[MAX_EXPERTS_USED] = {0}, count = shape->expert_count,
        used = shape->experts_used;
    rank_largest(logits, count, used, chosen);
    rank_largest(expected, count, used, wanted);
    float shortfall = 0, sum = 0, squares = 0;
    for (int i = 0; i < used; i++)
        shortfall = fmaxf(shortfall, expected[wanted[used - 1]] - expected[chosen[i]]);
    if (shortfall == 0)
        return;
    for (int i = 0; i < count; i++) {
        sum += expected[i] / (float)count;
        squares += expected[i] * expected[i] / (float)count;
    }
    bool is_near = shortfall <= near_tie * sqrtf(squares - sum * sum);
    ++*(is_near ? &scores->pinned : &scores->unpinned);
    if (is_near)
        memcpy(logits, expected, (size_t)count * sizeof(float));
}

static void pin_and_measure(void *context, int layer, Tap tap, float *values, int rows, int columns) {
    const Trial *trial = context;
    const float *expected = recorded(trial, layer, tap, rows, columns);
    for (int row = 0; expected && tap == TAP_ROUTER && row < rows; row++)
        pin_row(&trial->pair->model->shape, values + row * columns, expected + row * columns, trial->scores);
    if (expected && tap == TAP_LOGITS)
        scores_add_kl(trial->scores, values, expected, (size_t)rows, (size_t)columns);
}

static void idle(void *context, int layer, Tap tap, float *values, int rows, int columns) {
    (void)context, (void)layer, (void)tap, (void)values, (void)rows, (void)columns;
}

static float *decode_kv(KvType type, int kv_heads, const uint8_t *bytes, size_t rows) {
    float *values = memory_alloc(rows * HEAD_SIZE, sizeof(float));
    for (size_t row = 0; row < rows; row++) {
        KvCoding coding = stored_coding(type, kv_heads, row);
        for (size_t i = 0; i < HEAD_SIZE; i++)
            values[row * HEAD_SIZE + i] = stored_value(coding, bytes, i);
        bytes += kv_row_bytes(coding);
    }
    return values;
}

static void judge_state(const Trial *trial, Score score, const float *actual, const float *expected) {
    const Shape *shape = &trial->pair->model->shape;
    size_t layers = (size_t)shape->gdn_layer_count, conv = state_conv_offset(shape, 0);
    scores_compare(trial->scores, score, actual, expected, NULL, layers * shape->gdn_value_heads,
                   (size_t)GDN_HEAD_SIZE * GDN_HEAD_SIZE);
    scores_compare(trial->scores, SCORE_CONV, actual + conv, expected + conv, NULL, layers * (CONV_WIDTH - 1),
                   (size_t)gdn_conv_channels(shape));
    size_t hidden = state_hidden_offset(shape);
    if (engine_plan(trial->pair->subject)->drafts > 0)
        scores_compare(trial->scores, SCORE_MTP, actual + hidden, expected + hidden, NULL, 1, (size_t)shape->width);
}

static void judge_kv(const Trial *trial, const StepItem *item, const Result *actual, const Result *expected) {
    const EnginePlan *plan = engine_plan(trial->pair->subject);
    size_t old = (size_t)(item->position % BLOCK_TOKENS) * plan->token_bytes;
    const Shape *shape = &trial->pair->model->shape;
    size_t rows =
        item->token_count * plan->token_bytes / kv_layer_offset(shape, plan->kv_type, 1) * 2 * shape->kv_heads;
    if (memcmp(actual->kv, expected->kv, old) != 0)
        scores_fault(trial->scores, "the KV of earlier tokens changed");
    float *got = decode_kv(plan->kv_type, shape->kv_heads, actual->kv + old, rows),
          *wanted = decode_kv(plan->kv_type, shape->kv_heads, expected->kv + old, rows);
    scores_compare(trial->scores, SCORE_KV, got, wanted, NULL, rows, HEAD_SIZE);
    size_t token_floats = rows / item->token_count * HEAD_SIZE, mtp_floats = 2 * (size_t)shape->kv_heads * HEAD_SIZE;
    if (plan->drafts > 0) {
        for (size_t token = 0; token < (size_t)item->token_count; token++) {
            memmove(got + token * mtp_floats, got + (token + 1) * token_floats - mtp_floats,
                    mtp_floats * sizeof(float));
            memmove(wanted + token * mtp_floats, wanted + (token + 1) * token_floats - mtp_floats,
                    mtp_floats * sizeof(float));
        }
        scores_compare(trial->scores, SCORE_MTP, got, wanted, NULL, (size_t)item->token_count, mtp_floats);
    }
    free(got);
    free(wanted);
}

static void judge_results(const Trial *trial, const Result *results) {
    bool only_decodes = true;
    for (int i = 0; i < trial->cast->count; i++) {
        const Result *expected = &trial->recording->results[i];
        StepItem item = cast_item(trial->cast, trial->step, i, 0);
        only_decodes &= item.token_count == 1;
        set_place(trial, "item", i);
        judge_state(trial, only_decodes ? SCORE_DECODED_STATE : SCORE_STATE, results[i].state, expected->state);
        for (int n = 0; n < item.capture_count; n++)
            judge_state(trial, SCORE_CAPTURE, results[i].captures[n], expected->captures[n]);
        judge_kv(trial, &item, &results[i], expected);
        if (item.sampler >= 0)
            compare_sample(trial->scores, &results[i].sample, &expected->sample, cast_sampling(i).top_logprobs);
    }
}

static void run_probed(Trial *trial, Engine *engine, Probe *probe, Result *results) {
    engine_set_probe(engine, probe, trial);
    cast_step(trial->cast, trial->step, (Stage){engine, 0}, results);
    engine_set_probe(engine, NULL, NULL);
}

static void check_taps_met(const Trial *trial) {
    for (int layer = 0; layer <= trial->pair->model->shape.layer_count; layer++)
        for (Tap tap = 0; tap < TAP_COUNT; tap++) {
            Recorded *found = &trial->recording->taps[layer][tap];
            set_place(trial, "layer", layer);
            if (found->values && !found->is_met)
                scores_fault(trial->scores, "the probe did not see tap %d", tap);
            found->is_met = false;
        }
}

static void run_kernels(Trial trial) {
    Stage stage = {trial.pair->subject, 0};
    cast_load(trial.cast, &trial.pair->stock, stage);
    for (trial.mode = "kernels"; trial.step < trial.cast->scenario->steps; trial.step++, trial.recording++) {
        Result results[MAX_SEQUENCES];
        run_probed(&trial, stage.engine, judge_and_overwrite, results);
        check_taps_met(&trial);
        judge_results(&trial, results);
        cast_restore(trial.cast, trial.step, stage, trial.recording->results);
        results_free(results, trial.cast->count);
    }
}

static void run_free(Trial trial) {
    Stage stages[] = {{trial.pair->subject, 0}, {trial.pair->reference, 0}};
    bool moves = trial.cast->scenario->moves;
    for (int i = 0; i <= moves; i++)
        cast_load(trial.cast, &trial.pair->stock, stages[i]);
    for (trial.mode = "free"; trial.step < trial.cast->scenario->steps; trial.step++, trial.recording++) {
        Result results[MAX_SEQUENCES];
        int here = moves ? trial.step % 2 : 0;
        run_probed(&trial, stages[here].engine, pin_and_measure, results);
        check_taps_met(&trial);
        for (int i = 0; i < trial.cast->count; i++) {
            set_place(&trial, "item", i);
            if ((results[i].sample.token < 0) != (trial.recording->results[i].sample.token < 0))
                scores_fault(trial.scores, "only one back end lost the sequence");
        }
        if (moves)
            cast_restore(trial.cast, trial.step, stages[1 - here], results);
        results_free(results, trial.cast->count);
    }
}

static const char *first_difference(const EnginePlan *plan, const Result *a, const Result *b, int top_count) {
    if (memcmp(a->state, b->state, plan->state_bytes) != 0)
        return "state";
    for (int i = 0; i < MAX_CAPTURES && a->captures[i]; i++)
        if (memcmp(a->captures[i], b->captures[i], plan->state_bytes) != 0)
            return "capture";
    if (memcmp(a->kv, b->kv, a->kv_tokens * plan->token_bytes) != 0)
        return "KV";
    return samples_are_equal(&a->sample, &b->sample, top_count) ? NULL : "sample";
}

static void run_bits(Trial trial) {
    const Cast *cast = trial.cast;
    Engine *engine = trial.pair->subject;
    Result probed[STEP_COUNT][MAX_SEQUENCES], plain[MAX_SEQUENCES];
    int steps = cast->scenario->steps;
    cast_load(cast, &trial.pair->stock, (Stage){engine, 0});
    for (trial.step = 0; trial.step < steps; trial.step++)
        run_probed(&trial, engine, idle, probed[trial.step]);
    cast_load(cast, &trial.pair->stock, (Stage){engine, 1});
    for (trial.mode = "bits", trial.step = 0; trial.step < steps; trial.step++) {
        cast_step(cast, trial.step, (Stage){engine, 1}, plain);
        for (int i = 0; i < cast->count; i++) {
            const Result *expected = &probed[trial.step][i];
            bool both_lost = plain[i].sample.token < 0 && expected->sample.token < 0;
            const char *what =
                first_difference(engine_plan(engine), &plain[i], expected, cast_sampling(i).top_logprobs);
            set_place(&trial, "item", i);
            if (what && !both_lost)
                scores_fault(trial.scores, "the %s differs without a probe and under other numbers", what);
        }
        results_free(plain, cast->count);
        results_free(probed[trial.step], cast->count);
    }
}

void compare_scenario(const Pair *pair, const Scenario *scenario, int modes, Scores *scores) {
    Cast cast = cast_make(scenario, pair->model);
    Recording recordings[STEP_COUNT];
    int layers = pair->model->shape.layer_count + 1, steps = scenario->steps;
    cast_load(&cast, &pair->stock, (Stage){pair->reference, 0});
    for (int step = 0; step < steps; step++) {
        recordings[step].taps = memory_zeroed((size_t)layers, sizeof *recordings[step].taps);
        run_probed(&(Trial){pair, &cast, &recordings[step], .step = step}, pair->reference, record,
                   recordings[step].results);
    }
    Trial trial = {pair, &cast, recordings, scores};
    if (modes & MODE_KERNELS)
        run_kernels(trial);
    if (modes & MODE_FREE)
        run_free(trial);
    if (modes & MODE_BITS)
        run_bits(trial);
    for (int step = 0; step < steps; step++) {
        for (int i = 0; i < layers * TAP_COUNT; i++)
            free(recordings[step].taps[i / TAP_COUNT][i % TAP_COUNT].values);
        free(recordings[step].taps);
        results_free(recordings[step].results, cast.count);
    }
    cast_free(&cast);
}
