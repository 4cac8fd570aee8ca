// Which checkpoints a node takes, keeps, writes and fetches, in simulation.
#include "tests/unit/check.h"
#include "tests/unit/node_simulation.h"

static const SchedulerOptions caching = {.is_caching = true};

// The first `shared` tokens of one text, then `own` of another, with no marks.
static int cached_of_raw(Simulation *simulation, int shared, int own) {
    Call call = {.max_tokens = 3};
    call_append(&call, shared, 1);
    call_append(&call, own, (uint64_t)own + 1);
    simulation_run(simulation, &call);
    array_free(&call.tokens);
    return call.cached_tokens;
}

TEST(a_raw_prompt_serves_itself_its_extensions_and_its_rerendered_end) {
    Simulation *simulation = simulation_create((EnginePlan){0}, caching, NULL, 1);
    CHECK_EQUAL(cached_of_raw(simulation, 1000, 0), 0);
    CHECK_EQUAL(cached_of_raw(simulation, 1000, 0), 996);
    for (int changed = 0; changed <= 4; changed++)
        CHECK_EQUAL(cached_of_raw(simulation, 1000 - changed, 64 + changed), 996);
    simulation_destroy(simulation);
}

TEST(raw_prompts_with_a_shared_start_hit_it_from_the_third_on) {
    Simulation *simulation = simulation_create((EnginePlan){0}, caching, NULL, 1);
    CHECK_EQUAL(cached_of_raw(simulation, 1000, 50), 0);
    CHECK_EQUAL(cached_of_raw(simulation, 1000, 51), 0);
    CHECK_EQUAL(cached_of_raw(simulation, 1000, 52), 992);
    simulation_destroy(simulation);
}

TEST(a_long_system_prompt_serves_other_conversations_on_any_node) {
    SimulatedStore store = {.seconds = 0.001};
    for (int node = 0; node < 2; node++) {
        Simulation *simulation = simulation_create((EnginePlan){0}, caching, &store, 1);
        for (int i = 0; i < 2; i++) {
            Call call = call_opening(1 + 2 * node + i, 20000, 50);
            simulation_run(simulation, &call);
            CHECK_EQUAL(call.cached_tokens, node + i ? 20000 : 0);
            array_free(&call.tokens);
        }
        simulation_destroy(simulation);
    }
    simulated_store_free(&store);
}

TEST(tenants_share_nothing) {
    SimulatedStore store = {0};
    Simulation *simulation = simulation_create((EnginePlan){0}, caching, &store, 1);
    const char *tenants[] = {"a", "b", "a"};
    for (int i = 0; i < 3; i++) {
        Call call = call_opening(1, 500, 500);
        call.tenant = tenants[i];
        simulation_run(simulation, &call);
        CHECK_EQUAL(call.cached_tokens, i == 2 ? 1000 : 0);
        CHECK_EQUAL(call.miss.reason, 0);
        array_free(&call.tokens);
    }
    simulation_destroy(simulation);
    simulated_store_free(&store);
}

TEST(a_long_tool_loop_in_little_memory_keeps_its_anchor) {
    Simulation *simulation = simulation_create((EnginePlan){.slots = 2, .state_count = 8}, caching, NULL, 1);
    Call call = call_opening(1, 300, 100);
    simulation_run(simulation, &call);
    call.anchor = call.header;
    for (int turn = 0; turn < 40; turn++) {
        int header = call.header;
        call_next_turn(&call, 200);
        simulation_run(simulation, &call);
        CHECK_EQUAL(call.cached_tokens, header);
    }
    call.header = call.anchor;
    call.anchor = 0;
    call_next_turn(&call, 3);
    simulation_run(simulation, &call);
    CHECK_EQUAL(call.cached_tokens, 400);
    simulation_destroy(simulation);
    array_free(&call.tokens);
}

