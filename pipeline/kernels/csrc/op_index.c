#include "op_index.h"

#include <math.h>
#include <string.h>

typedef struct {
    const Kernels *kernels;
    const AttentionSpec *spec;
    const Run *runs;
    const float *x, *weights;
    Pooling pooling;
    float *out;
    Choice choice;
    int32_t *chosen;
    float *merits;   /* [the rows of a pass][spans * SPAN] */
    int done, spans; /* the rows of earlier passes, and the tasks for a row */
} Job;

static uint8_t *page_of(const Run *run, int entry) {
    return run->pages[entry / PAGE_TOKENS - run->skipped];
}

static void store_row(void *argument, int row, __attribute__((unused)) int thread) {
    const Job *job = argument;
    const HeadLayout *layout = &job->spec->layout;
    int position, rate = job->spec->rate;
    const Run *run = run_of_row(job->runs, row, &position);
    if ((position + 1) % rate) return;
    job->kernels->attention.cache_write(layout, page_of(run, position / rate),
                                        position / rate % PAGE_TOKENS,
                                        job->x + (size_t)row * layout->dim, NULL);
}

void op_store(Context *context, const AttentionSpec *spec, const float *keys, const Run *runs,
              int tokens) {
    Job job = {.kernels = context->kernels, .spec = spec, .runs = runs, .x = keys};
    pool_run(context->pool, tokens, store_row, &job);
}

enum { POOLED_AT_ONCE = 256 }; /* columns */

/* Columns from `first` on of the entry that ends at `last`. The first pass finds the top scores. */
static void pool_columns(const Job *job, const Run *run, int last, int first, int count,
                         float *out) {
    Pooling p = job->pooling;
    int dim = job->spec->layout.dim, width = pooled_width(p, dim);
    float tops[POOLED_AT_ONCE], totals[POOLED_AT_ONCE] = {0}, odds[POOLED_AT_ONCE] = {0};
    for (int i = 0; i < count; i++) tops[i] = -INFINITY, odds[i] = 1;
    for (int pass = !p.bias; pass < 2; pass++)
        for (int at = most(last + 1 - p.rate * (1 + p.overlaps), 0); at <= last; at++) {
            int column = first + (p.overlaps && last - at < p.rate ? width : 0);
            const float *values =
                (const float *)page_of(run, at) + at % PAGE_TOKENS * round_up(dim, 16) + column;
            if (p.bias) {
                const float *bias = p.bias + (size_t)(at % p.rate) * (dim / 2) + column;
                for (int i = 0; i < count; i++) odds[i] = values[dim / 2 + i] + bias[i];
                for (int i = 0; !pass && i < count; i++)
                    tops[i] = odds[i] > tops[i] ? odds[i] : tops[i];
                if (!pass) continue;
                for (int i = 0; i < count; i++) odds[i] -= tops[i];
                job->kernels->exponentiate(odds, 0, 1, round_up(count, 16));
            }
            for (int i = 0; i < count; i++) totals[i] += odds[i], out[i] += odds[i] * values[i];
        }
    for (int i = 0; i < count; i++) out[i] /= totals[i];
}

static void compress_row(void *argument, int row, __attribute__((unused)) int thread) {
    const Job *job = argument;
    int position, width = pooled_width(job->pooling, job->spec->layout.dim);
    const Run *run = run_of_row(job->runs, row, &position);
    float *out = memset(job->out + (size_t)row * width, 0, sizeof(float) * width);
    if ((position + 1) % job->pooling.rate) return;
    for (int first = 0; first < width; first += POOLED_AT_ONCE)
        pool_columns(job, run, position, first, least(POOLED_AT_ONCE, width - first), out + first);
}

void op_compress(Context *context, const AttentionSpec *spec, Pooling pooling, const Run *runs,
                 int tokens, float *out) {
    Job job = {
        .kernels = context->kernels, .spec = spec, .runs = runs, .pooling = pooling, .out = out};
    pool_run(context->pool, tokens, compress_row, &job);
}

