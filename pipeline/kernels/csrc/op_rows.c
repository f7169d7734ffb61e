#include "op_rows.h"

#include <string.h>

bool op_norm(Context *context, Strided x, int tokens, int width, Norm norm, bool accumulate,
             Strided out) {
    void *row;
    if (!context_scratch(context, 1, (size_t[]){sizeof(float) * width}, &row)) return false;
    for (int t = 0; t < tokens; t++) {
        float *to = out.values + t * out.stride;
        context->kernels->rms_norm(x.values + t * x.stride, norm.weight, norm.eps, width,
                                   accumulate ? row : to);
        for (int i = 0; accumulate && i < width; i++) to[i] += ((float *)row)[i];
    }
    return true;
}

void op_copy_columns(Strided x, int tokens, int width, Strided out) {
    for (int t = 0; t < tokens; t++)
        memcpy(out.values + t * out.stride, x.values + t * x.stride, sizeof(float) * width);
}

enum { COMBINED_AT_ONCE = 1 << 14 };

typedef struct {
    const Kernels *kernels;
    Rule rule;
    const float *a, *b;
    size_t count;
    float *out;
} Combining;

/* In place, for a multiple of 16 values. */
static void apply(const Combining *job, float *a, const float *b, int count) {
    Rule rule = job->rule;
    if (rule.kind == SOFT_CAP) job->kernels->soft_cap(a, rule.scale, count);
    if (rule.kind == ACTIVATE) job->kernels->activate(rule.activation, a, b, count);
    for (int i = 0; rule.kind == SUM && b && i < count; i++) a[i] += b[i];
    for (int i = 0; rule.kind == PRODUCT && i < count; i++) a[i] *= b[i];
    for (int i = 0; rule.kind != SOFT_CAP && rule.scale != 1 && i < count; i++) a[i] *= rule.scale;
}

static void combine_task(void *argument, int index, __attribute__((unused)) int thread) {
    const Combining *job = argument;
    size_t first = (size_t)index * COMBINED_AT_ONCE, left = job->count - first;
    int count = left < COMBINED_AT_ONCE ? (int)left : COMBINED_AT_ONCE, whole = count / 16 * 16;
    const float *b = job->b ? job->b + first : NULL;
    float *out = memcpy(job->out + first, job->a + first, sizeof(float) * count);
    apply(job, out, b, whole);
    if (whole == count) return;
    float last[2][16] = {{0}};
    size_t bytes = sizeof(float) * (count - whole);
    memcpy(last[0], out + whole, bytes);
    apply(job, last[0], b ? memcpy(last[1], b + whole, bytes) : NULL, 16);
    memcpy(out + whole, last[0], bytes);
}

void op_combine(Context *context, Rule rule, const float *a, const float *b, size_t count,
                float *out) {
    Combining job = {context->kernels, rule, a, b, count, out};
    pool_run(context->pool, (int)((count + COMBINED_AT_ONCE - 1) / COMBINED_AT_ONCE), combine_task,
             &job);
}
