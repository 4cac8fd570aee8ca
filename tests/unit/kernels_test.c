// Every set of CPU kernels that this machine can run, against plain loops in double.
#include "common/memory.h"
#include "engine/cpu/kernels.h"
#include "engine/model/seeded.h"
#include "tests/unit/check.h"
#include "tests/unit/stored_kv.h"

#include <stdio.h>

static _Alignas(64) float scratch[SCRATCH_FLOATS];

static void for_each_set(void (*check)(const Kernels *kernels)) {
    for (const Kernels *const *set = cpu_kernel_sets; *set; set++)
        if ((*set)->is_supported())
            check(*set);
}

TEST(the_fastest_set_is_tested) {
    if (!cpu_kernel_sets[0]->is_supported())
        check_skip("this processor lacks the widest vectors, so only the narrower kernels are tested");
    CHECK(*cpu_kernel_sets[0]->name);
}

static float *normals(size_t count, uint64_t seed, float deviation) {
    float *values = memory_alloc(count, sizeof *values);
    for (size_t i = 0; i < count; i++)
        values[i] = seeded_normal(seed, i) * deviation;
    return values;
}

// Blocks of wholly random bytes, but for those that decode to something huge.
static uint8_t *random_weights(TensorType type, size_t count, float *decoded) {
    size_t step = quant_block(type).weights > QUANT_GROUP ? 256 : QUANT_GROUP;
    uint8_t *bytes = memory_alloc(1, quant_bytes(type, count));
    uint64_t seed = type;
    for (size_t at = 0; at < count;) {
        for (size_t i = quant_bytes(type, at); i < quant_bytes(type, at + step); i++)
            bytes[i] = (uint8_t)check_random(&seed);
        for (size_t i = at; quant_is_float(type) && i < at + step; i++)
            seeded_block(type, 1, 1, i, bytes + quant_bytes(type, i));
        bool is_tame = true;
        for (size_t i = at; i < at + step; i++) {
            if (i % QUANT_GROUP == 0)
                quant_decode(type, bytes, i / QUANT_GROUP, decoded + i);
            is_tame &= fabsf(decoded[i]) < 100;
        }
        at += is_tame ? step : 0;
    }
    return bytes;
}

static void check_products(const Kernels *kernels, TensorType type) {
    enum { ROWS = 7, COLUMNS = 1280, TOKENS = 11 };
    float *decoded = memory_alloc((size_t)ROWS * COLUMNS, sizeof(float)), *in = normals((size_t)TOKENS * COLUMNS, 2, 1);
    uint8_t *weights = random_weights(type, (size_t)ROWS * COLUMNS, decoded);
    float together[TOKENS][ROWS], alone[ROWS];
    kernels->multiply(&(Product){type, weights, ROWS, COLUMNS, TOKENS, in, together[0], COLUMNS, ROWS}, scratch);
    for (int token = 0; token < TOKENS; token++) {
        kernels->multiply(&(Product){type, weights, ROWS, COLUMNS, 1, in + token * COLUMNS, alone}, scratch);
        for (int row = 0; row < ROWS; row++) {
            double sum = 0, size = 0;
            for (int i = 0; i < COLUMNS; i++) {
                sum += (double)decoded[row * COLUMNS + i] * in[token * COLUMNS + i];
                size += fabsf(decoded[row * COLUMNS + i]);
            }
            CHECK_NEAR(alone[row], sum, size * 2e-7);
            CHECK(alone[row] == together[token][row]);
        }
    }
    for (int column = 0; column < COLUMNS; column++) {
        memset(in, 0, COLUMNS * sizeof(float));
        in[column] = 1;
        kernels->multiply(&(Product){type, weights, 1, COLUMNS, 1, in, alone}, scratch);
        CHECK(alone[0] == decoded[column]);
    }
    free(decoded);
    free(in);
    free(weights);
}

static void for_each_product(void (*check)(const Kernels *kernels, TensorType type)) {
#define LIST_TYPE(name, ...) TYPE_##name,
    static const TensorType types[] = {FOR_EACH_TENSOR_TYPE(LIST_TYPE)};
    for (const Kernels *const *set = cpu_kernel_sets; *set; set++)
        for (size_t i = 0; i < COUNT_OF(types) && (*set)->is_supported(); i++)
            check(*set, types[i]);
}

TEST(products_are_exact_in_the_weights_and_the_same_in_a_batch) {
    for_each_product(check_products);
}

