#include "tests/unit/rig.h"

#include "common/memory.h"
#include "engine/text/tokenizer.h"
#include "tests/unit/check.h"

#include <sys/param.h>

Model *rig_model(const char *source) {
    Error error;
    Model *model = model_open(source, &error);
    CHECK_OK(model, error);
    return model;
}

Engine *rig_engine(const Model *model, EngineOptions options) {
    Error error;
    Engine *engine = engine_open(model, &options, &error);
    CHECK_OK(engine, error);
    return engine;
}

void rig_start_sampler(Engine *engine, int sampler, Sampling sampling) {
    engine_start_sampler(engine, sampler, &(SamplerStart){.sampling = sampling});
}

void rig_round(Engine *engine, const StepItem *items, int item_count, StepResult *results) {
    Error error;
    engine_submit(engine, items, item_count);
    CHECK_OK(engine_collect(engine, results, &error), error);
}

void rig_step(Engine *engine, const StepItem *items, int item_count, Sample *samples) {
    StepResult *results = memory_alloc((size_t)item_count, sizeof *results);
    rig_round(engine, items, item_count, results);
    for (int i = 0; i < item_count; i++) {
        CHECK_EQUAL(results[i].count, items[i].sampler >= 0);
        if (results[i].count > 0)
            samples[i] = results[i].samples[0];
    }
    free(results);
}

Sample rig_run(Engine *engine, StepItem item) {
    Sample sample = {0};
    for (int most = engine_plan(engine)->step_tokens; item.token_count > most;) {
        StepItem part = item;
        part.token_count = most;
        part.sampler = -1;
        rig_step(engine, &part, 1, &sample);
        item.position += most;
        item.tokens += most;
        item.token_count -= most;
        item.capture_count = 0;
    }
    rig_step(engine, &item, 1, &sample);
    return sample;
}

void *rig_read_state(Engine *engine, int state) {
    Error error;
    Region region = {REGION_STATE, state, 0, engine_plan(engine)->state_bytes};
    void *bytes = memory_alloc(1, region.size);
    CHECK_OK(engine_read(engine, region, bytes, &error), error);
    return bytes;
}

void *rig_read_kv(Engine *engine, const int32_t *blocks, int first, int end) {
    Error error;
    size_t token_bytes = engine_plan(engine)->token_bytes;
    uint8_t *bytes = memory_alloc((size_t)(end - first), token_bytes);
    for (int at = first, count; at < end; at += count) {
        int offset = at % BLOCK_TOKENS;
        count = end - at < BLOCK_TOKENS - offset ? end - at : BLOCK_TOKENS - offset;
        Region region = {REGION_BLOCK, blocks[at / BLOCK_TOKENS], offset * token_bytes, count * token_bytes};
        CHECK_OK(engine_read(engine, region, bytes + (at - first) * token_bytes, &error), error);
    }
    return bytes;
}

int32_t *rig_tokens(const Model *model, int count, uint64_t seed) {
    int32_t *tokens = memory_alloc((size_t)count, sizeof *tokens);
    for (int i = 0; i < count; i++)
        do
            tokens[i] = (int32_t)(check_random(&seed) % (uint64_t)model->shape.vocabulary_size);
        while (model->vocabulary.token_types[tokens[i]] != TOKEN_NORMAL);
    return tokens;
}

int32_t *rig_blocks(int first, int count) {
    int32_t *blocks = memory_alloc((size_t)count, sizeof *blocks);
    for (int i = 0; i < count; i++)
        blocks[i] = first + i;
    return blocks;
}

bool samples_are_equal(const Sample *a, const Sample *b, int top_count) {
    bool same = a->token == b->token && a->logprob == b->logprob;
    for (int i = 0; i < top_count; i++)
        same &= a->top[i].token == b->top[i].token && a->top[i].value == b->top[i].value;
    return same;
}

