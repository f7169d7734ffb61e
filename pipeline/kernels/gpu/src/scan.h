/* The recurrent scans, with the arithmetic of csrc/kernel_recurrent.h. A layer's states lie end to
 * end in its pool, each as it is dumped, and its table has one for each run. */
#include "numbers.h"
#include "plan.h"

#define MEMORY_FLOOR 8.673617379884035e-19f /* 2^-60 */

/* `mixed` is [tokens][channels] and `gates` [tokens][heads][fade, gain]; both pass between kernels.
 * `delta` is 0 for Mamba's rule, 1 for the delta rule, and 2 for that with a fade for each row. */
#define SCAN_ARGUMENTS                                                                        \
    GLOBAL const float *rows, GLOBAL float *mixed, GLOBAL float *gates, GLOBAL float *out,    \
        GLOBAL float *pool, int state_floats, GLOBAL const int *plan, int runs, int table_at, \
        int delta, int heads, int key_heads, int key_dim, int value_dim, int taps
#define FIND_SHAPE shape_of(delta, heads, key_heads *key_dim, heads *value_dim, key_dim)
#define STATE_OF(run) (pool + (u64)plan[table_at + (run)] * state_floats)

typedef struct {
    int channels, width;       /* of the convolution, and of a row */
    int queries, keys, values; /* where they start among the channels */
    int input, gate, beta, dt; /* where they start in a row */
    int history;               /* where it starts in a state */
} Shape;

INLINE Shape shape_of(int delta, int heads, int keys, int values, int key_dim) {
    int channels = 2 * keys + values, dt = channels + values + (delta ? heads : 0);
    Shape for_delta = {channels, dt + (delta == 2 ? keys : heads),
                       0,        keys,
                       2 * keys, 0,
                       channels, dt - heads,
                       dt,       values * key_dim};
    Shape for_mamba = {channels, dt + heads, values + keys,   values, 0, values, 0,
                       dt,       dt,         values * key_dim};
    if (delta) return for_delta;
    return for_mamba;
}

/* A channel's input at token `token` of a run, which is negative for those of its history. */
INLINE float input_at(Shape s, GLOBAL const float *rows, GLOBAL const float *state, Run run,
                      int taps, int token, int channel) {
    if (token < 0) return state[s.history + (taps - 1 + token) * s.channels + channel];
    return rows[(u64)(run.row + token) * s.width + s.input + channel];
}

#ifdef KERNEL_convolve
/* A thread takes a channel of row GROUP_X, and the first threads also a head's gates. */
KERNEL convolve(SCAN_ARGUMENTS, GLOBAL const float *weight, GLOBAL const float *bias,
                GLOBAL const float *step_bias, GLOBAL const float *rate) {
    Shape s = FIND_SHAPE;
    int channel = GROUP_Y * THREADS + THREAD, index = run_of_row(plan, runs, GROUP_X);
    if (channel >= s.channels) return;
    Run run = run_at(plan, index);
    float sum = bias ? bias[channel] : 0.0f;
    for (int j = 0, first = GROUP_X - run.row - (taps - 1); j < taps; j++)
        sum = fmaf(weight[j * s.channels + channel],
                   input_at(s, rows, STATE_OF(index), run, taps, first + j, channel), sum);
    mixed[(u64)GROUP_X * s.channels + channel] = unless_negligible(scan_silu(sum));
    if (channel >= heads) return;
    GLOBAL const float *row = rows + (u64)GROUP_X * s.width;
    float step = scan_softplus(row[s.dt + channel] + step_bias[channel]);
    gates += 2 * ((u64)GROUP_X * heads + channel);
    gates[0] = unless_negligible(scan_exp(step * rate[channel]));
    gates[1] = delta ? unless_negligible(1.0f / (1.0f + scan_exp(-row[s.beta + channel]))) : step;
}
#endif

#ifdef KERNEL_set_lengths
/* For the delta rule. Each 16 threads take a query or key of row GROUP_X. */
KERNEL set_lengths(SCAN_ARGUMENTS) {
    SHARED float scratch[THREADS];
    int head = (GROUP_Y * THREADS + THREAD) / 16, count = head < 2 * key_heads ? key_dim : 0;
    GLOBAL float *x = mixed + (u64)GROUP_X * FIND_SHAPE.channels + head * count;
    float length = head < key_heads ? 1.0f / sqrtf((float)key_dim) : 1.0f;
    float factor = length / sqrtf(sum16(chain_of_squares(x, count), scratch) + 1e-6f);
    for (int i = THREAD % 16; i < count; i += 16) x[i] *= factor;
}
#endif

#ifdef KERNEL_find_row_fades
/* A thread takes one row of one head's memory. `fades` is [tokens][heads][key_dim]. */
KERNEL find_row_fades(SCAN_ARGUMENTS, GLOBAL const float *step_bias, GLOBAL const float *rates,
                      float least_log, GLOBAL float *fades) {
    Shape s = FIND_SHAPE;
    int own = GROUP_Y * THREADS + THREAD;
    if (own >= heads * key_dim) return;
    float x = rows[(u64)GROUP_X * s.width + s.dt + own] + step_bias[own],
          rate = rates[own / key_dim];
    float exponent =
        least_log != 0.0f ? least_log / (1.0f + scan_exp(x * rate)) : scan_softplus(x) * rate;
    fades[(u64)GROUP_X * heads * key_dim + own] = unless_negligible(scan_exp(exponent));
}
#endif

