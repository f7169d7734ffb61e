/* Products with weights. A task is 32 rows, which are two panels, for all the tokens of a pass. */
#include <string.h>

#include "ops.h"

typedef struct {
    Context *context;
    const float *x; /* [tokens][columns] */
    int columns;
    Norm norm;
    Activations input;
    uint8_t *private; /* for each thread: a row of floats, or a repacked panel */
    size_t private_bytes;
    const Matrix *const *matrices;
    const float *bias;
    bool accumulate;
    float *out; /* [tokens][width] */
    int width;
    Activations hidden; /* what gate and up make for down */
} Job;

/* Sets sizes[0] and sizes[1] to the floats and the int8 blocks that these matrices read. */
static void size_input(Job *job, const Matrix *const matrices[], int count, int tokens,
                       size_t sizes[]) {
    size_t blocks = (size_t)ceil_div(matrices[0]->columns, BLOCK);
    sizes[0] = sizes[1] = 0;
    for (int i = 0; i < count; i++) {
        if (is_float(matrices[i]->type->form)) sizes[0] = tokens * blocks * BLOCK * sizeof(float);
        else sizes[1] = tokens * blocks * sizeof(QuantBlock);
        size_t needed =
            matrices[i]->grid ? matrix_panel_scratch(matrices[i]) : blocks * BLOCK * sizeof(float);
        if (needed > job->private_bytes) job->private_bytes = (needed + 63) / 64 * 64;
    }
}

static Activations activations(int columns, const size_t sizes[], void *parts[]) {
    return (Activations){0, ceil_div(columns, BLOCK), sizes[0] ? parts[0] : NULL,
                         sizes[1] ? parts[1] : NULL};
}

/* Puts `count` blocks of values at block number `first`, and every `stride` blocks from there. */
static void put_blocks(const Kernels *kernels, const Activations *to, size_t first, size_t stride,
                       int count, const float *values) {
    for (int i = 0; to->values && i < count; i++)
        memcpy(to->values + (first + i * stride) * BLOCK, values + i * BLOCK,
               sizeof(float) * BLOCK);
    if (to->quantised) kernels->quantise(values, count, to->quantised + first, stride);
}

static void prepare_token(void *argument, int token, int thread) {
    Job *job = argument;
    const Kernels *kernels = job->context->kernels;
    const float *x = job->x + (size_t)token * job->columns;
    float *row = (float *)(job->private + thread * job->private_bytes);
    if (job->norm.weight) kernels->rms_norm(x, job->norm.weight, job->norm.eps, job->columns, row);
    else memcpy(row, x, sizeof(float) * job->columns);
    for (int i = job->columns; i % BLOCK; i++) row[i] = 0;
    put_blocks(kernels, &job->input, (size_t)token * job->input.blocks, 1, job->input.blocks, row);
}

typedef struct {
    _Alignas(64) float values[(PASS_TOKENS + SPARE_TOKENS) * BLOCK];
} Sums;

/* sums[token][32] = rows [32 * block, 32 * block + 32) times each token; 0 past the last row */
static void multiply_rows(const Job *job, const Matrix *matrix, int block, int thread,
                          float *sums) {
    int tokens = job->input.tokens;
    memset(sums, 0, sizeof(float) * BLOCK * (tokens == 1 ? 1 : tokens + SPARE_TOKENS));
    for (int p = 2 * block; p < least(2 * block + 2, ceil_div(matrix->rows, PANEL)); p++) {
        Panel panel = matrix_panel(matrix, p, job->private + thread * job->private_bytes);
        job->context->kernels->multiply(matrix->type->form, &panel, &job->input,
                                        sums + p % 2 * PANEL);
    }
    float unit = matrix->type->unit;
    for (int i = 0; unit != 1 && i < tokens * BLOCK; i++) sums[i] *= unit;
}

ALWAYS_INLINE void write_outputs(const Job *job, float *restrict sums, int first, int rows) {
    const float *restrict bias = job->bias ? job->bias + first : NULL;
    float *restrict out = job->out + first;
    for (int t = 0; t < job->input.tokens; t++, sums += BLOCK, out += job->width) {
        if (bias)
            for (int r = 0; r < rows; r++) sums[r] += bias[r];
        if (job->accumulate)
            for (int r = 0; r < rows; r++) out[r] += sums[r];
        else memcpy(out, sums, sizeof(float) * rows);
    }
}

