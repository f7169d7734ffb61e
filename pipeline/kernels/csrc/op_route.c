/* Which experts each token goes to, and how much each counts. */
#include <math.h>
#include <string.h>

#include "op_experts.h"

typedef struct {
    const Kernels *kernels;
    const Routing *routing;
    const float *logits;
    int32_t *ids;
    float *weights;
} Job;

/* The places of the `wanted` largest values, largest first. The earlier place wins a tie. */
static void find_largest(const float *values, int count, int wanted, int32_t *places) {
    for (int i = 0; i < count; i++) {
        if (i >= wanted && !(values[i] > values[places[wanted - 1]])) continue;
        int at = least(i, wanted - 1);
        for (; at && values[i] > values[places[at - 1]]; at--) places[at] = places[at - 1];
        places[at] = i;
    }
}

/* A group's merit is the sum of its two best. Those of the other groups drop out of `merits`. */
static void keep_best_groups(const Routing *routing, float *merits) {
    int size = routing->count / routing->groups;
    float sums[MAX_USED] = {0};
    int32_t best[MAX_USED];
    bool kept[MAX_USED] = {0};
    for (int g = 0; g < routing->groups; g++) {
        const float *group = merits + g * size;
        find_largest(group, size, least(size, 2), best);
        sums[g] = group[best[0]] + (size > 1 ? group[best[1]] : 0);
    }
    find_largest(sums, routing->groups, routing->groups_used, best);
    for (int i = 0; i < routing->groups_used; i++) kept[best[i]] = true;
    for (int g = 0; g < routing->groups; g++)
        for (int i = 0; !kept[g] && i < size; i++) merits[g * size + i] = -INFINITY;
}

/* Returns their sum, which is NaN if any logit is. */
static float score(const Job *job, const float *logits, float *scores) {
    int count = job->routing->count;
    bool sigmoid = job->routing->sigmoid;
    float top = sigmoid ? 0 : logits[0], total = 0;
    for (int i = 1; !sigmoid && i < count; i++) top = logits[i] > top ? logits[i] : top;
    memcpy(scores, logits, sizeof(float) * count);
    for (int i = count; i % 16; i++) scores[i] = 0;
    if (job->routing->root_softplus) {
        job->kernels->recurrent.softplus(scores, round_up(count, 16));
        for (int i = 0; i < count; i++) total += scores[i] = sqrtf(scores[i]);
        return total;
    }
    job->kernels->exponentiate(scores, top, sigmoid ? -1 : 1, round_up(count, 16));
    for (int i = 0; i < count; i++) total += scores[i];
    for (int i = 0; i < count; i++) scores[i] = sigmoid ? 1 / (1 + scores[i]) : scores[i] / total;
    return total;
}

static void route_token(void *argument, int token, __attribute__((unused)) int thread) {
    const Job *job = argument;
    const Routing *routing = job->routing;
    int count = routing->count, used = routing->used;
    int32_t *ids = job->ids + (size_t)token * used;
    float scores[MAX_EXPERTS], merits[MAX_EXPERTS], *weights = job->weights + (size_t)token * used;
    bool spoilt = isnan(score(job, job->logits + (size_t)token * count, scores));
    for (int i = 0; i < count; i++)
        merits[i] = scores[i] + (routing->choice_bias ? routing->choice_bias[i] : 0);
    for (int i = 0; routing->counts && i < count; i++)
        scores[i] *= merits[i] = routing->counts[(size_t)token * count + i];
    if (routing->groups_used < routing->groups) keep_best_groups(routing, merits);
    find_largest(merits, count, used, ids);
    for (int i = 1; i < used; i++)
        for (int32_t at = i, id = ids[i]; at && ids[at - 1] > id; at--) {
            ids[at] = ids[at - 1];
            ids[at - 1] = id;
        }
    float total = 1e-20f;
    for (int i = 0; i < used; i++) total += scores[ids[i]];
    float scale = spoilt ? NAN : routing->normalise ? routing->scale / total : routing->scale;
    for (int i = 0; i < used; i++) weights[i] = scores[ids[i]] * scale;
    for (int i = 0; routing->expert_scales && i < used; i++)
        weights[i] *= routing->expert_scales[ids[i]];
}

void op_route(Context *context, const Routing *routing, const float *logits, int tokens,
              int32_t *ids, float *weights) {
    Job job = {context->kernels, routing, logits, ids, weights};
    pool_run(context->pool, tokens, route_token, &job);
}
