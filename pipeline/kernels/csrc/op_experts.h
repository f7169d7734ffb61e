/* Routing, and running the chosen experts. interface/experts.py has the contracts. */
#pragma once

#include "ops.h"

enum { MAX_EXPERTS = 4096, MAX_USED = 64 };

typedef struct {
    int count, used, groups, groups_used;
    bool sigmoid, normalise;
    float scale;
    const float *choice_bias; /* or NULL */
} Routing;

/* ids and weights are [tokens][used]. */
void op_route(Context *context, const Routing *routing, const float *logits, int tokens,
              int32_t *ids, float *weights);

/* The experts have one shape and the same types. Each token's ids ascend. */
bool op_experts(Context *context, const float *x, int tokens, const Mlp *experts, int count,
                Activation activation, int used, const int32_t *ids, const float *weights,
                float *add_to);
