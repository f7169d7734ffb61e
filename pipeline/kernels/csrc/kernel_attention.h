/* Attention over one page at a time, with a running softmax.
 *
 * Pages start at multiples of PAGE_TOKENS, and a hidden position has a weight of exactly 0. So a
 * query's result does not depend on which other queries share its tile.
 */
#pragma once

#include "kernel_matmul.h"
#include "kernel_rows.h"

enum { QUERY_TILE = ACCUMULATORS < 12 ? 2 : 6 };

/* Up to 32 values in the cache's type. Returns q8_0's scale. */
INLINE float encode_cached(CacheType type, const float *x, int count, uint8_t *out) {
    float block[BLOCK] = {0};
    memcpy(block, x, sizeof(float) * count);
    if (type == CACHE_F32) memcpy(out, block, sizeof block);
    for (int i = 0; type == CACHE_F16 && i < BLOCK; i += LANES)
        vf_store_f16(out + 2 * i,
                     vf_min(vf_all(65504), vf_max(vf_all(-65504), vf_load(block + i))));
    if (type != CACHE_Q8_0) return 1;
    QuantBlock quantised;
    quantise_block(block, false, BLOCK, &quantised);
    memcpy(out, quantised.codes, BLOCK);
    return quantised.scale;
}

INLINE void write_position(CacheType type, const HeadLayout *l, uint8_t *head, int slot,
                           const float *key, const float *value) {
    size_t size = (size_t)cache_bytes(type);
    for (int b = 0; b < l->blocks; b++) {
        _Alignas(64) uint8_t coded[BLOCK * 4];
        int first = b * BLOCK, count = least(BLOCK, l->dim - first);
        float key_scale = encode_cached(type, key + first, count, coded);
        if (l->sparse)
            memcpy(head + (slot * round_up(l->dim, 16) + first) * size, coded, count * size);
        else
            for (int i = 0; i < count; i++)
                memcpy(head + ((first + i) * PAGE_TOKENS + slot) * size, coded + i * size, size);
        int scale_at = l->sparse ? slot * l->blocks + b : b * PAGE_TOKENS + slot;
        if (type == CACHE_Q8_0) ((float *)(head + l->key_scales))[scale_at] = key_scale;
        if (l->latent) continue;
        float value_scale = encode_cached(type, value + first, count, coded);
        memcpy(head + l->values + (slot * l->padded + first) * size, coded, count * size);
        if (type == CACHE_Q8_0)
            ((float *)(head + l->value_scales))[slot * l->blocks + b] = value_scale;
    }
}

KERNEL void cache_write(const HeadLayout *l, uint8_t *head, int slot, const float *key,
                        const float *value) {
    if (l->type == CACHE_F32) write_position(CACHE_F32, l, head, slot, key, value);
    else if (l->type == CACHE_F16) write_position(CACHE_F16, l, head, slot, key, value);
    else write_position(CACHE_Q8_0, l, head, slot, key, value);
}

/* Deals the two halves of 16 * PAGE_TOKENS items into each other, which turns the bits of an item's
 * index by one place. So four riffles make [16][PAGE_TOKENS] into [PAGE_TOKENS][16]. */
INLINE void riffle(size_t size, const uint8_t *restrict from, uint8_t *restrict to) {
    for (size_t i = 0, half = 8 * PAGE_TOKENS; i < half; i++) {
        memcpy(to + 2 * i * size, from + i * size, size);
        memcpy(to + (2 * i + 1) * size, from + (half + i) * size, size);
    }
}

INLINE void transpose_keys(size_t size, size_t padded, const uint8_t *keys, uint8_t *values) {
    _Alignas(64) uint8_t odd[16 * PAGE_TOKENS * 4], even[sizeof odd];
    for (size_t first = 0; first < padded; first += 16) {
        riffle(size, keys + first * PAGE_TOKENS * size, odd);
        riffle(size, odd, even);
        riffle(size, even, odd);
        riffle(size, odd, even);
        for (size_t slot = 0; slot < PAGE_TOKENS; slot++)
            memcpy(values + (slot * padded + first) * size, even + slot * 16 * size, 16 * size);
    }
}

