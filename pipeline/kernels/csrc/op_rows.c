#include "op_rows.h"

#include <math.h>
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

enum { COMBINED_AT_ONCE = 1 << 12 };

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
    if (rule.kind == SILU_ALONE || rule.kind == SIGMOID) {
        float odds[COMBINED_AT_ONCE];
        job->kernels->exponentiate(memcpy(odds, a, sizeof(float) * count), 0, -1, count);
        for (int i = 0; i < count; i++) a[i] = (rule.kind == SIGMOID ? 1 : a[i]) / (1 + odds[i]);
    }
    for (int i = 0; rule.kind == ROOT && i < count; i++)
        if (a[i] != 0) a[i] = copysignf(sqrtf(fabsf(a[i]) < 1e-6f ? 1e-6f : fabsf(a[i])), a[i]);
    for (int i = 0; rule.kind == SUM && b && i < count; i++) a[i] += b[i];
    for (int i = 0; (rule.kind == PRODUCT || rule.kind == SIGMOID) && b && i < count; i++)
        a[i] *= b[i];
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

typedef struct {
    const Kernels *kernels;
    Parts x;
    float *out;
    Norm norm;
    const float *bias, *rotation;
    int start, rotary, outputs;
    bool is_wide, backwards, paired, accumulate;
    Strided weights;
} Job;

static void norm_parts(void *argument, int token, __attribute__((unused)) int thread) {
    const Job *job = argument;
    for (int part = 0, size = job->x.size; part < job->x.parts; part++) {
        size_t at = ((size_t)token * job->x.parts + part) * size,
               own = job->is_wide ? (size_t)part * size : 0;
        const float *x = job->x.values + at;
        const float *weight = job->norm.weight + own;
        if (job->bias)
            job->kernels->encoder.layer_norm(x, weight, job->bias + own, job->norm.eps, size,
                                             job->out + at);
        else job->kernels->rms_norm(x, weight, job->norm.eps, size, job->out + at);
    }
}

void op_norm_parts(Context *context, Parts x, Norm norm, const float *bias, bool is_wide,
                   float *out) {
    Job job = {context->kernels, x, out, .norm = norm, .bias = bias, .is_wide = is_wide};
    pool_run(context->pool, x.tokens, norm_parts, &job);
}

static void rotate_parts(void *argument, int token, __attribute__((unused)) int thread) {
    const Job *job = argument;
    size_t width = (size_t)job->x.parts * job->x.size;
    float *out =
        memcpy(job->out + token * width, job->x.values + token * width, sizeof(float) * width);
    const float *rotation = job->rotation + (size_t)token * job->rotary;
    for (float *head = out; head < out + width; head += job->x.size)
        for (int i = 0, half = job->rotary / 2; i < half; i++) {
            int apart = job->paired ? 1 : half;
            float *pair = head + job->start + (job->paired ? 2 * i : i), a = pair[0],
                  b = pair[apart];
            float cosine = rotation[i],
                  sine = job->backwards ? -rotation[half + i] : rotation[half + i];
            pair[0] = a * cosine - b * sine;
            pair[apart] = b * cosine + a * sine;
        }
}

void op_rotate(Context *context, Parts x, int start, const float *rotation, int rotary,
               bool backwards, bool paired, float *out) {
    Job job = {context->kernels,
               x,
               out,
               .rotation = rotation,
               .start = start,
               .rotary = rotary,
               .backwards = backwards,
               .paired = paired};
    pool_run(context->pool, x.tokens, rotate_parts, &job);
}

/* Divides each of n lines of a square by its sum plus eps. A line's values lie `step` apart. */
static void divide_by_sums(float *square, int n, int step, float eps) {
    for (int line = 0; line < n; line++) {
        float *own = square + line * (step == 1 ? n : 1), sum = 0;
        for (int i = 0; i < n; i++) sum += own[i * step];
        for (int i = 0; i < n; i++) own[i * step] /= sum + eps;
    }
}

void op_stream_weights(Context *context, const StreamMixing *m, const float *logits, int tokens,
                       int width, float *out) {
    for (int t = 0, n = m->streams; t < tokens; t++, logits += width, out += width) {
        float z[MAX_STREAMS * (MAX_STREAMS + 2)] = {0}, *square = z + 2 * n;
        for (int i = 0; i < width; i++) z[i] = logits[i] * m->scale[i] + m->bias[i];
        for (int i = 0; i < 2 * n; i++) z[i] = -z[i];
        for (float *row = square; row < z + width; row += n) {
            float top = row[0];
            for (int i = 1; i < n; i++) top = row[i] > top ? row[i] : top;
            for (int i = 0; i < n; i++) row[i] -= top;
        }
        context->kernels->exponentiate(z, 0, 1, round_up(width, 16));
        for (int i = 0; i < n; i++) z[i] = 1 / (1 + z[i]) + m->eps, z[n + i] = 2 / (1 + z[n + i]);
        for (int round = 0; width > n && round < m->rounds; round++) {
            divide_by_sums(square, n, 1, round ? m->eps : 0);
            for (int i = 0; !round && i < n * n; i++) square[i] += m->eps;
            divide_by_sums(square, n, n, m->eps);
        }
        memcpy(out, z, sizeof(float) * width);
    }
}

static void mix_stream(void *argument, int index, __attribute__((unused)) int thread) {
    const Job *job = argument;
    size_t token = (size_t)(index / job->outputs), size = (size_t)job->x.size;
    float *restrict out = job->out + index * size;
    if (!job->accumulate) memset(out, 0, sizeof(float) * size);
    for (int i = 0; i < job->x.parts; i++) {
        const float *x = job->x.values + (token * job->x.parts + i) * size,
                    *weights = job->weights.values;
        float weight =
            weights ? weights[token * job->weights.stride + i * job->outputs + index % job->outputs]
                    : 1;
        for (size_t n = 0; n < size; n++) out[n] += weight * x[n];
    }
}

void op_mix_streams(Context *context, Parts x, Strided weights, int outputs, bool accumulate,
                    float *out) {
    Job job = {context->kernels,        x, out, .weights = weights, .outputs = outputs,
               .accumulate = accumulate};
    pool_run(context->pool, x.tokens * outputs, mix_stream, &job);
}
