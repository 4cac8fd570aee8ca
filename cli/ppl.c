// `baton ppl`: perplexity by llama-perplexity's method, and KL against saved distributions. The first half of each
// chunk is read as a prompt and the second is decoded, many chunks side by side, so both paths of a back end count.
#include "cli/command.h"
#include "cli/engine_options.h"
#include "cli/logits_file.h"
#include "common/log.h"
#include "common/parallel.h"
#include "common/text_file.h"
#include "common/thread.h"
#include "engine/plan.h"
#include "engine/text/tokenizer.h"

#include <sys/param.h>

enum { MAX_TEXT_BYTES = 1 << 28, DEFAULT_CHUNK_TOKENS = 512 };

typedef struct {
    EngineSettings engine;
    const char *file, *save_logits, *base_logits;
    int chunks;
    bool json;
} PplSettings;

static const Option ppl_options[] = {
    {"file", OPTION_STRING, OPTION_FIELD(PplSettings, file), "FILE",
     "the text, cut into chunks of --ctx tokens (default: 512)", .letter = 'f'},
    {"chunks", OPTION_INTEGER, OPTION_FIELD(PplSettings, chunks), "N", "only the first so many", .min = 1},
    {"save-logits", OPTION_STRING, OPTION_FIELD(PplSettings, save_logits), "FILE",
     "keep the tokens and distributions: 2 bytes for each scored token and word of the vocabulary"},
    {"base-logits", OPTION_STRING, OPTION_FIELD(PplSettings, base_logits), "FILE",
     "in place of a text, compare with what was kept so, here or by llama-perplexity"},
    {"json", OPTION_FLAG, OPTION_FIELD(PplSettings, json), NULL, "print JSON"},
    {0},
};

typedef struct {
    double loss, kl;
    bool has_same_top, failed;
    Error error;
} TokenScore;

typedef struct {
    double count, loss, loss_squares, kl, kl_squares, same_top;
} Totals;

typedef struct {
    Model *model;
    Engine *engine;
    Parallel *parallel;
    Chunks chunks;
    LogitsFile *base, *saved;
    int32_t *blocks;
    int first_chunk, position; // of the step being run
    const float *logits;
    TokenScore scores[MAX_SLOTS];
    Totals totals;
} Run;

static int best_of(const float *values, int count) {
    int best = 0;
    for (int i = 1; i < count; i++)
        best = values[i] > values[best] ? i : best;
    return best;
}

// The terms q - p add up to nothing over the whole vocabulary. With them, the file's rounding and the tokens below its
// floor make an error of the second order only. Whatever the model gives those tokens beyond the floor counts in full.
static double divergence(const float *base, const float *logprobs, int count) {
    double total = 0, floor = expf(base[best_of(base, count)] - LOGITS_RANGE);
    for (int i = 0; i < count; i++)
        if (base[i] > -INFINITY) {
            double gap = (double)logprobs[i] - base[i];
            total += expf(base[i]) * (expm1(gap) - gap);
        } else {
            total += fmax(0, expf(logprobs[i]) - floor);
        }
    return total;
}

static void score_task(void *context, size_t row, int thread) {
    (void)thread;
    Run *run = context;
    const Chunks *chunks = &run->chunks;
    int count = chunks->vocabulary_size;
    const float *logits = run->logits + row * (size_t)count;
    float largest = logits[best_of(logits, count)], *logprobs = memory_alloc(2 * (size_t)count, sizeof(float)),
          *base = logprobs + count;
    double total = 0;
    for (int i = 0; i < count; i++)
        total += expf(logits[i] - largest);
    float normaliser = (float)log(total);
    for (int i = 0; i < count; i++)
        logprobs[i] = logits[i] - largest - normaliser;

    size_t chunk = (size_t)run->first_chunk + row;
    size_t index = chunk * (size_t)chunk_scored_count(chunks) + (size_t)(run->position - chunk_first_scored(chunks));
    TokenScore *score = &run->scores[row];
    *score = (TokenScore){
        .loss = -logprobs[chunks->tokens[chunk * (size_t)chunks->chunk_tokens + (size_t)run->position + 1]]};
    if (!isfinite(score->loss))
        score->failed = !error_set(&score->error, ERROR_CORRUPT,
                                   "the model's logits are not finite; check the file with baton info --full");
    else
        score->failed = (run->saved && !logits_file_write(run->saved, index, logprobs, &score->error)) ||
                        (run->base && !logits_file_read(run->base, index, base, &score->error));
    if (run->base && !score->failed) {
        score->kl = divergence(base, logprobs, count);
        score->has_same_top = base[best_of(logprobs, count)] == base[best_of(base, count)];
    }
    free(logprobs);
}

