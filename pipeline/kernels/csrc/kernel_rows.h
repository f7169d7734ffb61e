/* The small ops, on one row at a time. */
#pragma once

#include <math.h>

/* Adding this rounds a small float to nearest even, and leaves the integer in its low bits. */
#define ROUNDER 12582912.0f

/* The sum of 16 values, in the same order for any number of lanes. */
INLINE float sum16(const vf v[PARTS]) {
    vf parts[PARTS];
    UNROLLED_FOR (int h = 0; h < PARTS; h++) parts[h] = v[h];
    UNROLLED_FOR (int half = PARTS / 2; half; half /= 2)
        UNROLLED_FOR (int h = 0; h < half; h++) parts[h] += parts[h + half];
    return vf_sum(parts[0]);
}

/* 2^x for x <= 100, exactly 1 at 0. Below -80 it is 0, which keeps slow subnormals out. */
INLINE vf vf_exp2(vf x) {
    vf rounded = x + ROUNDER, rest = x - (rounded - ROUNDER);
    const float taylor[] = {
        1.5403530e-4f, 1.3333558e-3f, 9.6181291e-3f, 5.5504109e-2f, 0.24022651f, 0.69314718f, 1};
    vf sum = vf_all(taylor[0]);
    UNROLLED_FOR (int i = 1; i < 7; i++) sum = vf_fma(sum, rest, vf_all(taylor[i]));
    vf power = (vf)((vu)vi_shift((vi)rounded, 23) + (127u << 23));
    return (vf)((vi)(sum * power) & ~(x < -80.0f));
}

KERNEL void rms_norm(const float *x, const float *weight, float eps, int count, float *out) {
    vf squares[PARTS] = {0};
    int whole = count / 16 * 16;
    for (int i = 0; i < whole; i += 16)
        UNROLLED_FOR (int h = 0; h < PARTS; h++) {
            vf v = vf_load(x + i + h * LANES);
            squares[h] = vf_fma(v, v, squares[h]);
        }
    float total = sum16(squares);
    for (int i = whole; i < count; i++) total += x[i] * x[i];
    float scale = isinf(total) ? NAN : 1 / sqrtf(total / (float)count + eps);
    for (int i = 0; i < count; i++) out[i] = x[i] * scale * weight[i];
}

INLINE void quantise_block(const float *x, bool bound_pairs, QuantBlock *out) {
    vf top = {0};
    UNROLLED_FOR (int i = 0; i < BLOCK; i += LANES) {
        vf v = vf_load(x + i), size = vf_abs(v);
        top = vf_max(top, bound_pairs ? vf_max(size, vf_abs(v + vf_swap_pairs(v))) : size);
    }
    float largest = vf_top(top), inverse = largest > 1e-30f ? 127 / largest : 0;
    UNROLLED_FOR (int half = 0; half < 2; half++) {
        vf codes[PARTS];
        UNROLLED_FOR (int h = 0; h < PARTS; h++) {
            vf rounded = vf_load(x + 16 * half + h * LANES) * inverse + ROUNDER;
            vi_store_i8(out->codes + 16 * half + h * LANES, (vi)rounded);
            codes[h] = rounded - ROUNDER;
        }
        out->half_sums[half] = sum16(codes);
    }
    out->sum = out->half_sums[0] + out->half_sums[1];
    out->scale = largest / 127;
}

KERNEL void quantise(const float *x, int blocks, QuantBlock *out, size_t stride) {
    for (int b = 0; b < blocks; b++) quantise_block(x + b * BLOCK, true, out + b * stride);
}

KERNEL void swiglu(float *gate, const float *up, int count) {
    for (int i = 0; i < count; i += LANES) {
        vf g = vf_load(gate + i), decay = vf_exp2(vf_min(vf_all(100), g * -1.44269504f));
        vf_store(gate + i, g / (1 + decay) * vf_load(up + i));
    }
}

KERNEL void rotate(float *restrict head, const float *restrict rotation, int dim, float scale) {
    for (int i = 0, half = dim / 2; i < half; i++) {
        float a = head[i], b = head[half + i], cosine = rotation[i], sine = rotation[half + i];
        head[i] = (a * cosine - b * sine) * scale;
        head[half + i] = (b * cosine + a * sine) * scale;
    }
}