static void check_batch_sizes(const Kernels *kernels, TensorType type) {
    enum { ROWS = 21, COLUMNS = 2304 };
    float *decoded = memory_alloc((size_t)ROWS * COLUMNS, sizeof(float)),
          *in = normals((size_t)PRODUCT_TOKENS * COLUMNS, 2, 1);
    uint8_t *weights = random_weights(type, (size_t)ROWS * COLUMNS, decoded);
    float all[PRODUCT_TOKENS][ROWS], some[PRODUCT_TOKENS][ROWS];
    kernels->multiply(&(Product){type, weights, ROWS, COLUMNS, PRODUCT_TOKENS, in, all[0], COLUMNS, ROWS}, scratch);
    for (int count = 1; count < PRODUCT_TOKENS; count = 3 * count + 1) {
        kernels->multiply(&(Product){type, weights, ROWS, COLUMNS, count, in, some[0], COLUMNS, ROWS}, scratch);
        for (int i = 0; i < count * ROWS; i++)
            CHECK(some[i / ROWS][i % ROWS] == all[i / ROWS][i % ROWS]);
    }
    free(decoded);
    free(in);
    free(weights);
}

TEST(products_have_the_same_bits_in_batches_of_any_size) {
    for_each_product(check_batch_sizes);
}

// Of one span. The error is measured against each weight times the largest input of its group.
static void check_span(const Kernels *kernels, TensorType type, const uint8_t *weights, const float *in) {
    double sum = 0, size = 0;
    for (size_t group = 0; group < 256 / QUANT_GROUP; group++) {
        float decoded[QUANT_GROUP], largest = 0;
        quant_decode(type, weights, group, decoded);
        for (size_t i = 0; i < QUANT_GROUP; i++)
            largest = fmaxf(largest, fabsf(in[group * QUANT_GROUP + i]));
        for (size_t i = 0; i < QUANT_GROUP; i++) {
            sum += (double)decoded[i] * in[group * QUANT_GROUP + i];
            size += fabs((double)decoded[i] * largest);
        }
    }
    float out;
    kernels->multiply(&(Product){type, weights, 1, 256, 1, in, &out}, scratch);
    CHECK_NEAR(out, sum, size * 2e-6);
}

// Sets every byte of a span but those of the floating-point scales.
static void fill_codes(TensorType type, uint8_t *weights, uint8_t byte) {
    size_t block = (size_t)quant_block(type).bytes;
    size_t scales = type == TYPE_MXFP4 ? 1 : type == TYPE_Q4_K || type == TYPE_Q5_K || quant_has_offset(type) ? 4 : 2;
    bool scale_is_last = type == TYPE_Q6_K || type == TYPE_Q3_K;
    for (size_t at = 0; at < quant_bytes(type, 256); at += block)
        memset(weights + at + (scale_is_last ? 0 : scales), byte, block - scales);
    if (type == TYPE_Q6_K)
        memset(weights + 192, 100, 16);
}

static void check_extremes(const Kernels *kernels, TensorType type) {
    float decoded[256], out, *in = normals(256, 2, 1);
    uint8_t *weights = random_weights(type, 256, decoded);
    static const float outliers[] = {1e3f,           -7e4f, 0x1.fffffep30f, -0x1.fffffep30f,
                                     0x1.f7fffep40f, 1e30f, INFINITY,       NAN};
    for (size_t i = 0; i < COUNT_OF(outliers); i++) {
        in[77] = outliers[i];
        kernels->multiply(&(Product){type, weights, 1, 256, 1, in, &out}, scratch);
        CHECK(!isfinite(out) == !isfinite(in[77]));
        if (isfinite(in[77]))
            check_span(kernels, type, weights, in);
    }
    // The same code everywhere, and inputs whose bytes are the least and the largest, give the largest sums.
    static const float inputs[] = {-0x7d8080, 0x7d7f7f, 0x7c8080, -0x7c8080, 0x7c7f80, 1e-20f, 0};
    for (int byte = 0; byte < 256 && !quant_is_float(type); byte += 255)
        for (size_t i = 0; i < COUNT_OF(inputs); i++) {
            fill_codes(type, weights, (uint8_t)byte);
            for (size_t column = 0; column < 256; column++)
                in[column] = inputs[i];
            check_span(kernels, type, weights, in);
        }
    free(in);
    free(weights);
}

TEST(products_stay_accurate_with_outliers_and_extreme_codes) {
    for_each_product(check_extremes);
}

