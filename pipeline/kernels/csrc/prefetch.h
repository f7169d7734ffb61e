/* Asking for memory before it is read. That never faults, so it may run past the end of a matrix,
 * and on into the next. */
#pragma once

#include "forms.h"

ALWAYS_INLINE void prefetch(const uint8_t *from, size_t offset, int bytes) {
    UNROLLED_FOR (int i = 0; i < bytes; i += 64)
        __builtin_prefetch((const void *)((uintptr_t)from + offset + (size_t)i));
}

ALWAYS_INLINE bool is_amd(void) {
#if defined(__x86_64__)
    return __builtin_cpu_is("amd");
#else
    return false;
#endif
}

/* For long streams. An AMD core reads those much faster by way of its second-level cache. */
ALWAYS_INLINE void prefetch_weights(const uint8_t *from, size_t offset, int bytes) {
    if (!is_amd()) return prefetch(from, offset, bytes);
    UNROLLED_FOR (int i = 0; i < bytes; i += 64)
        __builtin_prefetch((const void *)((uintptr_t)from + offset + (size_t)i), 0, 2);
}

/* In bytes of each stripe. The more work a block is, the less of it overlaps a wait, so the further
 * ahead we ask. The second-level cache has room for any distance, and gains nothing past this. */
ALWAYS_INLINE int weights_ahead(int tokens) { return is_amd() ? 3072 : 384 * (tokens + 1); }
