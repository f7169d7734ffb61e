/* 64-bit ARM with the dot product extension. */
#if defined(__aarch64__)
#ifdef __clang__
#define TARGET __attribute__((target("dotprod")))
#else
#define TARGET __attribute__((target("arch=armv8.2-a+dotprod")))
#endif
#include "vector_neon.h"

#include "kernel_table.h"
const Kernels neon_dotprod_kernels = KERNEL_TABLE("neon");
#endif