KERNEL void latent_values(const HeadLayout *l, const uint8_t *head, uint8_t *values) {
    if (l->type == CACHE_F32) transpose_keys(4, (size_t)l->padded, head, values);
    else if (l->type == CACHE_F16) transpose_keys(2, (size_t)l->padded, head, values);
    else transpose_keys(1, (size_t)l->padded, head, values);
    const float *from = (const float *)(head + l->key_scales);
    float *to = (float *)(values + l->value_scales);
    for (int b = 0; l->type == CACHE_Q8_0 && b < l->blocks; b++)
        for (int slot = 0; slot < PAGE_TOKENS; slot++)
            to[slot * l->blocks + b] = from[b * PAGE_TOKENS + slot];
}

/* Six riffles undo four. */
INLINE void gather_keys(size_t size, size_t width, const Place places[], uint8_t *keys) {
    _Alignas(64) uint8_t odd[16 * PAGE_TOKENS * 4], even[sizeof odd];
    for (size_t first = 0; first < width; first += 16) {
        for (size_t i = 0; i < PAGE_TOKENS; i++)
            memcpy(even + i * 16 * size, places[i].head + (places[i].slot * width + first) * size,
                   16 * size);
        for (int round = 0; round < 3; round++) {
            riffle(size, even, odd);
            riffle(size, odd, round < 2 ? even : keys + first * PAGE_TOKENS * size);
        }
    }
}

KERNEL void gather_page(const HeadLayout *l, const Place places[PAGE_TOKENS], uint8_t *keys,
                        uint8_t *values) {
    size_t size = (size_t)cache_bytes(l->type), width = (size_t)round_up(l->dim, 16);
    for (int i = 0; i < PAGE_TOKENS; i++) {
        Place at = places[i];
        memcpy(values + l->values + i * l->padded * size,
               at.head + l->values + at.slot * width * size, l->padded * size);
        for (int b = 0; l->type == CACHE_Q8_0 && b < l->blocks; b++) {
            ((float *)(keys + l->key_scales))[b * PAGE_TOKENS + i] =
                ((const float *)(at.head + l->key_scales))[at.slot * l->blocks + b];
            ((float *)(values + l->value_scales))[i * l->blocks + b] =
                ((const float *)(at.head + l->value_scales))[at.slot * l->blocks + b];
        }
    }
    if (l->type == CACHE_F32) gather_keys(4, width, places, keys);
    else if (l->type == CACHE_F16) gather_keys(2, width, places, keys);
    else gather_keys(1, width, places, keys);
}

/* A page's keys, whose rows are dimensions, or its values, whose rows are positions. */
typedef struct {
    CacheType type;
    bool keys;
    const uint8_t *data;
    const uint8_t *ahead; /* what will be read next, in the same shape */
    const float *scales;
    size_t width, blocks;
} Table;

INLINE vf load_cached(Table m, size_t row, size_t column) {
    const uint8_t *at = m.data + (row * m.width + column) * cache_bytes(m.type);
    if (m.type == CACHE_F32) return vf_load(at);
    if (m.type == CACHE_F16) return vf_load_f16(at);
    return vf_from(vi_load_i8(at)) * (m.keys
                                          ? vf_load(m.scales + row / BLOCK * PAGE_TOKENS + column)
                                          : vf_all(m.scales[row * m.blocks + column / BLOCK]));
}

/* out[q][column ...] += the sum over rows [from, end) of weights[q][row] * m[row][column ...], for
 * `vectors` vectors of columns. For keys, out starts from 0. */
INLINE void weigh_rows(Table m, int from, int end, int column, int vectors, int tile,
                       const float *const weights[], float *const out[]) {
    vf sums[QUERY_TILE][8];
    UNROLLED_FOR (int q = 0; q < tile; q++)
        UNROLLED_FOR (int v = 0; v < vectors; v++)
            sums[q][v] = m.keys ? (vf){0} : vf_load(out[q] + column + v * LANES);
    PAIRED_FOR (size_t row = (size_t)from; row < (size_t)end; row++) {
        prefetch(m.ahead, (row * m.width + column) * cache_bytes(m.type),
                 vectors * LANES * cache_bytes(m.type));
        /* Whichever of the two factors has fewer vectors stays in registers. */
        UNROLLED_FOR (int i = 0; i < tile * vectors; i++) {
            int q = tile < vectors ? i % tile : i / vectors,
                v = tile < vectors ? i / tile : i % vectors;
            vf cached = load_cached(m, row, (size_t)(column + v * LANES));
            sums[q][v] = vf_fma(cached, vf_all(weights[q][row]), sums[q][v]);
        }
    }
    UNROLLED_FOR (int q = 0; q < tile; q++)
        UNROLLED_FOR (int v = 0; v < vectors; v++)
            vf_store(out[q] + column + v * LANES, sums[q][v]);
}

