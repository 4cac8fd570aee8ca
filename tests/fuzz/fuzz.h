// What the libFuzzer targets of engine/text share.
#pragma once

#include "tests/unit/check.h"
#include "tests/unit/text_rig.h"

#include <assert.h>
#include <xxhash.h>

// Each target's one function. `seed` depends on the input alone.
static void fuzz(Text input, uint64_t seed);

int LLVMFuzzerTestOneInput(const uint8_t *bytes, size_t size) {
    fuzz((Text){(const char *)bytes, size}, XXH3_64bits(bytes, size));
    return 0;
}
