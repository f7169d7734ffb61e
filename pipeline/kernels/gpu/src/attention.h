/* Attention for a whole batch, with the arithmetic of csrc/kernel_attention.h.
 *
 * A group takes a bundle of QUERIES consecutive queries that share a KV head, and a segment of
 * eight pages at a time. The CPU's running softmax goes page by page, but only its weighted sums
 * are a chain: the scores, each page's maximum and the weights can all be found at once.
 *
 * With few queries, each segment has a group of its own, and merge_segments then joins them.
 * CAPPED is whether scores have a soft cap, and BOTH_WAYS whether a token sees all of its run. With
 * SEES_AHEAD, it sees some of the later rows.
 *
 * In a SPARSE layer each token has its own list of what it sees, so a bundle stays within a token,
 * and places in that list stand for positions.
 */
#include "cache.h"

enum { SEGMENT_PAGES = 8, SEGMENT = SEGMENT_PAGES * PAGE_TOKENS };
enum {
    VALUES_AHEAD = 2
}; /* pages. With more, the groups would push each other's out of the cache */
enum { PART_EXTRA = 17 }; /* a segment's softmax is its sums, 16 sums of weights, and its maximum */
#define NO_SCORE -1e30f

INLINE int window_start(Layer l, int position) {
    return l.window ? most(position - l.window + 1, 0) : 0;
}

INLINE int first_seen(Layer l, int position) { return SPARSE ? 0 : window_start(l, position); }

#if SPARSE
/* `chosen` is [tokens][1 + most_chosen], and `entries` a second pool. Either may be null. */
#define SIGHT_ARGUMENTS \
    , GLOBAL const int *chosen, int most_chosen, GLOBAL u8 *entries, int entries_at, int rate
#define FIND_LIST(run, row) \
    list_of(l, run, row, chosen, most_chosen, entries, plan + entries_at, rate)

/* As in csrc/op_attend.c. `other` is the layer, with the pool that the list's second part is in. */
typedef struct {
    int first, own, more, among;
    GLOBAL const int *chosen;
    Layer other;
} List;

INLINE List list_of(Layer l, Run run, int row, GLOBAL const int *chosen, int most_chosen,
                    GLOBAL u8 *entries, GLOBAL const int *table, int rate) {
    List list;
    int end = run.start + row - run.row + 1;
    list.first = window_start(l, end - 1), list.own = chosen && !entries ? 0 : end - list.first;
    list.more = list.among = entries ? end / rate : chosen ? end : 0;
    list.chosen = chosen, list.other = l;
    if (entries) list.other.pool = entries, list.other.table = table;
    if (!chosen) return list;
    list.chosen += (u64)row * (1 + most_chosen) + 1;
    list.more = most(least(list.chosen[-1], least(most_chosen, list.among)), list.own ? 0 : 1);
    return list;
}
#elif defined(SEES_AHEAD)
#define SIGHT_ARGUMENTS , GLOBAL const float *ahead

/* The last position that a row sees. */
INLINE int last_seen(GLOBAL const float *ahead, Run run, int row) {
    return run.start + least(row - run.row + most((int)ahead[row], 0), run.tokens - 1);
}
#else
#define SIGHT_ARGUMENTS
#endif

/* A sink is a first score, with a weight of 1 and a value of zeros. */
INLINE float first_top(Layer l, int head) { return l.sinks ? l.sinks[head] * LOG2_E : NO_SCORE; }
INLINE float first_weight(Layer l) { return l.sinks && THREAD % 16 == 0 ? 1.0f : 0.0f; }

/* One sum of the softmax so far, joined with the same sum of a segment. */
INLINE float merged(float total, float total_top, float part, float part_top) {
    float top = larger(total_top, part_top);
    return total * power_of_two(total_top - top) + part * power_of_two(part_top - top);
}

