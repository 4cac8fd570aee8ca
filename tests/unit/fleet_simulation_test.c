// Placement, checkpoints and eviction together, on a generated trace.
#include "tests/simulation/fleet.h"
#include "tests/unit/check.h"

#include <math.h>

static const int64_t GIB = 1 << 30;

typedef struct {
    MooncakeTrace trace;
    uint64_t random;
    int64_t last_id;
    double tokens, reusable_tokens;
} Generator;

static int draw(Generator *generator, int low, int high) {
    return low + (int)(check_random(&generator->random) % (uint64_t)(high - low + 1));
}

// Two in three conversations have one turn. One that has come back comes back again three times in four.
static void add_conversation(Generator *generator, double at_ms) {
    ARRAY(int64_t) ids = {0};
    array_push(&ids, 0);
    for (int turn = 0; turn == 0 || (turn == 1 ? draw(generator, 0, 2) == 0 : draw(generator, 0, 3) > 0); turn++) {
        generator->reusable_tokens += (double)ids.count * MOONCAKE_BLOCK_TOKENS;
        for (int added = turn ? draw(generator, 2, 4) : draw(generator, 12, 36); added > 0; added--)
            array_push(&ids, ++generator->last_id);
        int tokens = (int)ids.count * MOONCAKE_BLOCK_TOKENS - draw(generator, 0, MOONCAKE_BLOCK_TOKENS - 1);
        array_push(&generator->trace, (MooncakeRequest){at_ms, tokens, draw(generator, 1, 40), (int)ids.count,
                                                        memory_copy(ids.items, ids.count, sizeof(int64_t))});
        generator->tokens += tokens;
        ids.count--; // the next turn fills the last block
        at_ms += draw(generator, 5000, 60000);
    }
    array_free(&ids);
}

static int by_arrival(const void *left, const void *right) {
    const MooncakeRequest *a = left, *b = right;
    return (a->arrival_ms > b->arrival_ms) - (a->arrival_ms < b->arrival_ms);
}

static Generator generate(int conversations) {
    Generator generator = {.random = 1};
    for (int i = 0; i < conversations; i++)
        add_conversation(&generator, i * 1000.0);
    qsort(generator.trace.items, generator.trace.count, sizeof(MooncakeRequest), by_arrival);
    return generator;
}

// The nodes have little memory, so that most hits come from the stores.
static FleetSettings small_fleet(int64_t capacity) {
    return (FleetSettings){4, 1, {3 * GIB, 0, GIB, .cache_min = 512, .gigabits = 25}, capacity};
}

static FleetResult simulate(const Generator *generator, FleetSettings settings) {
    FleetResult result;
    Error error;
    CHECK_OK(fleet_simulate(&generator->trace, &settings, &result, &error), error);
    CHECK_EQUAL(result.nodes.requests, generator->trace.count * (size_t)settings.copies);
    CHECK(result.stores.used_bytes <= (uint64_t)settings.capacity);
    return result;
}

TEST(ample_stores_give_nearly_all_reuse_and_the_load_is_even) {
    Generator generator = generate(250);
    double ceiling = generator.reusable_tokens / generator.tokens;
    FleetSettings settings = small_fleet(10000 * GIB);
    settings.copies = 2;
    FleetResult result = simulate(&generator, settings);
    CHECK(result.reuse > 0.98 * ceiling && result.reuse <= ceiling);
    CHECK(result.nodes.cached_tokens[NODE__TIER__STORE] > result.nodes.cached_tokens[NODE__TIER__VRAM]);
    CHECK(fmax(result.imbalance.requests, fmax(result.imbalance.tokens, result.imbalance.busy_time)) <= 1.25);
    mooncake_free(&generator.trace);
}

TEST(a_seed_gives_one_result_and_reuse_grows_with_the_stores) {
    Generator generator = generate(100);
    FleetResult none = simulate(&generator, small_fleet(0)), small = simulate(&generator, small_fleet(8 * GIB));
    FleetResult again = simulate(&generator, small_fleet(8 * GIB)), large = simulate(&generator, small_fleet(64 * GIB));
    CHECK(small.reuse == again.reuse && small.nodes.first_token_seconds == again.nodes.first_token_seconds);
    CHECK(none.reuse < small.reuse && small.reuse < large.reuse);
    mooncake_free(&generator.trace);
}

// Half of the prompts are one of 16 documents and a question; the rest are never seen again.
TEST(a_small_store_evicts_better_than_lru) {
    enum { BLOCKS = 16, DOCUMENTS = 16 };
    Generator generator = {.random = 1, .last_id = DOCUMENTS * BLOCKS};
    for (int i = 0; i < 800; i++) {
        int64_t ids[BLOCKS] = {0}, document = draw(&generator, 0, 2 * DOCUMENTS - 1);
        for (int j = 1; j < BLOCKS; j++)
            ids[j] = document < DOCUMENTS && j < BLOCKS - 1 ? document * BLOCKS + j : ++generator.last_id;
        array_push(&generator.trace, (MooncakeRequest){i * 1000.0, BLOCKS * MOONCAKE_BLOCK_TOKENS, 1, BLOCKS,
                                                       memory_copy(ids, BLOCKS, sizeof *ids)});
    }
    FleetSettings settings = small_fleet(5 * GIB);
    settings.node_count = 1;
    settings.node.memory = GIB / 2;
    double reuse = simulate(&generator, settings).reuse;
    settings.is_plain_lru = true;
    CHECK(reuse > 1.02 * simulate(&generator, settings).reuse);
    mooncake_free(&generator.trace);
}

TEST(an_id_with_two_prefixes_is_refused) {
    Generator generator = generate(2);
    generator.trace.items[1].block_ids[2] = generator.trace.items[0].block_ids[2];
    FleetSettings settings = small_fleet(0);
    Error error;
    CHECK_FAILS(fleet_simulate(&generator.trace, &settings, &(FleetResult){0}, &error), error, "different prefixes");
    mooncake_free(&generator.trace);
}

static void send_prompt(PaperNode *node, int32_t first_token, int token_count) {
    Turn turn = {.reply_tokens = 128};
    for (int i = 0; i < token_count; i++)
        array_push(&turn.tokens, first_token + i / BLOCK_TOKENS);
    array_push(&turn.waypoints, (Waypoint){(uint64_t)first_token, token_count - 4});
    Error error;
    CHECK_OK(paper_node_send(node, &turn, 1, &error), error);
    array_free(&turn.tokens);
    array_free(&turn.waypoints);
}

TEST(a_drain_writes_nothing_that_is_faster_to_recompute_than_to_fetch) {
    PaperModel model;
    Error error;
    CHECK_OK(paper_model_init(&model, 1000, 54 * GIB, &error), error);
    PaperStore *store = paper_store_create(
        &(PaperStoreOptions){100 * GIB, false, model.plan.state_bytes, model.plan.token_bytes, 1000});
    PaperNode node;
    paper_node_init(&node, &model, &(PaperNodeOptions){0, 0, GIB, .cache_min = INT32_MAX, .gigabits = 25}, store);
    for (int i = 0; i <= 64; i++)
        send_prompt(&node, 1 + 4 * i, i < 64 ? 1024 : 8192);
    CHECK(!paper_node_run(&node, 100));
    scheduler_drain(&node.scheduler, node.now, node.now + 23);
    CHECK(!paper_node_run(&node, 200) && scheduler_is_drained(&node.scheduler));
    CHECK_EQUAL(node.scheduler.counts.checkpoints_written, 2); // the long one's header and end
    paper_node_free(&node);
    paper_store_destroy(store);
}
