/* The kernels on pools that hold one key and no value, with the arithmetic of csrc/op_index.c. */
#include "cache.h"

#define POOL_ARGUMENTS                                                                        \
    GLOBAL u8 *pool, GLOBAL const int *plan, int runs, int table_at, int dim, int head_bytes, \
        int rate

/* Declares the layer `l`, and the `run` and `position` of a row. */
#define FIND_ROW(own)                                                      \
    Layer l = {0};                                                         \
    l.pool = pool, l.table = plan + table_at, l.kv_heads = 1, l.dim = dim, \
    l.head_bytes = head_bytes;                                             \
    Run run = run_at(plan, run_of_row(plan, runs, own));                   \
    int position = run.start + (own)-run.row

#ifdef KERNEL_compress
/* A thread takes one value of row GROUP_X. The first pass finds the top score. */
KERNEL compress(POOL_ARGUMENTS, GLOBAL const float *bias, int overlaps, int width,
                GLOBAL float *out) {
    int first = GROUP_Y * THREADS + THREAD;
    if (first >= width) return;
    FIND_ROW(GROUP_X);
    bool is_last = (position + 1) % rate == 0;
    float top = MINUS_INFINITY, total = 0, sum = 0;
    for (int pass = bias ? 0 : 1; is_last && pass < 2; pass++)
        for (int at = most(position + 1 - rate * (1 + overlaps), 0); at <= position; at++) {
            int column = first + (overlaps && position - at < rate ? width : 0);
            GLOBAL const float *value = (GLOBAL const float *)cached_head(l, run, at, 0) +
                                        at % PAGE_TOKENS * padded_dim(l) + column;
            float score = bias ? value[dim / 2] + bias[at % rate * (dim / 2) + column] : 0.0f;
            float odds = bias ? power_of_e(score - top) : 1.0f;
            if (pass) total += odds, sum += odds * *value;
            else top = larger(score, top);
        }
    out[(u64)GROUP_X * width + first] = is_last ? sum / total : 0.0f;
}
#endif

#ifdef KERNEL_score_keys
enum { HEADS = 8 }; /* that share each load */

/* A thread takes two keys for row `done + GROUP_X`. `ranks` has `stride` for each row of a pass. */
KERNEL score_keys(POOL_ARGUMENTS, int done, int wanted, GLOBAL u32 *ranks, int stride,
                  GLOBAL const float *q, GLOBAL const float *weights, int heads) {
    FIND_ROW(done + GROUP_X);
    int key = 2 * (GROUP_Y * THREADS + THREAD), count = (position + 1) / rate;
    if (count <= wanted || key >= count) return;
    GLOBAL const u8 *head = cached_head(l, run, key, 0);
    u64 first_head = (u64)(done + GROUP_X) * heads;
    float merits[2] = {0};
    ROLLED_FOR (int first = 0; first < heads; first += HEADS) {
        float scores[HEADS][2] = {{0}};
        for (int i = 0; i < dim; i++) {
            float pair[2];
            load_keys(l, head, i, 0, key % PAGE_TOKENS, pair);
            UNROLLED_FOR (int k = 0; k < 2 * HEADS; k++)
                scores[k / 2][k % 2] =
                    fmaf(pair[k % 2], q[(first_head + least(first + k / 2, heads - 1)) * dim + i],
                         scores[k / 2][k % 2]);
        }
        UNROLLED_FOR (int k = 0; k < 2 * HEADS; k++)
            if (first + k / 2 < heads)
                merits[k % 2] =
                    fmaf(larger(0.0f, scores[k / 2][k % 2]),
                         weights ? weights[first_head + first + k / 2] : 1.0f, merits[k % 2]);
    }
    UNROLLED_FOR (int n = 0; n < 2; n++) {
        u32 bits = merits[n] == 0.0f ? 0 : as_uint(merits[n]);
        ranks[(u64)GROUP_X * stride + key + n] = merits[n] != merits[n] ? 0xFFFFFFFFu
                                                 : bits >> 31           ? ~bits
                                                                        : bits | 1u << 31;
    }
}
#endif

#ifdef KERNEL_choose_keys
/* A group of 256 takes row `done + GROUP_X`. It finds the least rank that is taken, a byte at a
 * time, and then each thread lists what is taken of its own stretch of the keys. */
KERNEL choose_keys(POOL_ARGUMENTS, int done, int wanted, GLOBAL const u32 *ranks, int stride,
                   int as_positions, int width, GLOBAL int *out) {
    SHARED int counts[THREADS];
    SHARED int tied[THREADS];
    FIND_ROW(done + GROUP_X);
    ranks += (u64)GROUP_X * stride, out += (u64)(done + GROUP_X) * width;
    int count = (position + 1) / rate, each = as_positions ? rate : 1;
    int ranked = count > wanted ? count : 0, ties = wanted;
    u32 bar = 0;
    ROLLED_FOR (int shift = 24; shift >= 0; shift -= 8) {
        counts[THREAD] = 0;
        sync_group();
        for (int i = THREAD; i < ranked; i += THREADS)
            if (ranks[i] >> shift >> 8 == bar) count_up(counts + (ranks[i] >> shift & 255));
        sync_group();
        int byte = 255;
        while (byte && counts[byte] < ties) ties -= counts[byte--];
        bar = bar << 8 | byte;
        sync_group();
    }
    int stretch = ceil_div(count, THREADS), first = THREAD * stretch,
        end = least(first + stretch, count);
    int above = 0, level = 0;
    for (int i = first; i < end; i++)
        above += !ranked || ranks[i] > bar, level += ranked && ranks[i] == bar;
    counts[THREAD] = above, tied[THREAD] = level;
    sync_group();
    above = level = 0;
    for (int i = 0; i < THREAD; i++) above += counts[i], level += tied[i];
    int taken = above + least(level, ties);
    for (int i = first; i < end; i++)
        if (!ranked || ranks[i] > bar || (ranks[i] == bar && level++ < ties)) {
            for (int n = 0; n < each; n++) out[1 + taken * each + n] = i * each + n;
            taken++;
        }
    int listed = least(count, wanted) * each, rest = as_positions ? position + 1 - count * rate : 0;
    for (int i = THREAD; 1 + listed + i < width; i += THREADS)
        out[1 + listed + i] = i < rest ? count * rate + i : 0;
    if (THREAD == 0) out[0] = listed + rest;
}
#endif
