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
enum { SUM, PRODUCT, SOFT_CAP, ACTIVATE };

/* As csrc/op_rows.c. A thread takes one value of row GROUP_X. */
KERNEL combine(GLOBAL const float *a, GLOBAL const float *b, int width, int rule, int activation,
               float limit, float scale, GLOBAL float *out) {
    int column = GROUP_Y * THREADS + THREAD;
    if (column >= width) return;
    u64 at = (u64)GROUP_X * width + column;
    float x = a[at];
    if (rule == SUM && b) x += b[at];
    if (rule == PRODUCT) x *= b[at];
    if (rule == ACTIVATE) x = b ? activate(activation, limit, x, b[at]) : relu2(x);
    out[at] = rule == SOFT_CAP ? soft_capped(x, scale) : x * scale;
}
#endif
