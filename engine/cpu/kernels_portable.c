// The kernels on 4 floats at a time, in whatever instructions the compiler's target has.
#include "engine/cpu/kernels.h"

#define KERNELS kernels_portable
#define KERNELS_NAME "portable"
#define TARGET

enum { LANES = 4, TILE_TOKENS = 2 };
typedef float Vector __attribute__((vector_size(LANES * sizeof(float))));

const Kernels *const cpu_kernel_sets[] = {
#ifdef __x86_64__
    &kernels_avx512, &kernels_avx2,
#endif
    &kernels_portable, NULL};

static bool is_supported(void) {
    return true;
}

static inline Vector splat(float value) {
    return (Vector){value, value, value, value};
}

static inline Vector multiply_add(Vector a, Vector b, Vector c) {
    return a * b + c;
}

static inline Vector held(Vector vector) {
    return vector;
}

static inline void look_up(const void *table, const void *indexes, void *out) {
    for (int i = 0; i < 16; i++)
        ((int8_t *)out)[i] = ((const int8_t *)table)[((const uint8_t *)indexes)[i]];
}

static inline Vector load_codes(const void *codes) {
    const int8_t *code = codes;
    return (Vector){code[0], code[1], code[2], code[3]};
}

static inline Vector load_halves(const void *halves) {
    const uint8_t *half = halves;
    return (Vector){half_at(half), half_at(half + 2), half_at(half + 4), half_at(half + 6)};
}

static inline Vector splat_half(const uint8_t *half) {
    return splat(half_at(half));
}

#include "engine/cpu/kernels_body.h"
