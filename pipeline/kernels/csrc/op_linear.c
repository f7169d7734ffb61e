/* Products with weights, PASS_TOKENS tokens at a time. */
#include "product.h"

typedef struct {
    const Kernels *kernels;
    const float *x; /* [tokens][columns] */
    int columns;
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
    const Inputs *hidden; /* what gate and up make for down */
} Job;

static uint8_t *own(const Job *job, int thread) {
    return job->private + thread * job->private_bytes;
}

static void prepare_token(void *argument, int token, int thread) {
    const Job *job = argument;
    put_row(job->kernels, job->input.inputs, token, job->x + (size_t)token * job->columns,
            job->columns, job->norm, own(job, thread));
}

ALWAYS_INLINE void write_outputs(const Job *job, const float *restrict sums, int first, int rows) {
    float *restrict out = job->out.values + first, scale = job->out.scale;
    for (int t = 0; t < job->input.tokens; t++, sums += BLOCK, out += job->width) {
        if (job->out.accumulate)
            for (int r = 0; r < rows; r++) out[r] += sums[r] * scale;
        else
            for (int r = 0; r < rows; r++) out[r] = sums[r] * scale;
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
    multiply_rows(job->kernels, *matrix, job->bias ? job->bias + first : NULL, block, job->input,
                  own(job, thread), &sums);
    int rows = (*matrix)->rows - block * BLOCK;
    if (rows >= BLOCK) write_outputs(job, sums.values, first + block * BLOCK, BLOCK); /* unrolled */
    else write_outputs(job, sums.values, first + block * BLOCK, rows);
}

static void gated_block(void *argument, int block, int thread) {
    const Job *job = argument;
    gate_rows(job->kernels, job->mlp, job->activation, block, job->input, own(job, thread),
              job->hidden, 0);
}

bool op_linear(Context *context, const float *x, int tokens, Norm norm,
               const Matrix *const matrices[], int count, const float *bias, Output out) {
    Inputs inputs;
    Job job = {.kernels = context->kernels,
               .columns = matrices[0]->columns,
               .norm = norm,
               .input.inputs = &inputs,
               .matrices = matrices,
               .bias = bias,
               .out = out};
    int blocks = 0;
    for (int i = 0; i < count; i++) {
        job.width += matrices[i]->rows;
        blocks += ceil_div(matrices[i]->rows, BLOCK);
    }
    size_t sizes[2];
    void *parts[2];
    sizes[0] =
        plan_inputs(&inputs, matrices, count, least(tokens, PASS_TOKENS), &job.private_bytes);
    sizes[1] = job.private_bytes * context->threads;
    if (!context_scratch(context, 2, sizes, parts)) return false;
    place_inputs(&inputs, parts[0]);
    job.private = parts[1];
    for (int done = 0; done < tokens; done += PASS_TOKENS) {
        job.input.tokens = least(PASS_TOKENS, tokens - done);
        job.x = x + (size_t)done * job.columns;
        job.out.values = out.values + (size_t)done * job.width;
        pool_run(context->pool, job.input.tokens, prepare_token, &job);
        pool_run(context->pool, blocks, linear_block, &job);
    }
    return true;
}

bool op_gated_mlp(Context *context, const float *x, int tokens, Norm norm, const Mlp *mlp,
                  Activation activation, Output out) {
    Inputs inputs, hidden;
    Job job = {.kernels = context->kernels,
               .columns = mlp->matrices[GATE]->columns,
               .norm = norm,
               .input.inputs = &inputs,
               .matrices = &mlp->matrices[DOWN],
               .bias = mlp->biases[DOWN],
               .out = out,
               .width = mlp->matrices[DOWN]->rows,
               .mlp = mlp,
               .activation = activation,
               .hidden = &hidden};
    int room = least(tokens, PASS_TOKENS);
    size_t sizes[3];
    void *parts[3];
    sizes[0] = plan_inputs(&inputs, mlp->matrices, 2, room, &job.private_bytes);
    sizes[1] = plan_inputs(&hidden, job.matrices, 1, room, &job.private_bytes);
    sizes[2] = job.private_bytes * context->threads;
    if (!context_scratch(context, 3, sizes, parts)) return false;
    place_inputs(&inputs, parts[0]);
    place_inputs(&hidden, parts[1]);
    job.private = parts[2];
    for (int done = 0; done < tokens; done += PASS_TOKENS) {
        job.input.tokens = least(PASS_TOKENS, tokens - done);
        job.x = x + (size_t)done * job.columns;
        job.out.values = out.values + (size_t)done * job.width;
        pool_run(context->pool, job.input.tokens, prepare_token, &job);
        pool_run(context->pool, ceil_div(mlp->matrices[GATE]->rows, BLOCK), gated_block, &job);
        Job second = job;
        second.input.inputs = &hidden;
        pool_run(context->pool, ceil_div(job.width, BLOCK), linear_block, &second);
    }
    return true;
}

bool op_norm(Context *context, const float *x, int tokens, int width, Norm norm, bool accumulate,
             float *out) {
    void *row;
    if (!context_scratch(context, 1, (size_t[]){sizeof(float) * width}, &row)) return false;
    for (int t = 0; t < tokens; t++, x += width, out += width) {
        context->kernels->rms_norm(x, norm.weight, norm.eps, width, accumulate ? row : out);
        for (int i = 0; accumulate && i < width; i++) out[i] += ((float *)row)[i];
    }
    return true;
}

bool op_take_row(Context *context, const Matrix *matrix, int row, float *out) {
    int blocks = ceil_div(matrix->columns, BLOCK);
    size_t sizes[] = {sizeof(float) * BLOCK * blocks, matrix_scratch(matrix)};
    void *parts[2];
    if (!context_scratch(context, 2, sizes, parts)) return false;
    float *values = parts[0];
    Panel panels[2];
    matrix_panels(matrix, row / BLOCK, parts[1], panels);
    context->kernels->dequantise(matrix->type->form, &panels[row / PANEL % 2], blocks, row % PANEL,
                                 values);
    for (int i = 0; i < matrix->columns; i++) out[i] = values[i] * matrix->type->unit;
    return true;
}
