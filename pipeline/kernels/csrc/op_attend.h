/* The attention op, and the product that latent attention puts before and after it. */
#pragma once

#include "ops.h"

typedef struct {
    int heads, kv_heads, window;
    float scale, soft_cap;
    HeadLayout layout;
    Norm q_norm, k_norm, v_norm;
    const float *sinks; /* [heads], or NULL */
    int gated, reads_only, query_scales;
    int rotary; /* the values of a head that turn; may be 0 */
    int rate;
} AttentionSpec;

typedef struct {
    uint8_t **pages; /* each is kv_heads * layout.bytes, aligned to 64, and zeros when new */
    int start, tokens;
    int skipped; /* the number of pages[0]: earlier ones lie before the window */
} Run;

/* `latent` is the size of a value that is the start of its key, or 0. */
HeadLayout head_layout(CacheType type, int dim, int latent);

/* The heads in a row of qkv, gates included. */
static inline int qkv_heads(const AttentionSpec *spec) {
    int cached = spec->reads_only ? 0 : spec->kv_heads * (2 - spec->layout.latent);
    return spec->heads * (1 + spec->gated) + cached;
}

static inline int first_seen(const AttentionSpec *spec, int position) {
    return spec->window ? most(position - spec->window + 1, 0) : 0;
}

/* The run that holds a row of the batch, and that row's position. */
static inline const Run *run_of_row(const Run *run, int row, int *position) {
    while (row >= run->tokens) row -= run++->tokens;
    *position = run->start + row;
    return run;
}

/* What tokens see, if not just their windows. Any pointer may be NULL. */
typedef struct {
    const int32_t *chosen; /* [tokens][1 + most] */
    int most;
    const Run *entries; /* one for each of the layer's own */
    int rate;
    const float *ahead; /* [tokens], in a layer that is not sparse: the later rows that each sees */
} Sight;

/* As Ops.attend in interface.py. Overwrites qkv. */
bool op_attend(Context *context, const AttentionSpec *spec, float *qkv, const float *rotation,
               const Run *runs, int count, Sight sight, float *out);

/* Multiplies each head by its own share of the matrix's rows, and copies its last `carried` values.
 * x is [tokens][heads][columns + carried], and out [tokens][heads][rows / heads + carried].
 * With `last`, each token has one more head in `out`, which is copied from there. */
bool op_linear_by_head(Context *context, const float *x, int tokens, const Matrix *matrix,
                       int heads, int carried, const float *last, float *out);
