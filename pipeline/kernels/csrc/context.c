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
    free(context->scratch.data);
    free(context->lasting.data);
    free(context);
}

bool scratch_parts(Scratch *scratch, int count, const size_t sizes[], void *parts[]) {
    size_t needed = 0;
    for (int i = 0; i < count; i++) needed += sizes[i] + 63;
    if (needed > scratch->bytes) {
        free(scratch->data);
        scratch->data = malloc(needed);
        scratch->bytes = scratch->data ? needed : 0;
        if (!scratch->data) return false;
    }
    uint8_t *next = scratch->data;
    for (int i = 0; i < count; i++) {
        next += -(uintptr_t)next % 64;
        parts[i] = next;
        next += sizes[i];
    }
    return true;
}
