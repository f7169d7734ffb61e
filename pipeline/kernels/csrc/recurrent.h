/* The kernels of the recurrent scans. interface.py gives the mathematics. */
#pragma once

#include "forms.h"

/* A head's memory is cut into strips of [key_dim][STRIP], each of which fits the first cache. A
 * lane owns one column, so its sums run down the rows in order. */
enum { STRIP = 32, MAX_TAPS = 16 };

/* One head's channels of the convolution. */
typedef struct {
    int taps, count;
    size_t stride;              /* from tap to tap, in the weights and the history */
    const float *weight, *bias; /* the bias may be NULL */
    float *history;             /* the last taps - 1 inputs */
} Convolution;

/* Consecutive tokens, for one head. */
typedef struct {
    int tokens, key_dim, key_width, value_width; /* the widths are padded to whole strips */
    const float *queries, *keys;                 /* [tokens][key_width] */
    float *values;                               /* [tokens][value_width]: v, which becomes y */
    const float *fades, *gains;                  /* [tokens]. A gain is sigmoid(beta), or step */
    float skip;
    /* With a fade for each row, those and their products with the keys, like `keys`. Else NULL. */
    float *row_fades, *faded_keys;
} Steps;

typedef struct {
    /* out[token] = silu(the convolution), padded with zeros to whole strips. Moves the history on.
     */
    void (*convolve)(const Convolution *conv, const float *x, size_t stride, int tokens,
                     float *out);
    /* One token of the rule `conv`, whose b, c and x lie `conv->stride` apart, or of silu_conv. */
    void (*convolve_alone)(const Convolution *conv, bool plain, const float *row, float *out);
    /* Scales a multiple of 16 values to the given length. */
    void (*set_length)(float *x, int count, float length);
    /* In place, dt becomes the fade. With the delta rule, beta in `gains` becomes the gain; without
     * it they are only written. Both have room for a multiple of 16. */
    void (*find_gates)(bool delta, float step_bias, float rate, int tokens, float *dt,
                       float *gains);
    /* Fills token t of `row_fades` and `faded_keys`. */
    void (*find_row_fades)(const Steps *steps, int t, const float *dt, const float *step_bias,
                           float rate, float least_log);
    /* In place, for a multiple of 16 values. */
    void (*softplus)(float *x, int count);
    void (*advance)(bool delta, const Steps *steps, float *memory);
    /* out = y * silu(gate), or its sigmoid */
    void (*gate_output)(bool sigmoid, const float *y, const float *gate, int count, float *out);
} RecurrentKernels;
