/* The kernels that only encoders use. */
#pragma once

#include "kernel_attention.h"

/* The mean is 16 chains, as the sum of squares is. */
KERNEL void layer_norm(const float *x, const float *weight, const float *bias, float eps, int count,
                       float *out) {
    vf sums[PARTS] = {0};
    int whole = count / 16 * 16;
    for (int i = 0; i < whole; i += 16)
        UNROLLED_FOR (int h = 0; h < PARTS; h++) sums[h] += vf_load(x + i + h * LANES);
    float mean = sum16(sums);
    for (int i = whole; i < count; i++) mean += x[i];
    mean /= (float)count;
    for (int i = 0; i < count; i++) out[i] = x[i] - mean;
    rms_norm(out, weight, eps, count, out);
    for (int i = 0; i < count; i++) out[i] += bias[i];
}

INLINE void activate_each(int kind, float *x, int count) {
    for (int i = 0; i < count; i += LANES) {
        vf v = vf_load(x + i), odds = v;
        if (kind == PLAIN_GELU_TANH) odds = v * (v * v * 0.07135481f + 1.59576912f);
        if (kind == PLAIN_QUICK_GELU) odds = v * 1.702f;
        vf_store(x + i, kind == PLAIN_GELU   ? vf_gelu(v)
                        : kind == PLAIN_RELU ? vf_max(vf_all(0), v)
                                             : v / (1 + vf_exp(-odds)));
    }
}

KERNEL void activate_plain(Activation activation, float *x, int count) {
    if (activation.kind == PLAIN_GELU) activate_each(PLAIN_GELU, x, count);
    else if (activation.kind == PLAIN_GELU_TANH) activate_each(PLAIN_GELU_TANH, x, count);
    else activate_each(activation.kind, x, count);
}

#define ENCODER_KERNELS \
    { layer_norm, activate_plain }
