#include "router/turns.h"
#include "tests/unit/check.h"

#include <string.h>

static Turns *turns;
static char order[16];

static void note(void *name) {
    order[strlen(order)] = *(char *)name;
}

// On the pool's one thread, so that all are queued before any runs.
static void submit_all(void *argument) {
    static const char ann, bob, cy;
    char *names = argument;
    for (char *name = names; *name; name++)
        turns_submit(turns, *name >= 'a' ? &ann : *name >= 'A' ? &bob : &cy, note, name);
}

TEST(a_long_line_does_not_hold_up_a_short_one) {
    Pool *pool = pool_create("test", 1);
    turns = turns_create(pool);
    pool_submit(pool, submit_all, "abcdeAB1");
    pool_destroy(pool);
    turns_destroy(turns);
    CHECK_STRING(order, "aA1bBcde");
}
