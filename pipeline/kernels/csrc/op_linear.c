/* Products with weights. A task is 32 rows, which are two panels, for all the tokens of a pass. */
#include <string.h>

#include "ops.h"

/* The same rows, once for each way in which some matrices read them. */
typedef struct {
    int count;
    Activations kinds[MAX_STACKED];
} Inputs;

typedef struct {
    Context *context;
    const float *x; /* [tokens][columns] */
    int tokens, columns;
    Norm norm;
    Inputs *inputs;
    uint8_t *private; /* for each thread: a row of floats, or two repacked panels */
    size_t private_bytes;
    const Matrix *const *matrices;
    const float *bias;
    bool accumulate;
    float *out; /* [tokens][width] */
    int width;
    Inputs *hidden; /* what gate and up make for down */
} Job;

static const Activations *input_for(const Inputs *inputs, const Matrix *matrix) {
    for (int i = 0; i < inputs->count; i++)
        if (same_input(inputs->kinds[i].form, matrix->type->form)) return &inputs->kinds[i];
    return NULL;
}

static size_t input_bytes(const Activations *x) {
    size_t block = is_float(x->form) ? BLOCK * sizeof(float) : sizeof(QuantBlock);
    return ((size_t)x->tokens * x->blocks * block + 63) / 64 * 64;
}

/* Lists what these matrices read, with room for a pass. Returns the bytes that it needs. */
static size_t plan_inputs(Job *job, Inputs *inputs, const Matrix *const matrices[], int count,
                          int tokens) {
    int blocks = ceil_div(matrices[0]->columns, BLOCK);
    size_t bytes = 0;
    inputs->count = 0;
    for (int i = 0; i < count; i++) {
        size_t needed =
            matrices[i]->grid ? matrix_scratch(matrices[i]) : blocks * BLOCK * sizeof(float);
        if (needed > job->private_bytes) job->private_bytes = needed;
        if (input_for(inputs, matrices[i])) continue;
        Activations *kind = &inputs->kinds[inputs->count++];
        *kind = (Activations){matrices[i]->type->form, least(tokens, PASS_TOKENS), blocks, {NULL}};
        bytes += input_bytes(kind);
    }
    return bytes;
}

static void place_inputs(Inputs *inputs, uint8_t *memory) {
    for (int i = 0; i < inputs->count; memory += input_bytes(&inputs->kinds[i++]))
        inputs->kinds[i].values = (float *)memory;
}

static void begin_pass(Inputs *inputs, int tokens) {
    for (int i = 0; i < inputs->count; i++) inputs->kinds[i].tokens = tokens;
}

/* Puts `count` blocks of values at block number `first`, and every `stride` blocks from there. */
static void put_blocks(const Kernels *kernels, const Inputs *inputs, size_t first, size_t stride,
                       int count, const float *values) {
    for (const Activations *to = inputs->kinds; to < inputs->kinds + inputs->count; to++) {
        if (!is_float(to->form))
            kernels->quantise(to->form, values, count, to->quantised + first, stride);
        for (int i = 0; is_float(to->form) && i < count; i++)
            memcpy(to->values + (first + i * stride) * BLOCK, values + i * BLOCK,
                   sizeof(float) * BLOCK);
    }
}

static void prepare_token(void *argument, int token, int thread) {
    Job *job = argument;
    const Kernels *kernels = job->context->kernels;
    const float *x = job->x + (size_t)token * job->columns;
    float *row = (float *)(job->private + thread * job->private_bytes);
    if (job->norm.weight) kernels->rms_norm(x, job->norm.weight, job->norm.eps, job->columns, row);
    else memcpy(row, x, sizeof(float) * job->columns);
    for (int i = job->columns; i % BLOCK; i++) row[i] = 0;
    int blocks = job->inputs->kinds[0].blocks;
    put_blocks(kernels, job->inputs, (size_t)token * blocks, 1, blocks, row);
}

typedef struct {
    _Alignas(64) float values[(PASS_TOKENS + SPARE_TOKENS) * BLOCK];
} Sums;

