// A request's body, through every protocol.
#include "tests/fuzz/fuzz.h"
#include "tests/unit/request_probe.h"

static void fuzz(Text input, uint64_t seed) {
    int accepted = request_probe(input, seed);
    assert(accepted >= 0);
}
