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
    enum { SUM, PRODUCT, SOFT_CAP, SILU_ALONE, SIGMOID, ROOT, ACTIVATE } kind;
    Activation activation;
    float scale;
} Rule;

/* b is NULL where the rule has none. */
void op_combine(Context *context, Rule rule, const float *a, const float *b, size_t count,
                float *out);

/* A batch whose rows are `parts` runs of `size` values. */
typedef struct {
    const float *values;
    int tokens, parts, size;
} Parts;

/* `norm` and `bias`, which may be NULL, cover a whole row if `is_wide`, and otherwise one part. */
void op_norm_parts(Context *context, Parts x, Norm norm, const float *bias, bool is_wide,
                   float *out);

void op_rotate(Context *context, Parts x, int start, const float *rotation, int rotary,
               bool backwards, bool paired, float *out);

enum { MAX_STREAMS = 8 };

/* As StreamMixing in interface.py. */
typedef struct {
    int streams, rounds;
    const float *scale, *bias;
    float eps;
} StreamMixing;

void op_stream_weights(Context *context, const StreamMixing *mixing, const float *logits,
                       int tokens, int width, float *out);

/* x's parts are its streams. weights.values may be NULL. */
void op_mix_streams(Context *context, Parts x, Strided weights, int outputs, bool accumulate,
                    float *out);
