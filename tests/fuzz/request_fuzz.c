// Every protocol's reader and writers. tests/fuzz/requests holds the seeds.
#include "tests/unit/request_probe.h"

#include <stdlib.h>

int LLVMFuzzerTestOneInput(const uint8_t *bytes, size_t size) {
    if (request_probe((Text){(const char *)bytes, size}, size) < 0)
        abort();
    return 0;
}
