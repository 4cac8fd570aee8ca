// Batching, memory pressure and draining, in simulation.
#include "tests/unit/check.h"
#include "tests/unit/node_simulation.h"

#include <sys/param.h>

static const SchedulerOptions caching = {.is_caching = true};

static void free_calls(Call *calls, size_t count) {
    for (size_t i = 0; i < count; i++)
        array_free(&calls[i].tokens);
}

TEST(a_lone_prompt_takes_full_steps_and_its_checkpoints_take_none) {
    Simulation *simulation = simulation_create((EnginePlan){0}, caching, NULL, 1);
    Call call = call_opening(1, 1000, 3 * 8192 - 1002);
    call.anchor = 5000;
    call.max_tokens = 1;
    simulation_run(simulation, &call);
    CHECK_EQUAL(simulation->scheduler.counts.steps, 3);
    CHECK_EQUAL(simulation->scheduler.cache.checkpoints.count, 4); // system, anchor, header, end
    simulation_destroy(simulation);
    free_calls(&call, 1);
}

TEST(short_prompts_share_a_step) {
    Simulation *simulation = simulation_create((EnginePlan){0}, caching, NULL, 1);
    Call calls[12];
    for (size_t i = 0; i < COUNT_OF(calls); i++) {
        calls[i] = call_opening((int)i + 1, 10, 244);
        simulation_send(simulation, &calls[i]);
    }
    simulation_finish(simulation);
    CHECK_EQUAL(simulation->scheduler.counts.steps, calls[0].max_tokens);
    simulation_destroy(simulation);
    free_calls(calls, COUNT_OF(calls));
}

TEST(a_long_prompt_holds_up_neither_streams_nor_short_prompts) {
    Simulation *simulation = simulation_create((EnginePlan){.context = 100000}, caching, NULL, 1);
    Call calls[] = {call_opening(1, 0, 100), call_opening(2, 0, 90000), call_opening(3, 0, 300)};
    calls[0].max_tokens = 200;
    simulation_send(simulation, &calls[0]);
    simulation_round(simulation);
    simulation_send(simulation, &calls[1]);
    for (int i = 0; i < 20; i++)
        simulation_round(simulation);
    simulation_run(simulation, &calls[2]);
    CHECK(calls[0].last_token_at > calls[1].first_token_at);
    CHECK(calls[0].longest_gap < 0.1);
    CHECK(calls[2].first_token_at - calls[2].sent_at < 0.1);
    simulation_destroy(simulation);
    free_calls(calls, COUNT_OF(calls));
}

TEST(a_stream_of_short_prompts_does_not_starve_a_long_one) {
    Simulation *simulation = simulation_create((EnginePlan){0}, caching, NULL, 1);
    Call calls[9] = {call_opening(1, 0, 20000)};
    simulation_send(simulation, &calls[0]);
    for (int sent = 1; !calls[0].outcome; simulation_round(simulation)) {
        CHECK(simulation->now < 1 + 5 * costs_prefill_seconds(&simulation->scheduler.costs, 0, 20000));
        for (size_t i = 1; i < COUNT_OF(calls); i++) {
            if (calls[i].prompt_count && !calls[i].outcome)
                continue;
            free_calls(&calls[i], 1);
            calls[i] = call_opening(++sent, 0, 3000);
            simulation_send(simulation, &calls[i]);
        }
    }
    simulation_destroy(simulation);
    free_calls(calls, COUNT_OF(calls));
}

TEST(prompts_that_arrive_together_read_their_shared_prefix_once) {
    Simulation *simulation = simulation_create((EnginePlan){0}, caching, NULL, 1);
    Call calls[20];
    for (size_t i = 0; i < COUNT_OF(calls); i++) {
        calls[i] = call_opening((int)i + 1, 1500, 18);
        simulation_send(simulation, &calls[i]);
    }
    simulation_finish(simulation);
    CHECK_EQUAL(simulation->scheduler.counts.prefill_tokens, 1500 + 20 * 20);
    simulation_destroy(simulation);
    free_calls(calls, COUNT_OF(calls));
}

static uint64_t prefill_under_pressure(SchedulerOptions options) {
    EnginePlan plan = {.context = 2048, .slots = 6, .state_count = 10, .block_count = 9};
    Simulation *simulation = simulation_create(plan, options, NULL, 1);
    Call calls[6];
    for (size_t i = 0; i < COUNT_OF(calls); i++) {
        calls[i] = call_opening((int)i + 1, 0, 98);
        calls[i].max_tokens = 1948;
        simulation_send(simulation, &calls[i]);
    }
    simulation_finish(simulation);
    for (size_t i = 0; i < COUNT_OF(calls); i++)
        CHECK_EQUAL(calls[i].outcome, OUTCOME_LENGTH);
    SchedulerCounts counts = simulation->scheduler.counts;
    CHECK(counts.set_aside > 0);
    simulation_destroy(simulation);
    free_calls(calls, COUNT_OF(calls));
    return counts.prefill_tokens - counts.set_aside; // each goes on with the token that it had not read
}

