/* The vector layer for AVX-512 with VNNI. */
#if defined(__x86_64__)
#include <immintrin.h>

#ifndef EMULATE_X86
#define TARGET __attribute__((target("avx2,fma,f16c,avx512f,avx512bw,avx512vnni")))
#endif
enum { LANES = 16, ACCUMULATORS = 24, STREAM_TILE = 8, TILE_PANELS = 2, SLAB_TILE = 6 };
enum { FUSED = 1, DOT_WIDE = 1, DOT_SIGNED = 0 };
#include "vector.h"

#include "gather_x86.h"

INLINE vf vf_fma(vf a, vf b, vf c) { return _mm512_fmadd_ps(a, b, c); }
INLINE vf vf_max(vf a, vf b) { return _mm512_max_ps(a, b); }
INLINE vf vf_min(vf a, vf b) { return _mm512_min_ps(a, b); }

INLINE __m256 upper_half(vf v) { return (__m256)_mm512_extracti64x4_epi64((__m512i)v, 1); }

INLINE float vf_sum(vf v) {
    __m256 eight = _mm512_castps512_ps256(v) + upper_half(v);
    __m128 four = _mm256_castps256_ps128(eight) + _mm256_extractf128_ps(eight, 1);
    return (four[0] + four[2]) + (four[1] + four[3]);
}

INLINE float vf_top(vf v) { return _mm512_reduce_max_ps(v); }
INLINE vf vf_load_f16(const void *p) { return _mm512_cvtph_ps(_mm256_loadu_si256(p)); }
INLINE void vf_store_f16(void *p, vf v) { _mm256_storeu_si256(p, _mm512_cvtps_ph(v, 0)); }
INLINE vi vi_load_i8(const void *p) { return (vi)_mm512_cvtepi8_epi32(_mm_loadu_si128(p)); }
INLINE vi vi_load_u16(const void *p) { return (vi)_mm512_cvtepu16_epi32(_mm256_loadu_si256(p)); }
INLINE void vi_store_i8(void *p, vi v) { _mm_storeu_si128(p, _mm512_cvtepi32_epi8((__m512i)v)); }

INLINE vi vi_load_fours(const uint8_t *p, size_t stride) {
    __m512i v = _mm512_broadcast_i32x4(_mm_loadu_si128((const void *)p));
    UNROLLED_FOR (int i = 1; i < 4; i++)
        v = _mm512_mask_broadcast_i32x4(v, 15 << 4 * i,
                                        _mm_loadu_si128((const void *)(p + i * stride)));
    return (vi)v;
}

INLINE vi vi_zip(vi a, vi b, int run, int half) {
    __m512i x = (__m512i)a, y = (__m512i)b;
    if (run == 1) return (vi)(half ? _mm512_unpackhi_epi32(x, y) : _mm512_unpacklo_epi32(x, y));
    return (vi)(half ? _mm512_unpackhi_epi64(x, y) : _mm512_unpacklo_epi64(x, y));
}

INLINE vi vi_lookup(const void *table, vi v) {
    return (vi)_mm512_shuffle_epi8(_mm512_broadcast_i32x4(_mm_loadu_si128(table)), (__m512i)v);
}

INLINE vi vi_gather(const uint32_t *table, const uint8_t *p, int size) {
    __m512i lower = _mm512_castsi256_si512(gather_eight(table, p, size));
    return (vi)_mm512_inserti64x4(lower, gather_eight(table, p + 32, size), 1);
}

INLINE vi vdot(vi sums, vi w, const int8_t *codes, int step) {
    __m512i four = _mm512_set1_epi32(four_codes(codes, step));
#ifdef EMULATE_X86
    return (vi)_mm512_dpbusd_epi32((__m512i)sums, (__m512i)w, four);
#else /* with the intrinsic, gcc copies the sums from register to register */
    __asm__("vpdpbusd %2, %1, %0" : "+v"(sums) : "v"(w), "v"(four));
    return sums;
#endif
}

INLINE vi vdot_add(vi totals, vi sums) { return totals + sums; }

#include "kernel_table.h"
const Kernels avx512_vnni_kernels = KERNEL_TABLE("avx512vnni");
#endif
