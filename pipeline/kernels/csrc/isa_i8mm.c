/* 64-bit ARM with 8-bit matrix products, as in Apple's M2 and Amazon's Graviton 3. */
#include "kernels.h"

#if HAS_I8MM
#ifdef __clang__
#define TARGET __attribute__((target("dotprod,i8mm")))
#else
#define TARGET __attribute__((target("arch=armv8.2-a+dotprod+i8mm")))
#endif
#define DOT_SQUARES
#include "vector_neon.h"

INLINE vi vdot_square(vi sums, vi w, const int8_t *first, const int8_t *second) {
    return vmmlaq_s32(sums, vcombine_s8(vld1_s8(first), vld1_s8(second)), (int8x16_t)w);
}

#include "kernel_table.h"
const Kernels neon_i8mm_kernels = KERNEL_TABLE("i8mm");
#endif
