/* The kernels that take a row at a time: norms, quantisation and copies. */
#include "numbers.h"

#ifdef KERNEL_normalise
/* Rows pass through the group's memory a slab at a time, with one float of padding a block. */
enum { SLAB = 4096, EACH = SLAB / THREADS, CHAIN = 32 };

INLINE int in_slab(u32 i) { return i + i / BLOCK; }

/* A thread's values of a slab. All its loads are under way before the first is needed. */
INLINE void load_own(GLOBAL const float *x, int size, float *own) {
    UNROLLED_FOR (int n = 0; n < EACH; n++)
        own[n] = n * THREADS < size - THREAD ? (x + THREAD)[n * THREADS] : 0.0f;
}

INLINE void put_own(const float *own, LOCAL float *slab) {
    UNROLLED_FOR (int n = 0; n < EACH; n++) (slab + in_slab(THREAD))[in_slab(n * THREADS)] = own[n];
}

INLINE float inverse_rms_of_row(GLOBAL const float *x, int count, float eps, LOCAL float *slab,
                                LOCAL float *scratch) {
    float sum = 0;
    for (int first = 0, whole = count / 16 * 16; first < whole; first += SLAB) {
        int size = least(SLAB, whole - first);
        float own[EACH]; /* with zeros after the end, which add nothing */
        load_own(x + first, size, own);
        put_own(own, slab);
        sync_group();
        /* The first 16 threads take the chains. */
        ROLLED_FOR (int at = 0; THREAD < 16 && at < size; at += CHAIN * 16) {
            float values[CHAIN];
            UNROLLED_FOR (int n = 0; n < CHAIN; n++)
                values[n] = (slab + in_slab(at) + THREAD)[in_slab(16 * n)];
            UNROLLED_FOR (int n = 0; n < CHAIN; n++) sum = fmaf(values[n], values[n], sum);
        }
        sync_group();
    }
    float total = sum16(sum, scratch);
    if (THREAD == 0) scratch[0] = inverse_rms(total, x, count, eps);
    sync_group();
    float inverse = scratch[0];
    sync_group();
    return inverse;
}

/* A group takes a row. With `added`, x first gains the norm of that. Then x, or its norm if there
 * is a weight, goes to `floats` and to `quantised`, either of which may be null. x and `floats`
 * have the `columns` from `start` on of rows of `stride`, and may be the same. */
KERNEL_FOR(2)
normalise(GLOBAL float *x, int stride, int columns, GLOBAL const float *added,
          GLOBAL const float *added_weight, float added_eps, GLOBAL const float *weight, float eps,
          GLOBAL float *floats, GLOBAL Four *quantised, int start) {
    SHARED float slab[SLAB + SLAB / BLOCK];
    SHARED float scratch[THREADS];
    u64 row = GROUP_X;
    x += row * stride + start;
    ROLLED_FOR (int i = THREAD * BLOCK; weight && i < columns; i += THREADS * BLOCK)
        prefetch_line(weight + i);
    if (added) {
        added += row * columns;
        float inverse = inverse_rms_of_row(added, columns, added_eps, slab, scratch);
        for (int i = THREAD; i < columns; i += THREADS)
            x[i] += added[i] * inverse * added_weight[i];
        sync_group();
    }
    float inverse = inverse_rms_of_row(x, weight ? columns : 0, eps, slab, scratch);
    for (int first = 0; first < columns; first += SLAB) {
        int size = least(SLAB, columns - first);
        float own[EACH], weights[EACH];
        load_own(x + first, size, own);
        if (weight) {
            load_own(weight + first, size, weights);
            UNROLLED_FOR (int n = 0; n < EACH; n++) own[n] = own[n] * inverse * weights[n];
        }
        put_own(own, slab);
        UNROLLED_FOR (int n = 0; n < EACH; n++)
            if (floats && n * THREADS < size - THREAD)
                (floats + row * stride + start + first + THREAD)[n * THREADS] = own[n];
        sync_group();
        if (quantised && THREAD * BLOCK < size) {
            float block[BLOCK];
            UNROLLED_FOR (int i = 0; i < BLOCK; i++) block[i] = slab[THREAD * (BLOCK + 1) + i];
            u64 at = (row * columns + first) / BLOCK + THREAD;
            store_quantised(quantised + at * BLOCK_FOURS, block);
        }
        sync_group();
    }
}
#endif

