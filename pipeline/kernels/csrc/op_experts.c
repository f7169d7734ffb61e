/* Runs each token's chosen experts, all at once or in waves.
 *
 * A use is one token's choice of one expert, and its term is that expert's weighted output. A wave
 * sorts its uses by expert into slots and cuts those into groups, so an expert's weights are read
 * once for all its tokens. A task is 32 rows of one group's matrix.
 *
 * Between waves, the terms of each finished subtree are summed and their rows used again. So the
 * order of the waves changes no bit, and few of the rows are ever touched.
 */
#include "op_experts.h"

#include <string.h>

#include "product.h"

enum { ROUND_TOKENS = 512 }; /* bounds the memory of a single wave, which has a row for each use */

/* In place of a count of terms: the sum went into another, and its row is to be, or is, spare. */
enum { ABSORBED = MAX_USED + 1, RECYCLED };

struct Mixture {
    int tokens, used;
    int columns, inner, width, row_floats; /* of the input, of gate and up, and of down */
    const WeightType *types[3];
    Span span;
    Inputs inputs; /* by token */
    int32_t *ids;  /* by use, as are the next three */
    float *weights;
    uint8_t *summed; /* the terms in the sum that starts with this one; 0 until its expert ran */
    int32_t *homes;  /* the row that holds that sum */
    int32_t *spare;  /* rows that are free again */
    int spares;
    int fresh, missing; /* the first row never used, and the terms still to come */
    float *rows;
};

typedef struct {
    const Mlp *expert;
    int first, slots;
} Group;

typedef struct {
    const Kernels *kernels;
    Mixture *mixture;
    Activation activation;
    int inner_blocks, outer_blocks;
    Source x; /* by token; for a second half alone, by use */
    float *add_to, *first_halves;
    Inputs hidden; /* by slot */
    uint8_t *private;
    size_t private_bytes;
    Group *groups;
    int32_t *tokens, *uses; /* by slot */
    const uint8_t *runners;
    int runner;
} Job;

static uint8_t *own(const Job *job, int thread) {
    return job->private + thread * job->private_bytes;
}

static float *row_of(const Mixture *m, int use) {
    return m->rows + (size_t)m->homes[use] * m->row_floats;
}

static bool within(Span span, int id) { return span.first <= id && id < span.stop; }

static bool is_due(const Job *job, int use, const Mlp *experts, int count) {
    const Mixture *m = job->mixture;
    int id = m->ids[use];
    if (job->runners && job->runners[use] != job->runner) return false;
    return !m->summed[use] && within(m->span, id) && id < count && experts[id].matrices[GATE];
}

/* Turns each expert's count of uses into slots and rows. Returns the number of groups. */
static int sort_slots(Job *job, const Mlp *experts, int count, int *next) {
    Mixture *m = job->mixture;
    int groups = 0, slots = 0;
    for (int e = 0; e < count; e++) {
        int left = next[e];
        next[e] = slots;
        for (int pieces = ceil_div(left, PASS_TOKENS); pieces; pieces--) {
            int size = ceil_div(left, pieces);
            job->groups[groups++] = (Group){&experts[e], slots, size};
            slots += size;
            left -= size;
        }
    }
    for (int use = 0; use < m->tokens * m->used; use++) {
        if (m->summed[use] == ABSORBED) {
            m->summed[use] = RECYCLED;
            m->spare[m->spares++] = m->homes[use];
        }
        if (!is_due(job, use, experts, count)) continue;
        int slot = next[m->ids[use]]++;
        job->tokens[slot] = use / m->used;
        job->uses[slot] = use;
        m->summed[use] = 1;
    }
    for (int slot = 0; slot < slots; slot++)
        m->homes[job->uses[slot]] = m->spares ? m->spare[--m->spares] : m->fresh++;
    m->missing -= slots;
    return groups;
}

static void prepare_token(void *argument, int token, int thread) {
    const Job *job = argument;
    const Mixture *m = job->mixture;
    put_row(job->kernels, &m->inputs, token, job->x, (size_t)token, m->columns, (Norm){0},
            own(job, thread));
}