#ifdef KERNEL_advance
/* A column of up to 128 rows stays in registers from token to token. A longer one stays in memory.
 */
#if KEY_DIM <= 128
#define EACH_ROW UNROLLED_FOR (int i = 0; i < KEY_DIM; i++)
#define REMEMBERED column[i]
#else
#define EACH_ROW for (int i = 0; i < KEY_DIM; i++)
#define REMEMBERED memory[i * value_dim]
#endif

/* A thread takes one column of one head's memory through the tokens of run GROUP_X. Between them,
 * the threads also move the run's history on. */
KERNEL advance(SCAN_ARGUMENTS, int tiled, GLOBAL const float *skip, GLOBAL const float *row_fades) {
    Shape s = FIND_SHAPE;
    Run run = run_at(plan, GROUP_X);
    GLOBAL float *state = STATE_OF(GROUP_X);
    int own = GROUP_Y * THREADS + THREAD, head = own / value_dim, values = heads * value_dim;
    if (own >= values) return;
    for (int channel = own; channel < s.channels; channel += values)
        for (int j = 0; j < taps - 1; j++)
            state[s.history + j * s.channels + channel] =
                input_at(s, rows, state, run, taps, run.tokens - (taps - 1) + j, channel);

    int key_head = tiled ? head % key_heads : head / (heads / key_heads);
    GLOBAL float *memory = state + head * KEY_DIM * value_dim + own % value_dim;
#if KEY_DIM <= 128
    float column[KEY_DIM];
    EACH_ROW column[i] = memory[i * value_dim];
#endif
    for (u64 row = run.row; row < (u64)(run.row + run.tokens); row++) {
        GLOBAL const float *x = mixed + row * s.channels;
        GLOBAL const float *query = x + s.queries + key_head * KEY_DIM,
                           *key = x + s.keys + key_head * KEY_DIM;
        float fade = gates[2 * (row * heads + head)], gain = gates[2 * (row * heads + head) + 1];
        float v = x[s.values + own], recalled = 0;
#if BY_ROW
        GLOBAL const float *fades = row_fades + (row * heads + head) * KEY_DIM;
        fade = 1.0f;
        EACH_ROW recalled = fmaf(unless_negligible(fades[i] * key[i]), REMEMBERED, recalled);
#define FADE fades[i]
#else
        if (delta) EACH_ROW recalled = fmaf(key[i], REMEMBERED, recalled);
#define FADE fade
#endif
        float u = unless_negligible((delta ? v - fade * recalled : v) * gain);
        float y = v * (delta ? 0.0f : skip[head]);
        EACH_ROW {
            float updated = REMEMBERED = fmaf(key[i], u, fmaf(REMEMBERED, FADE, MEMORY_FLOOR));
            y = fmaf(query[i], updated, y);
        }
        y = unless_negligible(y);
        out[row * values + own] = delta ? y : y * scan_silu(rows[row * s.width + s.gate + own]);
    }
#if KEY_DIM <= 128
    EACH_ROW memory[i * value_dim] = column[i];
#endif
}
#endif

#ifdef KERNEL_finish_scan
/* Each 16 threads norm a part of row GROUP_X: a head, before its gate, for the delta rule, and
 * otherwise the heads of a key head. */
KERNEL finish_scan(SCAN_ARGUMENTS, GLOBAL const float *weight, float eps, int sigmoid) {
    SHARED float scratch[THREADS];
    Shape s = FIND_SHAPE;
    int part = (GROUP_Y * THREADS + THREAD) / 16, parts = delta ? heads : key_heads;
    int size = part < parts ? heads / parts * value_dim : 0, first = part * size;
    GLOBAL float *y = out + (u64)GROUP_X * heads * value_dim + first;
    float inverse = inverse_rms_by_16(y, size, eps, scratch);
    sync_group();
    for (int i = THREAD % 16; i < size; i += 16) {
        float normed = y[i] * inverse * weight[delta ? i : first + i];
        float gate = delta ? rows[(u64)GROUP_X * s.width + s.gate + first + i] : 0.0f;
        y[i] = delta ? normed * ((sigmoid ? 1.0f : gate) / (1.0f + scan_exp(-gate))) : normed;
    }
}
#endif

#ifdef KERNEL_convolve_alone
/* The rules that have only a convolution. A thread takes one channel through the tokens of run
 * GROUP_X. */
KERNEL convolve_alone(GLOBAL const float *rows, GLOBAL float *out, GLOBAL float *pool,
                      int state_floats, GLOBAL const int *plan, int table_at, int channels,
                      int taps, int plain, GLOBAL const float *weight, GLOBAL const float *bias) {
    int channel = GROUP_Y * THREADS + THREAD;
    if (channel >= channels) return;
    Run run = run_at(plan, GROUP_X);
    GLOBAL float *history = STATE_OF(GROUP_X) + channel;
    for (u64 row = run.row; row < (u64)(run.row + run.tokens); row++) {
        GLOBAL const float *own = rows + row * (plain ? 1 : 3) * channels + channel;
        float x = plain ? own[0] : own[0] * own[2 * channels], sum = bias ? bias[channel] : 0.0f;
        for (int j = 0; j < taps; j++) {
            float input = j + 1 < taps ? history[j * channels] : x;
            sum = fmaf(weight[j * channels + channel], input, sum);
            if (j) history[(j - 1) * channels] = input;
        }
        out[row * channels + channel] = plain ? scan_silu(sum) : sum * own[channels];
    }
}
#endif
