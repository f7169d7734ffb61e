/* The attention op. */
#pragma once

#include "ops.h"

typedef struct {
    int heads, kv_heads, window;
    float scale;
    HeadLayout layout;
    Norm q_norm, k_norm;
} AttentionSpec;

typedef struct {
    uint8_t **pages; /* each is kv_heads * layout.bytes, aligned to 64, and zeros when new */
    int start, tokens;
} Run;

HeadLayout head_layout(CacheType type, int dim);

/* As Ops.attend in interface.py. Overwrites q and k. */
bool op_attend(Context *context, const AttentionSpec *spec, float *qkv, const float *rotation,
               const Run *runs, int count, float *out);
