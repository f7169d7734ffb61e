/* A scan is two rounds of tasks: one for each run's queries and keys, by key head, and then one for
 * each run's heads. Every channel of the convolution thus has one task that owns its history.
 * Mamba's norm spans heads, so it takes a third round. */
#include "op_scan.h"

#include <math.h>

enum { SPAN = 64 /* tokens that a head takes at a time */, AHEAD = 4 /* rows */ };

/* Where each part starts: in the channels for the first three, and in a row for the rest. */
typedef struct {
    size_t queries, keys, values, channels, gate, beta, dt;
} Offsets;

typedef struct {
    const Kernels *kernels;
    const ScanSpec *spec;
    const ScanRun *runs;
    const float *rows;
    float *out;
    Offsets at;
    size_t tokens, row_width, *first_rows; /* of each run */
    int key_width, value_width;
    float *shared; /* [key_heads][queries, keys][tokens][key_width] */
    float *values; /* [threads][SPAN][value_width] */
    float *fades;  /* [threads][fades, faded keys][SPAN][key_width], for a fade by row */
} Scan;

static size_t all_keys(const ScanSpec *s) { return (size_t)s->key_heads * s->key_dim; }
static size_t all_values(const ScanSpec *s) { return (size_t)s->heads * s->value_dim; }
static size_t head_memory(const ScanSpec *s) {
    return (size_t)s->key_dim * round_up(s->value_dim, STRIP);
}

size_t scan_channels(const ScanSpec *s) { return 2 * all_keys(s) + all_values(s); }

size_t scan_steps(const ScanSpec *s) { return s->by_row ? all_keys(s) : (size_t)s->heads; }

size_t scan_row_width(const ScanSpec *s) {
    if (s->conv_only) return (s->plain ? 1 : 3) * scan_channels(s);
    return scan_channels(s) + all_values(s) + (s->delta ? s->heads : 0) + scan_steps(s);
}

size_t scan_state_floats(const ScanSpec *s) {
    return s->heads * head_memory(s) + (s->taps - 1) * scan_channels(s);
}

static Offsets offsets(const ScanSpec *s) {
    size_t keys = all_keys(s), values = all_values(s), dt = scan_row_width(s) - scan_steps(s);
    if (s->delta) return (Offsets){0, keys, 2 * keys, 0, scan_channels(s), dt - s->heads, dt};
    return (Offsets){values + keys, values, 0, values, 0, dt /* it has no beta */, dt};
}

static Convolution convolution(const Scan *job, int run, size_t channel, int count) {
    const ScanSpec *s = job->spec;
    return (Convolution){s->taps,
                         count,
                         scan_channels(s),
                         s->conv + channel,
                         s->conv_bias ? s->conv_bias + channel : NULL,
                         job->runs[run].state + s->heads * head_memory(s) + channel};
}

static void convolve_channels(const Scan *job, int run, size_t channel, int count, size_t row,
                              int tokens, float *out) {
    Convolution conv = convolution(job, run, channel, count);
    const float *x = job->rows + row * job->row_width + job->at.channels + channel;
    job->kernels->recurrent.convolve(&conv, x, job->row_width, tokens, out);
}

enum { CONV_CHANNELS = 512 }; /* in a task of the rule that has only a convolution */

static void conv_task(void *argument, int index, __attribute__((unused)) int thread) {
    const Scan *job = argument;
    int channels = (int)scan_channels(job->spec), tasks = ceil_div(channels, CONV_CHANNELS);
    int run = index / tasks, first = index % tasks * CONV_CHANNELS;
    Convolution conv = convolution(job, run, first, least(CONV_CHANNELS, channels - first));
    for (size_t row = job->first_rows[run], end = row + job->runs[run].tokens; row < end; row++)
        job->kernels->recurrent.convolve_alone(&conv, job->spec->plain,
                                               job->rows + row * job->row_width + first,
                                               job->out + row * channels + first);
}

static float *shared_at(const Scan *job, int key_head, bool keys, size_t row) {
    return job->shared + ((2 * key_head + keys) * job->tokens + row) * job->key_width;
}

static void shared_task(void *argument, int index, int thread) {
    (void)thread;
    const Scan *job = argument;
    const ScanSpec *s = job->spec;
    int keys = index % 2, key_head = index / 2 % s->key_heads, run = index / 2 / s->key_heads;
    size_t channel = (keys ? job->at.keys : job->at.queries) + (size_t)key_head * s->key_dim;
    float length = keys ? 1 : 1 / sqrtf((float)s->key_dim);
    for (int done = 0; done < job->runs[run].tokens; done += SPAN) {
        int tokens = least(SPAN, job->runs[run].tokens - done);
        size_t row = job->first_rows[run] + done;
        float *out = shared_at(job, key_head, keys, row);
        convolve_channels(job, run, channel, s->key_dim, row, tokens, out);
        for (int t = 0; s->delta && t < tokens; t++)
            job->kernels->recurrent.set_length(out + t * job->key_width, job->key_width, length);
    }
}

