/* AVX2, whose dot products sum in 16 bits. */
#if defined(__x86_64__)
#define TARGET __attribute__((target("avx2,fma,f16c")))
enum { DOT_WIDE = 0 };
#include "vector_avx2.h"

INLINE vi vdot(vi sums, vi w, const int8_t *codes, int step) {
    __m256i products = _mm256_maddubs_epi16((__m256i)w, _mm256_set1_epi32(four_codes(codes, step)));
    return vi_pin((vi)_mm256_add_epi16((__m256i)sums, products));
}

INLINE vi vdot_add(vi totals, vi sums) {
    return vi_pin(totals + (vi)_mm256_madd_epi16((__m256i)sums, _mm256_set1_epi16(1)));
}

#include "kernel_table.h"
const Kernels avx2_kernels = KERNEL_TABLE("avx2");
#endif
