// Any bytes as a safetensors folder. Form feeds separate its text files, the header of one shard, and all of another.
#include "engine/text/text.h"
#include "tests/fuzz/model_fuzz.h"

static Text take_part(Text *rest) {
    Text part = text_before(*rest, text_find(*rest, TEXT("\f")));
    *rest = text_from(*rest, part.length + (part.length < rest->length));
    return part;
}

int LLVMFuzzerTestOneInput(const uint8_t *bytes, size_t size) {
    static const char *const names[] = {"config.json", "generation_config.json", "tokenizer.json",
                                        "tokenizer_config.json", "model.safetensors.index.json"};
    Text rest = {size ? (const char *)bytes : "", size};
    for (size_t i = 0; i < sizeof names / sizeof *names; i++) {
        Text part = take_part(&rest);
        write_file(names[i], part.bytes, part.length, 0);
    }
    Text header = take_part(&rest);
    Buffer shard = {0};
    buffer_append(&shard, &(uint64_t){header.length}, sizeof(uint64_t));
    text_append(&shard, header);
    write_file("a", shard.data, shard.size, WEIGHT_BYTES);
    write_file("b", rest.bytes, rest.length, 0);
    buffer_free(&shard);
    open_and_read(folder, size % 2 ? WEIGHTS_Q8_0 : WEIGHTS_STORED);
    return 0;
}
