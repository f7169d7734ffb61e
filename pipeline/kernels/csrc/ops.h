/* The native ops: they cut work into tasks, and run kernels on the pool.
 * Each returns false if it could not get its scratch memory. */
#pragma once

#include "kernels.h"
#include "pool.h"
#include "weight_types.h"

typedef struct {
    uint8_t *data;
    size_t bytes;
} Scratch;

typedef struct Mixture Mixture;
typedef struct Graph Graph;

typedef struct {
    const Kernels *kernels;
    Pool *pool;
    int threads;
    Scratch scratch, lasting; /* for one op, and for the mixture */
    Mixture *mixture;         /* NULL unless one has begun */
    Graph *recording;         /* the module's; NULL unless it is keeping the calls */
} Context;

Context *context_new(const Kernels *kernels, int threads);
void context_free(Context *context);

/* Points each of parts[] at sizes[] bytes, aligned to 64 and valid until the next call. */
bool scratch_parts(Scratch *scratch, int count, const size_t sizes[], void *parts[]);

static inline bool context_scratch(Context *c, int count, const size_t sizes[], void *parts[]) {
    return scratch_parts(&c->scratch, count, sizes, parts);
}

typedef struct {
    const float *weight; /* NULL for no norm */
    float eps;
} Norm;

enum { MAX_STACKED = 8 };

/* values = (values, if accumulating) + scale * a result. They may be the op's own input. */
typedef struct {
    float *values;
    bool accumulate;
    float scale;
} Output;

/* The rows that a product takes: floats, or the blocks that it would round them to. */
typedef struct {
    const float *floats;
    const PackedBlock *packed; /* if not NULL, there is no norm and no matrix of floats */
} Source;

/* `columns` is a multiple of 32. */
bool op_pack(Context *context, const float *x, int tokens, int columns, PackedBlock *out);

/* The result is norm(x) @ stacked matrices.T + bias. */
bool op_linear(Context *context, Source x, int tokens, Norm norm, const Matrix *const matrices[],
               int count, const float *bias, Output out);

enum { GATE, UP, DOWN };

/* From RELU2 on there is no gate, and the up matrix and its bias stand in its place too. */
typedef struct {
    const Matrix *matrices[3];
    const float *biases[3]; /* each may be NULL */
} Mlp;

/* The result is down(activation(gate(h), up(h))), with h = norm(x). */
bool op_gated_mlp(Context *context, const float *x, int tokens, Norm norm, const Mlp *mlp,
                  Activation activation, Output out);

/* Its first half alone: out = activation(gate(h), up(h)). */
bool op_gated(Context *context, const float *x, int tokens, Norm norm, const Mlp *mlp,
              Activation activation, float *out);

bool op_take_row(Context *context, const Matrix *matrix, int row, float *out);

/* Reads every cache line once, as decode reads weights. Returns a sum, so that the reads stay. */
uint64_t op_read_memory(Context *context, const uint8_t *data, size_t bytes);