static void check_gates(const Kernels *kernels) {
    enum { COUNT = 2048 };
    float gate[COUNT], ones[COUNT], sigmoids[COUNT], silus[COUNT];
    for (int i = 0; i < COUNT; i++) {
        gate[i] = i == 0 ? NAN : i == 1 ? -1e30f : i == 2 ? 1e30f : (float)(i - 1024) / 10.1f;
        ones[i] = 1;
    }
    kernels->sigmoid_gate(gate, ones, sigmoids, COUNT);
    kernels->silu_gate(gate, ones, silus, COUNT);
    CHECK(isnan(sigmoids[0]) && isnan(silus[0]));
    for (int i = 1; i < COUNT; i++) {
        double wanted = 1 / (1 + exp(-(double)gate[i])), tolerance = wanted * 4e-7 + 1e-37;
        CHECK_NEAR(sigmoids[i], wanted, tolerance);
        CHECK_NEAR(silus[i], wanted * gate[i], tolerance * fabsf(gate[i]));
    }
    CHECK_NEAR(kernels->sum_of_squares(ones, COUNT), COUNT, 0);
}

TEST(gates_are_accurate_over_the_whole_range) {
    for_each_set(check_gates);
}

static void check_log_total(const Kernels *kernels) {
    for (int count = 1; count < 300000; count = 3 * count + 2) {
        float *logits = normals((size_t)count, (uint64_t)count, 4);
        double total = 0;
        for (int i = 0; i < count; i++) {
            logits[i] -= 200;
            total += exp((double)logits[i]);
        }
        CHECK_NEAR(kernels->log_total(logits, count), log(total), 2e-5);
        const float faults[] = {NAN, INFINITY, -INFINITY};
        for (size_t i = 0; i < COUNT_OF(faults); i++) {
            logits[count - 1] = faults[i];
            CHECK(isnan(kernels->log_total(logits, count)));
        }
        free(logits);
    }
}

TEST(the_normaliser_is_accurate_and_notices_what_is_not_finite) {
    for_each_set(check_log_total);
}

static void check_delta(const Kernels *kernels) {
    enum { SIZE = GDN_HEAD_SIZE };
    float *state = normals((size_t)SIZE * SIZE, 1, 1), *before = normals((size_t)SIZE * SIZE, 1, 1);
    float *q = normals((size_t)4 * SIZE, 2, 0.1f), *k = q + SIZE, *v = k + SIZE, out[SIZE];
    kernels->delta(state, q, k, v, 0.75f, 0.5f, out);
    for (int column = 0; column < SIZE; column++) {
        double change = v[column], result = 0;
        for (int i = 0; i < SIZE; i++)
            change -= 0.75 * before[i * SIZE + column] * k[i];
        for (int i = 0; i < SIZE; i++) {
            double cell = 0.75 * before[i * SIZE + column] + k[i] * 0.5 * change;
            CHECK_NEAR(state[i * SIZE + column], cell, 2e-6);
            result += cell * q[i];
        }
        CHECK_NEAR(out[column], result, 4e-6);
    }
    kernels->convolve(before, (const float *[]){q, k, v, v + SIZE}, out);
    for (int i = 0; i < SIZE; i++) {
        double sum = 0;
        for (int tap = 0; tap < CONV_WIDTH; tap++)
            sum += before[i * CONV_WIDTH + tap] * q[tap * SIZE + i];
        CHECK_NEAR(out[i], sum / (1 + exp(-sum)), 1e-6);
    }
    free(state);
    free(before);
    free(q);
}

TEST(the_delta_rule_and_its_convolution_follow_their_definitions) {
    for_each_set(check_delta);
}

// Any bytes are codes.
static void fill_row(KvCoding coding, uint8_t *row, size_t first) {
    for (size_t at = 0; at < kv_row_bytes(coding); at += 2) {
        bool is_scale = coding != CODING_F16 && at >= kv_scale_offset(coding, 0);
        half_store(row + at, seeded_normal(3, first + at) * (is_scale ? coding == CODING_Q8 ? 0.01f : 0.2f : 1));
    }
}