/* Turns a page's scores into weights, and rescales the softmax so far to their new maximum. */
KERNEL void weigh_scores(float *scores, int first, int last, int padded, float *softmax) {
    for (int i = 0; i < least(first, PAGE_TOKENS); i++) scores[i] = -INFINITY;
    for (int i = most(last + 1, 0); i < PAGE_TOKENS; i++) scores[i] = -INFINITY;
    float *totals = softmax + padded, before = totals[16];
    vf tops = vf_all(before);
    UNROLLED_FOR (int i = 0; i < PAGE_TOKENS; i += LANES) tops = vf_max(vf_load(scores + i), tops);
    float top = totals[16] = vf_top(tops);
    if (top != before) {
        vf shrink = vf_exp2(vf_all(before - top));
        for (int i = 0; i < padded + 16; i += LANES)
            vf_store(softmax + i, vf_load(softmax + i) * shrink);
    }
    UNROLLED_FOR (int h = 0; h < PARTS; h++) {
        vf total = vf_load(totals + h * LANES);
        UNROLLED_FOR (int i = h * LANES; i < PAGE_TOKENS; i += 16) {
            vf weight = vf_exp2(vf_load(scores + i) - top);
            vf_store(scores + i, weight);
            total += weight;
        }
        vf_store(totals + h * LANES, total);
    }
}

INLINE void attend_tile(CacheType type, int tile, const HeadLayout *l, const PageView *page,
                        const Query *queries, float *softmaxes) {
    int base = page->base;
    int from = most(queries[0].first - base, 0);
    int end = least(queries[tile - 1].last + 1 - base, PAGE_TOKENS);
    if (from >= end) return;
    int fit = ACCUMULATORS / tile;
    int vectors = least(fit >= 8   ? 8
                        : fit >= 4 ? 4
                                   : 2,
                        PAGE_TOKENS / LANES),
        span = vectors * LANES;

    _Alignas(64) float scores[QUERY_TILE][PAGE_TOKENS];
    const float *query[QUERY_TILE];
    float *score[QUERY_TILE], *softmax[QUERY_TILE];
    UNROLLED_FOR (int q = 0; q < tile; q++) {
        query[q] = queries[q].values;
        score[q] = scores[q];
        softmax[q] = softmaxes + q * (l->padded + SOFTMAX_EXTRA);
    }

    Table keys = {.type = type,
                  .keys = true,
                  .data = page->keys,
                  .ahead = page->values + l->values,
                  .scales = (const float *)(page->keys + l->key_scales),
                  .width = PAGE_TOKENS};
    for (int slot = from / span * span; slot < end; slot += span)
        weigh_rows(keys, 0, l->dim, slot, vectors, tile, query, score);
    for (int q = 0; page->soft_cap && q < tile; q++)
        soft_cap(scores[q] + from / 16 * 16, page->soft_cap, round_up(end, 16) - from / 16 * 16);
    for (int q = 0; q < tile; q++)
        weigh_scores(scores[q], queries[q].first - base, queries[q].last - base, l->padded,
                     softmaxes + q * (l->padded + SOFTMAX_EXTRA));

    Table values = {.type = type,
                    .data = page->values + l->values,
                    .ahead = page->next,
                    .scales = (const float *)(page->values + l->value_scales),
                    .width = (size_t)l->padded,
                    .blocks = (size_t)l->blocks};
    const float *const *weights = (const float *const *)score;
    int column = 0;
    for (; column + span <= l->padded; column += span)
        weigh_rows(values, from, end, column, vectors, tile, weights, softmax);
    for (; column < l->padded; column += LANES)
        weigh_rows(values, from, end, column, 1, tile, weights, softmax);
}

/* Queries come in order of position. */
INLINE void attend_tiles(CacheType type, const HeadLayout *l, const PageView *page,
                         const Query *queries, int count, float *softmaxes) {
    for (int tiles = ceil_div(count, QUERY_TILE); tiles; tiles--) {
        int size = ceil_div(count, tiles);
#define TILE(n)                                                                 \
    case n:                                                                     \
        if (n <= QUERY_TILE) attend_tile(type, n, l, page, queries, softmaxes); \
        break;
        switch (size) {
            TILE(1)
            TILE(2)
            TILE(3)
            TILE(4)
            TILE(5)
            TILE(6)
        }
#undef TILE
        count -= size;
        queries += size;
        softmaxes += size * (l->padded + SOFTMAX_EXTRA);
    }
}

