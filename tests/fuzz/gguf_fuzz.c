// Any bytes as a GGUF file: as they are, and with room for weights after them.
#include "tests/fuzz/model_fuzz.h"

int LLVMFuzzerTestOneInput(const uint8_t *bytes, size_t size) {
    open_and_read(write_file("model.gguf", bytes, size, 0), WEIGHTS_Q8_0);
    open_and_read(write_file("model.gguf", bytes, size, WEIGHT_BYTES), WEIGHTS_Q8_0);
    return 0;
}
