/* Attention for a whole batch, with the arithmetic of csrc/kernel_attention.h.
 *
 * A group takes a bundle of QUERIES consecutive queries that share a KV head, and a segment of
 * eight pages at a time. The CPU's running softmax goes page by page, but only its weighted sums
 * are a chain: the scores, each page's maximum and the weights can all be found at once.
 *
 * With few queries, each segment has a group of its own, and merge_segments then joins them.
 */
#include "cache.h"

enum { SEGMENT_PAGES = 8, SEGMENT = SEGMENT_PAGES * PAGE_TOKENS };
enum { PART_EXTRA = 17 }; /* a segment's softmax is its sums, 16 sums of weights, and its maximum */
#define NO_SCORE -1e30f

INLINE int first_seen(Layer l, int position) {
    return l.window ? most(position - l.window + 1, 0) : 0;
}

/* A sink is a first score, with a weight of 1 and a value of zeros. */
INLINE float first_top(Layer l, int head) { return l.sinks ? l.sinks[head] * LOG2_E : NO_SCORE; }
INLINE float first_weight(Layer l) { return l.sinks && THREAD % 16 == 0 ? 1.0f : 0.0f; }

/* One sum of the softmax so far, joined with the same sum of a segment. */
INLINE float merged(float total, float total_top, float part, float part_top) {
    float top = larger(total_top, part_top);
    return total * power_of_two(total_top - top) + part * power_of_two(part_top - top);
}

/* Divides a query's sums in `out` by its weights, of which each of 16 threads brings one sum. All
 * of the group call it. */
INLINE void finish_query(Layer l, bool active, int row, int head, float weights, GLOBAL float *out,
                         GLOBAL Four *quantised, LOCAL float *scratch) {
    float inverse = 1.0f / sum16(weights, scratch);
    u64 first = ((u64)row * l.heads + head) * l.value_dim;
    sync_group();
    for (int i = THREAD % 16; active && i < l.value_dim; i += 16) {
        float value = out[first + i] * inverse;
        if (l.gated) value *= 1.0f / (1.0f + power_of_e(-qkv_head(l, row, head)[l.dim + i]));
        out[first + i] = value;
    }
    sync_group();
    for (int block = THREAD % 16; active && quantised && block * BLOCK < l.value_dim; block += 16)
        quantise_result(quantised, out, first / BLOCK + block);
}

#ifdef KERNEL_attend
enum { ITEM_QUERIES = QUERIES < 4 ? 1 : QUERIES / 4 }; /* that share each load of a value */

typedef struct {
    Run run;
    int kv_head, group; /* the query heads for each KV head */
    int first, count;   /* among the run's queries for this KV head, numbered token by token */
    int from, end;      /* the positions that any of them sees */
} Bundle;

INLINE int token_of(Bundle b, int q) { return (b.first + least(q, b.count - 1)) / b.group; }
INLINE int head_of(Bundle b, int q) { return b.kv_head * b.group + (b.first + q) % b.group; }

/* Run i has the bundles from `row * group / QUERIES + i` on. That leaves gaps, in which the count
 * is 0 or less, but it makes their number depend only on the batch's tokens and runs. */
INLINE Bundle find_bundle(Layer l, GLOBAL const int *plan, int runs, int index, int kv_head) {
    Bundle b;
    b.kv_head = kv_head, b.group = l.heads / l.kv_heads;
    int i = 0;
    while (i + 1 < runs && run_at(plan, i + 1).row * b.group / QUERIES + i + 1 <= index) i++;
    b.run = run_at(plan, i);
    b.first = (index - b.run.row * b.group / QUERIES - i) * QUERIES;
    b.count = least(QUERIES, b.run.tokens * b.group - b.first);
    b.from = first_seen(l, b.run.start + b.first / b.group);
    b.end = b.run.start + token_of(b, QUERIES) + 1;
    return b;
}

typedef struct {
    LOCAL float *queries;                    /* [dim][QUERIES] */
    LOCAL float *weights;                    /* [QUERIES][SEGMENT], which are scores at first */
    LOCAL float *page_tops, *tops, *shrinks; /* [QUERIES][SEGMENT_PAGES] */
} Softmax;

