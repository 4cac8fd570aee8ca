#include "tests/gpu/scenario.h"

#include "common/memory.h"
#include "engine/plan.h"
#include "tests/unit/check.h"
#include "tests/unit/rig.h"
#include "tests/unit/stored_kv.h"

enum { STOCK_TOKENS = 96 };

Stock stock_make(Engine *engine, const Model *model) {
    Stock stock = {.length = STOCK_TOKENS, .kv_heads = model->shape.kv_heads};
    int32_t *tokens = rig_tokens(model, STOCK_TOKENS, 99), block = 0;
    for (int i = 0, size = STOCK_TOKENS / SNAPSHOTS; i < SNAPSHOTS; i++) {
        rig_run(engine, (StepItem){0, i * size, tokens + i * size, size, &block, .sampler = -1});
        stock.states[i] = rig_read_state(engine, 0);
    }
    stock.kv = rig_read_kv(engine, &block, 0, STOCK_TOKENS);
    free(tokens);
    return stock;
}

void stock_free(Stock *stock) {
    for (int i = 0; i < SNAPSHOTS; i++)
        free(stock->states[i]);
    free(stock->kv);
}

static int32_t *shuffle(int count, uint64_t seed) {
    int32_t *numbers = rig_blocks(0, count);
    for (int i = count - 1; i > 0; i--) {
        int other = (int)(check_random(&seed) % (uint64_t)(i + 1)), kept = numbers[i];
        numbers[i] = numbers[other];
        numbers[other] = kept;
    }
    return numbers;
}

static int capture_count(const Part *part) {
    int count = 0;
    while (count < MAX_CAPTURES && part->captures[count])
        count++;
    return count;
}

Cast cast_make(const Scenario *scenario, const Model *model) {
    static const int depths[] = {255, 1, 700, 2, 63, 256, 1537, 31, 511, 64, 3, 1000, 254, 128, 3000, 17, 512};
    Cast cast = {.scenario = scenario};
    for (; cast.count < scenario->decodes; cast.count++)
        cast.sequences[cast.count].part =
            (Part){depths[cast.count % COUNT_OF(depths)] + cast.count / (int)COUNT_OF(depths), 1};
    for (int i = 0; i < MAX_PARTS && scenario->parts[i].tokens; i++)
        cast.sequences[cast.count++].part = scenario->parts[i];
    cast.state_count = cast.count;
    for (int i = 0; i < cast.count; i++) {
        Sequence *sequence = &cast.sequences[i];
        int tokens = sequence->part.tokens + scenario->steps - 1;
        sequence->tokens =
            rig_tokens(model, tokens, (uint64_t)i * 1000003 + (uint64_t)tokens + (uint64_t)scenario->decodes * 7919);
        sequence->first_block = cast.block_count;
        sequence->block_count = blocks_for(sequence->part.depth + tokens);
        sequence->first_capture = cast.state_count;
        cast.block_count += sequence->block_count;
        cast.state_count += capture_count(&sequence->part);
        cast.step_tokens += sequence->part.tokens;
    }
    for (int numbering = 0; numbering < 2; numbering++)
        cast.blocks[numbering] = shuffle(cast.block_count, (uint64_t)numbering);
    return cast;
}

void cast_free(Cast *cast) {
    for (int i = 0; i < cast->count; i++)
        free(cast->sequences[i].tokens);
    free(cast->blocks[0]);
    free(cast->blocks[1]);
}

StepItem cast_item(const Cast *cast, int step, int index, int numbering) {
    const Sequence *sequence = &cast->sequences[index];
    int consumed = step == 0 ? 0 : sequence->part.tokens + step - 1;
    StepItem item = {
        .state = numbering ? cast->state_count - 1 - index : index,
        .position = sequence->part.depth + consumed,
        .tokens = sequence->tokens + consumed,
        .token_count = step == 0 ? sequence->part.tokens : 1,
        .blocks = cast->blocks[numbering] + sequence->first_block,
        .capture_count = step == 0 ? capture_count(&sequence->part) : 0,
        .sampler = numbering ? cast->count - 1 - index : index,
    };
    if (step == 0 && sequence->part.is_silent)
        item.sampler = -1;
    for (int i = 0, state = sequence->first_capture; i < item.capture_count; i++, state++)
        item.captures[i] = (Capture){sequence->part.captures[i], numbering ? cast->state_count - 1 - state : state};
    return item;
}

Sampling cast_sampling(int sequence) {
    return (Sampling){.seed = (uint64_t)sequence,
                      .temperature = (float)(sequence % 2),
                      .top_k = 20,
                      .top_p = 0.95f,
                      .repetition_penalty = 1,
                      .top_logprobs = sequence % 3 * 2};
}

static void write_region(Engine *engine, Region region, const void *bytes) {
    Error error;
    CHECK_OK(engine_write(engine, region, bytes, &error), error);
}

// The second numbering goes by way of a spare and in two pieces, which tries engine_copy and offsets.
static void load_region(const Cast *cast, Stage stage, Region region, const uint8_t *bytes) {
    if (stage.numbering == 0) {
        write_region(stage.engine, region, bytes);
        return;
    }
    Region spare = region;
    spare.index = region.kind == REGION_STATE ? cast->state_count : cast->block_count;
    size_t cut = region.size / BLOCK_TOKENS * 37;
    write_region(stage.engine, spare, bytes);
    engine_copy(stage.engine, (Region){spare.kind, spare.index, cut, region.size - cut}, region.index);
    engine_copy(stage.engine, (Region){spare.kind, spare.index, 0, cut}, region.index);
}

