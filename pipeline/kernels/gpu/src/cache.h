/* The paged cache, whose pages lie end to end in a layer's pool, each as in csrc/attention.h.
 * CACHE is its type, and LATENT whether a value is the start of its key. */
#include "numbers.h"
#include "plan.h"

enum { PAGE_TOKENS = 64, CACHE_F32 = 4, CACHE_F16 = 2, CACHE_Q8_0 = 1 /* bytes a value */ };

#define ATTENTION_ARGUMENTS                                                                  \
    GLOBAL const float *qkv, GLOBAL const float *rotation, GLOBAL const float *q_norm,       \
        GLOBAL const float *k_norm, GLOBAL const float *sinks, GLOBAL u8 *pool,              \
        GLOBAL const int *plan, int runs, int table_at, int tokens, int heads, int kv_heads, \
        int dim, int value_dim, int rotary, int window, int gated, float scale, float q_eps, \
        float k_eps, int head_bytes

#define FIND_LAYER                                                                         \
    {                                                                                      \
        qkv, rotation, q_norm, k_norm, sinks, pool, plan + table_at, heads, kv_heads, dim, \
            value_dim, rotary, window, gated, scale, q_eps, k_eps, head_bytes              \
    }

typedef struct {
    GLOBAL const float *qkv, *rotation, *q_norm, *k_norm, *sinks;
    GLOBAL u8 *pool;
    GLOBAL const int *table;
    int heads, kv_heads, dim, value_dim, rotary, window, gated;
    float scale, q_eps, k_eps;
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
    int all = l.heads * (1 + l.gated) + l.kv_heads * (2 - LATENT);
    return l.qkv + ((u64)row * all + head + l.gated * least(head, l.heads)) * l.dim;
}

/* A query or key on its way through the norm and the rotation. */
typedef struct {
    GLOBAL const float *x, *norm, *rotation;
    float inverse_rms, scale;
} Head;

/* By 16 threads for each head. All of the group call it, and those not `active` touch nothing. */
INLINE Head begin_head(Layer l, bool active, int row, int head, LOCAL float *scratch) {
    bool query = head < l.heads;
    Head h = {qkv_head(l, row, head), query ? l.q_norm : l.k_norm, l.rotation, 1,
              query ? l.scale * LOG2_E : 1.0f};
    if (l.rotary) h.rotation += (u64)row * l.rotary;
    h.inverse_rms = inverse_rms_by_16(h.x, active && h.norm ? l.value_dim : 0,
                                      query ? l.q_eps : l.k_eps, scratch);
    return h;
}

INLINE float normed_value(Layer l, Head h, int i) {
    return h.norm && i < l.value_dim ? h.x[i] * h.inverse_rms * h.norm[i] : h.x[i];
}

INLINE float placed_value(Layer l, Head h, int i) {
    int turn = i - (LATENT ? l.value_dim : 0), pairs = l.rotary / 2;
    float own = normed_value(l, h, i);
    if (turn < 0 || turn >= l.rotary) return own * h.scale;
    if (turn < pairs)
        return (own * h.rotation[turn] - normed_value(l, h, i + pairs) * h.rotation[pairs + turn]) *
               h.scale;
    return (own * h.rotation[turn - pairs] + normed_value(l, h, i - pairs) * h.rotation[turn]) *
           h.scale;
}

INLINE void store_cached(GLOBAL u8 *table, int index, float value) {
    if (CACHE == CACHE_F32) ((GLOBAL float *)table)[index] = value;
    else ((GLOBAL u16 *)table)[index] = (u16)float_to_half(value);
}

