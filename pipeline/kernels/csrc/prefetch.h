/* Asking for memory before it is read. That never faults, so it may run past the end of a matrix,
 * and on into the next. */
#pragma once

#include "forms.h"

ALWAYS_INLINE void prefetch(const uint8_t *from, size_t offset, int bytes) {
    UNROLLED_FOR (int i = 0; i < bytes; i += 64)
        __builtin_prefetch((const void *)((uintptr_t)from + offset + (size_t)i));
}

/* For long streams. An AMD core reads those much faster by way of its second-level cache. */
ALWAYS_INLINE void prefetch_weights(const uint8_t *from, size_t offset, int bytes) {
#if defined(__x86_64__)
    if (__builtin_cpu_is("amd")) {
        UNROLLED_FOR (int i = 0; i < bytes; i += 64)
            __builtin_prefetch((const void *)((uintptr_t)from + offset + (size_t)i), 0, 2);
        return;
    }
#endif
    prefetch(from, offset, bytes);
}