static void on_tap(void *context, int layer, Tap tap, float *values, int rows, int columns) {
    (void)layer, (void)columns;
    Run *run = context;
    run->logits = values;
    if (tap == TAP_LOGITS)
        parallel_for(run->parallel, (size_t)rows, score_task, run);
}

// Advances the chunks numbered `from` up to `to` within the batch by `count` tokens.
static bool step(Run *run, int from, int to, int count, bool scores, Error *error) {
    StepItem *items = memory_alloc((size_t)(to - from), sizeof *items);
    StepResult *results = memory_alloc((size_t)(to - from), sizeof *results);
    for (int i = from; i < to; i++) {
        const int32_t *tokens = run->chunks.tokens + (size_t)(run->first_chunk + i) * (size_t)run->chunks.chunk_tokens;
        items[i - from] = (StepItem){i,
                                     run->position,
                                     tokens + run->position,
                                     count,
                                     run->blocks + i * blocks_for(run->chunks.chunk_tokens),
                                     .sampler = scores ? i : -1};
    }
    engine_set_probe(run->engine, scores ? on_tap : NULL, run);
    engine_submit(run->engine, items, to - from);
    bool stepped = engine_collect(run->engine, results, error);
    free(items);
    free(results);
    run->position += count;
    return stepped;
}

static bool add_scores(Run *run, int count, Error *error) {
    for (const TokenScore *score = run->scores; score < run->scores + count; score++) {
        if (score->failed)
            return error_set(error, score->error.status, "%s", score->error.message);
        Totals *totals = &run->totals;
        totals->count++;
        totals->loss += score->loss;
        totals->loss_squares += score->loss * score->loss;
        totals->kl += score->kl;
        totals->kl_squares += score->kl * score->kl;
        totals->same_top += score->has_same_top;
    }
    return true;
}

static bool run_batch(Run *run, int count, Error *error) {
    int first_scored = chunk_first_scored(&run->chunks), step_tokens = engine_plan(run->engine)->step_tokens;
    for (int i = 0; i < count; i++) {
        engine_start_sampler(run->engine, i, &(SamplerStart){.sampling = {.top_p = 1, .repetition_penalty = 1}});
        for (run->position = 0; run->position < first_scored;)
            if (!step(run, i, i + 1, MIN(first_scored - run->position, step_tokens), false, error))
                return false;
    }
    while (run->position < run->chunks.chunk_tokens - 1)
        if (!step(run, 0, count, 1, true, error) || !add_scores(run, count, error))
            return false;
    return true;
}

static bool run_chunks(Run *run, Error *error) {
    const EnginePlan *plan = engine_plan(run->engine);
    int most = MIN(plan->slots, plan->block_count / blocks_for(run->chunks.chunk_tokens));
    run->parallel = parallel_create(thread_cpu_count());
    run->blocks = memory_alloc((size_t)plan->block_count, sizeof(int32_t));
    for (int i = 0; i < plan->block_count; i++)
        run->blocks[i] = i;
    for (int count; run->first_chunk < run->chunks.chunk_count; run->first_chunk += count) {
        count = MIN(most, run->chunks.chunk_count - run->first_chunk);
        if (!run_batch(run, count, error))
            return false;
        log_info("%d of %d chunks: perplexity %.4f", run->first_chunk + count, run->chunks.chunk_count,
                 exp(run->totals.loss / run->totals.count));
    }
    return !run->saved || logits_file_finish(run->saved, error);
}

