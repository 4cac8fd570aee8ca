#include <stdatomic.h>

#include "common/memory.h"
#include "common/parallel.h"
#include "common/pool.h"
#include "tests/unit/check.h"

enum { THREADS = 4, MOST_INDICES = 64 };

typedef struct {
    int visits[MOST_INDICES];
    size_t by_worker[THREADS];
} Tally;

static void visit(void *context, size_t index, int worker) {
    Tally *tally = context;
    tally->visits[index]++;
    tally->by_worker[worker]++;
}

TEST(every_index_runs_exactly_once) {
    Parallel *parallel = parallel_create(THREADS);
    uint64_t seed = 1;
    for (int round = 0; round < 20000; round++) {
        Tally tally = {0};
        size_t count = check_random(&seed) % MOST_INDICES, total = 0;
        parallel_for(parallel, count, visit, &tally);
        for (size_t i = 0; i < MOST_INDICES; i++)
            CHECK_EQUAL(tally.visits[i], i < count);
        for (int worker = 0; worker < THREADS; worker++)
            total += tally.by_worker[worker];
        CHECK_EQUAL(total, count);
    }
    parallel_destroy(parallel);
}

static void count_job(void *counter) {
    ++*(atomic_int *)counter;
}

TEST(a_pool_finishes_its_queue_before_it_ends) {
    atomic_int counter = 0;
    Pool *pool = pool_create("test", THREADS);
    for (int i = 0; i < 1000; i++)
        pool_submit(pool, count_job, &counter);
    pool_wait(pool);
    CHECK_EQUAL(counter, 1000);
    for (int i = 0; i < 1000; i++)
        pool_submit(pool, count_job, &counter);
    pool_destroy(pool);
    CHECK_EQUAL(counter, 2000);
}
