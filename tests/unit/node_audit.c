#include "tests/unit/check.h"
#include "tests/unit/node_simulation.h"

typedef struct {
    int listings, users, holds[MEMORY_COUNT];
    const Block *block;
} Tally;

typedef struct {
    Tally *tallies[MEMORY_COUNT]; // by the block's index in that memory
    int *owners[MEMORY_COUNT];    // of each block of VRAM, and each page
    int *state_owners;
} Audit;

static int *free_owners(const FreeList *list) {
    int *owners = memory_zeroed((size_t)list->count, sizeof *owners);
    for (int i = 0; i < list->free_count; i++)
        owners[list->free[i]]++;
    return owners;
}

static void count_block(Audit *audit, const Block *block, Tally counts) {
    CHECK(block->holds[VRAM] || block->holds[RAM]);
    for (Memory memory = VRAM; memory < MEMORY_COUNT; memory++) {
        CHECK(block->holds[memory] >= counts.holds[memory]);
        if (!block->holds[memory])
            continue;
        Tally *tally = &audit->tallies[memory][block->index[memory]];
        audit->owners[memory][block->index[memory]] += tally->block != block;
        tally->block = block;
        tally->listings += counts.listings;
        tally->users += counts.users;
        tally->holds[memory] += counts.holds[memory];
    }
}

static void count_checkpoint(Audit *audit, const Cache *cache, const Checkpoint *checkpoint) {
    bool in_vram = checkpoint->copies[VRAM] != COPY_ABSENT, in_ram = checkpoint->copies[RAM] != COPY_ABSENT;
    CHECK(in_vram || in_ram);
    for (int i = 0; i < checkpoint->block_count; i++)
        count_block(audit, checkpoint->blocks[i], (Tally){.listings = 1, .holds = {in_vram, in_ram}});
    if (in_vram)
        audit->state_owners[checkpoint->state]++;
    for (int i = 0; in_ram && i < cache->pages_per_state; i++)
        audit->owners[RAM][checkpoint->state_pages[i]]++;
}

static void count_request(Audit *audit, const Request *request) {
    const Tally use = {.users = 1, .holds = {1, 0}};
    for (int i = 0; i < request->block_count; i++) {
        count_block(audit, request->blocks[i], use);
        CHECK_EQUAL(request->block_table[i], request->blocks[i]->index[VRAM]);
        if (i >= request->position / BLOCK_TOKENS) // it will be written
            CHECK(request->blocks[i]->users == 1 && request->blocks[i]->listings == 0);
    }
    if (request->phase == PHASE_RESTORING || request->phase == PHASE_RUNNING)
        audit->state_owners[request->state]++;
    for (int i = 0; i < request->capture_count; i++) {
        audit->state_owners[request->captures[i].state]++;
        if (request->captures[i].tail)
            count_block(audit, request->captures[i].tail, use);
    }
}

// Returns the blocks in use by requests.
static int check_memory(const Audit *audit, Memory memory, int count) {
    int in_use = 0;
    for (int i = 0; i < count; i++) {
        CHECK_EQUAL(audit->owners[memory][i], 1);
        const Tally *tally = &audit->tallies[memory][i];
        if (!tally->block)
            continue;
        CHECK_EQUAL(tally->block->listings, tally->listings);
        CHECK_EQUAL(tally->block->users, tally->users);
        CHECK_EQUAL(tally->block->holds[memory], tally->holds[memory]);
        in_use += tally->users > 0;
    }
    free(audit->owners[memory]);
    free(audit->tallies[memory]);
    return in_use;
}

void audit_scheduler(const Scheduler *scheduler) {
    const Cache *cache = &scheduler->cache;
    Audit audit = {
        .tallies = {memory_zeroed((size_t)cache->blocks.count, sizeof(Tally)),
                    memory_zeroed((size_t)cache->pages.count, sizeof(Tally))},
        .owners = {free_owners(&cache->blocks), free_owners(&cache->pages)},
        .state_owners = free_owners(&cache->states),
    };
    for (size_t i = 0; i < cache->checkpoints.count; i++)
        count_checkpoint(&audit, cache, cache->checkpoints.items[i]);
    for (size_t i = 0; i < scheduler->active.count; i++)
        count_request(&audit, scheduler->active.items[i]);
    for (int i = 0; i < cache->states.count; i++)
        CHECK_EQUAL(audit.state_owners[i], 1);
    free(audit.state_owners);
    CHECK_EQUAL(check_memory(&audit, VRAM, cache->blocks.count), cache->blocks_in_use);
    check_memory(&audit, RAM, cache->pages.count);
    CHECK_EQUAL((int)scheduler->active.count + scheduler->samplers.free_count, scheduler->plan->slots);
}