static void prepare_slot(void *argument, int slot, int thread) {
    const Job *job = argument;
    put_row(job->kernels, &job->hidden, slot, job->x, (size_t)job->uses[slot],
            job->groups[0].expert->matrices[DOWN]->columns, (Norm){0}, own(job, thread));
}

static void gated_block(void *argument, int index, __attribute__((unused)) int thread) {
    const Job *job = argument;
    Group group = job->groups[index / job->inner_blocks];
    Tokens x = {&job->mixture->inputs, 0, group.slots, job->tokens + group.first};
    int block = index % job->inner_blocks, inner = job->mixture->inner;
    Sums sums;
    gate_rows(job->kernels, group.expert, job->activation, block, x, &sums);
    if (!job->first_halves)
        put_column(job->kernels, &job->hidden, block, group.first, group.slots, sums.values);
    for (int t = 0; job->first_halves && t < group.slots; t++)
        memcpy(job->first_halves + (size_t)job->uses[group.first + t] * inner + block * BLOCK,
               sums.values + t * BLOCK, sizeof(float) * least(inner - block * BLOCK, BLOCK));
}

static void down_block(void *argument, int index, __attribute__((unused)) int thread) {
    const Job *job = argument;
    Group group = job->groups[index / job->outer_blocks];
    int block = index % job->outer_blocks;
    Sums sums;
    multiply_rows(job->kernels, group.expert->matrices[DOWN], group.expert->biases[DOWN], block,
                  (Tokens){&job->hidden, group.first, group.slots, NULL}, &sums);
    for (int t = 0; t < group.slots; t++) {
        int use = job->uses[group.first + t];
        float *restrict out = row_of(job->mixture, use) + block * BLOCK;
        float weight = job->mixture->weights[use];
        for (int r = 0; r < BLOCK; r++) out[r] = sums.values[t * BLOCK + r] * weight;
        __builtin_prefetch(out + BLOCK, 1); /* for the next task */
        __builtin_prefetch(out + BLOCK + BLOCK / 2, 1);
    }
}

static void add_row(float *restrict to, const float *restrict from, int width) {
    for (int i = 0; i < width; i++) to[i] += from[i];
}

/* How many of `count` ids, at least two, lie in the lower branch of the binary tree over ids. */
static int lower_branch(const int32_t *ids, int count) {
    int bit = 31 - __builtin_clz((unsigned)(ids[0] ^ ids[count - 1])), low = 1;
    while (!(ids[low] >> bit & 1)) low++;
    return low;
}

/* Sums what it can of `count` terms, as the binary tree over ids groups them. True if the row of
 * the first now holds them all. */
static bool sum_subtree(Mixture *m, int first, int count) {
    if (m->summed[first] == count) return true;
    if (count == 1) return false;
    int low = lower_branch(m->ids + first, count);
    bool lower = sum_subtree(m, first, low), upper = sum_subtree(m, first + low, count - low);
    if (!lower || !upper) return false;
    add_row(row_of(m, first), row_of(m, first + low), m->width);
    m->summed[first] = (uint8_t)count;
    m->summed[first + low] = ABSORBED;
    return true;
}

static void sum_token(void *argument, int token, __attribute__((unused)) int thread) {
    const Job *job = argument;
    Mixture *m = job->mixture;
    int first = token * m->used, stop = first + m->used;
    while (first < stop && !within(m->span, m->ids[first])) first++;
    while (first < stop && !within(m->span, m->ids[stop - 1])) stop--;
    if (first < stop && sum_subtree(m, first, stop - first) && job->add_to)
        add_row(job->add_to + (size_t)token * m->width, row_of(m, first), m->width);
}

