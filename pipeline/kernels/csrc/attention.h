/* The paged cache, and the kernels of attention over it. */
#pragma once

#include "forms.h"

enum { PAGE_TOKENS = 64 };
typedef enum { CACHE_F32, CACHE_F16, CACHE_Q8_0 } CacheType;

ALWAYS_INLINE int cache_bytes(CacheType type) {
    return type == CACHE_F32 ? 4 : type == CACHE_F16 ? 2 : 1;
}

/* One KV head's part of a page:
 *     keys [padded][PAGE_TOKENS], values [PAGE_TOKENS][padded],
 *     and for q8_0: f32 key scales [blocks][PAGE_TOKENS], value scales [PAGE_TOKENS][blocks].
 * Keys are transposed so that a lane owns one position, and values so that it owns one dimension.
 *
 * A latent page holds only keys and key scales, since a value is the start of its key. Its values
 * and value scales are made in scratch memory when it is read, and their offsets count from there.
 *
 * A sparse layer's keys and key scales are not transposed, but lie as values do. The positions that
 * a token reads are gathered into pages of the usual kind, in scratch memory.
 */
typedef struct {
    CacheType type;
    bool latent, sparse;
    int dim, blocks;                                /* of a key */
    int value_dim, padded;                          /* of a value */
    size_t values, key_scales, value_scales, bytes; /* offsets, and the whole size */
} HeadLayout;

/* A softmax under way is `padded` weighted sums, 16 partial sums of the weights, and the largest
 * score so far, padded to 16. Scores are logarithms to base 2. */
enum { SOFTMAX_EXTRA = 32 };

typedef struct {
    const float *values; /* rotated, and scaled for base 2 */
    int first, last;     /* the positions that it sees, inclusive */
} Query;

typedef struct {
    int base;                     /* its first position */
    const uint8_t *keys, *values; /* what their offsets count from: one head, unless it is latent */
    const uint8_t *next;          /* the head that will be read after it */
    float soft_cap;               /* scaled for base 2, or 0 for none */
} PageView;

/* A position of a sparse layer. */
typedef struct {
    const uint8_t *head;
    int slot;
} Place;

typedef struct {
    void (*rotate)(float *head, const float *rotation, int dim, float scale);
    void (*cache_write)(const HeadLayout *layout, uint8_t *head, int slot, const float *key,
                        const float *value);
    /* A latent page's values, in at most layout->bytes. */
    void (*latent_values)(const HeadLayout *layout, const uint8_t *head, uint8_t *values);
    /* Makes a page that is not sparse. Each of `keys` and `values` has layout->bytes. */
    void (*gather_page)(const HeadLayout *layout, const Place places[PAGE_TOKENS], uint8_t *keys,
                        uint8_t *values);
    /* The merits of a page's keys, as Ops.choose_positions has them. `weights` may be NULL. */
    void (*score_page)(const HeadLayout *layout, const uint8_t *head, const float *queries,
                       const float *weights, int heads, float *merits);
    /* Folds the page into each query's softmax. */
    void (*attend_page)(const HeadLayout *layout, const PageView *page, const Query *queries,
                        int count, float *softmaxes);
    void (*merge_softmax)(int padded, float *total, const float *part);
    /* With a gate, each result is multiplied by its sigmoid. */
    void (*finish_softmax)(const HeadLayout *layout, const float *softmax, const float *gate,
                           float *out);
} AttentionKernels;
