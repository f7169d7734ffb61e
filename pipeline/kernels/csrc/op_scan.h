/* The recurrent op. */
#pragma once

#include "ops.h"

typedef struct {
    bool delta, conv_only; /* the rule; Mamba-2's if neither */
    bool by_row, plain;    /* they make those kda and silu_conv */
    int heads, key_heads, key_dim, value_dim, taps, tiled;
    const float *conv, *conv_bias, *step_bias, *rate, *skip;
    Norm norm;
    int sigmoid_gate;
    float least_log;
} ScanSpec;

/* A state is the memories, [heads][strips][key_dim][STRIP], and then the convolution's history,
 * [taps - 1][channels]. It is zeros when new, and fastest when aligned to 64. */
typedef struct {
    float *state;
    int tokens;
} ScanRun;

/* All four count floats. */
size_t scan_steps(const ScanSpec *spec);
size_t scan_channels(const ScanSpec *spec);
size_t scan_row_width(const ScanSpec *spec);
size_t scan_state_floats(const ScanSpec *spec);

/* As Ops.scan in interface.py. */
bool op_scan(Context *context, const ScanSpec *spec, const float *rows, const ScanRun *runs,
             int count, float *out);
