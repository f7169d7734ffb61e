/* The recurrent scans, token by token. */
#pragma once

#include "kernel_rows.h"

/* Arithmetic on subnormals is many times slower, and a memory that only fades would reach them.
 * The processors' flush modes differ from each other, so these two keep them out instead: a factor
 * under NEGLIGIBLE counts as 0, and the multiply that fades a memory also adds MEMORY_FLOOR. */
#define NEGLIGIBLE 0x1p-40f
#define MEMORY_FLOOR 0x1p-60f

enum {
    SCAN_VECTORS = LANES == 4 ? 4 : 2, /* columns that advance together, in vectors */
    SCAN_COLUMNS = SCAN_VECTORS * LANES,
    ROWS_AHEAD = 4, /* a batch's rows lie too far apart for the processor to foresee */
};

INLINE vf unless_negligible(vf x) { return (vf)((vi)x & ~(vf_abs(x) < NEGLIGIBLE)); }
INLINE vf scan_exp(vf x) { return vf_exp2(vf_min(vf_all(60), x * 1.44269504f)); }
INLINE vf scan_silu(vf x) { return x / (1 + scan_exp(-x)); }

/* log(1 + e) is 2 atanh(e / (2 + e)), whose series is short for e up to 1. */
INLINE vf scan_softplus(vf x) {
    vf e = scan_exp(-vf_abs(x)), u = unless_negligible(e / (2 + e)), sum = {0};
    UNROLLED_FOR (int n = 15; n > 0; n -= 2) sum = vf_fma(sum, u * u, vf_all(2.0f / (float)n));
    return vf_fma(sum, u, vf_max(vf_all(0), x));
}

/* The first `count` values, if they are fewer than a vector, and then zeros. */
INLINE vf load_up_to(const float *p, int count) {
    if (count >= LANES) return vf_load(p);
    vf v = {0};
    memcpy(&v, p, sizeof *p * (size_t)most(count, 0));
    return v;
}

INLINE void convolve_row(const Convolution *c, int taps, const float *const inputs[], int at,
                         int count, float *out) {
    vf sum = c->bias ? load_up_to(c->bias + at, count) : (vf){0};
    for (int j = 0; j < taps; j++)
        sum = vf_fma(load_up_to(c->weight + j * c->stride + at, count),
                     load_up_to(inputs[j] + at, count), sum);
    vf_store(out + at, unless_negligible(scan_silu(sum)));
}

INLINE void convolve_taps(Convolution c, int taps, const float *x, size_t stride, int tokens,
                          float *out) {
    int width = round_up(c.count, STRIP);
    const float *inputs[MAX_TAPS];
    for (int j = 1; j < taps; j++) inputs[j] = c.history + (j - 1) * c.stride;
    for (int t = 0; t < tokens; t++, out += width) {
        for (int j = 1; j < taps; j++) inputs[j - 1] = inputs[j];
        inputs[taps - 1] = x + t * stride;
        const float *ahead = x + least(t + ROWS_AHEAD, tokens - 1) * stride;
        int at = 0;
        for (; at + LANES <= c.count; at += LANES) {
            __builtin_prefetch(ahead + at);
            convolve_row(&c, taps, inputs, at, LANES, out);
        }
        for (; at < width; at += LANES) convolve_row(&c, taps, inputs, at, c.count - at, out);
    }
    for (int j = 1; j < taps; j++)
        memmove(c.history + (j - 1) * c.stride, inputs[j], sizeof *x * (size_t)c.count);
}

KERNEL void convolve(const Convolution *c, const float *x, size_t stride, int tokens, float *out) {
    if (c->taps == 4) convolve_taps(*c, 4, x, stride, tokens, out);
    else convolve_taps(*c, c->taps, x, stride, tokens, out);
}

INLINE void store_up_to(float *p, vf v, int count) {
    if (count >= LANES) vf_store(p, v);
    else memcpy(p, &v, sizeof *p * (size_t)count);
}

KERNEL void convolve_alone(const Convolution *c, bool plain, const float *row, float *out) {
    for (int at = 0; at < c->count; at += LANES) {
        int count = c->count - at;
        vf x = load_up_to(row + at, count);
        if (!plain) x *= load_up_to(row + 2 * c->stride + at, count);
        vf sum = c->bias ? load_up_to(c->bias + at, count) : (vf){0};
        for (int j = 0; j < c->taps; j++) {
            vf input = j + 1 < c->taps ? load_up_to(c->history + j * c->stride + at, count) : x;
            sum = vf_fma(load_up_to(c->weight + j * c->stride + at, count), input, sum);
            if (j) store_up_to(c->history + (j - 1) * c->stride + at, input, count);
        }
        store_up_to(out + at,
                    plain ? scan_silu(sum) : sum * load_up_to(row + c->stride + at, count), count);
    }
}

KERNEL void set_length(float *x, int count, float length) {
    vf squares[PARTS] = {0};
    for (int i = 0; i < count; i += 16)
        UNROLLED_FOR (int h = 0; h < PARTS; h++) {
            vf v = vf_load(x + i + h * LANES);
            squares[h] = vf_fma(v, v, squares[h]);
        }
    float scale = length / sqrtf(sum16(squares) + 1e-6f);
    for (int i = 0; i < count; i += LANES) vf_store(x + i, vf_load(x + i) * scale);
}

KERNEL void find_gates(bool delta, float step_bias, float rate, int tokens, float *dt,
                       float *gains) {
    for (int t = 0; t < tokens; t += LANES) {
        vf step = scan_softplus(vf_load(dt + t) + step_bias);
        vf_store(dt + t, unless_negligible(scan_exp(step * rate)));
        vf_store(gains + t,
                 delta ? unless_negligible(1 / (1 + scan_exp(-vf_load(gains + t)))) : step);
    }
}