static void linear_block(void *argument, int block, int thread) {
    const Job *job = argument;
    const Matrix *const *matrix = job->matrices;
    int first = 0;
    for (; block >= ceil_div((*matrix)->rows, BLOCK); matrix++) {
        block -= ceil_div((*matrix)->rows, BLOCK);
        first += (*matrix)->rows;
    }
    Sums sums;
    multiply_rows(job, *matrix, block, thread, sums.values);
    int rows = (*matrix)->rows - block * BLOCK;
    if (rows >= BLOCK) write_outputs(job, sums.values, first + block * BLOCK, BLOCK); /* unrolled */
    else write_outputs(job, sums.values, first + block * BLOCK, rows);
}

/* One block of down's input, for each token. */
static void gated_block(void *argument, int block, int thread) {
    const Job *job = argument;
    const Kernels *kernels = job->context->kernels;
    Sums gate, up;
    multiply_rows(job, job->matrices[0], block, thread, gate.values);
    multiply_rows(job, job->matrices[1], block, thread, up.values);
    kernels->swiglu(gate.values, up.values, job->input.tokens * BLOCK);
    put_blocks(kernels, &job->hidden, block, job->hidden.blocks, job->input.tokens, gate.values);
}

bool op_linear(Context *context, const float *x, int tokens, Norm norm,
               const Matrix *const matrices[], int count, const float *bias, bool accumulate,
               float *out) {
    Job job = {.context = context,
               .columns = matrices[0]->columns,
               .norm = norm,
               .matrices = matrices,
               .bias = bias,
               .accumulate = accumulate};
    int blocks = 0;
    for (int i = 0; i < count; i++) {
        job.width += matrices[i]->rows;
        blocks += ceil_div(matrices[i]->rows, BLOCK);
    }
    size_t sizes[3];
    void *parts[3];
    size_input(&job, matrices, count, least(tokens, PASS_TOKENS), sizes);
    sizes[2] = job.private_bytes * context->threads;
    if (!context_scratch(context, 3, sizes, parts)) return false;
    job.input = activations(job.columns, sizes, parts);
    job.private = parts[2];
    for (int done = 0; done < tokens; done += PASS_TOKENS) {
        job.input.tokens = least(PASS_TOKENS, tokens - done);
        job.x = x + (size_t)done * job.columns;
        job.out = out + (size_t)done * job.width;
        pool_run(context->pool, job.input.tokens, prepare_token, &job);
        pool_run(context->pool, blocks, linear_block, &job);
    }
    return true;
}

bool op_gated_mlp(Context *context, float *x, int tokens, Norm norm, const Matrix *gate,
                  const Matrix *up, const Matrix *down) {
    const Matrix *const gated[] = {gate, up};
    Job job = {.context = context,
               .columns = gate->columns,
               .norm = norm,
               .matrices = gated,
               .accumulate = true,
               .width = down->rows};
    size_t sizes[5];
    void *parts[5];
    size_input(&job, gated, 2, least(tokens, PASS_TOKENS), sizes);
    size_input(&job, &down, 1, least(tokens, PASS_TOKENS), sizes + 2);
    sizes[4] = job.private_bytes * context->threads;
    if (!context_scratch(context, 5, sizes, parts)) return false;
    job.input = activations(gate->columns, sizes, parts);
    job.hidden = activations(down->columns, sizes + 2, parts + 2);
    job.private = parts[4];
    for (int done = 0; done < tokens; done += PASS_TOKENS) {
        job.input.tokens = job.hidden.tokens = least(PASS_TOKENS, tokens - done);
        job.x = job.out = x + (size_t)done * job.columns;
        pool_run(context->pool, job.input.tokens, prepare_token, &job);
        pool_run(context->pool, job.hidden.blocks, gated_block, &job);
        Job second = job;
        second.input = job.hidden;
        second.matrices = &down;
        pool_run(context->pool, ceil_div(down->rows, BLOCK), linear_block, &second);
    }
    return true;
}

bool op_take_row(Context *context, const Matrix *matrix, int row, float *out) {
    int blocks = ceil_div(matrix->columns, BLOCK);
    size_t sizes[] = {sizeof(float) * BLOCK * blocks, matrix_panel_scratch(matrix)};
    void *parts[2];
    if (!context_scratch(context, 2, sizes, parts)) return false;
    float *values = parts[0];
    Panel panel = matrix_panel(matrix, row / PANEL, parts[1]);
    context->kernels->dequantise(matrix->type->form, &panel, blocks, row % PANEL, values);
    for (int i = 0; i < matrix->columns; i++) out[i] = values[i] * matrix->type->unit;
    return true;
}
