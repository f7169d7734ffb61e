/* Included before the AVX-512 layer, so that it runs on AVX2 through SIMDe. */
#pragma once
#define SIMDE_ENABLE_NATIVE_ALIASES
#include <simde/x86/avx512.h>

#define TARGET

/* SIMDe 0.7 lacks these. Each is two of the processor's own 256-bit operations, or a plain loop. */
typedef union {
    __m512i whole;
    __m256i half[2];
    __m128i quarter[4];
    float floats[16];
    int32_t words[16];
} Lanes;

#undef _mm512_cvtph_ps
#undef _mm512_cvtps_ph
#undef _mm512_cvtepi8_epi32
#undef _mm512_cvtepu16_epi32
#undef _mm512_cvtepi32_epi8
#undef _mm512_reduce_max_ps

#define WIDEN(op, low, high) ((Lanes){.half = {(__m256i)op(low), (__m256i)op(high)}}.whole)
#define WIDEN_HALVES(op, v) WIDEN(op, _mm256_castsi256_si128(v), _mm256_extracti128_si256(v, 1))
#define _mm512_cvtph_ps(v) ((__m512)WIDEN_HALVES(_mm256_cvtph_ps, v))
#define _mm512_cvtepu16_epi32(v) WIDEN_HALVES(_mm256_cvtepu16_epi32, v)
#define _mm512_cvtepi8_epi32(v) WIDEN(_mm256_cvtepi8_epi32, v, _mm_srli_si128(v, 8))
#define NARROW(v, i, mode) _mm256_cvtps_ph((__m256)(Lanes){(__m512i)v}.half[i], mode)
#define _mm512_cvtps_ph(v, mode) _mm256_set_m128i(NARROW(v, 1, mode), NARROW(v, 0, mode))

static inline __m128i low_bytes(__m512i v) {
    __v16qi bytes = {0};
    for (int i = 0; i < 16; i++) bytes[i] = (char)(Lanes){v}.words[i];
    return (__m128i)bytes;
}
#define _mm512_cvtepi32_epi8 low_bytes

static inline float largest_lane(__m512 v) {
    float top = v[0];
    for (int i = 1; i < 16; i++) top = top > v[i] ? top : v[i];
    return top;
}
#define _mm512_reduce_max_ps largest_lane

/* Inlined into every tile, it would take minutes to compile. */
static __attribute__((noinline)) __m512i dot_of_bytes(__m512i sums, __m512i a, __m512i b) {
    return _mm512_dpbusd_epi32(sums, a, b);
}
#undef _mm512_dpbusd_epi32
#define _mm512_dpbusd_epi32 dot_of_bytes
