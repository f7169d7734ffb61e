/* What lies round the experts' products: choosing them, sorting their uses, and adding their terms.
 * The arithmetic is that of csrc/op_route.c and csrc/op_experts.c. */
#include "numbers.h"

enum { MAX_EXPERTS = 4096, EXPERT_BITS = 12, MAX_USED = 64 };

#ifdef KERNEL_route
/* How many of the values come before values[own]. The earlier place wins a tie. */
INLINE int rank_of(LOCAL const float *values, int count, int own) {
    int rank = 0;
    for (int i = 0; i < count; i++)
        rank += values[i] > values[own] || (values[i] == values[own] && i < own);
    return rank;
}

/* Ranks need an order, which a NaN would break. */
INLINE float ordered(float x) { return x == x ? x : MINUS_INFINITY; }

/* `sigmoid` is 0 for a softmax, 1 for a sigmoid, and 2 for the root of a softplus. */
INLINE float odds_of(float logit, float top, int sigmoid) {
    if (sigmoid == 2) return sqrtf(scan_softplus(logit));
    return power_of_e((logit - top) * (sigmoid ? -1.0f : 1.0f));
}

INLINE float score_of(float odds, float total, int sigmoid) {
    return sigmoid == 2 ? odds : sigmoid ? 1.0f / (1.0f + odds) : odds / total;
}

INLINE float sum_of_best_two(LOCAL const float *merits, int size) {
    float best = merits[0], second = size > 1 ? MINUS_INFINITY : 0.0f;
    for (int i = 1; i < size; i++) {
        second = larger(second, smaller(best, merits[i]));
        best = larger(best, merits[i]);
    }
    return best + second;
}

/* A group takes a token. */
KERNEL route(GLOBAL const float *logits, GLOBAL const float *choice_bias,
             GLOBAL const float *expert_scales, GLOBAL const float *counts, int count, int used,
             int sigmoid, int normalise, float scale, int groups, int groups_used, GLOBAL int *ids,
             GLOBAL float *weights) {
    SHARED float merits[MAX_EXPERTS];
    SHARED float few[MAX_USED]; /* the groups' merits, and later the chosen scores */
    SHARED int chosen[MAX_USED];
    logits += (u64)GROUP_X * count;
    if (counts) counts += (u64)GROUP_X * count;
    for (int i = THREAD; i < count; i += THREADS) merits[i] = logits[i];
    sync_group();
    float top = sigmoid ? 0.0f : merits[0], total = 0;
    for (int i = 1; !sigmoid && i < count; i++) top = larger(merits[i], top);
    sync_group();
    for (int i = THREAD; i < count; i += THREADS) merits[i] = odds_of(merits[i], top, sigmoid);
    sync_group();
    for (int i = 0; i < count; i++) total += merits[i];
    sync_group();
    for (int i = THREAD; i < count; i += THREADS)
        merits[i] = ordered(counts ? counts[i]
                                   : score_of(merits[i], total, sigmoid) +
                                         (choice_bias ? choice_bias[i] : 0.0f));
    sync_group();
    int size = count / groups;
    bool drops = groups_used < groups;
    if (drops && THREAD < groups)
        few[THREAD] = ordered(sum_of_best_two(merits + THREAD * size, size));
    sync_group();
    for (int i = THREAD; drops && i < count; i += THREADS)
        if (rank_of(few, groups, i / size) >= groups_used) merits[i] = MINUS_INFINITY;
    sync_group();
    for (int i = THREAD; i < count; i += THREADS) {
        int rank = rank_of(merits, count, i);
        if (rank < used) chosen[rank] = i;
    }
    sync_group();
    if (THREAD < used) {
        int id = chosen[THREAD], place = 0;
        for (int i = 0; i < used; i++) place += chosen[i] < id;
        ids[GROUP_X * used + place] = id;
        few[place] = score_of(odds_of(logits[id], top, sigmoid), total, sigmoid) *
                     (counts ? counts[id] : 1.0f);
    }
    sync_group();
    if (THREAD < used) {
        float sum = 1e-20f;
        for (int i = 0; i < used; i++) sum += few[i];
        float factor = total != total ? NOT_A_NUMBER : normalise ? scale / sum : scale;
        float own = expert_scales ? expert_scales[ids[GROUP_X * used + THREAD]] : 1.0f;
        weights[GROUP_X * used + THREAD] = few[THREAD] * factor * own;
    }
}
#endif

#ifdef KERNEL_sort_uses
/* One group lists the uses expert by expert, and after them `tiles` tiles of up to `size` uses:
 * each one's expert, first place in the list and count. The order within an expert changes no sum.
 */
KERNEL sort_uses(GLOBAL const int *ids, int uses, int experts, int size, int tiles,
                 GLOBAL int *out) {
    SHARED int next[MAX_EXPERTS];
    GLOBAL int *tile = out + uses;
    for (int e = THREAD; e < experts; e += THREADS) next[e] = 0;
    for (int i = THREAD; i < 3 * tiles; i += THREADS) tile[i] = 0;
    sync_group();
    for (int use = THREAD; use < uses; use += THREADS)
        if (ids[use] < experts) count_up(next + ids[use]);
    sync_group();
    for (int e = 0, first = 0; THREAD == 0 && e < experts; e++) {
        int end = first + next[e];
        next[e] = first;
        for (; first < end; first = least(first + size, end), tile += 3)
            tile[0] = e, tile[1] = first, tile[2] = least(size, end - first);
    }
    sync_group();
    for (int use = THREAD; use < uses; use += THREADS)
        if (ids[use] < experts) out[count_up(next + ids[use])] = use;
}
#endif

#ifdef KERNEL_sum_experts
/* A thread takes one value of token GROUP_X, and adds its terms as the binary tree over ids groups
 * them. A sum waits at the level where its subtree meets that of the next id. */
KERNEL sum_experts(GLOBAL const float *terms, GLOBAL const int *ids, GLOBAL const float *weights,
                   int used, int width, int first_expert, int stop_expert, GLOBAL float *add_to) {
    int column = GROUP_Y * THREADS + THREAD, first = GROUP_X * used, stop = first + used;
    while (first < stop && ids[first] < first_expert) first++;
    while (first < stop && ids[stop - 1] >= stop_expert) stop--;
    if (column >= width || first == stop) return;
    float waiting[EXPERT_BITS] = {0}, sum = 0;
    u32 levels = 0;
    for (int use = first; use < stop; use++) {
        int meets = use + 1 < stop ? 31 - leading_zeros(ids[use] ^ ids[use + 1]) : EXPERT_BITS;
        sum = terms[(u64)use * width + column] * weights[use];
        UNROLLED_FOR (int level = 0; level < EXPERT_BITS; level++) {
            if (level < meets && levels >> level & 1) sum = waiting[level] + sum;
            if (level == meets) waiting[level] = sum;
        }
        levels = (levels >> meets | 1) << meets;
    }
    add_to[(u64)GROUP_X * width + column] += sum;
}
#endif
