/* Products with weights, PASS_TOKENS tokens at a time. */
#include <string.h>

#include "product.h"

typedef struct {
    const Kernels *kernels;
    Source x;
    int done, columns; /* the tokens of earlier passes, and the width of x */
    Norm norm;
    Tokens input;
    uint8_t *private;
    size_t private_bytes;
    const Matrix *const *matrices;
    const float *bias;
    Output out;
    int width;
    const Mlp *mlp;
    Activation activation;
    const Inputs *hidden; /* what gate and up make for down; NULL if that goes to `out` */
} Job;

static uint8_t *own(const Job *job, int thread) {
    return job->private + thread * job->private_bytes;
}

static void prepare_token(void *argument, int token, int thread) {
    const Job *job = argument;
    put_row(job->kernels, job->input.inputs, token, job->x, (size_t)(job->done + token),
            job->columns, job->norm, own(job, thread));
}

ALWAYS_INLINE void write_outputs(const Job *job, const float *restrict sums, int first, int rows) {
    float *restrict out = job->out.values + (size_t)job->done * job->width + first;
    float scale = job->out.scale;
    for (int t = 0; t < job->input.tokens; t++, sums += BLOCK, out += job->width) {
        if (job->out.accumulate)
            for (int r = 0; r < rows; r++) out[r] += sums[r] * scale;
        else
            for (int r = 0; r < rows; r++) out[r] = sums[r] * scale;
    }
}

static void linear_block(void *argument, int block, __attribute__((unused)) int thread) {
    const Job *job = argument;
    const Matrix *const *matrix = job->matrices;
    int first = 0;
    for (; block >= ceil_div((*matrix)->rows, BLOCK); matrix++) {
        block -= ceil_div((*matrix)->rows, BLOCK);
        first += (*matrix)->rows;
    }
    Sums sums;
    multiply_rows(job->kernels, *matrix, job->bias ? job->bias + first : NULL, block, job->input,
                  &sums);
    int rows = (*matrix)->rows - block * BLOCK;
    if (rows >= BLOCK) write_outputs(job, sums.values, first + block * BLOCK, BLOCK); /* unrolled */
    else write_outputs(job, sums.values, first + block * BLOCK, rows);
}

static void gated_block(void *argument, int block, __attribute__((unused)) int thread) {
    const Job *job = argument;
    Sums sums;
    const Mlp *mlp = job->mlp;
    if (job->activation.kind < PLAIN_GELU) {
        gate_rows(job->kernels, mlp, job->activation, block, job->input, &sums);
    } else {
        multiply_rows(job->kernels, mlp->matrices[UP], mlp->biases[UP], block, job->input, &sums);
        job->kernels->encoder.activate(job->activation, sums.values, job->input.tokens * BLOCK);
    }
    if (job->hidden)
        put_column(job->kernels, job->hidden, block, 0, job->input.tokens, sums.values);
    else write_outputs(job, sums.values, block * BLOCK, least(job->width - block * BLOCK, BLOCK));
}

/* Runs `blocks` tasks on x, as `count` matrices read it. With `down`, that then takes the result.
 */
static bool run_passes(Context *context, Job job, int tokens, const Matrix *const matrices[],
                       int count, Task *task, int blocks, const Matrix *const *down) {
    Inputs inputs, hidden = {0};
    int room = least(tokens, PASS_TOKENS);
    size_t sizes[3];
    void *parts[3];
    sizes[0] = plan_inputs(&inputs, matrices, count, room, &job.private_bytes);
    sizes[1] = down ? plan_inputs(&hidden, down, 1, room, &job.private_bytes) : 0;
    sizes[2] = job.private_bytes * context->threads;
    if (!context_scratch(context, 3, sizes, parts)) return false;
    place_inputs(&inputs, parts[0]);
    place_inputs(&hidden, parts[1]);
    job.kernels = context->kernels;
    job.columns = matrices[0]->columns;
    job.matrices = down ? down : matrices;
    job.hidden = down ? &hidden : NULL;
    job.private = parts[2];
    for (; job.done < tokens; job.done += PASS_TOKENS) {
        job.input = (Tokens){.inputs = &inputs, .tokens = least(PASS_TOKENS, tokens - job.done)};
        pool_run(context->pool, job.input.tokens, prepare_token, &job);
        pool_run(context->pool, blocks, task, &job);
        job.input.inputs = &hidden;
        if (down) pool_run(context->pool, ceil_div(job.width, BLOCK), linear_block, &job);
    }
    return true;
}

