/* Routing, and running the chosen experts. interface.py has the contracts. */
#pragma once

#include "ops.h"

enum { MAX_EXPERTS = 4096, MAX_USED = 64 };

typedef struct {
    int count, used, groups, groups_used;
    bool sigmoid, normalise;
    float scale;
    const float *choice_bias, *expert_scales; /* or NULL */
    bool root_softplus;
    const float *counts; /* [tokens][count], or NULL */
} Routing;

/* ids and weights are [tokens][used]. */
void op_route(Context *context, const Routing *routing, const float *logits, int tokens,
              int32_t *ids, float *weights);

typedef struct {
    int first, stop;
} Span;

/* Each token's ids ascend. Those outside the span are left out. */
typedef struct {
    int used;
    const int32_t *ids;
    const float *weights;
    Span span;
} Choices;

/* Experts are listed by id. One that is not held has no matrices; the others have one shape and the
 * same types. */
static inline const Mlp *first_held(const Mlp *experts, int count) {
    for (int e = 0; e < count; e++)
        if (experts[e].matrices[GATE]) return &experts[e];
    return NULL;
}

/* Every chosen expert of the span must be held. */
bool op_experts(Context *context, const float *x, int tokens, const Mlp *experts, int count,
                Activation activation, Choices choices, float *add_to);

/* Its two halves. `out` of the first, and `hidden`, have a row for each use. */
bool op_gated_experts(Context *context, const float *x, int tokens, const Mlp *experts, int count,
                      Activation activation, Choices choices, float *out);
bool op_sum_experts(Context *context, Source hidden, int tokens, const Mlp *experts, int count,
                    Choices choices, float *out);

/* The same in steps: begin, add experts that it takes until it is whole, and finish. A context has
 * one mixture at a time. Any op but op_experts may run between the steps. */
bool mixture_begin(Context *context, const float *x, int tokens, const Mlp *like, Choices choices);
bool mixture_takes(const Context *context, const Mlp *like);
/* `runners`, unless NULL, has a number for each use, and only those of `runner` are run. */
bool mixture_add(Context *context, const Mlp *experts, int count, Activation activation,
                 const uint8_t *runners, int runner);
bool mixture_is_whole(const Context *context, size_t values);
void mixture_finish(Context *context, float *add_to);

/* A runner's parts are the sums of the largest subtrees that are all its own, token by token. It
 * takes them out of its mixture, which ends that, and they are put into another of the same
 * choices.
 */
size_t mixture_parts(Context *context, const uint8_t *runners, int runner);
size_t mixture_take(Context *context, const uint8_t *runners, int runner, float *rows);
void mixture_put(Context *context, const uint8_t *runners, int runner, const float *rows);
