/* The ops that only encoders use. */
#pragma once

#include "op_attend.h"

/* As Ops.attend_both_ways in interface.py, for `count` segments. The layout is of float32. */
bool op_attend_both_ways(Context *context, const AttentionSpec *spec, const float *qkv,
                         const float *rotation, const int32_t *lengths, int count, float *out);

void op_clamp(Context *context, const float *x, int tokens, int width, float low, float high,
              float *out);