/* Each thread takes two positions, and asks for their values meanwhile. */
INLINE void find_scores(Layer l, Bundle b, int base, Softmax s) {
    int position = base + 2 * THREAD, slot = position % PAGE_TOKENS;
    float scores[QUERIES][2] = {{0}};
    if (position + 1 >= b.from && position < b.end) {
        GLOBAL const u8 *head = cached_head(l, b.run, position, b.kv_head);
        int bytes = 2 * padded_dim(l) * CACHE;
        for (int at = 0; !LATENT && at < bytes; at += 128)
            prefetch_line(head + values_at(l) + slot / 2 * bytes + at);
        for (int first = 0; first < l.dim; first += 16) {
            float keys[16][2];
            UNROLLED_FOR (int i = 0; i < 16; i++) load_keys(l, head, first + i, slot, keys[i]);
            UNROLLED_FOR (int i = 0; i < 16; i++) {
                if (first + i >= l.dim) continue;
                UNROLLED_FOR (int q = 0; q < QUERIES; q++) {
                    float query = s.queries[(first + i) * QUERIES + q];
                    scores[q][0] = fmaf(keys[i][0], query, scores[q][0]);
                    scores[q][1] = fmaf(keys[i][1], query, scores[q][1]);
                }
            }
        }
    }
    UNROLLED_FOR (int q = 0; q < QUERIES; q++) {
        int last = b.run.start + token_of(b, q), first = first_seen(l, last);
        UNROLLED_FOR (int n = 0; n < 2; n++)
            s.weights[q * SEGMENT + 2 * THREAD + n] =
                first <= position + n && position + n <= last ? scores[q][n] : MINUS_INFINITY;
    }
}

/* Turns scores into weights, under the maximum up to their page. At each page, the sums so far
 * shrink to that maximum. */
INLINE void weigh_scores(Softmax s) {
    bool has_page = THREAD < QUERIES * SEGMENT_PAGES;
    sync_group();
    if (has_page) {
        float top = NO_SCORE;
        for (int i = 0; i < PAGE_TOKENS; i++) /* each from a bank of its own */
            top = larger(s.weights[THREAD * PAGE_TOKENS + (i + THREAD) % PAGE_TOKENS], top);
        s.page_tops[THREAD] = top;
    }
    sync_group();
    if (has_page) {
        float before = NO_SCORE;
        for (int i = THREAD / SEGMENT_PAGES * SEGMENT_PAGES; i < THREAD; i++)
            before = larger(s.page_tops[i], before);
        float top = s.tops[THREAD] = larger(s.page_tops[THREAD], before);
        s.shrinks[THREAD] = power_of_two(before - top);
    }
    sync_group();
    for (int i = THREAD; i < QUERIES * SEGMENT; i += THREADS)
        s.weights[i] = power_of_two(s.weights[i] - s.tops[i / PAGE_TOKENS]);
    sync_group();
}

/* The sum of every 16th weight of query q. */
INLINE float sum_weights(Softmax s, int q) {
    float total = 0;
    for (int page = q * SEGMENT_PAGES; page < (q + 1) * SEGMENT_PAGES; page++) {
        total *= s.shrinks[page];
        UNROLLED_FOR (int i = 0; i < PAGE_TOKENS; i += 16)
            total += s.weights[page * PAGE_TOKENS + i + THREAD % 16];
    }
    return total;
}

/* Dimensions i and i + 1 of the weighted sums of ITEM_QUERIES queries, from q on. */
INLINE void sum_values(Layer l, Bundle b, int base, Softmax s, int q, int i, float sums[][2]) {
    int from = most(b.from - base, 0), end = least(b.end - base, SEGMENT);
    for (int page = from / PAGE_TOKENS; page * PAGE_TOKENS < end; page++) {
        GLOBAL const u8 *head = cached_head(l, b.run, base + page * PAGE_TOKENS, b.kv_head);
        UNROLLED_FOR (int k = 0; k < 2 * ITEM_QUERIES; k++)
            sums[k / 2][k % 2] *= s.shrinks[(q + k / 2) * SEGMENT_PAGES + page];
        int stop = least(end, (page + 1) * PAGE_TOKENS);
        for (int first = most(from / 16 * 16, page * PAGE_TOKENS); first < stop; first += 16) {
            float values[16][2];
            UNROLLED_FOR (int n = 0; n < 16; n++)
                load_values(l, head, i, first % PAGE_TOKENS + n, values[n]);
            UNROLLED_FOR (int n = 0; n < 16; n++) {
                if (first + n < from || first + n >= end) continue; /* it may hold anything */
                UNROLLED_FOR (int k = 0; k < 2 * ITEM_QUERIES; k++)
                    sums[k / 2][k % 2] =
                        fmaf(values[n][k % 2], s.weights[(q + k / 2) * SEGMENT + first + n],
                             sums[k / 2][k % 2]);
            }
        }
    }
}

/* GROUP_X is a bundle, and a segment if there are `parts`. GROUP_Y is a KV head. With `writes`,
 * each run has one token and one bundle for each KV head, which puts that token in the cache
 * itself. */
