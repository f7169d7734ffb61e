/* AVX2 with VNNI, as in Intel's desktop and laptop processors since 2021. */
#include "kernels.h"

#if HAS_AVX_VNNI
#define TARGET __attribute__((target("avx2,fma,f16c")))
enum { DOT_WIDE = 1 };
#include "vector_avx2.h"

INLINE vi vdot(vi sums, vi w, const int8_t *codes, int step) {
    __m256i four = _mm256_set1_epi32(four_codes(codes, step));
#ifdef EMULATE_X86
    return (vi)dot_of_bytes((__m256i)sums, (__m256i)w, four);
#else /* without the prefix, this would be AVX-512's encoding */
    __asm__("%{vex%} vpdpbusd %2, %1, %0" : "+x"(sums) : "x"(w), "x"(four));
    return sums;
#endif
}

INLINE vi vdot_add(vi totals, vi sums) { return totals + sums; }

#include "kernel_table.h"
const Kernels avx_vnni_kernels = KERNEL_TABLE("avxvnni");
#endif