TEST(old_checkpoints_thin_out_with_distance) {
    Simulation *simulation = simulation_create((EnginePlan){.state_count = 256}, caching, NULL, 1);
    Call call = call_opening(1, 0, 100);
    for (int turn = 0; turn < 100; turn++) {
        call_next_turn(&call, 100);
        simulation_run(simulation, &call);
    }
    const Checkpoints *all = &simulation->scheduler.cache.checkpoints;
    int kept = 0;
    for (int back = 100; back < call.header / 2; back += 100) {
        int best = 0;
        kept = 0;
        for (size_t i = 0; i < all->count; i++) {
            kept += all->items[i]->standing != STANDING_STALE;
            int position = all->items[i]->standing == STANDING_STALE ? 0 : all->items[i]->position;
            best = position > best && position <= call.header - back ? position : best;
        }
        CHECK(call.header - best <= 2 * back); // an edit costs at most twice what it must
    }
    CHECK(kept <= 16);
    simulation_destroy(simulation);
    array_free(&call.tokens);
}

TEST(short_turns_are_written_sparsely_and_the_newest_on_drain) {
    SimulatedStore store = {.seconds = 0.001};
    SchedulerOptions options = {.is_caching = true, .always_fetches = true, .writer.min_tokens = 2500};
    // Too few states to keep the stored ancestor.
    EnginePlan plan = {.slots = 1, .state_count = 4};
    Simulation *simulation = simulation_create(plan, options, &store, 1);
    Call call = call_opening(1, 0, 5000);
    simulation_run(simulation, &call);
    for (int turn = 0; turn < 32; turn++) {
        call_next_turn(&call, 500);
        simulation_run(simulation, &call);
    }
    CHECK_EQUAL(store.checkpoints.count, 1 + 32 / 5);
    scheduler_drain(&simulation->scheduler, simulation->now, simulation->now + 10);
    simulation_destroy(simulation);

    simulation = simulation_create(plan, options, &store, 1);
    int header = call.header;
    call_next_turn(&call, 10);
    simulation_run(simulation, &call);
    CHECK_EQUAL(call.tier, NODE__TIER__STORE);
    CHECK_EQUAL(call.cached_tokens, header);
    simulation_destroy(simulation);
    simulated_store_free(&store);
    array_free(&call.tokens);
}

TEST(writes_keep_to_the_budget) {
    SimulatedStore store = {.seconds = 0.001};
    SchedulerOptions options = {.is_caching = true, .writer.bytes_per_second = 1000};
    Simulation *simulation = simulation_create((EnginePlan){0}, options, &store, 1);
    for (int i = 1; i <= 200; i++) {
        Call call = call_opening(i, 0, 1000);
        simulation_run(simulation, &call);
        array_free(&call.tokens);
        simulation->now += 1;
    }
    double allowed = 1000 * (simulation->now + 30);
    CHECK_NEAR((double)simulation->scheduler.counts.written_bytes, allowed, 0.05 * allowed);
    simulation_destroy(simulation);
    simulated_store_free(&store);
}

// Holds a conversation of two turns on one node, lets `harm` at the store, and takes the third on a new node.
static Call resume(void (*harm)(Simulation *simulation)) {
    SimulatedStore store = {.seconds = 0.001};
    SchedulerOptions options = {.is_caching = true, .writer.min_tokens = 100};
    Call call = call_opening(1, 0, 1000);
    for (int turn = 0; turn < 3; turn++) {
        Simulation *simulation = simulation_create((EnginePlan){0}, options, &store, 1);
        if (turn == 2)
            harm(simulation);
        call_next_turn(&call, 1000);
        simulation_run(simulation, &call);
        simulation_destroy(simulation);
    }
    CHECK_EQUAL(call.outcome, OUTCOME_LENGTH);
    CHECK(call.first_token_at - call.sent_at < 0.5);
    simulated_store_free(&store);
    array_free(&call.tokens);
    return call;
}

static void corrupt_the_newest(Simulation *simulation) {
    simulation->store->checkpoints.items[1].is_corrupt = true;
}