bool op_linear(Context *context, Source x, int tokens, Norm norm, const Matrix *const matrices[],
               int count, const float *bias, Output out) {
    Job job = {.x = x, .norm = norm, .bias = bias, .out = out};
    int blocks = 0;
    for (int i = 0; i < count; i++) {
        job.width += matrices[i]->rows;
        blocks += ceil_div(matrices[i]->rows, BLOCK);
    }
    return run_passes(context, job, tokens, matrices, count, linear_block, blocks, NULL);
}

bool op_gated_mlp(Context *context, const float *x, int tokens, Norm norm, const Mlp *mlp,
                  Activation activation, Output out) {
    Job job = {.x.floats = x, .norm = norm, .out = out, .mlp = mlp, .activation = activation};
    job.bias = mlp->biases[DOWN];
    job.width = mlp->matrices[DOWN]->rows;
    return run_passes(context, job, tokens, mlp->matrices, 2, gated_block,
                      ceil_div(mlp->matrices[GATE]->rows, BLOCK), &mlp->matrices[DOWN]);
}

bool op_gated(Context *context, const float *x, int tokens, Norm norm, const Mlp *mlp,
              Activation activation, float *out) {
    Job job = {.x.floats = x, .norm = norm, .mlp = mlp, .activation = activation};
    job.out = (Output){out, false, 1};
    job.width = mlp->matrices[GATE]->rows;
    return run_passes(context, job, tokens, mlp->matrices, 2, gated_block,
                      ceil_div(job.width, BLOCK), NULL);
}

typedef struct {
    const Kernels *kernels;
    const float *x;
    PackedBlock *out;
    size_t blocks;
} Packing;

enum { PACKED_AT_ONCE = 512 };

static void pack_blocks(void *argument, int index, __attribute__((unused)) int thread) {
    const Packing *job = argument;
    QuantBlock blocks[PACKED_AT_ONCE];
    size_t first = (size_t)index * PACKED_AT_ONCE, left = job->blocks - first;
    int count = left < PACKED_AT_ONCE ? (int)left : PACKED_AT_ONCE;
    job->kernels->quantise(FORM_Q4_1, job->x + first * BLOCK, count, blocks, 1);
    for (int i = 0; i < count; i++) memcpy(job->out + first + i, &blocks[i], sizeof(PackedBlock));
}

bool op_pack(Context *context, const float *x, int tokens, int columns, PackedBlock *out) {
    Packing job = {context->kernels, x, out, (size_t)tokens * (size_t)(columns / BLOCK)};
    int tasks = (int)((job.blocks + PACKED_AT_ONCE - 1) / PACKED_AT_ONCE);
    pool_run(context->pool, tasks, pack_blocks, &job);
    return true;
}

bool op_take_row(Context *context, const Matrix *matrix, int row, float *out) {
    int blocks = ceil_div(matrix->columns, BLOCK);
    void *scratch;
    if (!context_scratch(context, 1, (size_t[]){sizeof(float) * BLOCK * blocks}, &scratch))
        return false;
    float *values = scratch;
    Panel panels[2];
    matrix_panels(matrix, row / BLOCK, panels);
    context->kernels->dequantise(matrix->type->form, &panels[row / PANEL % 2], blocks, row % PANEL,
                                 values);
    for (int i = 0; i < matrix->columns; i++) out[i] = values[i] * matrix->type->unit;
    return true;
}
