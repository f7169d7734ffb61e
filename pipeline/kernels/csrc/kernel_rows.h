/* The small ops, on one row at a time. */
#pragma once

#include <math.h>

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

/* Leaves the sum of each `group` codes in out->sums. */
INLINE void quantise_block(const float *x, bool bound_pairs, int group, QuantBlock *out) {
    vf top = {0}, sums[2] = {0};
    UNROLLED_FOR (int i = 0; i < BLOCK; i += LANES) {
        vf v = vf_load(x + i), size = vf_abs(v);
        top = vf_max(top, bound_pairs ? vf_max(size, vf_abs(v + vf_swap_pairs(v))) : size);
    }
    float largest = vf_top(top), inverse = largest > 1e-30f ? 127 / largest : 0;
    UNROLLED_FOR (int i = 0; i < BLOCK; i += LANES) {
        vf rounded = vf_load(x + i) * inverse + ROUNDER;
        vi_store_i8(out->codes + i, (vi)rounded);
        sums[i / group] += rounded - ROUNDER; /* integers, so the order is free */
    }
    out->sums[0] = vf_sum(sums[0]);
    out->sums[1] = group < BLOCK ? vf_sum(sums[1]) : 0;
    out->scale = largest * (1.0f / 127);
    if (isunordered(out->sums[0], out->sums[1])) *out = (QuantBlock){.scale = NAN};
}

/* What vdot takes for a weight of 0. */
INLINE int dot_zero(Form f) { return DOT_SIGNED && f.range == 8 ? f.zero - 128 : f.zero; }

INLINE void quantise_blocks(int zero, int group, const float *x, int blocks, QuantBlock *out,
                            size_t stride) {
    for (int b = 0; b < blocks; b++, out += stride) {
        quantise_block(x + b * BLOCK, true, group, out);
        for (int g = 0; zero >= 0 && g < BLOCK / group; g++)
            out->starts[g] = ROUNDER_BITS - zero * (int)out->sums[g];
    }
}

KERNEL void quantise(FormId form, const float *x, int blocks, QuantBlock *out, size_t stride) {
    Form f = FORMS[form];
    int zero = f.zero ? dot_zero(f) : -1;
    if (f.group == BLOCK) quantise_blocks(zero, BLOCK, x, blocks, out, stride);
    else quantise_blocks(zero, BLOCK / 2, x, blocks, out, stride);
}

KERNEL void unpack(FormId form, const PackedBlock *x, int blocks, QuantBlock *out) {
    Form f = FORMS[form];
    for (const PackedBlock *end = x + blocks; x < end; x++, out++) {
        vf halves[2] = {0};
        UNROLLED_FOR (int i = 0; i < BLOCK; i += LANES)
            halves[i / 16] += vf_from(vi_load_i8(x->codes + i));
        memcpy(out, x, sizeof *x);
        out->sums[0] = vf_sum(f.group < BLOCK ? halves[0] : halves[0] + halves[1]);
        out->sums[1] = f.group < BLOCK ? vf_sum(halves[1]) : 0;
        for (int g = 0; f.zero && g < 2; g++)
            out->starts[g] = ROUNDER_BITS - dot_zero(f) * (int)out->sums[g];
    }
}

INLINE vf vf_exp(vf x) { return vf_exp2(vf_min(vf_all(100), x * 1.44269504f)); }

KERNEL void soft_cap(float *x, float cap, int count) {
    for (int i = 0; i < count; i += LANES) {
        vf v = vf_load(x + i), e = vf_exp(vf_abs(v) / cap * -2);
        vf_store(x + i, (vf)((vu)((1 - e) / (1 + e) * cap) | ((vu)v & 0x80000000u)));
    }
}

/* x times the normal distribution's integral up to x, within 1e-7 and a rounding. The polynomial is
 * a minimax fit, from 0 to 6, to the logarithm of that distribution's tail. */
INLINE vf vf_gelu(vf x) {
    const float fit[] = {5.00683e-6f,   -2.0888988e-5f, -5.4076299e-4f, 7.5958151e-3f,
                         -0.052865747f, -0.45908809f,   -1.1511182f,    -1};
    vf size = vf_min(vf_all(6), vf_abs(x)), tail = vf_all(fit[0]);
    UNROLLED_FOR (int i = 1; i < 8; i++) tail = vf_fma(tail, size, vf_all(fit[i]));
    return vf_fma(-size, vf_exp2(tail), vf_max(vf_all(0), x));
}

KERNEL void activate(Activation activation, float *gate, const float *up, int count) {
    if (activation.kind == RELU2) {
        for (int i = 0; i < count; i += LANES) {
            vf positive = vf_max(vf_all(0), vf_load(gate + i));
            vf_store(gate + i, positive * positive);
        }
        return;
    }
    if (activation.kind == GELU) {
        for (int i = 0; i < count; i += LANES)
            vf_store(gate + i, vf_gelu(vf_load(gate + i)) * vf_load(up + i));
        return;
    }
    vf limit = vf_all(activation.limit);
    for (int i = 0; i < count; i += LANES) {
        vf g = vf_load(gate + i), u = vf_load(up + i), odds = g; /* g is weighed by a sigmoid */
        if (activation.kind == GELU_TANH) odds = g * (g * g * 0.07135481f + 1.59576912f);
        if (activation.kind == CLAMPED || activation.kind == CLAMPED_SILU) {
            odds = g = vf_min(limit, g);
            u = vf_min(limit, vf_max(-limit, u));
        }
        if (activation.kind == CLAMPED) u += 1, odds = g * 1.702f;
        vf_store(gate + i, g / (1 + vf_exp(-odds)) * u);
    }
}

KERNEL void exponentiate(float *x, float shift, float factor, int count) {
    for (int i = 0; i < count; i += LANES)
        vf_store(x + i, vf_exp((vf_load(x + i) - shift) * factor));
}

KERNEL void rotate(float *restrict head, const float *restrict rotation, int dim, float scale) {
    for (int i = 0, half = dim / 2; i < half; i++) {
        float a = head[i], b = head[half + i], cosine = rotation[i], sine = rotation[half + i];
        head[i] = (a * cosine - b * sine) * scale;
        head[half + i] = (b * cosine + a * sine) * scale;
    }
}