/* Writes one position of one KV head, by 16 threads. All of the group call it. */
INLINE void write_position(Layer l, bool active, Run run, int row, int kv_head,
                           LOCAL float *scratch) {
    Head key = begin_head(l, active, row, l.heads + kv_head, scratch);
    if (!active) return;
    int position = run.start + row - run.row, slot = position % PAGE_TOKENS;
    int blocks = ceil_div(l.dim, BLOCK), first_value = slot * padded_dim(l);
    GLOBAL u8 *keys = cached_head(l, run, position, kv_head), *values = keys + values_at(l);
    GLOBAL const float *value = qkv_head(l, row, l.heads + (LATENT ? 0 : l.kv_heads) + kv_head);
    for (int i = THREAD % 16; CACHE != CACHE_Q8_0 && i < l.dim; i += 16) {
        store_cached(keys, i * PAGE_TOKENS + slot, placed_value(l, key, i));
        if (!LATENT) store_cached(values, first_value + i, value[i]);
    }
    for (int n = THREAD % 16; CACHE == CACHE_Q8_0 && n < blocks * (2 - LATENT); n += 16) {
        int block = n % blocks, first = block * BLOCK;
        bool is_key = n < blocks;
        float x[BLOCK];
        for (int i = 0; i < BLOCK; i++)
            x[i] = first + i >= l.dim ? 0.0f
                   : is_key           ? placed_value(l, key, first + i)
                                      : value[first + i];
        Quantised q = quantise(x, false);
        GLOBAL u8 *codes =
            is_key ? keys + first * PAGE_TOKENS + slot : values + first_value + first;
        UNROLLED_FOR (int i = 0; i < BLOCK; i++)
            if (first + i < l.dim)
                codes[is_key ? i * PAGE_TOKENS : i] = (u8)(q.codes[i / 4] >> i % 4 * 8);
        if (is_key)
            ((GLOBAL float *)(keys + key_scales_at(l)))[block * PAGE_TOKENS + slot] = q.scale;
        else ((GLOBAL float *)(keys + value_scales_at(l)))[slot * blocks + block] = q.scale;
    }
}

/* Entries `index` and `index + 1`, for an even index, still without q8_0's scale. */
INLINE void load_neighbours(GLOBAL const u8 *table, int index, float *pair) {
    if (CACHE == CACHE_F32) {
        Two two = *(GLOBAL const Two *)(table + 4 * index);
        pair[0] = as_float(two.x), pair[1] = as_float(two.y);
    } else if (CACHE == CACHE_F16) {
        u32 both = *(GLOBAL const u32 *)(table + 2 * index);
        pair[0] = half_to_float(both), pair[1] = half_to_float(both >> 16);
    } else {
        u32 both = *(GLOBAL const u16 *)(table + index);
        pair[0] = small_float((i8)both), pair[1] = small_float((i8)(both >> 8));
    }
}

/* Dimension i of the keys at an even slot and the next. */
INLINE void load_keys(Layer l, GLOBAL const u8 *head, int i, int slot, float *pair) {
    load_neighbours(head, i * PAGE_TOKENS + slot, pair);
    if (CACHE != CACHE_Q8_0) return;
    Two scales =
        *(GLOBAL const Two *)(head + key_scales_at(l) + 4 * (i / BLOCK * PAGE_TOKENS + slot));
    pair[0] *= as_float(scales.x), pair[1] *= as_float(scales.y);
}

/* An even dimension i of the value at a slot, and the next. */
INLINE void load_values(Layer l, GLOBAL const u8 *head, int i, int slot, float *pair) {
    if (LATENT) {
        UNROLLED_FOR (int n = 0; n < 2; n++) {
            float keys[2];
            load_keys(l, head, i + n, slot & ~1, keys);
            pair[n] = slot & 1 ? keys[1] : keys[0];
        }
        return;
    }
    load_neighbours(head + values_at(l), slot * padded_dim(l) + i, pair);
    if (CACHE != CACHE_Q8_0) return;
    float scale =
        ((GLOBAL const float *)(head +
                                value_scales_at(l)))[slot * ceil_div(l.dim, BLOCK) + i / BLOCK];
    pair[0] *= scale, pair[1] *= scale;
}

#ifdef KERNEL_write_cache
/* Group (x, y) takes 16 rows of KV head y. */
KERNEL write_cache(ATTENTION_ARGUMENTS) {
    SHARED float scratch[THREADS];
    Layer l = FIND_LAYER;
    int row = GROUP_X * (THREADS / 16) + THREAD / 16, valid = least(row, tokens - 1);
    write_position(l, row < tokens, run_at(plan, run_of_row(plan, runs, valid)), valid, GROUP_Y,
                   scratch);
}
#endif