#ifdef KERNEL_copy_rows
/* Group (r, h) copies `width` floats from part h of a row to part h of row r. The source row is
 * picks[picks_at + r], or without picks, picks_at + r. Each side gives its first float, and the
 * floats from row to row and from part to part. */
KERNEL copy_rows(GLOBAL const float *from, int from_first, int from_row, int from_part,
                 GLOBAL float *to, int to_first, int to_row, int to_part, int width,
                 GLOBAL const int *picks, int picks_at) {
    int row = picks ? picks[picks_at + GROUP_X] : picks_at + GROUP_X;
    from += from_first + (u64)row * from_row + GROUP_Y * from_part;
    to += to_first + (u64)GROUP_X * to_row + GROUP_Y * to_part;
    for (int i = THREAD; i < width; i += THREADS) to[i] = from[i];
}
#endif

#ifdef KERNEL_combine
enum { SUM, PRODUCT, SOFT_CAP, SILU_ALONE, SIGMOID, ROOT, ACTIVATE };

/* As csrc/op_rows.c. A thread takes one value of row GROUP_X. */
KERNEL combine(GLOBAL const float *a, GLOBAL const float *b, int width, int rule, int activation,
               float limit, float scale, GLOBAL float *out) {
    int column = GROUP_Y * THREADS + THREAD;
    if (column >= width) return;
    u64 at = (u64)GROUP_X * width + column;
    float x = a[at];
    if (rule == SUM && b) x += b[at];
    if (rule == SILU_ALONE || rule == SIGMOID)
        x = (rule == SIGMOID ? 1.0f : x) / (1.0f + power_of_e(-x));
    if (rule == ROOT && x != 0.0f) x = (x < 0.0f ? -1.0f : 1.0f) * sqrtf(larger(1e-6f, fabsf(x)));
    if ((rule == PRODUCT || rule == SIGMOID) && b) x *= b[at];
    if (rule == ACTIVATE) x = b ? activate(activation, limit, x, b[at]) : relu2(x);
    out[at] = rule == SOFT_CAP ? soft_capped(x, scale) : x * scale;
}
#endif

#ifdef KERNEL_activate_and_clamp
enum { PLAIN_GELU, PLAIN_GELU_TANH, PLAIN_QUICK_GELU, PLAIN_SILU, PLAIN_RELU };

/* A thread takes one value of row GROUP_X. Any other `kind` is no activation. */
KERNEL activate_and_clamp(GLOBAL const float *x, int width, int kind, float low, float high,
                          GLOBAL float *out) {
    int column = GROUP_Y * THREADS + THREAD;
    if (column >= width) return;
    u64 at = (u64)GROUP_X * width + column;
    float v = x[at];
    if (kind == PLAIN_GELU) v = gelu(v);
    if (kind == PLAIN_GELU_TANH) v = activate(GELU_TANH, 0.0f, v, 1.0f);
    if (kind == PLAIN_QUICK_GELU) v = v / (1.0f + power_of_e(-(v * 1.702f)));
    if (kind == PLAIN_SILU) v = activate(SILU, 0.0f, v, 1.0f);
    if (kind == PLAIN_RELU) v = larger(0.0f, v);
    out[at] = smaller(high, larger(low, v));
}
#endif

#ifdef KERNEL_norm_parts
/* Each 16 threads take a part of row GROUP_X. `step` is the weights from part to part. */
KERNEL norm_parts(GLOBAL const float *x, int parts, int size, GLOBAL const float *weight, float eps,
                  GLOBAL const float *bias, int step, GLOBAL float *out) {
    SHARED float scratch[THREADS];
    int part = (GROUP_Y * THREADS + THREAD) / 16, count = part < parts ? size : 0;
    u64 first = ((u64)GROUP_X * parts + least(part, parts - 1)) * size;
    x += first, out += first;
    float mean = 0;
    for (int i = THREAD % 16; bias && i < count / 16 * 16; i += 16) mean += x[i];
    mean = sum16(mean, scratch);
    for (int i = count / 16 * 16; bias && i < count; i++) mean += x[i];
    mean /= (float)size;
    for (int i = THREAD % 16; i < count; i += 16) out[i] = x[i] - mean;
    sync_group();
    float inverse = inverse_rms_by_16(out, count, eps, scratch);
    sync_group();
    for (int i = THREAD % 16; i < count; i += 16) {
        float normed = out[i] * inverse * weight[part * step + i];
        out[i] = bias ? normed + bias[part * step + i] : normed;
    }
}
#endif