TEST(requests_that_outgrow_vram_are_set_aside_and_none_fails) {
    CHECK_EQUAL(prefill_under_pressure((SchedulerOptions){.is_caching = true, .page_count = 100}), 600);
    CHECK(prefill_under_pressure(caching) > 600);
    CHECK(prefill_under_pressure((SchedulerOptions){0}) > 600);
}

TEST(a_cancelled_prompt_frees_its_slot_and_keeps_its_progress) {
    Simulation *simulation = simulation_create((EnginePlan){.slots = 1, .step_tokens = 1000}, caching, NULL, 1);
    Call calls[] = {call_opening(1, 0, 9000), call_opening(1, 0, 9000), call_opening(2, 0, 10)};
    for (size_t i = 0; i < COUNT_OF(calls); i++)
        simulation_send(simulation, &calls[i]);
    for (int i = 0; i < 3; i++)
        simulation_round(simulation);
    scheduler_cancel(&simulation->scheduler, 0, &calls[0].id, simulation->now);
    scheduler_cancel(&simulation->scheduler, 0, &calls[2].id, simulation->now);
    scheduler_cancel(&simulation->scheduler, 7, NULL, simulation->now); // another router's
    simulation_finish(simulation);
    CHECK_EQUAL(calls[0].outcome, OUTCOME_CANCELLED);
    CHECK_EQUAL(calls[2].outcome, OUTCOME_CANCELLED);
    CHECK_EQUAL(calls[1].outcome, OUTCOME_LENGTH);
    CHECK_EQUAL(calls[1].cached_tokens, 3000);
    simulation_destroy(simulation);
    free_calls(calls, COUNT_OF(calls));
}

TEST(a_nan_fails_one_request_and_leaves_no_checkpoint) {
    SimulatedStore store = {.seconds = 0.001};
    Simulation *simulation = simulation_create((EnginePlan){0}, caching, &store, 1);
    Call calls[] = {call_opening(1, 300, 300), call_opening(2, 0, 300)};
    calls[0].tokens.items[400] = TOY_POISON;
    simulation_send(simulation, &calls[0]);
    simulation_run(simulation, &calls[1]);
    CHECK_EQUAL(calls[0].outcome, OUTCOME_FAILED);
    CHECK_EQUAL(calls[1].outcome, OUTCOME_LENGTH);
    CHECK_EQUAL(simulation->scheduler.cache.checkpoints.count, 2); // the other's header and end
    CHECK_EQUAL(store.checkpoints.count, 2);
    simulation_destroy(simulation);
    simulated_store_free(&store);
    free_calls(calls, COUNT_OF(calls));
}

TEST(streams_that_are_handed_over_go_on_elsewhere_from_the_store) {
    SimulatedStore store = {.seconds = 0.02};
    SchedulerOptions options = {.is_caching = true, .always_fetches = true, .writer.min_tokens = 50};
    Simulation *first = simulation_create((EnginePlan){.slots = 8}, options, &store, 1);
    Call calls[10];
    for (size_t i = 0; i < COUNT_OF(calls); i++) {
        calls[i] = call_opening((int)i + 1, 0, 1000);
        calls[i].max_tokens = 600;
        simulation_send(first, &calls[i]);
    }
    while (first->scheduler.counts.generated_tokens < 800)
        simulation_round(first);
    scheduler_drain(&first->scheduler, first->now + 0.01, first->now + 10);
    simulation_finish(first);
    CHECK(scheduler_is_drained(&first->scheduler));
    simulation_destroy(first);

    Simulation *second = simulation_create((EnginePlan){0}, options, &store, 2);
    for (size_t i = 0; i < COUNT_OF(calls); i++) {
        CHECK_EQUAL(calls[i].outcome, OUTCOME_HANDED_OVER);
        simulation_send(second, &calls[i]);
    }
    simulation_finish(second);
    CHECK_EQUAL(second->scheduler.counts.prefill_tokens, 8 + 2 * 1002); // two had not begun
    simulation_destroy(second);
    simulated_store_free(&store);
    free_calls(calls, COUNT_OF(calls));
}

// ---- Everything at once

static int draw(uint64_t *random, int count) {
    return (int)(check_random(random) % (uint64_t)count);
}

