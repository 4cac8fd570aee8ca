// The kernels on 16 floats at a time.
#ifdef __x86_64__

#include "engine/cpu/kernels.h"

#include <immintrin.h>

#define KERNELS kernels_avx512
#define KERNELS_NAME "AVX-512"
#define PICKS_NIBBLES
#define TARGET __attribute__((target("avx512f,avx512bw,avx512vl,avx2,fma,f16c")))

enum { LANES = 16, TILE_TOKENS = 6 };
typedef float Vector __attribute__((vector_size(LANES * sizeof(float))));

#include "engine/cpu/kernels_x86.h"

static bool is_supported(void) {
    return __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512vl");
}

TARGET static inline Vector splat(float value) {
    return _mm512_set1_ps(value);
}

TARGET static inline Vector multiply_add(Vector a, Vector b, Vector c) {
    return _mm512_fmadd_ps(a, b, c);
}

TARGET static inline Vector load_codes(const void *codes) {
    return _mm512_cvtepi32_ps(_mm512_cvtepi8_epi32(_mm_loadu_si128(codes)));
}

TARGET static inline Vector load_halves(const void *halves) {
    return _mm512_cvtph_ps(_mm256_loadu_si256(halves));
}

TARGET static inline Vector splat_half(const uint8_t *half) {
    return _mm512_cvtph_ps(_mm256_set1_epi16(half_bits(half)));
}

// The table's entry for the four bits at `shift` in each of 16 bytes.
TARGET static inline Vector pick(Vector table, const void *bytes, unsigned shift) {
    return _mm512_permutexvar_ps(_mm512_srli_epi32(_mm512_cvtepu8_epi32(_mm_loadu_si128(bytes)), shift), table);
}

#include "engine/cpu/kernels_body.h"

#endif
