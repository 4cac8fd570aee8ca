// Speculation on the CPU: it changes no bit of the result, and the tiny model drafts as well as its README says.
#include "common/memory.h"
#include "tests/unit/check.h"
#include "tests/unit/rig.h"

#include <stdio.h>

static const Sampling sampled = {.seed = 5, .temperature = 1, .top_p = 1, .repetition_penalty = 1};

static double acceptance(const char *message, Sampling sampling, int drafts, int length, int streams) {
    Model *model = rig_model(TINY_MODEL_PATH);
    Engine *engine = rig_engine(model, (EngineOptions){DEVICE_CPU, KV_Q8, .drafts = MAX_DRAFTS});
    Reply *replies = memory_zeroed((size_t)streams, sizeof *replies);
    for (int i = 0; i < streams; i++, sampling.seed++) {
        replies[i].drafts = drafts;
        rig_ask(engine, model, i, message, sampling, &replies[i]);
    }
    rig_reply(engine, replies, streams, length, NULL);
    int accepted = 0, drafted = 0;
    for (int i = 0; i < streams; i++) {
        accepted += length - 1 - replies[i].rounds;
        drafted += replies[i].drafted;
    }
    printf("     %.16s at temperature %g, drafting %d: %d of %d accepted\n", message, sampling.temperature, drafts,
           accepted, drafted);
    free(replies);
    engine_close(engine);
    model_close(model);
    return (double)accepted / drafted;
}

TEST(the_tiny_model_accepts_its_drafts) {
    CHECK(acceptance("Count from 1 to 90.", GREEDY, 1, 100, 1) == 1);
    CHECK(acceptance("Count from 1 to 90.", GREEDY, 3, 100, 1) == 1);
    CHECK(acceptance("Say: the quick brown fox jumps over the lazy dog, twice a day", GREEDY, 3, 20, 1) >= 0.9);
    CHECK(acceptance("Tell a story.", GREEDY, 1, 100, 1) >= 0.97);
    CHECK(acceptance("Tell a story.", sampled, 1, 100, 3) >= 0.85);
}

TEST(a_control_token_ends_a_round) {
    Model *model = rig_model(TINY_MODEL_PATH);
    Engine *engine = rig_engine(model, (EngineOptions){DEVICE_CPU, KV_Q8, .drafts = MAX_DRAFTS});
    Reply reply = {.drafts = MAX_DRAFTS};
    rig_ask(engine, model, 0, "Count from 1 to 1.", GREEDY, &reply);
    rig_reply(engine, &reply, 1, 8, NULL);
    CHECK_EQUAL(reply.counts[0], 2);
    CHECK_EQUAL(reply.samples[2].token, model->vocabulary.eos_token);
    engine_close(engine);
    model_close(model);
}

// The first reply has no drafts. An engine without MTP must agree with it on all but the bytes that MTP adds.
static void check_same_bits(const char *source, Sampling sampling) {
    enum { LENGTH = 40 };
    Model *model = rig_model(source);
    Engine *engine = rig_engine(model, (EngineOptions){DEVICE_CPU, KV_Q8, .drafts = MAX_DRAFTS});
    Engine *plain = rig_engine(model, (EngineOptions){DEVICE_CPU, KV_Q8});
    const EnginePlan *plan = engine_plan(engine);
    Reply replies[] = {{0}, {1}, {3, 256}, {0}, {2}, {3}}, alone = {0};
    const int count = COUNT_OF(replies);
    for (int i = 0; i < count; i++)
        rig_ask(engine, model, i, "Tell a story.", sampling, &replies[i]);
    rig_ask(plain, model, 0, "Tell a story.", sampling, &alone);
    StepItem prompt = {count, 0, (int32_t[]){1, 2, 3}, 3, (int32_t[]){REPLY_BLOCKS * count}, .sampler = -1};
    rig_reply(engine, replies, count, LENGTH, &prompt);
    rig_reply(plain, &alone, 1, LENGTH, NULL);
    // The narrow vocabulary has some drafts accepted and some rejected.
    CHECK(replies[2].rounds < LENGTH - 1 && replies[2].rounds > replies[count - 1].rounds);

    void *state = rig_read_state(engine, 0), *kv = rig_read_kv(engine, replies[0].blocks, 0, alone.position);
    void *plain_state = rig_read_state(plain, 0);
    CHECK(memcmp(state, plain_state, engine_plan(plain)->state_bytes) == 0);
    for (int i = 0; i < count; i++) {
        void *own_state = rig_read_state(engine, i),
             *own_kv = rig_read_kv(engine, replies[i].blocks, 0, alone.position);
        for (int n = 0; n < LENGTH; n++)
            CHECK(samples_are_equal(&replies[i].samples[n], &alone.samples[n], sampling.top_logprobs));
        CHECK(memcmp(own_state, state, plan->state_bytes) == 0);
        CHECK(memcmp(own_kv, kv, alone.position * plan->token_bytes) == 0);
        free(own_state);
        free(own_kv);
    }
    free(state);
    free(plain_state);
    free(kv);
    engine_close(engine);
    engine_close(plain);
    model_close(model);
}

TEST(drafts_change_no_bit) {
    check_same_bits(TINY_MODEL_PATH, sampled);
    check_same_bits(TINY_MODEL_PATH, (Sampling){9, 2.5f, 20, 0.98f, 0, 1.5f, 0.5f, 1.2f, 3});
    // Seeded weights predict nothing, but at a high temperature the shared noise decides.
    check_same_bits("seeded:27b,layers=4,width=256,ffn=256,key_heads=2,value_heads=2,query_heads=4,vocabulary=1001",
                    (Sampling){3, 6, 0, 1, 0, 0, 0, 1});
}

TEST(each_draft_has_its_own_mask) {
    enum { LENGTH = 60, PERIOD = 11 };
    Model *model = rig_model(TINY_MODEL_PATH);
    Engine *engine = rig_engine(model, (EngineOptions){DEVICE_CPU, KV_Q8, .drafts = MAX_DRAFTS});
    Reply replies[] = {{0, 0, PERIOD}, {3, 0, PERIOD}, {3, 0, PERIOD, 3}, {3, 0, PERIOD, 1}, {1, 256, PERIOD}};
    const int count = COUNT_OF(replies);
    for (int i = 0; i < count; i++)
        rig_ask(engine, model, i, "Tell a story.", sampled, &replies[i]);
    rig_reply(engine, replies, count, LENGTH, NULL);
    for (int i = 1; i < count; i++)
        for (int at = 0; at < LENGTH; at++)
            CHECK(samples_are_equal(&replies[i].samples[at], &replies[0].samples[at], 0));
    // No draft is refused, then some, then all.
    CHECK(replies[1].rounds < replies[2].rounds && replies[2].rounds < replies[3].rounds);
    CHECK_EQUAL(replies[3].rounds, LENGTH - 1);
    engine_close(engine);
    model_close(model);
}

TEST(a_model_without_mtp_has_no_drafts) {
    Model *model = rig_model("seeded:0.8b,mtp=0");
    EnginePlan plan;
    Error error;
    CHECK_OK(
        engine_plan_for(model, &(EngineOptions){DEVICE_CPU, .memory = 1 << 30, .drafts = MAX_DRAFTS}, &plan, &error),
        error);
    CHECK(plan.drafts == 0 && plan.state_bytes == 18874368 + 1327104 && plan.token_bytes == 12288);
    model_close(model);
}
