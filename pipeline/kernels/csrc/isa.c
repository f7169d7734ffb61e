/* Which instruction sets this processor and its operating system support. */
#include "kernels.h"

#if defined(__x86_64__)
#include <cpuid.h>
#elif defined(__aarch64__) && defined(__linux__)
#include <sys/auxv.h>
#elif defined(__aarch64__) && defined(__APPLE__)
#include <sys/sysctl.h>
#endif

extern const Kernels portable_kernels, avx2_kernels, avx_vnni_kernels, avx512_vnni_kernels,
    neon_dotprod_kernels, neon_i8mm_kernels;

const Kernels *usable_kernels(int i) {
    const Kernels *found[4];
    int count = 0;
#if defined(__x86_64__)
    unsigned a, b, c, d;
    bool avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") &&
                __get_cpuid(1, &a, &b, &c, &d) && (c & bit_F16C);
#ifdef EMULATE_X86
    bool avx512 = avx2, vnni = avx2;
#else
    bool avx512 = avx2 && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
                  __builtin_cpu_supports("avx512vnni");
    __attribute__((unused)) bool vnni =
        avx2 && __get_cpuid_count(7, 1, &a, &b, &c, &d) && a >> 4 & 1;
#endif
    if (avx512) found[count++] = &avx512_vnni_kernels;
#if HAS_AVX_VNNI
    if (vnni) found[count++] = &avx_vnni_kernels;
#endif
    if (avx2) found[count++] = &avx2_kernels;
#elif defined(__aarch64__) && defined(__linux__)
#if HAS_I8MM
    if (getauxval(AT_HWCAP2) >> 13 & 1) found[count++] = &neon_i8mm_kernels; /* HWCAP2_I8MM */
#endif
    if (getauxval(AT_HWCAP) & HWCAP_ASIMDDP) found[count++] = &neon_dotprod_kernels;
#elif defined(__aarch64__) && defined(__APPLE__)
#if HAS_I8MM
    int i8mm = 0;
    sysctlbyname("hw.optional.arm.FEAT_I8MM", &i8mm, &(size_t){sizeof i8mm}, NULL, 0);
    if (i8mm) found[count++] = &neon_i8mm_kernels;
#endif
    found[count++] = &neon_dotprod_kernels;
#endif
    found[count++] = &portable_kernels;
    return i < count ? found[i] : NULL;
}