/* Quantises `count` values of `out`, from `first` on, if they are wanted so. */
INLINE void quantise_results(bool active, Team team, u64 first, int count, GLOBAL float *out,
                             GLOBAL Four *quantised) {
    ROLLED_FOR (int block = team.own; active && quantised && block * BLOCK < count;
                block += team.size)
        quantise_result(quantised, out, first / BLOCK + block);
}

/* Divides a query's sums in `out` by its weights, of which each of 16 threads brings one sum. All
 * of the group call it. */
INLINE void finish_query(Layer l, bool active, Team team, int row, int head, float weights,
                         GLOBAL float *out, LOCAL float *scratch) {
    float inverse = 1.0f / sum16(weights, scratch);
    u64 first = ((u64)row * l.heads + head) * l.value_dim;
    sync_group();
    for (int i = team.own; active && i < l.value_dim; i += team.size) {
        float value = out[first + i] * inverse;
        if (l.gated) value *= 1.0f / (1.0f + power_of_e(-qkv_head(l, row, head)[l.dim + i]));
        out[first + i] = value;
    }
    sync_group();
}

#ifdef KERNEL_attend
enum { ITEM_QUERIES = QUERIES < 4 ? 1 : QUERIES / 4 }; /* that share each load of a value */
enum {                                                 /* a thread's loads that wait together */
       KEY_BATCH = QUERIES < 8 && CACHE == CACHE_F16 ? 32 : 16,
       VALUE_BATCH = CACHE != CACHE_F16 || LATENT ? 16
                     : QUERIES < 8                ? 64
                                                  : 32,
};

typedef struct {
    Run run;
    int kv_head, group; /* the query heads for each KV head */
    int first, count;   /* among the run's queries for this KV head, numbered token by token */
    int from, end;      /* the positions that any of them sees */
#if SPARSE
    List list;
#endif
} Bundle;

INLINE int token_of(Bundle b, int q) { return quotient(b.first + least(q, b.count - 1), b.group); }
INLINE int head_of(Bundle b, int q) { return b.kv_head * b.group + (b.first + q) % b.group; }

#if SPARSE
/* Without its list, and so without its end. */
INLINE Bundle find_bundle(Layer l, GLOBAL const int *plan, int runs, int index, int kv_head) {
    Bundle b;
    b.kv_head = kv_head, b.group = l.heads / l.kv_heads, b.from = 0;
    int each = ceil_div(b.group, QUERIES), row = index / each, first = index % each * QUERIES;
    b.run = run_at(plan, run_of_row(plan, runs, row));
    b.first = (row - b.run.row) * b.group + first, b.count = least(QUERIES, b.group - first);
    return b;
}
#else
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
    b.end = b.run.start + (BOTH_WAYS ? b.run.tokens : token_of(b, QUERIES) + 1);
    return b;
}
#endif

typedef struct {
    LOCAL float *queries;                    /* [dim][QUERIES] */
    LOCAL float *weights;                    /* [QUERIES][SEGMENT], which are scores at first */
    LOCAL float *page_tops, *tops, *shrinks; /* [QUERIES][SEGMENT_PAGES] */
    LOCAL int *positions;                    /* [QUERIES], and with SEES_AHEAD their last ones */
} Softmax;

/* The values of the page at `position`, asked for by a team. Only a few threads will load them. */
INLINE void prefetch_values(Layer l, Bundle b, int position, Team team) {
    if (LATENT || SPARSE || position >= b.end) return;
    GLOBAL const u8 *values = cached_head(l, b.run, position, b.kv_head) + values_at(l);
    int bytes = least(b.end - position, PAGE_TOKENS) * padded_dim(l) * CACHE;
    ROLLED_FOR (int at = team.own * 128; at < bytes; at += team.size * 128)
        prefetch_line(values + at);
}