// Each row is a stock row of the same kind under a random sign, so that no stretch of a long context stands in for
// another and losing one shows.
static void make_past_token(const Stock *stock, const EnginePlan *plan, uint64_t *seed, uint8_t *out) {
    for (size_t row = 0, at = 0; at < plan->token_bytes; row++) {
        KvCoding coding = stored_coding(plan->kv_type, stock->kv_heads, row);
        size_t row_bytes = kv_row_bytes(coding);
        uint64_t bits = check_random(seed);
        memcpy(out + at, stock->kv + bits / 2 % (uint64_t)stock->length * plan->token_bytes + at, row_bytes);
        for (size_t i = 0; bits % 2 && coding == CODING_F16 && i < HEAD_SIZE; i++)
            out[at + 2 * i + 1] ^= 0x80;
        for (size_t i = 0; bits % 2 && coding == CODING_Q8 && i < HEAD_SIZE; i++)
            out[at + i] = (uint8_t)-out[at + i];
        for (size_t i = 0; bits % 2 && coding == CODING_FP4 && i < HEAD_SIZE / 2; i++)
            out[at + i] ^= 0x88;
        at += row_bytes;
    }
}

void cast_load(const Cast *cast, const Stock *stock, Stage stage) {
    const EnginePlan *plan = engine_plan(stage.engine);
    size_t block_bytes = BLOCK_TOKENS * plan->token_bytes;
    uint8_t *block = memory_alloc(1, block_bytes),
            *nans = memset(memory_alloc(1, plan->state_bytes), 0xff, plan->state_bytes);
    for (int i = 0; i < cast->count; i++) {
        const Sequence *sequence = &cast->sequences[i];
        StepItem item = cast_item(cast, 0, i, stage.numbering);
        bool has_state = item.position > 0 && !sequence->part.is_poisoned;
        load_region(cast, stage, (Region){REGION_STATE, item.state, 0, plan->state_bytes},
                    has_state ? stock->states[i % SNAPSHOTS] : nans);
        for (int n = 0; n < item.capture_count; n++)
            write_region(stage.engine, (Region){REGION_STATE, item.captures[n].state, 0, plan->state_bytes}, nans);
        uint64_t seed = (uint64_t)i;
        for (int n = 0; n < sequence->block_count; n++) {
            memset(block, 0xff, block_bytes);
            for (int at = 0; at < BLOCK_TOKENS && n * BLOCK_TOKENS + at < item.position; at++)
                make_past_token(stock, plan, &seed, block + at * plan->token_bytes);
            load_region(cast, stage, (Region){REGION_BLOCK, item.blocks[n], 0, block_bytes}, block);
        }
        rig_start_sampler(stage.engine, cast_item(cast, 1, i, stage.numbering).sampler, cast_sampling(i));
    }
    free(block);
    free(nans);
}

void cast_step(const Cast *cast, int step, Stage stage, Result *results) {
    StepItem items[MAX_SEQUENCES];
    Sample samples[MAX_SEQUENCES] = {0};
    for (int i = 0; i < cast->count; i++)
        items[i] = cast_item(cast, step, i, stage.numbering);
    rig_step(stage.engine, items, cast->count, samples);
    for (int i = 0; i < cast->count; i++) {
        int first = items[i].position / BLOCK_TOKENS * BLOCK_TOKENS, end = items[i].position + items[i].token_count;
        results[i] = (Result){.sample = samples[i],
                              .state = rig_read_state(stage.engine, items[i].state),
                              .kv = rig_read_kv(stage.engine, items[i].blocks, first, end),
                              .kv_tokens = end - first};
        for (int n = 0; n < items[i].capture_count; n++)
            results[i].captures[n] = rig_read_state(stage.engine, items[i].captures[n].state);
    }
}

void cast_restore(const Cast *cast, int step, Stage stage, const Result *results) {
    const EnginePlan *plan = engine_plan(stage.engine);
    for (int i = 0; i < cast->count; i++) {
        StepItem item = cast_item(cast, step, i, stage.numbering);
        write_region(stage.engine, (Region){REGION_STATE, item.state, 0, plan->state_bytes}, results[i].state);
        for (int at = 0; at < results[i].kv_tokens; at += BLOCK_TOKENS) {
            int count = results[i].kv_tokens - at < BLOCK_TOKENS ? results[i].kv_tokens - at : BLOCK_TOKENS;
            Region region = {REGION_BLOCK, item.blocks[(item.position + at) / BLOCK_TOKENS], 0,
                             count * plan->token_bytes};
            write_region(stage.engine, region, results[i].kv + at * plan->token_bytes);
        }
    }
}

void results_free(Result *results, int count) {
    for (int i = 0; i < count; i++) {
        free(results[i].state);
        free(results[i].kv);
        for (int n = 0; n < MAX_CAPTURES; n++)
            free(results[i].captures[n]);
    }
}