/* sums[token][32] = rows [32 * block, 32 * block + 32) times each token; 0 past the last row */
static void multiply_rows(const Job *job, const Matrix *matrix, int block, int thread,
                          float *sums) {
    int tokens = job->tokens;
    memset(sums, 0, sizeof(float) * BLOCK * (tokens == 1 ? 1 : tokens + SPARE_TOKENS));
    Panel panels[2];
    matrix_panels(matrix, block, job->private + thread * job->private_bytes, panels);
    job->context->kernels->multiply(matrix->type->form, panels, input_for(job->inputs, matrix),
                                    sums);
    float unit = matrix->type->unit;
    for (int i = 0; unit != 1 && i < tokens * BLOCK; i++) sums[i] *= unit;
}

ALWAYS_INLINE void write_outputs(const Job *job, float *restrict sums, int first, int rows) {
    const float *restrict bias = job->bias ? job->bias + first : NULL;
    float *restrict out = job->out + first;
    for (int t = 0; t < job->tokens; t++, sums += BLOCK, out += job->width) {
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
    kernels->swiglu(gate.values, up.values, job->tokens * BLOCK);
    put_blocks(kernels, job->hidden, block, job->hidden->kinds[0].blocks, job->tokens, gate.values);
}

bool op_linear(Context *context, const float *x, int tokens, Norm norm,
               const Matrix *const matrices[], int count, const float *bias, bool accumulate,
               float *out) {
    Inputs inputs;
    Job job = {.context = context,
               .columns = matrices[0]->columns,
               .norm = norm,
               .inputs = &inputs,
               .matrices = matrices,
               .bias = bias,
               .accumulate = accumulate};
    int blocks = 0;
    for (int i = 0; i < count; i++) {
        job.width += matrices[i]->rows;
        blocks += ceil_div(matrices[i]->rows, BLOCK);
    }
    size_t sizes[2] = {plan_inputs(&job, &inputs, matrices, count, tokens)};
    void *parts[2];
    sizes[1] = job.private_bytes * context->threads;
    if (!context_scratch(context, 2, sizes, parts)) return false;
    place_inputs(&inputs, parts[0]);
    job.private = parts[1];
    for (int done = 0; done < tokens; done += PASS_TOKENS) {
        job.tokens = least(PASS_TOKENS, tokens - done);
        job.x = x + (size_t)done * job.columns;
        job.out = out + (size_t)done * job.width;
        begin_pass(&inputs, job.tokens);
        pool_run(context->pool, job.tokens, prepare_token, &job);
        pool_run(context->pool, blocks, linear_block, &job);
    }
    return true;
}

bool op_gated_mlp(Context *context, float *x, int tokens, Norm norm, const Matrix *gate,
                  const Matrix *up, const Matrix *down) {
    const Matrix *const gated[] = {gate, up};
    Inputs inputs, hidden;
    Job job = {.context = context,
               .columns = gate->columns,
               .norm = norm,
               .inputs = &inputs,
               .matrices = gated,
               .accumulate = true,
               .width = down->rows,
               .hidden = &hidden};
    size_t sizes[3];
    void *parts[3];
    sizes[0] = plan_inputs(&job, &inputs, gated, 2, tokens);
    sizes[1] = plan_inputs(&job, &hidden, &down, 1, tokens);
    sizes[2] = job.private_bytes * context->threads;
    if (!context_scratch(context, 3, sizes, parts)) return false;
    place_inputs(&inputs, parts[0]);
    place_inputs(&hidden, parts[1]);
    job.private = parts[2];
    for (int done = 0; done < tokens; done += PASS_TOKENS) {
        job.tokens = least(PASS_TOKENS, tokens - done);
        job.x = job.out = x + (size_t)done * job.columns;
        begin_pass(&inputs, job.tokens);
        begin_pass(&hidden, job.tokens);
        pool_run(context->pool, job.tokens, prepare_token, &job);
        pool_run(context->pool, ceil_div(gate->rows, BLOCK), gated_block, &job);
        Job second = job;
        second.inputs = &hidden;
        second.matrices = &down;
        pool_run(context->pool, ceil_div(down->rows, BLOCK), linear_block, &second);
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
