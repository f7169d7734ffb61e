/* The paged cache, whose pages lie end to end in a layer's pool, each as in csrc/attention.h.
 * CACHE is its type, and LATENT whether a value is the start of its key. NORMS_VALUES is
 * whether there is a v_norm, and SPARSE whether keys lie as values do. */
#include "numbers.h"
#include "plan.h"

enum { PAGE_TOKENS = 64, CACHE_F32 = 4, CACHE_F16 = 2, CACHE_Q8_0 = 1 /* bytes a value */ };

/* `given_heads` are those in a row of qkv, gates included. */
#define ATTENTION_ARGUMENTS                                                                       \
    GLOBAL const float *qkv, GLOBAL const float *rotation, GLOBAL const float *q_norm,            \
        GLOBAL const float *k_norm, GLOBAL const float *v_norm, GLOBAL const float *sinks,        \
        GLOBAL u8 *pool, GLOBAL const int *plan, int runs, int table_at, int tokens, int heads,   \
        int kv_heads, int given_heads, int dim, int value_dim, int rotary, int window, int gated, \
        int query_scales, float scale, float soft_cap, float q_eps, float k_eps, float v_eps,     \
        int head_bytes

#define FIND_LAYER                                                                             \
    {                                                                                          \
        qkv, rotation, q_norm, k_norm, v_norm, sinks, pool, plan + table_at, heads, kv_heads,  \
            given_heads, dim, value_dim, rotary, window, gated, query_scales, scale, soft_cap, \
            q_eps, k_eps, v_eps, head_bytes                                                    \
    }

typedef struct {
    GLOBAL const float *qkv, *rotation, *q_norm, *k_norm, *v_norm, *sinks;
    GLOBAL u8 *pool;
    GLOBAL const int *table;
    int heads, kv_heads, given_heads, dim, value_dim, rotary, window, gated, query_scales;
    float scale, soft_cap, q_eps, k_eps, v_eps;
    int head_bytes;
} Layer;

INLINE int padded_dim(Layer l) { return ceil_div(l.dim, 16) * 16; }
INLINE int values_at(Layer l) { return LATENT ? 0 : PAGE_TOKENS * padded_dim(l) * CACHE; }
INLINE int key_scales_at(Layer l) { return values_at(l) + PAGE_TOKENS * padded_dim(l) * CACHE; }
INLINE int value_scales_at(Layer l) {
    return key_scales_at(l) + (LATENT ? 0 : 4 * PAGE_TOKENS * ceil_div(l.dim, BLOCK));
}

INLINE GLOBAL u8 *cached_head(Layer l, Run run, int position, int kv_head) {
    return l.pool +
           ((u64)l.table[run.table + position / PAGE_TOKENS] * l.kv_heads + kv_head) * l.head_bytes;
}

/* Heads are numbered queries first, then keys, then values. A query's gate follows it. */
INLINE GLOBAL const float *qkv_head(Layer l, int row, int head) {
    return l.qkv + ((u64)row * l.given_heads + head + l.gated * least(head, l.heads)) * l.dim;
}

/* The threads that share a head, 16 or a multiple: each takes every `size`th value from `own` on.
 * A decode step waits for each round of loads, so it spreads a head over all the threads it has. */
typedef struct {
    int own, size;
} Team;

INLINE Team team_of_16(void) {
    Team team = {THREAD % 16, 16};
    return team;
}

/* A query or key on its way through the norm and the rotation. */
typedef struct {
    GLOBAL const float *x, *norm, *rotation;
    float inverse_rms, scale;
} Head;

/* Each 16 threads find it for themselves. All of the group call it, and those not `active` touch
 * nothing. */
