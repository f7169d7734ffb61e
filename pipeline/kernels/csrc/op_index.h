/* The ops on pools that hold one key and no value, which feed sparse attention. interface.py has
 * the contracts. */
#pragma once

#include "op_attend.h"

void op_store(Context *context, const AttentionSpec *spec, const float *keys, const Run *runs,
              int tokens);

typedef struct {
    int rate, overlaps;
    const float *bias; /* or NULL */
} Pooling;

static inline int pooled_width(Pooling pooling, int row) {
    return row / (!pooling.bias ? 1 : pooling.overlaps ? 4 : 2);
}

/* The rows have been stored. */
void op_compress(Context *context, const AttentionSpec *spec, Pooling pooling, const Run *runs,
                 int tokens, float *out);

typedef struct {
    int entries, as_positions;
} Choice;

static inline int64_t most_chosen(Choice choice, int rate) {
    return choice.as_positions ? (choice.entries + (int64_t)1) * rate - 1 : choice.entries;
}

/* `weights` may be NULL. */
bool op_choose(Context *context, const AttentionSpec *spec, const float *q, const float *weights,
               Choice choice, const Run *runs, int tokens, int32_t *out);