KERNEL void attend_page(const HeadLayout *l, const PageView *page, const Query *queries, int count,
                        float *softmaxes) {
    if (l->type == CACHE_F32) attend_tiles(CACHE_F32, l, page, queries, count, softmaxes);
    else if (l->type == CACHE_F16) attend_tiles(CACHE_F16, l, page, queries, count, softmaxes);
    else attend_tiles(CACHE_Q8_0, l, page, queries, count, softmaxes);
}

INLINE void score_heads(CacheType type, const HeadLayout *l, const uint8_t *head,
                        const float *queries, const float *weights, int heads, float *merits) {
    enum { TILE = QUERY_TILE < 4 ? QUERY_TILE : 4, VECTORS = 4 };
    Table keys = {.type = type,
                  .keys = true,
                  .data = head,
                  .ahead = head,
                  .scales = (const float *)(head + l->key_scales),
                  .width = PAGE_TOKENS};
    _Alignas(64) float scores[TILE][PAGE_TOKENS];
    memset(merits, 0, sizeof(float) * PAGE_TOKENS);
    for (int first = 0; first < heads; first += TILE) {
        const float *query[TILE];
        float *score[TILE];
        UNROLLED_FOR (int q = 0; q < TILE; q++)
            query[q] = queries + least(first + q, heads - 1) * l->dim, score[q] = scores[q];
        for (int slot = 0; slot < PAGE_TOKENS; slot += VECTORS * LANES)
            weigh_rows(keys, 0, l->dim, slot, VECTORS, TILE, query, score);
        for (int q = 0; q < least(TILE, heads - first); q++)
            for (int i = 0; i < PAGE_TOKENS; i += LANES)
                vf_store(merits + i,
                         vf_fma(vf_max(vf_all(0), vf_load(scores[q] + i)),
                                vf_all(weights ? weights[first + q] : 1), vf_load(merits + i)));
    }
}

KERNEL void score_page(const HeadLayout *l, const uint8_t *head, const float *queries,
                       const float *weights, int heads, float *merits) {
    if (l->type == CACHE_F32) score_heads(CACHE_F32, l, head, queries, weights, heads, merits);
    else if (l->type == CACHE_F16) score_heads(CACHE_F16, l, head, queries, weights, heads, merits);
    else score_heads(CACHE_Q8_0, l, head, queries, weights, heads, merits);
}

KERNEL void merge_softmax(int padded, float *total, const float *part) {
    int at = padded + 16;
    float top = total[at] > part[at] ? total[at] : part[at];
    vf keep = vf_exp2(vf_all(total[at] - top)), take = vf_exp2(vf_all(part[at] - top));
    for (int i = 0; i < at; i += LANES)
        vf_store(total + i, vf_load(total + i) * keep + vf_load(part + i) * take);
    total[at] = top;
}

KERNEL void finish_softmax(const HeadLayout *l, const float *softmax, const float *gate,
                           float *out) {
    vf totals[PARTS];
    UNROLLED_FOR (int h = 0; h < PARTS; h++) totals[h] = vf_load(softmax + l->padded + h * LANES);
    float inverse = 1 / sum16(totals);
    for (int i = 0; i < l->value_dim; i++) out[i] = softmax[i] * inverse;
    for (int first = 0; gate && first < l->value_dim; first += LANES) {
        int count = least(LANES, l->value_dim - first);
        vf gates = {0};
        if (count == LANES) gates = vf_load(gate + first);
        else memcpy(&gates, gate + first, sizeof(float) * count);
        vf open = 1 / (1 + vf_exp2(vf_min(vf_all(100), gates * -1.44269504f)));
        if (count == LANES) vf_store(out + first, vf_load(out + first) * open);
        else
            for (int i = 0; i < count; i++) out[first + i] *= open[i];
    }
}

#define ATTENTION_KERNELS                                                                        \
    {                                                                                            \
        rotate, cache_write, latent_values, gather_page, score_page, attend_page, merge_softmax, \
            finish_softmax                                                                       \
    }