INLINE Head begin_head(Layer l, bool active, int row, int head, LOCAL float *scratch) {
    bool query = head < l.heads;
    Head h = {qkv_head(l, row, head), query ? l.q_norm : l.k_norm, l.rotation, 1,
              query ? l.scale * LOG2_E : 1.0f};
    if (h.rotation) h.rotation += (u64)row * (l.rotary + l.query_scales);
    if (l.query_scales && query && active) h.scale *= h.rotation[l.rotary];
    h.inverse_rms = inverse_rms_by_16(h.x, active && h.norm ? l.value_dim : 0,
                                      query ? l.q_eps : l.k_eps, scratch);
    return h;
}

INLINE float normed_value(Layer l, Head h, int i) {
    bool normed = h.norm && i < l.value_dim;
    float x = h.x[i], weight = normed ? h.norm[i] : 0.0f;
    return normed ? x * h.inverse_rms * weight : x;
}

INLINE float placed_value(Layer l, Head h, int i) {
    int turn = i - (LATENT ? l.value_dim : 0), pairs = l.rotary / 2;
    bool turns = turn >= 0 && turn < l.rotary, upper = turn >= pairs;
    /* With no branch between them, the loads wait only once. */
    int angle = upper ? turn - pairs : turn, other = !turns ? i : upper ? i - pairs : i + pairs;
    float cosine = turns ? h.rotation[angle] : 0.0f,
          sine = turns ? h.rotation[pairs + angle] : 0.0f;
    float own = normed_value(l, h, i), across = normed_value(l, h, other) * sine;
    return (!turns ? own : upper ? own * cosine + across : own * cosine - across) * h.scale;
}

INLINE void store_cached(GLOBAL u8 *table, int index, float value) {
    if (CACHE == CACHE_F32) ((GLOBAL float *)table)[index] = value;
    else ((GLOBAL u16 *)table)[index] = (u16)float_to_half(value);
}

/* Writes one position of one KV head. All of the group call it. scratch is 2 * THREADS floats. */
INLINE void write_position(Layer l, bool active, Team team, Run run, int row, int kv_head,
                           LOCAL float *scratch) {
    Head key = begin_head(l, active, row, l.heads + kv_head, scratch);
    int position = run.start + row - run.row, slot = position % PAGE_TOKENS;
    int blocks = ceil_div(l.dim, BLOCK), first_value = slot * padded_dim(l);
    GLOBAL u8 *keys = cached_head(l, run, position, kv_head), *values = keys + values_at(l);
    Head value = {qkv_head(l, row, l.heads + (LATENT ? 0 : l.kv_heads) + kv_head),
                  NORMS_VALUES ? l.v_norm : 0, 0, 1, 1};
#if NORMS_VALUES
    value.inverse_rms = inverse_rms_by_16(value.x, active ? l.dim : 0, l.v_eps, scratch);
#endif
    ROLLED_FOR (int i = team.own; active && CACHE != CACHE_Q8_0 && i < l.dim; i += team.size) {
        float plain = normed_value(l, value, i);
        store_cached(keys, SPARSE ? first_value + i : i * PAGE_TOKENS + slot,
                     placed_value(l, key, i));
        if (!LATENT) store_cached(values, first_value + i, plain);
    }
    /* Each 16 threads gather a block, and the first of them quantises it. */
    LOCAL float *gathered = scratch + THREAD / 16 * BLOCK;
    ROLLED_FOR (int done = 0; CACHE == CACHE_Q8_0 && done < blocks * (2 - LATENT);
                done += team.size / 16) {
        int n = done + team.own / 16, block = n < blocks ? n : n - blocks, first = block * BLOCK;
        bool is_key = n < blocks, has_block = active && n < blocks * (2 - LATENT);
        UNROLLED_FOR (int i = THREAD % 16, round = 0; round < 2; round++, i += 16)
            gathered[i] = !has_block || first + i >= l.dim ? 0.0f
                          : is_key                         ? placed_value(l, key, first + i)
                                                           : normed_value(l, value, first + i);
        sync_group();
        if (has_block && THREAD % 16 == 0) {
            float x[BLOCK];
            UNROLLED_FOR (int i = 0; i < BLOCK; i++) x[i] = gathered[i];
            Quantised q = quantise(x, false);
            GLOBAL u8 *codes =
                is_key ? keys + (SPARSE ? first_value + first : first * PAGE_TOKENS + slot)
                       : values + first_value + first;
            UNROLLED_FOR (int i = 0; i < BLOCK; i++, codes += is_key && !SPARSE ? PAGE_TOKENS : 1)
                if (i < l.dim - first) *codes = (u8)(q.codes[i / 4] >> i % 4 * 8);
            if (is_key)
                ((GLOBAL float *)(keys + key_scales_at(l)))[SPARSE ? slot * blocks + block
                                                                   : block * PAGE_TOKENS + slot] =
                    q.scale;
            else ((GLOBAL float *)(keys + value_scales_at(l)))[slot * blocks + block] = q.scale;
        }
        sync_group();
    }
}