static void freeze_the_store(Simulation *simulation) {
    simulation->store->seconds = 60;
}

static void kill_the_store(Simulation *simulation) {
    simulation->store->failure_percent = 100;
}

static void slow_the_link(Simulation *simulation) {
    for (int i = 0; i < 50; i++)
        costs_note_fetch(&simulation->scheduler.costs, 1000, 1, simulation->now + 0.01);
}

TEST(a_bad_store_costs_time_and_the_miss_says_why) {
    Call call = resume(corrupt_the_newest);
    CHECK(call.cached_tokens == 2000 && call.miss.reason == NODE__MISS__REASON__CORRUPT);
    call = resume(freeze_the_store);
    CHECK(call.cached_tokens == 0 && call.miss.reason == NODE__MISS__REASON__STORE_UNREACHABLE);
    call = resume(kill_the_store);
    CHECK(call.cached_tokens == 0 && call.miss.reason == NODE__MISS__REASON__STORE_UNREACHABLE);
    call = resume(slow_the_link);
    CHECK(call.cached_tokens == 0 && call.miss.reason == NODE__MISS__REASON__RECOMPUTE_FASTER);
}

TEST(blocks_that_are_in_vram_are_not_fetched_again) {
    SimulatedStore store = {.seconds = 0.001};
    SchedulerOptions options = {.is_caching = true, .always_fetches = true};
    Simulation *nodes[] = {simulation_create((EnginePlan){0}, options, &store, 1),
                           simulation_create((EnginePlan){0}, options, &store, 2)};
    Call call = call_opening(1, 0, 20 * BLOCK_TOKENS);
    for (int turn = 0; turn < 3; turn++) {
        call_next_turn(&call, BLOCK_TOKENS);
        simulation_run(nodes[turn % 2], &call);
    }
    CHECK_EQUAL(call.tier, NODE__TIER__STORE);
    CHECK_EQUAL(nodes[0]->scheduler.counts.fetched_bytes, TOY_STATE_BYTES + BLOCK_TOKENS * TOY_TOKEN_BYTES);
    simulation_destroy(nodes[0]);
    simulation_destroy(nodes[1]);
    simulated_store_free(&store);
    array_free(&call.tokens);
}

// Conversations take turns, which is the order that defeats LRU. Returns the percentage of hits.
static int hits_in_turn(int conversations, int page_count) {
    enum { ROUNDS = 8 };
    EnginePlan plan = {.context = 4096, .slots = 1, .state_count = 44, .block_count = 1000};
    SchedulerOptions options = {.is_caching = true, .page_count = page_count};
    Simulation *simulation = simulation_create(plan, options, NULL, 1);
    Call *calls = memory_alloc((size_t)conversations, sizeof *calls);
    int hits = 0;
    for (int round = 0; round <= ROUNDS; round++) {
        for (int i = 0; i < conversations; i++) {
            if (round == 0)
                calls[i] = call_opening(i + 1, 0, 1000);
            call_next_turn(&calls[i], 20);
            simulation_run(simulation, &calls[i]);
            hits += calls[i].cached_tokens > 0;
            CHECK(round == 0 || calls[i].cached_tokens || calls[i].miss.reason == NODE__MISS__REASON__EVICTED);
            if (round == ROUNDS)
                array_free(&calls[i].tokens);
        }
    }
    simulation_destroy(simulation);
    free(calls);
    return 100 * hits / (ROUNDS * conversations);
}

// There is room for 43 states. LRU would have no hit at all with more conversations than that.
TEST(hits_decline_gradually_as_the_working_set_outgrows_the_cache) {
    CHECK_EQUAL(hits_in_turn(30, 0), 100);
    CHECK(hits_in_turn(57, 0) >= 45);
    CHECK(hits_in_turn(86, 0) >= 20);
    CHECK_EQUAL(hits_in_turn(86, 1500), 100);
}