void rig_ask(Engine *engine, const Model *model, int number, const char *message, Sampling sampling, Reply *reply) {
    Error error;
    Tokenizer *tokenizer = tokenizer_open(&model->vocabulary, &error);
    CHECK_OK(tokenizer, error);
    char *text =
        string_format("<|im_start|>user\n%s<|im_end|>\n<|im_start|>assistant\n<think>\n\n</think>\n\n", message);
    TokenList tokens = {0};
    CHECK_OK(tokenizer_encode(tokenizer, (Text){text, strlen(text)}, MATCH_ALL, &tokens, &error), error);
    for (int i = 0; i < REPLY_BLOCKS; i++)
        reply->blocks[i] = REPLY_BLOCKS * number + i;
    rig_start_sampler(engine, number, sampling);
    reply->samples[reply->length++] =
        rig_run(engine, (StepItem){number, 0, tokens.ids, tokens.count, reply->blocks, .sampler = number});
    reply->position = tokens.count;
    reply->vocabulary_size = model->shape.vocabulary_size;
    token_list_free(&tokens);
    free(text);
    tokenizer_close(tokenizer);
}

static bool may_follow(const Reply *reply, int32_t before, int32_t token) {
    return !reply->mask_period || (before + token) % reply->mask_period != 0;
}

static bool is_refused(const Reply *reply, int32_t draft) {
    return reply->refusal_period && draft % reply->refusal_period == 0;
}

// Overwrites the last one, as a matcher may.
static const uint32_t *make_mask(Reply *reply, int32_t before) {
    if (!reply->mask_period)
        return NULL;
    size_t words = (size_t)howmany(reply->vocabulary_size, 32);
    if (!reply->mask)
        reply->mask = memory_alloc(words, sizeof *reply->mask);
    memset(reply->mask, 0, words * sizeof *reply->mask);
    for (int token = 0; token < reply->vocabulary_size; token++)
        reply->mask[token / 32] |= (uint32_t)may_follow(reply, before, token) << token % 32;
    return reply->mask;
}

static const uint32_t *mask_after(void *reply, const int32_t *drafts, int count) {
    return is_refused(reply, drafts[count - 1]) ? NULL : make_mask(reply, drafts[count - 1]);
}

void rig_reply(Engine *engine, Reply *replies, int count, int length, const StepItem *beside) {
    StepItem *items = memory_alloc((size_t)count + 1, sizeof *items);
    StepResult *results = memory_alloc((size_t)count + 1, sizeof *results);
    for (int step = 0, active = 1; active > 0; step++) {
        active = 0;
        for (int i = 0; i < count; i++) {
            Reply *reply = &replies[i];
            if (reply->length < length)
                items[active++] = (StepItem){i,
                                             reply->position,
                                             &reply->samples[reply->length - 1].token,
                                             1,
                                             reply->blocks,
                                             .sampler = i,
                                             .draft_count = MIN(reply->drafts, length - reply->length - 1),
                                             .draft_vocabulary = reply->draft_vocabulary,
                                             .mask = make_mask(reply, reply->samples[reply->length - 1].token),
                                             .mask_after = mask_after,
                                             .mask_context = reply};
        }
        if (beside)
            items[active] = *beside;
        if (active > 0)
            rig_round(engine, items, active + (beside && step % 2), results);
        for (int i = 0; i < active; i++) {
            Reply *reply = &replies[items[i].state];
            CHECK(results[i].count >= 1 && results[i].count <= 1 + items[i].draft_count);
            for (int n = 0; n < results[i].count; n++) {
                int32_t token = results[i].samples[n].token;
                CHECK(token >= 0 && may_follow(reply, reply->samples[reply->length - 1].token, token));
                CHECK(n == results[i].count - 1 || !is_refused(reply, token));
                reply->samples[reply->length++] = results[i].samples[n];
            }
            reply->position += results[i].count;
            reply->drafted += items[i].draft_count;
            reply->counts[reply->rounds++] = results[i].count;
        }
    }
    for (int i = 0; i < count; i++) {
        free(replies[i].mask);
        replies[i].mask = NULL;
    }
    free(items);
    free(results);
}