KERNEL void find_row_fades(const Steps *s, int t, const float *dt, const float *step_bias,
                           float rate, float least_log) {
    for (int i = 0, at = t * s->key_width; i < s->key_dim; i += LANES, at += LANES) {
        vf x = load_up_to(dt + i, s->key_dim - i) + load_up_to(step_bias + i, s->key_dim - i);
        vf log = least_log ? least_log / (1 + scan_exp(x * rate)) : scan_softplus(x) * rate;
        vf fade = unless_negligible(scan_exp(log));
        vf_store(s->row_fades + at, fade);
        vf_store(s->faded_keys + at, unless_negligible(fade * vf_load(s->keys + at)));
    }
}

KERNEL void softplus(float *x, int count) {
    for (int i = 0; i < count; i += LANES) vf_store(x + i, scan_softplus(vf_load(x + i)));
}

/* Asks for one cache line of the strip that follows in memory, which has two for each row. They are
 * taken from its four quarters in turn, as four streams are read faster than one. */
INLINE void fetch_next_strip(const float *strip, size_t rows, size_t line) {
    size_t quarter = rows * STRIP * sizeof(float) / 4;
    __builtin_prefetch((const void *)((uintptr_t)strip + (4 + line % 4) * quarter + line / 4 * 64),
                       0, 2);
}

/* One token's pass down SCAN_COLUMNS of a strip: it fades, writes and reads them. With a next key,
 * it also finds what that one will recall. */
INLINE void scan_token(bool delta, bool by_row, bool recall, bool fetch, const Steps *s, int t,
                       float *memory, float *value, vf recalled[SCAN_VECTORS]) {
    const int rows = s->key_dim;
    const float *query = s->queries + (size_t)t * s->key_width;
    const float *key = s->keys + (size_t)t * s->key_width,
                *next_key = (by_row ? s->faded_keys : s->keys) + (size_t)(t + 1) * s->key_width;
    vf fade = vf_all(by_row ? 1 : s->fades[t]), u[SCAN_VECTORS], y[SCAN_VECTORS],
       next[SCAN_VECTORS] = {0};
    UNROLLED_FOR (int h = 0; h < SCAN_VECTORS; h++) {
        vf v = vf_load(value + h * LANES);
        u[h] = unless_negligible((delta ? v - fade * recalled[h] : v) * s->gains[t]);
        y[h] = v * s->skip;
    }
    PAIRED_FOR (int i = 0; i < rows; i++) {
        if (fetch && !delta) fetch_next_strip(memory, rows, 2 * i);
        if (fetch) fetch_next_strip(memory, rows, delta ? rows + i : 2 * i + 1);
        vf k = vf_all(key[i]), q = vf_all(query[i]), next_k = vf_all(recall ? next_key[i] : 0);
        if (by_row) fade = vf_all(s->row_fades[t * s->key_width + i]);
        UNROLLED_FOR (int h = 0; h < SCAN_VECTORS; h++) {
            float *at = memory + (size_t)i * STRIP + h * LANES;
            vf m = vf_fma(k, u[h], vf_fma(vf_load(at), fade, vf_all(MEMORY_FLOOR)));
            vf_store(at, m);
            y[h] = vf_fma(q, m, y[h]);
            if (recall) next[h] = vf_fma(next_k, m, next[h]);
        }
    }
    UNROLLED_FOR (int h = 0; h < SCAN_VECTORS; h++) {
        vf_store(value + h * LANES, unless_negligible(y[h]));
        recalled[h] = next[h];
    }
}

INLINE void scan_columns(bool delta, bool by_row, Steps s, float *memory, float *values) {
    /* The first token's recall has a pass to itself, with the same sums as in scan_token. */
    vf recalled[SCAN_VECTORS] = {0};
    for (int i = 0; delta && i < s.key_dim; i++) {
        fetch_next_strip(memory, s.key_dim, i);
        UNROLLED_FOR (int h = 0; h < SCAN_VECTORS; h++)
            recalled[h] = vf_fma(vf_all((by_row ? s.faded_keys : s.keys)[i]),
                                 vf_load(memory + (size_t)i * STRIP + h * LANES), recalled[h]);
    }
    for (int t = 0; t < s.tokens - 1; t++, values += s.value_width)
        scan_token(delta, by_row, delta, false, &s, t, memory, values, recalled);
    scan_token(delta, by_row, false, true, &s, s.tokens - 1, memory, values, recalled);
}

KERNEL void advance(bool delta, const Steps *s, float *memory) {
    for (int column = 0; column < s->value_width; column += SCAN_COLUMNS) {
        float *part = memory + (size_t)(column / STRIP) * s->key_dim * STRIP + column % STRIP;
        if (s->row_fades) scan_columns(true, true, *s, part, s->values + column);
        else if (delta) scan_columns(true, false, *s, part, s->values + column);
        else scan_columns(false, false, *s, part, s->values + column);
    }
}

INLINE vf opening(bool sigmoid, vf gate) {
    return (sigmoid ? vf_all(1) : gate) / (1 + scan_exp(-gate));
}

KERNEL void gate_output(bool sigmoid, const float *y, const float *gate, int count, float *out) {
    int i = 0;
    for (; i + LANES <= count; i += LANES)
        vf_store(out + i, vf_load(y + i) * opening(sigmoid, vf_load(gate + i)));
    if (i == count) return;
    vf rest = load_up_to(y + i, count - i) * opening(sigmoid, load_up_to(gate + i, count - i));
    memcpy(out + i, &rest, sizeof *out * (size_t)(count - i));
}

#define RECURRENT_KERNELS                                                                    \
    {                                                                                        \
        convolve, convolve_alone, set_length, find_gates, find_row_fades, softplus, advance, \
            gate_output                                                                      \
    }