#ifdef KERNEL_rotate_parts
/* A thread takes one value of row GROUP_X. */
KERNEL rotate_parts(GLOBAL const float *x, int width, int size, int start,
                    GLOBAL const float *rotation, int pairs, int backwards, int paired,
                    GLOBAL float *out) {
    int column = GROUP_Y * THREADS + THREAD, turn = column % size - start;
    if (column >= width) return;
    u64 at = (u64)GROUP_X * width + column;
    float value = x[at];
    if (turn >= 0 && turn < 2 * pairs) {
        int apart = paired ? 1 : pairs;
        rotation += (u64)GROUP_X * 2 * pairs + (paired ? turn / 2 : turn % pairs);
        float cosine = rotation[0], sine = backwards ? -rotation[pairs] : rotation[pairs];
        value = turn / apart % 2 ? value * cosine + x[at - apart] * sine
                                 : value * cosine - x[at + apart] * sine;
    }
    out[at] = value;
}
#endif

#ifdef KERNEL_stream_weights
INLINE void divide_by_sums(float *square, int step, float eps) {
    UNROLLED_FOR (int line = 0; line < STREAMS; line++) {
        float *own = square + line * (step == 1 ? STREAMS : 1), sum = 0;
        UNROLLED_FOR (int i = 0; i < STREAMS; i++) sum += own[i * step];
        UNROLLED_FOR (int i = 0; i < STREAMS; i++) own[i * step] /= sum + eps;
    }
}

/* A thread takes a token. */
KERNEL stream_weights(GLOBAL const float *logits, int tokens, int width, GLOBAL const float *scale,
                      GLOBAL const float *bias, int rounds, float eps, GLOBAL float *out) {
    enum { ALL = STREAMS * (STREAMS + 2) };
    u64 token = GROUP_X * THREADS + THREAD;
    if (token >= (u64)tokens) return;
    float z[ALL], *square = z + 2 * STREAMS;
    UNROLLED_FOR (int i = 0; i < ALL; i++)
        z[i] = i < width ? logits[token * width + i] * scale[i] + bias[i] : 0.0f;
    UNROLLED_FOR (int i = 0; i < STREAMS; i++) {
        z[i] = 1.0f / (1.0f + power_of_e(-z[i])) + eps;
        z[STREAMS + i] = 2.0f / (1.0f + power_of_e(-z[STREAMS + i]));
        float *row = square + i * STREAMS, top = row[0];
        UNROLLED_FOR (int n = 1; n < STREAMS; n++) top = larger(row[n], top);
        UNROLLED_FOR (int n = 0; n < STREAMS; n++) row[n] = power_of_e(row[n] - top);
    }
    ROLLED_FOR (int turn = 0; width > STREAMS && turn < rounds; turn++) {
        divide_by_sums(square, 1, turn ? eps : 0.0f);
        UNROLLED_FOR (int i = 0; i < STREAMS * STREAMS; i++) square[i] += turn ? 0.0f : eps;
        divide_by_sums(square, STREAMS, eps);
    }
    UNROLLED_FOR (int i = 0; i < ALL; i++)
        if (i < width) out[token * width + i] = z[i];
}
#endif

#ifdef KERNEL_mix_streams
/* A thread takes one value of the result's row GROUP_X. */
KERNEL mix_streams(GLOBAL const float *x, int inputs, int outputs, int size,
                   GLOBAL const float *weights, int stride, int start, int accumulate,
                   GLOBAL float *out) {
    int column = GROUP_Y * THREADS + THREAD;
    if (column >= outputs * size) return;
    u64 row = GROUP_X;
    out += row * outputs * size + column;
    float sum = accumulate ? *out : 0.0f;
    for (int i = 0; i < inputs; i++)
        sum += (weights ? weights[row * stride + start + i * outputs + column / size] : 1.0f) *
               x[(row * inputs + i) * size + column % size];
    *out = sum;
}
#endif
