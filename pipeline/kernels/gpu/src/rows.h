/* The kernels that take a row at a time: norms, quantisation and copies. */
#include "numbers.h"

#ifdef KERNEL_normalise
/* Rows pass through the group's memory a slab at a time, with one float of padding a block. */
enum { SLAB = 4096 };

INLINE int in_slab(int i) { return i + i / BLOCK; }

INLINE float inverse_rms_of_row(GLOBAL const float *x, int count, float eps, LOCAL float *slab,
                                LOCAL float *scratch) {
    float sum = 0;
    for (int first = 0, whole = count / 16 * 16; first < whole; first += SLAB) {
        int size = least(SLAB, whole - first);
        UNROLLED_FOR (int n = 0; n < SLAB / THREADS; n++) {
            int i = n * THREADS + THREAD;
            if (i < size) slab[in_slab(i)] = x[first + i];
        }
        sync_group();
        /* The first 16 threads take the chains. */
        for (int i = THREAD; THREAD < 16 && i < size; i += 16)
            sum = fmaf(slab[in_slab(i)], slab[in_slab(i)], sum);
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
 * is a weight, goes to `floats` and to `quantised`, either of which may be null. */
KERNEL normalise(GLOBAL float *x, int stride, int columns, GLOBAL const float *added,
                 GLOBAL const float *added_weight, float added_eps, GLOBAL const float *weight,
                 float eps, GLOBAL float *floats, GLOBAL Four *quantised) {
    SHARED float slab[SLAB + SLAB / BLOCK];
    SHARED float scratch[THREADS];
    u64 row = GROUP_X;
    x += row * stride;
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
        UNROLLED_FOR (int n = 0; n < SLAB / THREADS; n++) {
            int i = n * THREADS + THREAD, at = first + i;
            if (i < size) slab[in_slab(i)] = weight ? x[at] * inverse * weight[at] : x[at];
        }
        for (int i = THREAD; floats && i < size; i += THREADS)
            floats[row * columns + first + i] = slab[in_slab(i)];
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