bool mixture_begin(Context *context, const float *x, int tokens, const Mlp *like, Choices choices) {
    const Matrix *const *matrices = like->matrices;
    Job job = {.kernels = context->kernels, .x.floats = x};
    Inputs inputs;
    size_t uses = (size_t)tokens * choices.used, sizes[8];
    int width = matrices[DOWN]->rows;
    void *parts[8];
    sizes[0] = sizeof(Mixture);
    sizes[1] = plan_inputs(&inputs, matrices, 2, tokens, &job.private_bytes);
    sizes[2] = sizes[3] = sizes[4] = sizes[5] = sizeof(int32_t) * uses;
    sizes[6] = uses;
    sizes[7] = sizeof(float) * uses * round_up(width, BLOCK);
    size_t private_bytes = job.private_bytes * context->threads;
    context->mixture = NULL;
    if (!scratch_parts(&context->lasting, 8, sizes, parts) ||
        !context_scratch(context, 1, &private_bytes, (void **)&job.private))
        return false;
    place_inputs(&inputs, parts[1]);
    Mixture *m = job.mixture = context->mixture = parts[0];
    *m = (Mixture){.tokens = tokens,
                   .used = choices.used,
                   .columns = matrices[GATE]->columns,
                   .width = width,
                   .row_floats = round_up(width, BLOCK),
                   .inner = matrices[GATE]->rows,
                   .types = {matrices[GATE]->type, matrices[UP]->type, matrices[DOWN]->type},
                   .span = choices.span,
                   .inputs = inputs,
                   .ids = memcpy(parts[2], choices.ids, sizes[2]),
                   .weights = memcpy(parts[3], choices.weights, sizes[3]),
                   .homes = parts[4],
                   .spare = parts[5],
                   .summed = memset(parts[6], 0, uses),
                   .rows = parts[7]};
    for (size_t use = 0; use < uses; use++) m->missing += within(m->span, m->ids[use]);
    if (x) pool_run(context->pool, tokens, prepare_token, &job);
    return true;
}

bool mixture_takes(const Context *context, const Mlp *like) {
    const Mixture *m = context->mixture;
    for (int i = GATE; m && i <= DOWN; i++)
        if (like->matrices[i]->type != m->types[i]) return false;
    return m && like->matrices[DOWN]->rows == m->width && like->matrices[GATE]->rows == m->inner;
}

/* Runs only the first halves if `job` has a place for them, and the second if it has their input.
 */
static bool run_wave(Context *context, const Mlp *experts, int count, Job job) {
    Mixture *m = job.mixture = context->mixture;
    if (!m->missing) return true;
    const Mlp *like = NULL;
    int uses_of[MAX_EXPERTS], slots = 0;
    memset(uses_of, 0, sizeof(int) * count);
    for (int use = 0; use < m->tokens * m->used; use++)
        if (is_due(&job, use, experts, count)) {
            like = &experts[m->ids[use]];
            uses_of[m->ids[use]]++;
            slots++;
        }
    if (!like) return true;
    job.kernels = context->kernels;
    job.inner_blocks = ceil_div(m->inner, BLOCK);
    job.outer_blocks = ceil_div(m->width, BLOCK);
    size_t sizes[5];
    void *parts[5];
    sizes[0] = plan_inputs(&job.hidden, like->matrices + DOWN, 1, slots, &job.private_bytes);
    sizes[1] = job.private_bytes * context->threads;
    sizes[2] = sizeof(Group) * slots;
    sizes[3] = sizes[4] = sizeof(int32_t) * slots;
    if (!context_scratch(context, 5, sizes, parts)) return false;
    place_inputs(&job.hidden, parts[0]);
    job.private = parts[1];
    job.groups = parts[2];
    job.tokens = parts[3];
    job.uses = parts[4];
    if (m->fresh && m->tokens > 1) pool_run(context->pool, m->tokens, sum_token, &job);
    int groups = sort_slots(&job, experts, count, uses_of);
    if (job.x.floats || job.x.packed) pool_run(context->pool, slots, prepare_slot, &job);
    else pool_run(context->pool, groups * job.inner_blocks, gated_block, &job);
    if (!job.first_halves) pool_run(context->pool, groups * job.outer_blocks, down_block, &job);
    return true;
}

