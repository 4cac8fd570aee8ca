// The kernels on 8 floats at a time.
#ifdef __x86_64__

#include "engine/cpu/kernels.h"

#include <immintrin.h>

#define KERNELS kernels_avx2
#define KERNELS_NAME "AVX2"
#define TARGET __attribute__((target("avx2,fma,f16c")))

enum { LANES = 8, TILE_TOKENS = 3 };
typedef float Vector __attribute__((vector_size(LANES * sizeof(float))));

#include "engine/cpu/kernels_x86.h"

static bool is_supported(void) {
    return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
}

TARGET static inline Vector splat(float value) {
    return _mm256_set1_ps(value);
}

TARGET static inline Vector multiply_add(Vector a, Vector b, Vector c) {
    return _mm256_fmadd_ps(a, b, c);
}

TARGET static inline Vector load_codes(const void *codes) {
    return _mm256_cvtepi32_ps(_mm256_cvtepi8_epi32(_mm_loadl_epi64(codes)));
}

TARGET static inline Vector load_halves(const void *halves) {
    return _mm256_cvtph_ps(_mm_loadu_si128(halves));
}

TARGET static inline Vector splat_half(const uint8_t *half) {
    return _mm256_cvtph_ps(_mm_set1_epi16(half_bits(half)));
}

#include "engine/cpu/kernels_body.h"

#endif
