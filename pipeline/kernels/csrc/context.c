#include <stdlib.h>

#include "ops.h"

Context *context_new(const Kernels *kernels, int threads) {
    Context *context = malloc(sizeof *context);
    if (!context) return NULL;
    *context = (Context){.kernels = kernels, .pool = pool_new(threads), .threads = threads};
    if (context->pool) return context;
    free(context);
    return NULL;
}

void context_free(Context *context) {
    pool_free(context->pool);
    free(context->scratch);
    free(context);
}

bool context_scratch(Context *context, int count, const size_t sizes[], void *parts[]) {
    size_t needed = 0;
    for (int i = 0; i < count; i++) needed += sizes[i] + 63;
    if (needed > context->scratch_bytes) {
        free(context->scratch);
        context->scratch = malloc(needed);
        context->scratch_bytes = context->scratch ? needed : 0;
        if (!context->scratch) return false;
    }
    uint8_t *next = context->scratch;
    for (int i = 0; i < count; i++) {
        next += -(uintptr_t)next % 64;
        parts[i] = next;
        next += sizes[i];
    }
    return true;
}