static void check_attention_as(const Kernels *kernels, KvType type) {
    enum { POSITIONS = 2 * KV_TILE + 5, HEADS = 11 };
    size_t row_bytes = kv_row_offset(type, 1, 1), stride = kv_row_offset(type, 1, 2);
    uint8_t *kv = memory_alloc(POSITIONS, stride);
    for (size_t at = 0; at < POSITIONS * stride; at += stride) {
        fill_row(KEY_CODING(type), kv + at, at);
        fill_row(VALUE_CODING(type), kv + at + row_bytes, at + row_bytes);
    }
    float *queries = normals((size_t)HEADS * HEAD_SIZE, 4, 0.2f);
    Attention heads[HEADS];
    for (int i = 0; i < HEADS; i++)
        heads[i] = (Attention){.largest = -INFINITY, .length = POSITIONS - 3 * i};
    for (int at = 0; at < POSITIONS; at += KV_TILE) {
        KvTile tile = {type,
                       kv + at * stride,
                       kv + at * stride + row_bytes,
                       stride,
                       at,
                       POSITIONS - at < KV_TILE ? POSITIONS - at : KV_TILE};
        kernels->attend(&tile, queries, heads, HEADS, scratch);
    }
    for (int head = 0; head < HEADS; head++) {
        double sum[HEAD_SIZE] = {0}, total = 0;
        for (const uint8_t *row = kv; row < kv + heads[head].length * stride; row += stride) {
            double score = 0;
            for (size_t i = 0; i < HEAD_SIZE; i++)
                score += (double)stored_value(KEY_CODING(type), row, i) * queries[(size_t)head * HEAD_SIZE + i];
            total += exp(score);
            for (size_t i = 0; i < HEAD_SIZE; i++)
                sum[i] += exp(score) * stored_value(VALUE_CODING(type), row + row_bytes, i);
        }
        for (int i = 0; i < HEAD_SIZE; i++)
            CHECK_NEAR(heads[head].sum[i] / heads[head].total, sum[i] / total, 1e-5);
    }
    free(kv);
    free(queries);
}

static void check_attention(const Kernels *kernels) {
    check_attention_as(kernels, KV_F16);
    check_attention_as(kernels, KV_Q8);
    check_attention_as(kernels, KV_Q8Q4);
}

TEST(attention_is_a_causal_softmax_over_the_kv_as_stored) {
    for_each_set(check_attention);
}

// What `value` becomes in a group whose largest magnitude is `largest`.
static float through_fp4(float value, float largest) {
    uint8_t row[HEAD_SIZE] = {0};
    float scale = kv_fp4_scale(float_bits(largest));
    row[0] = (uint8_t)kv_fp4_code(value, scale);
    half_store(row + kv_scale_offset(CODING_FP4, 0), scale);
    return stored_value(CODING_FP4, row, 0);
}

TEST(fp4_values_round_to_the_nearest_even_and_saturate) {
    static const float cases[][3] = {
        {0.25f, 6, 0},
        {0.26f, 6, 0.5f},
        {0.75f, 6, 1},
        {-1.25f, 6, -1},
        {1.4f, 6, 1.5f},
        {1.75f, 6, 2},
        {2.5f, 6, 2},
        {2.6f, 6, 3},
        {3.5f, 6, 4},
        {5, 6, 4},
        {-7, 7, -6},
        {7.1f, 7.1f, 8},
        {0, 0, 0},
        {1e-9f, 1e-9f, 0},
        {0x1p-15f, 0x1p-15f, 0x1p-15f},
        {-INFINITY, INFINITY, -49152},
        {1e9f, 1e9f, 49152},
    };
    for (size_t i = 0; i < sizeof cases / sizeof *cases; i++)
        CHECK_NEAR(through_fp4(cases[i][0], cases[i][1]), cases[i][2], 0);
    CHECK(isnan(through_fp4(NAN, NAN)) && isnan(through_fp4(1, NAN)));
}

TEST(halves_round_to_the_nearest_even_and_saturate) {
    uint8_t stored[2];
    for (unsigned bits = 0; bits < 0x7bff; bits++) {
        float low = half_at((uint8_t[]){bits & 255, bits >> 8}),
              high = half_at((uint8_t[]){(bits + 1) & 255, (bits + 1) >> 8});
        float middle = (low + high) / 2;
        const float cases[][2] = {{low, low},
                                  {nextafterf(middle, 0), low},
                                  {middle, bits % 2 ? high : low},
                                  {nextafterf(middle, INFINITY), high}};
        for (size_t i = 0; i < COUNT_OF(cases); i++) {
            half_store(stored, -cases[i][0]);
            CHECK(half_at(stored) == -cases[i][1]);
        }
    }
    half_store(stored, INFINITY);
    CHECK(half_at(stored) == 65504);
    half_store(stored, NAN);
    CHECK(isnan(half_at(stored)));
}
