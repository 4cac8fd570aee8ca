// The memory plan, for a made-up card.
#include "engine/plan.h"
#include "tests/unit/check.h"
#include "tests/unit/rig.h"

#define GIB ((size_t)1 << 30)

static bool card_needs(const Model *model, const EngineOptions *options, const EnginePlan *plan, BackendNeeds *needs,
                       Error *error) {
    (void)model, (void)options, (void)error;
    *needs = (BackendNeeds){78 * GIB, 21 * GIB, (size_t)plan->step_tokens * 200000 + (size_t)plan->slots * 6000000};
    return true;
}

static const Backend card = {128, 8192, card_needs};

TEST(defaults_fill_a_large_card_and_shrink_for_a_small_one) {
    Model *model = rig_model("seeded:35b");
    EnginePlan plan;
    Error error;
    CHECK_OK(plan_memory(&card, model, &(EngineOptions){0, KV_Q8}, &plan, &error), error);
    CHECK(plan.slots == 128 && plan.context == 262144 && plan.state_count > 256 && plan.state_count < 400);
    CHECK(plan.total_bytes <= 78 * GIB && plan.total_bytes > 77 * GIB);
    CHECK_OK(plan_memory(&card, model, &(EngineOptions){0, KV_Q8, .memory = 24 * GIB}, &plan, &error), error);
    CHECK(plan.slots >= 4 && plan.slots <= 16 && plan.context >= 32768 && plan.context < 262144);
    CHECK_FAILS(plan_memory(&card, model, &(EngineOptions){0, KV_Q8, .memory = 16 * GIB}, &plan, &error), error,
                "too little memory: 16384.0 MiB is available");
    CHECK_CONTAINS(error.message, "weights 21504.0");
    CHECK_FAILS(plan_memory(&card, model, &(EngineOptions){.context = 262145}, &plan, &error), error, "262144");
    model_close(model);
}

TEST(a_plan_keeps_what_was_asked_and_stays_within_its_memory) {
    Model *models[] = {rig_model("seeded:35b"), rig_model(TINY_MODEL_PATH)};
    int planned = 0;
    for (uint64_t seed = 1, round = 0; round < 20000; round++) {
        EngineOptions options = {
            .kv_type = (KvType)(check_random(&seed) % 3),
            .context = check_random(&seed) % 2 ? 0 : (int)(check_random(&seed) % 262144 >> check_random(&seed) % 16),
            .slots = check_random(&seed) % 2 ? 0 : (int)(check_random(&seed) % MAX_SLOTS >> check_random(&seed) % 8),
            .step_tokens = check_random(&seed) % 2 ? 0 : (int)(check_random(&seed) % 4096),
            .memory = 22 * GIB + (check_random(&seed) % (200 * GIB) >> check_random(&seed) % 12),
            .drafts = (int)(check_random(&seed) % 2),
        };
        EnginePlan plan;
        Error error;
        if (!plan_memory(&card, models[round % 2], &options, &plan, &error))
            continue;
        planned++;
        CHECK(!options.context || plan.context == options.context);
        CHECK(!options.slots || plan.slots == options.slots);
        CHECK(plan.total_bytes <= options.memory && plan.slots > 0 && plan.step_tokens >= plan.slots);
        CHECK(plan.state_count >= plan.slots + MAX_CAPTURES && plan.state_count <= MAX_STATES);
        CHECK(plan.block_count > blocks_for(plan.context));
    }
    CHECK(planned > 5000);
    model_close(models[0]);
    model_close(models[1]);
}