enum { SPAN = 16 * PAGE_TOKENS /* keys in a task */, PASS_MERITS = 1 << 22 };

static float *merits_of(const Job *job, int row) {
    return job->merits + (size_t)row * job->spans * SPAN;
}

static void score_span(void *argument, int index, __attribute__((unused)) int thread) {
    const Job *job = argument;
    const AttentionSpec *spec = job->spec;
    int position, own = index / job->spans, first = index % job->spans * SPAN;
    size_t heads = (size_t)(job->done + own) * spec->heads;
    const Run *run = run_of_row(job->runs, job->done + own, &position);
    int count = (position + 1) / spec->rate;
    if (count <= job->choice.entries) return;
    for (int at = first; at < least(first + SPAN, count); at += PAGE_TOKENS)
        job->kernels->attention.score_page(
            &spec->layout, page_of(run, at), job->x + heads * spec->layout.dim,
            job->weights ? job->weights + heads : NULL, spec->heads, merits_of(job, own) + at);
}

/* An integer that is ordered as the merits are. */
static uint32_t rank_of(float merit) {
    uint32_t bits;
    merit += 0.0f; /* makes both zeros one */
    memcpy(&bits, &merit, sizeof bits);
    return merit != merit ? UINT32_MAX : bits >> 31 ? ~bits : bits | 1u << 31;
}

/* The rank of the `*wanted`th best, a byte at a time. Leaves in *wanted how many of that rank are
 * among the best. */
static uint32_t least_rank(const float *merits, int count, int *wanted) {
    uint32_t found = 0;
    for (int shift = 24; shift >= 0; shift -= 8) {
        int counts[256] = {0}, byte = 255;
        for (int i = 0; i < count; i++) {
            uint32_t rank = rank_of(merits[i]) >> shift;
            counts[rank & 255] += rank >> 8 == found;
        }
        while (counts[byte] < *wanted) *wanted -= counts[byte--];
        found = found << 8 | (uint32_t)byte;
    }
    return found;
}

static void choose_for_row(void *argument, int own, __attribute__((unused)) int thread) {
    const Job *job = argument;
    int position, rate = job->spec->rate, each = job->choice.as_positions ? rate : 1;
    size_t width = 1 + (size_t)most_chosen(job->choice, rate);
    run_of_row(job->runs, job->done + own, &position);
    int count = (position + 1) / rate, ties = job->choice.entries, taken = 0;
    int32_t *out = memset(job->chosen + (job->done + own) * width, 0, sizeof *out * width);
    const float *merits = merits_of(job, own);
    bool takes_all = count <= job->choice.entries;
    uint32_t bar = takes_all ? 0 : least_rank(merits, count, &ties);
    for (int i = 0; i < count; i++)
        if (takes_all || rank_of(merits[i]) > bar || (rank_of(merits[i]) == bar && ties-- > 0))
            for (int n = 0; n < each; n++) out[++taken] = i * each + n;
    for (int at = count * rate; job->choice.as_positions && at <= position; at++) out[++taken] = at;
    out[0] = taken;
}

bool op_choose(Context *context, const AttentionSpec *spec, const float *q, const float *weights,
               Choice choice, const Run *runs, int tokens, int32_t *out) {
    Job job = {.kernels = context->kernels,
               .spec = spec,
               .runs = runs,
               .x = q,
               .weights = weights,
               .choice = choice,
               .chosen = out,
               .spans = 1};
    for (int row = 0; row < tokens; row += runs++->tokens)
        job.spans = most(job.spans, ceil_div((runs->start + runs->tokens) / spec->rate, SPAN));
    int pass = least(most(PASS_MERITS / SPAN / job.spans, context->threads), tokens);
    void *merits;
    if (!context_scratch(context, 1, (size_t[]){sizeof(float) * SPAN * job.spans * pass}, &merits))
        return false;
    for (job.merits = merits; job.done < tokens; job.done += pass) {
        int rows = least(pass, tokens - job.done);
        pool_run(context->pool, rows * job.spans, score_span, &job);
        pool_run(context->pool, rows, choose_for_row, &job);
    }
    return true;
}
