/* The vector layer for AVX2 with FMA and F16C, but for its dot products. */
#pragma once

#include <immintrin.h>

enum { LANES = 8, ACCUMULATORS = 12, STREAM_TILE = 4, TILE_PANELS = 1, SLAB_TILE = 4 };
enum { FUSED = 1, DOT_SIGNED = 0 };
#define FEW_REGISTERS
#include "vector.h"

#include "gather_x86.h"

INLINE vf vf_fma(vf a, vf b, vf c) { return _mm256_fmadd_ps(a, b, c); }
INLINE vf vf_max(vf a, vf b) { return _mm256_max_ps(a, b); }
INLINE vf vf_min(vf a, vf b) { return _mm256_min_ps(a, b); }

INLINE float vf_sum(vf v) {
    __m128 four = _mm256_castps256_ps128(v) + _mm256_extractf128_ps(v, 1);
    __m128 two = four + _mm_movehl_ps(four, four);
    return two[0] + two[1];
}

INLINE float vf_top(vf v) {
    __m128 four = _mm_max_ps(_mm256_castps256_ps128(v), _mm256_extractf128_ps(v, 1));
    __m128 two = _mm_max_ps(four, _mm_movehl_ps(four, four));
    return _mm_max_ss(two, _mm_movehdup_ps(two))[0];
}

INLINE vf vf_load_f16(const void *p) { return _mm256_cvtph_ps(_mm_loadu_si128(p)); }
INLINE void vf_store_f16(void *p, vf v) { _mm_storeu_si128(p, _mm256_cvtps_ph(v, 0)); }
INLINE vi vi_load_i8(const void *p) { return (vi)_mm256_cvtepi8_epi32(_mm_loadl_epi64(p)); }
INLINE vi vi_load_u16(const void *p) { return (vi)_mm256_cvtepu16_epi32(_mm_loadu_si128(p)); }

INLINE void vi_store_i8(void *p, vi v) {
    __m256i low = _mm256_shuffle_epi8((__m256i)v, _mm256_set1_epi32(0x0C080400));
    __m128i upper = _mm256_extracti128_si256(low, 1);
    _mm_storel_epi64(p, _mm_unpacklo_epi32(_mm256_castsi256_si128(low), upper));
}

INLINE vi vi_load_fours(const uint8_t *p, size_t stride) {
    return (vi)_mm256_loadu2_m128i((const void *)(p + stride), (const void *)p);
}

INLINE vi vi_zip(vi a, vi b, int run, int half) {
    __m256i x = (__m256i)a, y = (__m256i)b;
    if (run == 1) return (vi)(half ? _mm256_unpackhi_epi32(x, y) : _mm256_unpacklo_epi32(x, y));
    return (vi)(half ? _mm256_unpackhi_epi64(x, y) : _mm256_unpacklo_epi64(x, y));
}

INLINE vi vi_lookup(const void *table, vi v) {
    return (vi)_mm256_shuffle_epi8(_mm256_broadcastsi128_si256(_mm_loadu_si128(table)), (__m256i)v);
}

INLINE vi vi_gather(const uint32_t *table, const uint8_t *p, int size) {
    return (vi)gather_eight(table, p, size);
}