/* scores += `count` dimensions from `first` on, for the keys at an even slot and the next. */
INLINE void add_scores(Layer l, GLOBAL const u8 *head, int slot, int first, int count, Softmax s,
                       float scores[][2]) {
    float keys[KEY_BATCH][2];
    UNROLLED_FOR (int i = 0; i < KEY_BATCH; i++)
        if (i < count) load_keys(l, head, first, i, slot, keys[i]);
    UNROLLED_FOR (int i = 0; i < KEY_BATCH; i++)
        UNROLLED_FOR (int k = 0; k < 2 * QUERIES; k++)
            if (i < count)
                scores[k / 2][k % 2] =
                    fmaf(keys[i][k % 2], (s.queries + first * QUERIES)[i * QUERIES + k / 2],
                         scores[k / 2][k % 2]);
}

#if SPARSE
typedef struct {
    GLOBAL const u8 *head;
    int slot;
} Place;

INLINE Place place_of(Layer l, Bundle b, int index) {
    int i = index - b.list.own;
    int at = i < 0           ? b.list.first + index
             : b.list.chosen ? most(least(b.list.chosen[i], b.list.among - 1), 0)
                             : i;
    Place place;
    place.head = i < 0 ? cached_head(l, b.run, at, b.kv_head)
                       : cached_head(b.list.other, b.run, at, b.kv_head);
    place.slot = at % PAGE_TOKENS;
    return place;
}

/* An even dimension i and the next, of a key or a value. */
INLINE void load_listed(Layer l, Place place, bool is_value, int i, float *pair) {
    load_neighbours(place.head + (is_value ? values_at(l) : 0) +
                        CACHE * (place.slot * padded_dim(l) + i),
                    pair);
    if (CACHE != CACHE_Q8_0) return;
    GLOBAL const u8 *scales = place.head + (is_value ? value_scales_at(l) : key_scales_at(l));
    float scale = ((GLOBAL const float *)scales)[place.slot * ceil_div(l.dim, BLOCK) + i / BLOCK];
    pair[0] *= scale, pair[1] *= scale;
}
#endif

