/* The ops that take each row of a batch by itself, and have no matrix. */
#pragma once

#include "ops.h"

/* Some columns of a batch. `stride` is the floats from row to row. */
typedef struct {
    float *values;
    size_t stride;
} Strided;

/* out = (out, if accumulating) + norm(x), for `width` columns. They may be the same ones. */
bool op_norm(Context *context, Strided x, int tokens, int width, Norm norm, bool accumulate,
             Strided out);

void op_copy_columns(Strided x, int tokens, int width, Strided out);

/* As Rule in interface.py. */
typedef struct {
    enum { SUM, PRODUCT, SOFT_CAP, ACTIVATE } kind;
    Activation activation;
    float scale;
} Rule;

/* b is NULL where the rule has none. */
void op_combine(Context *context, Rule rule, const float *a, const float *b, size_t count,
                float *out);