KERNEL attend(ATTENTION_ARGUMENTS, GLOBAL float *out, GLOBAL Four *quantised, GLOBAL float *parts,
              int segments, int writes) {
    SHARED float queries[MAX_DIM * QUERIES];
    SHARED float weights[QUERIES * SEGMENT];
    SHARED float by_page[3][QUERIES * SEGMENT_PAGES];
    SHARED float total_tops[QUERIES];
    SHARED float scratch[THREADS];
    Softmax s = {queries, weights, by_page[0], by_page[1], by_page[2]};
    Layer l = FIND_LAYER;
    Bundle b = find_bundle(l, plan, runs, GROUP_X / segments, GROUP_Y);
    int first = b.from / SEGMENT, last = (b.end - 1) / SEGMENT, part = GROUP_X % segments;
    int only = first_seen(l, b.run.start) / SEGMENT + part;
    if (b.count <= 0 || (parts && (only < first || only > last))) return;
    write_position(l, writes && THREAD < 16 && (!parts || only == last), b.run, b.run.row,
                   b.kv_head, scratch);
    if (parts) first = last = only;

    int own = THREAD / 16, row = b.run.row + token_of(b, own), head = head_of(b, own);
    bool active = own < b.count;
    Head query = begin_head(l, active, row, head, scratch);
    for (int i = THREAD % 16; own < QUERIES && i < dim; i += 16)
        queries[i * QUERIES + own] = active ? placed_value(l, query, i) : 0.0f;
    float total = first_weight(l), total_top = first_top(l, head);

    for (int segment = first; segment <= last; segment++) {
        sync_group();
        if (active && THREAD % 16 == 0) total_tops[own] = total_top;
        find_scores(l, b, segment * SEGMENT, s);
        weigh_scores(s);
        if (active) {
            float sum = sum_weights(s, own), top = s.tops[(own + 1) * SEGMENT_PAGES - 1];
            if (parts) {
                GLOBAL float *to = parts + (((u64)row * heads + head) * segments + part) *
                                               (value_dim + PART_EXTRA);
                to[value_dim + THREAD % 16] = sum;
                if (THREAD % 16 == 0) to[value_dim + 16] = top;
            }
            total = merged(total, total_top, sum, top), total_top = larger(total_top, top);
        }
        int pairs = ceil_div(value_dim, 2);
        for (int item = THREAD; item < pairs * ceil_div(b.count, ITEM_QUERIES); item += THREADS) {
            int first_query = item / pairs * ITEM_QUERIES, first_dim = item % pairs * 2;
            float sums[ITEM_QUERIES][2] = {{0}};
            sum_values(l, b, segment * SEGMENT, s, first_query, first_dim, sums);
            UNROLLED_FOR (int k = 0; k < 2 * ITEM_QUERIES; k++) {
                int q = first_query + k / 2, i = first_dim + k % 2;
                if (q >= b.count || i >= value_dim) continue;
                u64 index = (u64)(b.run.row + token_of(b, q)) * heads + head_of(b, q);
                GLOBAL float *at = out + index * value_dim + i;
                if (parts)
                    parts[(index * segments + part) * (value_dim + PART_EXTRA) + i] =
                        sums[k / 2][k % 2];
                else
                    *at = merged(segment == first ? 0.0f : *at, total_tops[q], sums[k / 2][k % 2],
                                 s.tops[(q + 1) * SEGMENT_PAGES - 1]);
            }
        }
    }
    finish_query(l, active && !parts, row, head, total, out, quantised, scratch);
}
#endif

#ifdef KERNEL_merge_segments
INLINE float merge_all(GLOBAL const float *parts, int count, int value_dim, int i, float total,
                       float top) {
    for (int n = 0; n < count; n++, parts += value_dim + PART_EXTRA) {
        total = merged(total, top, parts[i], parts[value_dim + 16]);
        top = larger(top, parts[value_dim + 16]);
    }
    return total;
}

/* Group (x, y) takes head y of row x. */
KERNEL merge_segments(ATTENTION_ARGUMENTS, GLOBAL float *out, GLOBAL Four *quantised,
                      GLOBAL const float *parts, int segments) {
    SHARED float scratch[THREADS];
    Layer l = FIND_LAYER;
    Run run = run_at(plan, run_of_row(plan, runs, GROUP_X));
    int position = run.start + GROUP_X - run.row, first = first_seen(l, position) / SEGMENT;
    int count = position / SEGMENT - first + 1;
    u64 index = (u64)GROUP_X * heads + GROUP_Y;
    parts +=
        (index * segments + first - first_seen(l, run.start) / SEGMENT) * (value_dim + PART_EXTRA);
    float top = first_top(l, GROUP_Y), weights = 0;
    /* The first warp takes the weights, while the others take the sums. */
    if (THREAD < 16)
        weights = merge_all(parts, count, value_dim, value_dim + THREAD, first_weight(l), top);
    for (int i = THREAD - 32; i >= 0 && i < value_dim; i += THREADS - 32)
        out[index * value_dim + i] = merge_all(parts, count, value_dim, i, 0.0f, top);
    finish_query(l, THREAD < 16, GROUP_X, GROUP_Y, weights, out, quantised, scratch);
}
#endif
