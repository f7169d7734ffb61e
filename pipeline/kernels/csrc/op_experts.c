/* Runs each token's chosen experts.
 *
 * A slot is one token's use of one expert. Slots are sorted by expert and cut into groups, so an
 * expert's weights are read once for all its tokens. A task is 32 rows of one group's matrix.
 */
#include "op_experts.h"

#include <string.h>

#include "product.h"

enum { ROUND_TOKENS = 512 }; /* bounds the scratch memory, which has an output row for each slot */

typedef struct {
    const Mlp *expert;
    int first, slots;
} Group;

typedef struct {
    const Kernels *kernels;
    Activation activation;
    int width, inner_blocks, outer_blocks, used;
    const float *x;
    float *add_to;
    const int32_t *ids;
    Inputs inputs, hidden; /* by token, and by slot */
    uint8_t *private;
    size_t private_bytes;
    Group *groups;
    int32_t *slots;           /* [tokens][used] */
    int32_t *tokens;          /* by slot */
    float *weights, *outputs; /* by slot */
} Job;

static uint8_t *own(const Job *job, int thread) {
    return job->private + thread * job->private_bytes;
}

/* Returns the number of groups. */
static int sort_slots(Job *job, const Mlp *experts, int count, int slots, const float *weights) {
    int next[MAX_EXPERTS], groups = 0;
    memset(next, 0, sizeof(int) * count);
    for (int i = 0; i < slots; i++) next[job->ids[i]]++;
    for (int e = 0, first = 0; e < count; e++) {
        int left = next[e];
        next[e] = first;
        for (int pieces = ceil_div(left, PASS_TOKENS); pieces; pieces--) {
            int size = ceil_div(left, pieces);
            job->groups[groups++] = (Group){&experts[e], first, size};
            first += size;
            left -= size;
        }
    }
    for (int i = 0; i < slots; i++) {
        int slot = job->slots[i] = next[job->ids[i]]++;
        job->tokens[slot] = i / job->used;
        job->weights[slot] = weights[i];
    }
    return groups;
}

static void prepare_token(void *argument, int token, int thread) {
    const Job *job = argument;
    put_row(job->kernels, &job->inputs, token, job->x + (size_t)token * job->width, job->width,
            (Norm){0}, own(job, thread));
}

static void gated_block(void *argument, int index, int thread) {
    const Job *job = argument;
    Group group = job->groups[index / job->inner_blocks];
    Tokens x = {&job->inputs, 0, group.slots, job->tokens + group.first};
    gate_rows(job->kernels, group.expert, job->activation, index % job->inner_blocks, x,
              own(job, thread), &job->hidden, group.first);
}

static float *output_of(const Job *job, int slot) {
    return job->outputs + (size_t)slot * job->outer_blocks * BLOCK;
}

static void down_block(void *argument, int index, int thread) {
    const Job *job = argument;
    Group group = job->groups[index / job->outer_blocks];
    int block = index % job->outer_blocks;
    Sums sums;
    multiply_rows(job->kernels, group.expert->matrices[DOWN], group.expert->biases[DOWN], block,
                  (Tokens){&job->hidden, group.first, group.slots, NULL}, own(job, thread), &sums);
    for (int t = 0; t < group.slots; t++) {
        float *restrict out = output_of(job, group.first + t) + block * BLOCK;
        float weight = job->weights[group.first + t];
        for (int r = 0; r < BLOCK; r++) out[r] = sums.values[t * BLOCK + r] * weight;
        __builtin_prefetch(out + BLOCK, 1); /* for the next task */
        __builtin_prefetch(out + BLOCK + BLOCK / 2, 1);
    }
}

static void add_row(float *restrict to, const float *restrict from, int width) {
    for (int i = 0; i < width; i++) to[i] += from[i];
}

/* Sums some of a token's outputs into the first of them, as the binary tree over ids groups them.
 */
static float *sum_subtree(const Job *job, const int32_t *ids, const int32_t *slots, int count) {
    if (count == 1) return output_of(job, slots[0]);
    int bit = 31 - __builtin_clz((unsigned)(ids[0] ^ ids[count - 1])), low = 1;
    while (!(ids[low] >> bit & 1)) low++;
    float *sum = sum_subtree(job, ids, slots, low);
    add_row(sum, sum_subtree(job, ids + low, slots + low, count - low), job->width);
    return sum;
}

static void sum_token(void *argument, int token, __attribute__((unused)) int thread) {
    const Job *job = argument;
    int first = token * job->used;
    const float *sum = sum_subtree(job, job->ids + first, job->slots + first, job->used);
    add_row(job->add_to + (size_t)token * job->width, sum, job->width);
}

bool op_experts(Context *context, const float *x, int tokens, const Mlp *experts, int count,
                Activation activation, int used, const int32_t *ids, const float *weights,
                float *add_to) {
    const Matrix *const *matrices = experts[0].matrices;
    Job job = {.kernels = context->kernels,
               .activation = activation,
               .width = matrices[DOWN]->rows,
               .inner_blocks = ceil_div(matrices[GATE]->rows, BLOCK),
               .outer_blocks = ceil_div(matrices[DOWN]->rows, BLOCK),
               .used = used};
    int room = least(tokens, ROUND_TOKENS), slots = room * used;
    size_t sizes[8];
    void *parts[8];
    sizes[0] = plan_inputs(&job.inputs, matrices, 2, room, &job.private_bytes);
    sizes[1] = plan_inputs(&job.hidden, matrices + DOWN, 1, slots, &job.private_bytes);
    sizes[2] = job.private_bytes * context->threads;
    sizes[3] = sizeof(Group) * slots;
    sizes[4] = sizes[5] = sizes[6] = sizeof(int32_t) * slots;
    sizes[7] = sizeof(float) * slots * job.outer_blocks * BLOCK;
    if (!context_scratch(context, 8, sizes, parts)) return false;
    place_inputs(&job.inputs, parts[0]);
    place_inputs(&job.hidden, parts[1]);
    job.private = parts[2];
    job.groups = parts[3];
    job.slots = parts[4];
    job.tokens = parts[5];
    job.weights = parts[6];
    job.outputs = parts[7];
    for (int done = 0; done < tokens; done += ROUND_TOKENS) {
        int now = least(ROUND_TOKENS, tokens - done);
        job.x = x + (size_t)done * job.width;
        job.add_to = add_to + (size_t)done * job.width;
        job.ids = ids + (size_t)done * used;
        int groups = sort_slots(&job, experts, count, now * used, weights + (size_t)done * used);
        pool_run(context->pool, now, prepare_token, &job);
        pool_run(context->pool, groups * job.inner_blocks, gated_block, &job);
        pool_run(context->pool, groups * job.outer_blocks, down_block, &job);
        pool_run(context->pool, now, sum_token, &job);
    }
    return true;
}