/* The entry at an even place and the next, still without q8_0's scale. */
INLINE void load_neighbours(GLOBAL const u8 *at, float *pair) {
    if (CACHE == CACHE_F32) {
        Two two = *(GLOBAL const Two *)at;
        pair[0] = as_float(two.x), pair[1] = as_float(two.y);
    } else if (CACHE == CACHE_F16) {
        u32 both = *(GLOBAL const u32 *)at;
        pair[0] = half_to_float(both), pair[1] = half_to_float(both >> 16);
    } else {
        u32 both = *(GLOBAL const u16 *)at;
        pair[0] = small_float((i8)both), pair[1] = small_float((i8)(both >> 8));
    }
}

/* Dimension `first + i`, in the same block as `first`, of the keys at an even slot and the next.
 * Here and below, the constant part of an address is added last, where it costs nothing. */
INLINE void load_keys(Layer l, GLOBAL const u8 *head, u32 first, int i, u32 slot, float *pair) {
    load_neighbours(head + CACHE * (first * PAGE_TOKENS + slot) + CACHE * i * PAGE_TOKENS, pair);
    if (CACHE != CACHE_Q8_0) return;
    Two scales =
        *(GLOBAL const Two *)(head + key_scales_at(l) + 4 * (first / BLOCK * PAGE_TOKENS + slot));
    pair[0] *= as_float(scales.x), pair[1] *= as_float(scales.y);
}

/* An even dimension i and the next, of the value at slot `first + n`, for an even `first`. */
INLINE void load_values(Layer l, GLOBAL const u8 *head, u32 i, u32 first, int n, float *pair) {
    if (LATENT) {
        UNROLLED_FOR (int k = 0; k < 2; k++) {
            float keys[2];
            load_keys(l, head, i, k, first + n / 2 * 2, keys);
            pair[k] = keys[n % 2];
        }
        return;
    }
    int blocks = ceil_div(l.dim, BLOCK), width = padded_dim(l);
    load_neighbours(head + CACHE * (first * width + i) + (values_at(l) + CACHE * n * width), pair);
    if (CACHE != CACHE_Q8_0) return;
    float scale = ((GLOBAL const float *)(head + value_scales_at(l)) +
                   (first * blocks + i / BLOCK))[n * blocks];
    pair[0] *= scale, pair[1] *= scale;
}

#ifdef KERNEL_write_cache
/* Group (x, y) takes 16 rows of KV head y. Only the last of each `rate` positions is written. */
KERNEL write_cache(ATTENTION_ARGUMENTS, int rate) {
    SHARED float scratch[2 * THREADS];
    Layer l = FIND_LAYER;
    int row = GROUP_X * (THREADS / 16) + THREAD / 16, valid = least(row, tokens - 1);
    Run run = run_at(plan, run_of_row(plan, runs, valid));
    int position = run.start + valid - run.row;
    run.start = quotient(position, rate), run.row = valid;
    bool is_last = (run.start + 1) * rate == position + 1;
    write_position(l, row < tokens && is_last, team_of_16(), run, valid, GROUP_Y, scratch);
}
#endif
