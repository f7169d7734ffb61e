/* Asking for memory before it is read. That never faults, so it may run past the end of a matrix,
 * and on into the next. */
#pragma once

#include "forms.h"

ALWAYS_INLINE void prefetch(const uint8_t *from, size_t offset, int bytes) {
    UNROLLED_FOR (int i = 0; i < bytes; i += 64)
        __builtin_prefetch((const void *)((uintptr_t)from + offset + (size_t)i));
}

#if defined(__x86_64__)
ALWAYS_INLINE bool is_amd(void) { return __builtin_cpu_is("amd"); }
ALWAYS_INLINE bool is_zen2_or_older(void) { return __builtin_cpu_is("amdfam17h"); }
ALWAYS_INLINE bool is_zen4_or_newer(void) {
    return __builtin_cpu_is("amd") && __builtin_cpu_supports("avx512f");
}
#else
ALWAYS_INLINE bool is_amd(void) { return false; }
ALWAYS_INLINE bool is_zen2_or_older(void) { return false; }
ALWAYS_INLINE bool is_zen4_or_newer(void) { return false; }
#endif

/* For long streams. Zen 4 reads those much faster by way of its second-level cache. */
ALWAYS_INLINE void prefetch_weights(const uint8_t *from, size_t offset, int bytes) {
    if (!is_zen4_or_newer()) return prefetch(from, offset, bytes);
    UNROLLED_FOR (int i = 0; i < bytes; i += 64)
        __builtin_prefetch((const void *)((uintptr_t)from + offset + (size_t)i), 0, 2);
}

/* In bytes of each stripe. The more work a block is, the less of it overlaps a wait, so the further
 * ahead we ask. A second-level cache has room for any distance, and gains nothing past 3072. Zen 2
 * and 3 decode 8-bit codes up to a fifth slower past 512. */
ALWAYS_INLINE int weights_ahead(int tokens, int bits) {
    if (is_zen4_or_newer()) return 3072;
    return 384 * (is_zen2_or_older() || (is_amd() && bits == 8) ? tokens : tokens + 1);
}