static bool read_text(const PplSettings *settings, const Model *model, Chunks *chunks, Error *error) {
    Buffer text = {0};
    TokenList tokens = {0};
    Tokenizer *tokenizer =
        text_file_read(settings->file, MAX_TEXT_BYTES, &text, error) ? tokenizer_open(&model->vocabulary, error) : NULL;
    bool is_read =
        tokenizer && tokenizer_encode(tokenizer, (Text){buffer_string(&text), text.size}, MATCH_TAGS, &tokens, error);
    tokenizer_close(tokenizer);
    buffer_free(&text);
    int length = settings->engine.options.context ? settings->engine.options.context : DEFAULT_CHUNK_TOKENS;
    *chunks = (Chunks){length, model->shape.vocabulary_size, tokens.count / length, tokens.ids};
    if (is_read && (chunks->chunk_count == 0 || chunk_scored_count(chunks) < 1))
        return error_set(error, ERROR_INVALID, "%s has %d tokens, and --ctx %d must lie between 3 and that",
                         settings->file, tokens.count, length);
    return is_read;
}

static bool prepare(PplSettings *settings, Run *run, Error *error) {
    if (!settings->file == !settings->base_logits)
        return error_set(error, ERROR_INVALID,
                         "give a text with -f, or else --base-logits, which holds its own tokens");
    run->model = engine_options_open_model(&settings->engine, error);
    if (!run->model)
        return false;
    if (settings->file ? !read_text(settings, run->model, &run->chunks, error)
                       : !(run->base = logits_file_open(settings->base_logits, &run->chunks, error)))
        return false;
    if (run->chunks.vocabulary_size != run->model->shape.vocabulary_size)
        return error_set(error, ERROR_INVALID, "%s is for a vocabulary of %d tokens, and the model has %d",
                         settings->base_logits, run->chunks.vocabulary_size, run->model->shape.vocabulary_size);
    if (settings->chunks)
        run->chunks.chunk_count = MIN(run->chunks.chunk_count, settings->chunks);
    if (settings->save_logits && !(run->saved = logits_file_create(settings->save_logits, &run->chunks, error)))
        return false;
    settings->engine.options.context = run->chunks.chunk_tokens;
    settings->engine.options.drafts = 0;
    run->engine = engine_open(run->model, &settings->engine.options, error);
    return run->engine != NULL;
}

static double standard_error(double count, double total, double squares) {
    return count > 1 ? sqrt(fmax(0, squares / count - pow(total / count, 2)) / (count - 1)) : 0;
}

static void report(const Run *run, bool json) {
    const Totals *totals = &run->totals;
    double count = totals->count, perplexity = exp(totals->loss / count);
    printf(json ? "{\"tokens\": %.0f, \"perplexity\": %.8g, \"perplexity_error\": %.4g"
                : "scored tokens    %.0f\nperplexity       %.4f +/- %.4f\n",
           count, perplexity, perplexity * standard_error(count, totals->loss, totals->loss_squares));
    if (run->base)
        printf(json ? ", \"kl\": %.6g, \"kl_error\": %.4g, \"same_top_percent\": %.6g"
                    : "mean KL          %.3g +/- %.2g\nsame top token   %.2f%%\n",
               totals->kl / count, standard_error(count, totals->kl, totals->kl_squares),
               100 * totals->same_top / count);
    if (json)
        puts("}");
}

static bool run_ppl(void *argument, const StringList *operands, Error *error) {
    (void)operands;
    PplSettings *settings = argument;
    Run *run = memory_zeroed(1, sizeof *run);
    bool measured = prepare(settings, run, error) && run_chunks(run, error);
    if (measured)
        report(run, settings->json);
    logits_file_close(run->base);
    logits_file_close(run->saved);
    parallel_destroy(run->parallel);
    engine_close(run->engine);
    model_close(run->model);
    free(run->chunks.tokens);
    free(run->blocks);
    free(run);
    return measured;
}

static const OptionGroup groups[] = {
    {"Text", ppl_options, 0}, {"Model", engine_options, offsetof(PplSettings, engine)}, {0}};

const Command ppl_command = {
    .name = "ppl",
    .summary = "Measure perplexity, and KL against saved logits",
    .examples = "  baton ppl -m model.gguf -f wiki.test.raw\n"
                "  baton ppl -m model.gguf -f wiki.test.raw --chunks 16 --device cpu --kv f16 --save-logits base.bin\n"
                "  baton ppl -m model.gguf --base-logits base.bin\n",
    .groups = groups,
    .settings_size = sizeof(PplSettings),
    .run = run_ppl,
};