/* Each thread takes two positions. */
INLINE void find_scores(Layer l, Bundle b, int base, Softmax s) {
    int position = base + 2 * THREAD, slot = 2 * THREAD % PAGE_TOKENS;
    float scores[QUERIES][2] = {{0}};
    if (position + 1 >= b.from && position < b.end) {
#if SPARSE
        Place places[2] = {place_of(l, b, position),
                           place_of(l, b, least(position + 1, b.end - 1))};
        for (int i = 0; i < DIM; i += 2)
            UNROLLED_FOR (int n = 0; n < 2; n++) {
                float pair[2];
                load_listed(l, places[n], false, i, pair);
                UNROLLED_FOR (int k = 0; k < 2 * QUERIES; k++)
                    if (i + k % 2 < DIM)
                        scores[k / 2][n] =
                            fmaf(pair[k % 2], s.queries[(i + k % 2) * QUERIES + k / 2],
                                 scores[k / 2][n]);
            }
#else
        GLOBAL const u8 *head = cached_head(l, b.run, position, b.kv_head);
        ROLLED_FOR (int first = 0; first + KEY_BATCH <= DIM; first += KEY_BATCH)
            add_scores(l, head, slot, first, KEY_BATCH, s, scores);
        add_scores(l, head, slot, DIM / KEY_BATCH * KEY_BATCH, DIM % KEY_BATCH, s, scores);
#endif
    }
    UNROLLED_FOR (int k = 0; k < 2 * QUERIES; k++)
        if (CAPPED) scores[k / 2][k % 2] = soft_capped(scores[k / 2][k % 2], l.soft_cap * LOG2_E);
    UNROLLED_FOR (int q = 0; q < QUERIES; q++) {
        int last = s.positions[q], first = first_seen(l, last);
#ifdef SEES_AHEAD
        last = s.positions[QUERIES + q];
#endif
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
        ROLLED_FOR (int i = 0; i < PAGE_TOKENS / 4; i += 4)
            UNROLLED_FOR (int n = 0; n < 4; n++) { /* each thread from banks of its own */
                Four four = ((LOCAL const Four *)s.weights)[THREAD * (PAGE_TOKENS / 4) +
                                                            (THREAD + i + n) % (PAGE_TOKENS / 4)];
                top = fmaxf(top, fmaxf(fmaxf(as_float(four.x), as_float(four.y)),
                                       fmaxf(as_float(four.z), as_float(four.w))));
            }
        s.page_tops[THREAD] = top;
    }
    sync_group();
    if (has_page) {
        float before = NO_SCORE;
        UNROLLED_FOR (int i = 0; i < SEGMENT_PAGES - 1; i++)
            if (i < THREAD % SEGMENT_PAGES)
                before = larger(s.page_tops[THREAD / SEGMENT_PAGES * SEGMENT_PAGES + i], before);
        float top = s.tops[THREAD] = larger(s.page_tops[THREAD], before);
        s.shrinks[THREAD] = power_of_two(before - top);
    }
    sync_group();
    UNROLLED_FOR (int i = 0; i < QUERIES * SEGMENT; i += THREADS) {
        LOCAL float *weight = s.weights + THREAD + i;
        *weight = power_of_two(*weight - (s.tops + THREAD / PAGE_TOKENS)[i / PAGE_TOKENS]);
    }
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

/* sums += `count` slots from `first` on, of which those from `from` to `end` count: the rest may
 * hold anything. `weights` are the first query's, for the page. */
INLINE void add_values(Layer l, GLOBAL const u8 *head, int i, LOCAL const float *weights, int first,
                       int count, int from, int end, float sums[][2]) {
    float values[VALUE_BATCH][2];
    UNROLLED_FOR (int n = 0; n < VALUE_BATCH; n++)
        if (n < count) load_values(l, head, i, first, n, values[n]);
    UNROLLED_FOR (int n = 0; n < VALUE_BATCH; n += 4)
        UNROLLED_FOR (int q = 0; q < ITEM_QUERIES; q++) {
            if (n >= count) continue;
            u32 four[4];
            spread_four(*(LOCAL const Four *)(weights + first + q * SEGMENT + n), four);
            UNROLLED_FOR (int k = 0; k < 8; k++)
                if (n + k / 2 >= from && n + k / 2 < end)
                    sums[q][k % 2] =
                        fmaf(values[n + k / 2][k % 2], as_float(four[k / 2]), sums[q][k % 2]);
        }
}

/* Dimensions i and i + 1 of the weighted sums of ITEM_QUERIES queries, from q on. */
INLINE void sum_values(Layer l, Bundle b, int base, Softmax s, int q, int i, float sums[][2]) {
    Team team = {i / 2, (l.value_dim + 1) / 2};
    int from = most(b.from - base, 0), end = least(b.end - base, SEGMENT);
    ROLLED_FOR (int page = from / PAGE_TOKENS; page * PAGE_TOKENS < end; page++) {
        int start = page * PAGE_TOKENS, own_from = most(from - start, 0),
            own_end = least(end - start, PAGE_TOKENS);
#if !SPARSE
        GLOBAL const u8 *head = cached_head(l, b.run, base + start, b.kv_head);
#endif
        if (q == 0 && page + VALUES_AHEAD < SEGMENT_PAGES)
            prefetch_values(l, b, base + start + VALUES_AHEAD * PAGE_TOKENS, team);
        UNROLLED_FOR (int k = 0; k < 2 * ITEM_QUERIES; k++)
            sums[k / 2][k % 2] *= s.shrinks[(q + k / 2) * SEGMENT_PAGES + page];
        LOCAL const float *weights = s.weights + q * SEGMENT + start;
#if SPARSE
        for (int n = own_from; n < own_end; n++) {
            float pair[2];
            load_listed(l, place_of(l, b, base + start + n), true, i, pair);
            UNROLLED_FOR (int k = 0; k < 2 * ITEM_QUERIES; k++)
                sums[k / 2][k % 2] =
                    fmaf(pair[k % 2], weights[k / 2 * SEGMENT + n], sums[k / 2][k % 2]);
        }
#else
        if (own_end - own_from == PAGE_TOKENS) {
            ROLLED_FOR (int first = 0; first < PAGE_TOKENS; first += VALUE_BATCH)
                add_values(l, head, i, weights, first, VALUE_BATCH, 0, VALUE_BATCH, sums);
        } else {
            ROLLED_FOR (int first = own_from / 16 * 16; first < own_end; first += 16)
                add_values(l, head, i, weights, first, 16, own_from - first, own_end - first, sums);
        }
#endif
    }
}

/* GROUP_X is a bundle, and a segment if there are `parts`. GROUP_Y is a KV head. With `writes`,
 * each run has one token, which its first bundle's group puts in the cache. No other group may
 * read that, so this one takes the last segment for all the token's bundles. */
KERNEL_FOR(SEVERAL ? 1 : 2)
attend(ATTENTION_ARGUMENTS, GLOBAL float *out, GLOBAL Four *quantised, GLOBAL float *parts,
       int segments, int writes SIGHT_ARGUMENTS) {
    SHARED float queries[DIM * QUERIES];
    SHARED float weights[QUERIES * SEGMENT];
    SHARED float by_page[3][QUERIES * SEGMENT_PAGES];
    SHARED float total_tops[QUERIES];
#ifdef SEES_AHEAD
    SHARED int positions[2 * QUERIES];
#else
    SHARED int positions[QUERIES];
#endif
    SHARED int places[QUERIES]; /* of each query among all the batch's */
    SHARED float scratch[2 * THREADS];
    Softmax s = {queries, weights, by_page[0], by_page[1], by_page[2], positions};
    dim = DIM, value_dim = LATENT ? value_dim : DIM; /* which makes each load's offset a constant */
    Layer l = FIND_LAYER;
    int bundle = quotient(GROUP_X, segments), part = GROUP_X - bundle * segments;
    Bundle b = find_bundle(l, plan, runs, bundle, GROUP_Y);
#if SPARSE
    b.list = FIND_LIST(b.run, b.run.row + token_of(b, 0));
    b.end = b.list.own + b.list.more;
#elif defined(SEES_AHEAD)
    if (b.count > 0) b.end = last_seen(ahead, b.run, b.run.row + token_of(b, QUERIES)) + 1;
#endif
    int first = b.from / SEGMENT, last = (b.end - 1) / SEGMENT;
    int only = first_seen(l, b.run.start) / SEGMENT + part;
    bool is_writer = writes && (!parts || only == last);
    if (b.count <= 0 || (parts && (only < first || only > last)) || (is_writer && b.first)) return;
    Team all = {THREAD, THREADS};
    /* Not under `if (writes)`: PoCL miscompiles a barrier that is in a branch. */
    write_position(l, is_writer, all, b.run, b.run.row, b.kv_head, scratch);
    if (parts) first = last = only;

    do {
        Team team = {THREAD % (THREADS / QUERIES), THREADS / QUERIES};
        int own = THREAD / team.size, row = b.run.row + token_of(b, own), head = head_of(b, own);
        bool active = own < b.count;
        Head query = begin_head(l, active, row, head, scratch);
        for (int i = team.own; i < dim; i += team.size)
            queries[i * QUERIES + own] = active ? placed_value(l, query, i) : 0.0f;
        if (team.own == 0)
            positions[own] = SPARSE || BOTH_WAYS ? b.end - 1 : b.run.start + row - b.run.row,
            places[own] = row * heads + head;
#ifdef SEES_AHEAD
        if (team.own == 0) positions[QUERIES + own] = last_seen(ahead, b.run, row);
#endif
        float total = first_weight(l), total_top = first_top(l, head);

        ROLLED_FOR (int segment = first; segment <= last; segment++) {
            sync_group();
            if (active && team.own == 0) total_tops[own] = total_top;
            find_scores(l, b, segment * SEGMENT, s);
            UNROLLED_FOR (int page = 0; page < VALUES_AHEAD; page++)
                prefetch_values(l, b,
                                most(segment * SEGMENT_PAGES, b.from / PAGE_TOKENS) * PAGE_TOKENS +
                                    page * PAGE_TOKENS,
                                all);
            weigh_scores(s);
            if (active) {
                float sum = sum_weights(s, own), top = s.tops[(own + 1) * SEGMENT_PAGES - 1];
                if (parts && team.own < 16) {
                    GLOBAL float *to =
                        parts + ((u64)places[own] * segments + part) * (value_dim + PART_EXTRA);
                    to[value_dim + THREAD % 16] = sum;
                    if (THREAD % 16 == 0) to[value_dim + 16] = top;
                }
                total = merged(total, total_top, sum, top), total_top = larger(total_top, top);
            }
            int pairs = ceil_div(value_dim, 2);
            ROLLED_FOR (int item = THREAD; item < pairs * ceil_div(b.count, ITEM_QUERIES);
                        item += THREADS) {
                int first_query = item / pairs * ITEM_QUERIES, first_dim = item % pairs * 2;
                float sums[ITEM_QUERIES][2] = {{0}};
                sum_values(l, b, segment * SEGMENT, s, first_query, first_dim, sums);
                UNROLLED_FOR (int k = 0; k < 2 * ITEM_QUERIES; k++) {
                    int q = first_query + k / 2, i = first_dim + k % 2;
                    if (q >= b.count || i >= value_dim) continue;
                    u64 index = places[q];
                    GLOBAL float *at = out + index * value_dim + i;
                    if (parts)
                        parts[(index * segments + part) * (value_dim + PART_EXTRA) + i] =
                            sums[k / 2][k % 2];
                    else
                        *at = merged(segment == first ? 0.0f : *at, total_tops[q],
                                     sums[k / 2][k % 2], s.tops[(q + 1) * SEGMENT_PAGES - 1]);
                }
            }
        }
        finish_query(l, active && !parts, team, row, head, total, out, scratch);
        quantise_results(active && !parts, team, ((u64)row * heads + head) * value_dim, value_dim,
                         out, quantised);
        b.first += QUERIES, b.count = least(QUERIES, b.group - b.first);
    } while (SEVERAL && is_writer && b.count > 0);
    end_group();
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

/* Group (x, y) takes row x, and `together` heads, whose results are whole blocks. */
KERNEL merge_segments(ATTENTION_ARGUMENTS, GLOBAL float *out, GLOBAL Four *quantised,
                      GLOBAL const float *parts, int segments, int together SIGHT_ARGUMENTS) {
    SHARED float scratch[THREADS];
    Layer l = FIND_LAYER;
    Run run = run_at(plan, run_of_row(plan, runs, GROUP_X));
    int position = run.start + GROUP_X - run.row, first = first_seen(l, position) / SEGMENT;
#if SPARSE
    List list = FIND_LIST(run, GROUP_X);
    position = list.own + list.more - 1;
#endif
    int count = position / SEGMENT - first + 1;
    ROLLED_FOR (int head = GROUP_Y * together; head < (GROUP_Y + 1) * together; head++) {
        u64 index = (u64)GROUP_X * heads + head;
        GLOBAL const float *own =
            parts + (index * segments + first - first_seen(l, run.start) / SEGMENT) *
                        (value_dim + PART_EXTRA);
        float top = first_top(l, head), weights = 0;
        /* The first warp takes the weights, while the others take the sums. */
        if (THREAD < 16)
            weights = merge_all(own, count, value_dim, value_dim + THREAD, first_weight(l), top);
        for (int i = THREAD - 32; i >= 0 && i < value_dim; i += THREADS - 32)
            out[index * value_dim + i] = merge_all(own, count, value_dim, i, 0.0f, top);
        finish_query(l, THREAD < 16, team_of_16(), GROUP_X, head, weights, out, scratch);
    }
    Team all = {THREAD, THREADS};
    quantise_results(true, all, ((u64)GROUP_X * heads + GROUP_Y * together) * value_dim,
                     together * value_dim, out, quantised);
}
#endif