static void renew(Call *call, int context, uint64_t *random) {
    static const int system_tokens[] = {0, 20, 256, 600};
    int added = 1 + draw(random, draw(random, 2) ? 40 : 700);
    bool is_whole = call->outcome == OUTCOME_LENGTH || call->outcome == OUTCOME_STOP;
    if (is_whole && (int)call->tokens.count + added + 3 < context && draw(random, 6)) {
        call->anchor = draw(random, 2) ? call->anchor : call->header;
        if (draw(random, 3) == 0)
            call->header = (int)call->tokens.count; // the reply comes back as it was
        call_next_turn(call, added);
    } else {
        free_calls(call, 1);
        *call = call_opening(1 + draw(random, 4), system_tokens[draw(random, 4)], draw(random, 2) ? 256 : added);
        call->tenant = draw(random, 4) ? "" : "other";
    }
    if (draw(random, 30) == 0)
        call->tokens.items[draw(random, (int)call->tokens.count)] = TOY_POISON;
    call->stop_token = draw(random, TOY_POISON);
    int wanted = 1 + draw(random, draw(random, 3) ? 10 : 1200);
    call->max_tokens = MIN(wanted, context - (int)call->tokens.count);
}

static Simulation *random_node(SimulatedStore *store, int context, uint64_t *random) {
    EnginePlan plan = {.context = context, .slots = 1 + draw(random, 8), .step_tokens = 8 << draw(random, 8)};
    plan.drafts = draw(random, MAX_DRAFTS + 1);
    plan.state_count = plan.slots + 1 + draw(random, 12);
    plan.block_count = blocks_for(context) + 1 + draw(random, 2) * draw(random, 30);
    SchedulerOptions options = {.is_caching = draw(random, 10) > 0, .always_fetches = draw(random, 2)};
    options.page_count = options.is_caching ? draw(random, 2) * draw(random, 80) : 0;
    options.writer.min_tokens = draw(random, 400);
    bool has_store = options.is_caching && draw(random, 4);
    Simulation *simulation = simulation_create(plan, options, has_store ? store : NULL, check_random(random));
    toy_set_acceptance(simulation->engine, draw(random, 101));
    return simulation;
}

static void disturb(Simulation *simulation, SimulatedStore *store, const Call *call, uint64_t *random) {
    if (draw(random, 100) == 0)
        scheduler_cancel(&simulation->scheduler, 0, draw(random, 10) ? &call->id : NULL, simulation->now);
    if (draw(random, 500) == 0)
        scheduler_forget(&simulation->scheduler, &(Node__Forget)NODE__FORGET__INIT, simulation->now);
    if (draw(random, 200) == 0 && store->checkpoints.count)
        store->checkpoints.items[draw(random, (int)store->checkpoints.count)].is_corrupt = true;
    if (draw(random, 100) == 0)
        store->seconds = draw(random, 5) ? 0.002 : 3;
}

static void run_chaos(uint64_t seed, int hits[static 4], uint64_t *set_aside) {
    uint64_t random = seed;
    int context = 1536 + draw(&random, 3) * 300;
    SimulatedStore store = {.seconds = 0.002, .failure_percent = draw(&random, 2) * 10};
    Call calls[10] = {0};
    for (int life = 0; life < 3; life++) {
        Simulation *simulation = random_node(&store, context, &random);
        for (int round = 0; round < 500; round++) {
            Call *call = &calls[draw(&random, COUNT_OF(calls))];
            if (!call->prompt_count || call->outcome) {
                hits[call->tier]++;
                if (call->outcome != OUTCOME_HANDED_OVER)
                    renew(call, context, &random);
                simulation_send(simulation, call);
            }
            disturb(simulation, &store, call, &random);
            simulation_round(simulation);
        }
        if (draw(&random, 2))
            scheduler_drain(&simulation->scheduler, simulation->now + 0.01, simulation->now + 2);
        simulation_finish(simulation);
        *set_aside += simulation->scheduler.counts.set_aside;
        simulation_destroy(simulation);
    }
    simulated_store_free(&store);
    free_calls(calls, COUNT_OF(calls));
}

TEST(random_work_on_small_pools_gives_right_tokens_and_leaks_nothing) {
    int hits[4] = {0};
    uint64_t set_aside = 0;
    for (uint64_t seed = 0; seed < 100; seed++)
        run_chaos(seed, hits, &set_aside);
    CHECK(hits[NODE__TIER__VRAM] > 100 && hits[NODE__TIER__RAM] > 100 && hits[NODE__TIER__STORE] > 100);
    CHECK(set_aside > 30);
}
