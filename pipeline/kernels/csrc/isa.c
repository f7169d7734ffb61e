/* Which instruction sets this processor and its operating system support. */
#include "kernels.h"

#if defined(__x86_64__)
#include <cpuid.h>
#elif defined(__aarch64__) && defined(__linux__)
#include <sys/auxv.h>
#endif

extern const Kernels portable_kernels, avx2_kernels, avx512_vnni_kernels, neon_dotprod_kernels;

const Kernels *usable_kernels(int i) {
    const Kernels *found[3];
    int count = 0;
#if defined(__x86_64__)
    unsigned a, b, c, d;
    bool avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") &&
                __get_cpuid(1, &a, &b, &c, &d) && (c & bit_F16C);
#ifdef EMULATE_AVX512
    bool avx512 = avx2;
#else
    bool avx512 = avx2 && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
                  __builtin_cpu_supports("avx512vnni");
#endif
    if (avx512) found[count++] = &avx512_vnni_kernels;
    if (avx2) found[count++] = &avx2_kernels;
#elif defined(__aarch64__) && defined(__linux__)
    if (getauxval(AT_HWCAP) & HWCAP_ASIMDDP) found[count++] = &neon_dotprod_kernels;
#elif defined(__aarch64__) && defined(__APPLE__)
    found[count++] = &neon_dotprod_kernels;
#endif
    found[count++] = &portable_kernels;
    return i < count ? found[i] : NULL;
}
