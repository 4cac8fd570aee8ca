// Opening models: damaged files, fingerprints and seeded weights.
#include "common/memory.h"
#include "engine/model/survey.h"
#include "tests/unit/check.h"
#include "tests/unit/rig.h"

#include <fcntl.h>
#include <stdio.h>
#include <unistd.h>

enum { TINY_BYTES = 10632864 };

// The tiny model, and a copy on disk to damage.
typedef struct {
    uint8_t *bytes;
    size_t header_bytes;
    const char *path;
    int descriptor;
} Copy;

static Copy copy_tiny(void) {
    Copy copy = {memory_alloc(1, TINY_BYTES)};
    FILE *file = fopen(TINY_MODEL_PATH, "rb");
    CHECK(file && fread(copy.bytes, 1, TINY_BYTES, file) == TINY_BYTES && fclose(file) == 0);
    copy.path = check_temporary_file("model.gguf", copy.bytes, TINY_BYTES);
    copy.descriptor = open(copy.path, O_WRONLY);
    Model *model = rig_model(copy.path);
    copy.header_bytes = TINY_BYTES - model_survey(model, false).bytes;
    model_close(model);
    return copy;
}

static void copy_free(Copy *copy) {
    close(copy->descriptor);
    free(copy->bytes);
}

static void patch(const Copy *copy, size_t offset, const void *bytes, size_t size) {
    CHECK_EQUAL(pwrite(copy->descriptor, bytes, size, (off_t)offset), size);
}

static size_t end_of(const Copy *copy, const char *text) {
    const uint8_t *found = memmem(copy->bytes, copy->header_bytes, text, strlen(text));
    CHECK(found);
    return (size_t)(found - copy->bytes) + strlen(text);
}

TEST(what_is_not_a_model_is_refused_by_name) {
    Error error;
    const char *const cases[][2] = {
        {"", "empty"},
        {"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 22182574368\n", "Git LFS pointer"},
        {"<!DOCTYPE html><html>Sign in</html>", "web page"},
        {"12345678{\"__metadata__\":{}}", "safetensors"},
        {"GGU", "not a GGUF"},
        {"GGUF\3", "cut short"},
    };
    for (size_t i = 0; i < COUNT_OF(cases); i++)
        CHECK_FAILS(model_open(check_temporary_file("m.gguf", cases[i][0], strlen(cases[i][0])), &error), error,
                    cases[i][1]);
    CHECK_FAILS(model_open("tests", &error), error, "folder");
    CHECK_FAILS(model_open("absent.gguf", &error), error, "absent.gguf: cannot open it: No such file");
    CHECK_FAILS(model_open("seeded:70b", &error), error, "35b, 27b");
    CHECK_FAILS(model_open("seeded:35b,depth=4", &error), error, "layers");
    CHECK_FAILS(model_open("seeded:35b,layers", &error), error, "whole number");
    CHECK_FAILS(model_open("seeded:35b,layers=3", &error), error, "both kinds");
    CHECK_FAILS(model_open("seeded:35b,layers=999", &error), error, "number of layers");
    CHECK_FAILS(model_open("seeded:35b,type=q2_k", &error), error, "Q4_K");
}

TEST(a_wrong_key_or_tensor_is_named) {
    const struct {
        const char *after;
        int offset; // from the end of that text
        const char *bytes, *message;
    } cases[] = {
        {"GGUF", 0, "\7", "version 7"},
        {"general.architecture", 12, "qwen3next", "\"qwen3next\""},
        {"attention.key_length", 4, "\x80", "attention.key_length is 384"},
        {"attention.head_count_kv", 4, "\3", "query heads"},
        {"qwen35moe.expert_count", -1, "_", "expert_count is missing"},
        {"tokenizer.ggml.pre", 12, "llama3", "tokenizer.ggml.pre"},
        {"eos_token_id", 6, "\1", "past the end"},
        {"blk.2.ssm_out.weight", -1, "_", "blk.2.ssm_out.weight is missing"},
        {"blk.2.ssm_out.weight", 5, "\1", "256 x 256 x 1, but"},
        {"blk.2.ssm_out.weight", 20, "\x10", "IQ2_XXS"},
        {"blk.2.ssm_out.weight", 20, "\x77", "id 119"},
        {"blk.2.ssm_out.weight", 24, "\1", "not aligned"},
        {"blk.2.ssm_out.weight", 31, "\xff", "cut short"},
        {"blk.2.ssm_norm.weight", 12, "\1", "must be F32"},
    };
    Copy copy = copy_tiny();
    Error error;
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        patch(&copy, end_of(&copy, cases[i].after) + cases[i].offset, cases[i].bytes, strlen(cases[i].bytes));
        CHECK_FAILS(model_open(copy.path, &error), error, cases[i].message);
        patch(&copy, 0, copy.bytes, copy.header_bytes);
    }
    copy_free(&copy);
}

TEST(a_file_cut_anywhere_says_so) {
    Copy copy = copy_tiny();
    Error error;
    for (off_t size = TINY_BYTES - 1; size >= 4; size -= size / 40 + 1) {
        CHECK(ftruncate(copy.descriptor, size) == 0);
        CHECK_FAILS(model_open(copy.path, &error), error, "cut short");
    }
    copy_free(&copy);
}

