/* Included before the AVX-VNNI layer, so that it runs on AVX2 through SIMDe. */
#pragma once
#include <simde/x86/avx512/dpbusd.h>

/* Inlined into every tile, it would take minutes to compile. */
static __attribute__((noinline)) __m256i dot_of_bytes(__m256i sums, __m256i a, __m256i b) {
    return simde_mm256_dpbusd_epi32(sums, a, b);
}
