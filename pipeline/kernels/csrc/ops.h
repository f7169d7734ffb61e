/* The native ops: they cut work into tasks, and run kernels on the pool.
 * Each returns false if it could not get its scratch memory. */
#pragma once

#include "kernels.h"
#include "pool.h"
#include "weight_types.h"

typedef struct {
    const Kernels *kernels;
    Pool *pool;
    int threads;
    uint8_t *scratch;
    size_t scratch_bytes;
} Context;

Context *context_new(const Kernels *kernels, int threads);
void context_free(Context *context);

/* Points each of parts[] at sizes[] bytes, aligned to 64 and valid until the next call. */
bool context_scratch(Context *context, int count, const size_t sizes[], void *parts[]);

typedef struct {
    const float *weight; /* NULL for no norm */
    float eps;
} Norm;

enum { MAX_STACKED = 8 };

/* out = (out, if accumulating) + norm(x) @ stacked matrices.T + bias */
bool op_linear(Context *context, const float *x, int tokens, Norm norm,
               const Matrix *const matrices[], int count, const float *bias, bool accumulate,
               float *out);

/* x += down(silu(gate(h)) * up(h)), with h = norm(x) */
bool op_gated_mlp(Context *context, float *x, int tokens, Norm norm, const Matrix *gate,
                  const Matrix *up, const Matrix *down);

bool op_take_row(Context *context, const Matrix *matrix, int row, float *out);

/* Reads every cache line once, as decode reads weights. Returns a sum, so that the reads stay. */
uint64_t op_read_memory(Context *context, const uint8_t *data, size_t bytes);