bool mixture_add(Context *context, const Mlp *experts, int count, Activation activation,
                 const uint8_t *runners, int runner) {
    Job job = {.activation = activation, .runners = runners, .runner = runner};
    return run_wave(context, experts, count, job);
}

bool mixture_is_whole(const Context *context, size_t values) {
    const Mixture *m = context->mixture;
    return m && !m->missing && values == (size_t)m->tokens * m->width;
}

void mixture_finish(Context *context, float *add_to) {
    Job job = {.mixture = context->mixture, .add_to = add_to};
    pool_run(context->pool, job.mixture->tokens, sum_token, &job);
    context->mixture = NULL;
}

/* A walk over one runner's parts, which counts them, and moves them if it has a place. */
typedef struct {
    const uint8_t *runners;
    int runner;
    float *to;
    const float *from;
    size_t parts;
} Walk;

static void walk_subtree(Mixture *m, Walk *walk, int first, int count) {
    int own = 0;
    for (int use = first; use < first + count; use++) own += walk->runners[use] == walk->runner;
    if (!own) return;
    if (own < count) {
        int low = lower_branch(m->ids + first, count);
        walk_subtree(m, walk, first, low);
        return walk_subtree(m, walk, first + low, count - low);
    }
    size_t at = walk->parts++ * m->width, bytes = sizeof(float) * m->width;
    if (walk->to && sum_subtree(m, first, count)) memcpy(walk->to + at, row_of(m, first), bytes);
    if (!walk->from) return;
    memset(m->summed + first, RECYCLED, (size_t)count);
    m->summed[first] = (uint8_t)count, m->homes[first] = m->fresh++, m->missing -= count;
    memcpy(row_of(m, first), walk->from + at, bytes);
}

static size_t walk_parts(Mixture *m, Walk walk) {
    for (int token = 0; token < m->tokens; token++)
        walk_subtree(m, &walk, token * m->used, m->used);
    return walk.parts;
}

size_t mixture_parts(Context *context, const uint8_t *runners, int runner) {
    return walk_parts(context->mixture, (Walk){runners, runner, NULL, NULL, 0});
}

size_t mixture_take(Context *context, const uint8_t *runners, int runner, float *rows) {
    size_t parts = walk_parts(context->mixture, (Walk){runners, runner, rows, NULL, 0});
    context->mixture = NULL;
    return parts;
}

void mixture_put(Context *context, const uint8_t *runners, int runner, const float *rows) {
    walk_parts(context->mixture, (Walk){runners, runner, NULL, rows, 0});
}

bool op_experts(Context *context, const float *x, int tokens, const Mlp *experts, int count,
                Activation activation, Choices choices, float *add_to) {
    const Mlp *like = first_held(experts, count);
    size_t width = (size_t)like->matrices[DOWN]->rows;
    for (int done = 0; done < tokens; done += ROUND_TOKENS) {
        int now = least(ROUND_TOKENS, tokens - done);
        if (!mixture_begin(context, x + done * width, now, like, choices) ||
            !mixture_add(context, experts, count, activation, NULL, 0))
            return false;
        mixture_finish(context, add_to + done * width);
        choices.ids += now * choices.used;
        choices.weights += now * choices.used;
    }
    return true;
}

bool op_gated_experts(Context *context, const float *x, int tokens, const Mlp *experts, int count,
                      Activation activation, Choices choices, float *out) {
    bool done =
        mixture_begin(context, x, tokens, first_held(experts, count), choices) &&
        run_wave(context, experts, count, (Job){.activation = activation, .first_halves = out});
    context->mixture = NULL;
    return done;
}

bool op_sum_experts(Context *context, Source hidden, int tokens, const Mlp *experts, int count,
                    Choices choices, float *out) {
    const Mlp *like = first_held(experts, count);
    if (!mixture_begin(context, NULL, tokens, like, choices) ||
        !run_wave(context, experts, count, (Job){.x = hidden}))
        return false;
    for (size_t i = 0; i < (size_t)tokens * like->matrices[DOWN]->rows; i++) out[i] = -0.0f;
    mixture_finish(context, out);
    return true;
}