// Whatever opens must also run. The sanitizers are the judge.
static void use(const Model *model) {
    model_survey(model, false);
    Error error;
    Engine *engine =
        engine_open(model, &(EngineOptions){DEVICE_CPU, KV_Q8, 4, 1, 4, .threads = 1, .drafts = 1}, &error);
    if (engine) {
        StepResult result;
        rig_start_sampler(engine, 0, GREEDY);
        rig_round(engine,
                  &(StepItem){0, 0, (int32_t[]){0}, 1, (int32_t[]){0}, .draft_count = engine_plan(engine)->drafts}, 1,
                  &result);
    }
    engine_close(engine);
}

TEST(a_damaged_header_opens_or_gives_a_message) {
    static const uint64_t values[] = {0,   1,       2,         8,          9,          12,        255,
                                      256, 1 << 16, INT32_MAX, UINT32_MAX, 1ull << 61, INT64_MAX, UINT64_MAX};
    Copy copy = copy_tiny();
    // Most of the header is the vocabulary's spelling, so the numbers before and after it get most of the damage.
    size_t keys_end = end_of(&copy, "tokenizer.ggml.tokens") + 32, records = end_of(&copy, "output.weight") - 32;
    int opened = 0, refused = 0;
    for (uint64_t seed = 1, round = 0; round < 2500; round++) {
        for (uint64_t left = 1 + check_random(&seed) % 2; left > 0; left--) {
            uint64_t where = check_random(&seed), value = check_random(&seed);
            size_t offset = round % 3 == 0   ? where % keys_end
                            : round % 3 == 1 ? records + where % (copy.header_bytes - records)
                                             : where % copy.header_bytes;
            value = value % 4 ? values[value / 4 % COUNT_OF(values)] : value / 4;
            patch(&copy, offset, &value, (size_t)1 << check_random(&seed) % 4);
        }
        Error error = {0};
        Model *model = model_open(copy.path, &error);
        CHECK(model || (error.status != ERROR_NONE && *error.message));
        if (model && opened++ % 4 == 0)
            use(model);
        refused += !model;
        model_close(model);
        patch(&copy, 0, copy.bytes, copy.header_bytes + sizeof(uint64_t));
    }
    CHECK(opened > 100 && refused > 100);
    copy_free(&copy);
}

static uint64_t fingerprint_of(const char *source) {
    uint8_t fingerprint[FINGERPRINT_BYTES];
    Model *model = rig_model(source);
    model_fingerprint(model, fingerprint);
    model_close(model);
    uint64_t start = 0;
    for (int i = 0; i < 8; i++)
        start = start << 8 | fingerprint[i];
    return start;
}

TEST(the_fingerprint_follows_the_weights_and_not_the_label) {
    Copy copy = copy_tiny();
    uint64_t original = fingerprint_of(copy.path);
    CHECK(original == 0xee0a7ff5adffdcb0); // stored checkpoints are keyed by it
    patch(&copy, end_of(&copy, "general.name") + 12, "X", 1);
    CHECK(fingerprint_of(copy.path) == original);
    const size_t offsets[] = {end_of(&copy, "rope.freq_base") + 4, end_of(&copy, "expert_used_count") + 4,
                              TINY_BYTES / 2, TINY_BYTES - 1};
    for (size_t i = 0; i < COUNT_OF(offsets); i++) {
        patch(&copy, offsets[i], &(uint8_t){copy.bytes[offsets[i]] ^ 1}, 1);
        CHECK(fingerprint_of(copy.path) != original);
        patch(&copy, offsets[i], copy.bytes + offsets[i], 1);
    }
    CHECK(fingerprint_of("seeded:35b") == fingerprint_of("seeded:35b,layers=40"));
    CHECK(fingerprint_of("seeded:35b") != fingerprint_of("seeded:35b,seed=1"));
    copy_free(&copy);
}

TEST(seeded_weights_have_their_deviation_in_every_type) {
    enum { COLUMNS = 4096, ROWS = 16 };
    uint8_t *bytes = memory_alloc((size_t)COLUMNS * ROWS, sizeof(float));
    for (TensorType type = 0; type < (TensorType)TYPE_ID_COUNT; type++) {
        if (quant_block(type).weights == 0)
            continue;
        tensor_copy_rows(&(Tensor){"", type, COLUMNS, ROWS, 1, NULL, 7, 0.0229f}, 0, ROWS, bytes);
        double sum = 0, squares = 0;
        for (size_t group = 0; group < COLUMNS * ROWS / QUANT_GROUP; group++) {
            float weights[QUANT_GROUP];
            quant_decode(type, bytes, group, weights);
            for (int i = 0; i < QUANT_GROUP; i++) {
                sum += weights[i] / 0.0229;
                squares += pow(weights[i] / 0.0229, 2);
            }
        }
        CHECK_NEAR(sum / (COLUMNS * ROWS), 0, 0.02);
        CHECK_NEAR(sqrt(squares / (COLUMNS * ROWS)), 1, 0.02);
    }
    free(bytes);
}

TEST(seeded_shapes_have_the_real_tensor_counts_and_special_ids) {
    const struct {
        const char *source;
        int tensors;
    } cases[] = {
        {"seeded:35b,mtp=0", 733}, {"seeded:27b", 851 + 15}, {"seeded:4b", 426 + 15}, {"seeded:0.8b", 320 + 15}};
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        Model *model = rig_model(cases[i].source);
        const TensorEntry *entries;
        CHECK_EQUAL(model_tensors(model, &entries), cases[i].tensors);
        CHECK_EQUAL(model->vocabulary.eos_token, 248046);
        CHECK(memcmp(model->vocabulary.tokens[248069].bytes, "</think>", 8) == 0);
        model_close(model);
    }
}