static void finish_head(const Scan *job, int head, size_t row, const Steps *steps) {
    const ScanSpec *s = job->spec;
    size_t column = (size_t)head * s->value_dim;
    const float *gate = job->rows + row * job->row_width + job->at.gate + column;
    float *y = steps->values, *out = job->out + row * all_values(s) + column;
    for (int t = 0; t < steps->tokens; t++, y += job->value_width) {
        for (int i = 0; t + AHEAD < steps->tokens && i < s->value_dim; i += 16) {
            __builtin_prefetch(gate + (t + AHEAD) * job->row_width + i);
            __builtin_prefetch(out + (t + AHEAD) * all_values(s) + i, 1);
        }
        if (s->delta) job->kernels->rms_norm(y, s->norm.weight, s->norm.eps, s->value_dim, y);
        job->kernels->recurrent.gate_output(s->sigmoid_gate, y, gate + t * job->row_width,
                                            s->value_dim, out + t * all_values(s));
    }
}

static void head_task(void *argument, int index, int thread) {
    const Scan *job = argument;
    const ScanSpec *s = job->spec;
    const RecurrentKernels *kernels = &job->kernels->recurrent;
    int head = index % s->heads, run = index / s->heads;
    int key_head = s->tiled ? head % s->key_heads : head / (s->heads / s->key_heads);
    float fades[SPAN] = {0}, gains[SPAN] = {0};
    for (int done = 0; done < job->runs[run].tokens; done += SPAN) {
        size_t row = job->first_rows[run] + done;
        Steps steps = {.tokens = least(SPAN, job->runs[run].tokens - done),
                       .key_dim = s->key_dim,
                       .key_width = job->key_width,
                       .value_width = job->value_width,
                       .queries = shared_at(job, key_head, false, row),
                       .keys = shared_at(job, key_head, true, row),
                       .values = job->values + (size_t)thread * SPAN * job->value_width,
                       .fades = fades,
                       .gains = gains,
                       .skip = s->delta ? 0 : s->skip[head]};
        for (int t = 0; t < steps.tokens; t++) {
            const float *own = job->rows + (row + t) * job->row_width + head;
            fades[t] = own[job->at.dt];
            gains[t] = own[job->at.beta];
        }
        kernels->find_gates(s->delta, s->step_bias[head], s->rate[head], steps.tokens, fades,
                            gains);
        if (s->by_row) {
            size_t first = (size_t)head * s->key_dim;
            steps.row_fades = job->fades + (size_t)thread * 2 * SPAN * job->key_width;
            steps.faded_keys = steps.row_fades + SPAN * job->key_width;
            for (int t = 0; t < steps.tokens; t++)
                kernels->find_row_fades(&steps, t,
                                        job->rows + (row + t) * job->row_width + job->at.dt + first,
                                        s->step_bias + first, s->rate[head], s->least_log);
        }
        convolve_channels(job, run, job->at.values + (size_t)head * s->value_dim, s->value_dim, row,
                          steps.tokens, steps.values);
        kernels->advance(s->delta, &steps, job->runs[run].state + head * head_memory(s));
        finish_head(job, head, row, &steps);
    }
}

static void norm_task(void *argument, int row, int thread) {
    (void)thread;
    const Scan *job = argument;
    const ScanSpec *s = job->spec;
    int size = s->heads / s->key_heads * s->value_dim;
    for (size_t at = 0; at < all_values(s); at += size) {
        float *y = job->out + row * all_values(s) + at;
        job->kernels->rms_norm(y, s->norm.weight + at, s->norm.eps, size, y);
    }
}

bool op_scan(Context *context, const ScanSpec *spec, const float *rows, const ScanRun *runs,
             int count, float *out) {
    Scan job = {.kernels = context->kernels,
                .spec = spec,
                .runs = runs,
                .rows = rows,
                .out = out,
                .at = offsets(spec),
                .row_width = scan_row_width(spec),
                .key_width = round_up(spec->key_dim, STRIP),
                .value_width = round_up(spec->value_dim, STRIP)};
    for (int i = 0; i < count; i++) job.tokens += runs[i].tokens;
    if (!job.tokens) return true;
    size_t sizes[] = {
        sizeof(size_t) * count, sizeof(float) * 2 * spec->key_heads * job.tokens * job.key_width,
        sizeof(float) * context->threads * SPAN * job.value_width,
        spec->by_row ? sizeof(float) * context->threads * 2 * SPAN * job.key_width : 0};
    void *parts[4];
    if (!context_scratch(context, 4, sizes, parts)) return false;
    job.first_rows = parts[0], job.shared = parts[1], job.values = parts[2], job.fades = parts[3];
    for (int i = 0, row = 0; i < count; row += runs[i++].tokens) job.first_rows[i] = row;
    if (spec->conv_only) {
        pool_run(context->pool, count * ceil_div(spec->value_dim, CONV_CHANNELS), conv_task, &job);
        return true;
    }
    pool_run(context->pool, count * spec->key_heads * 2, shared_task, &job);
    pool_run(context->pool, count * spec->heads, head_task, &job);
    if (!spec->delta && spec->norm.weight)
        pool_run(context->pool, (int)job.tokens, norm_task, &job);
    return true;
}
