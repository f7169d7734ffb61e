/* Products with weights. A task is a panel or two, for all the tokens of a pass. */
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
static void size_input(Job *job, const Matrix *const matrices[], int count, int tokens, size_t sizes[]) {
    size_t blocks = (size_t)ceil_div(matrices[0]->columns, BLOCK);
    sizes[0] = sizes[1] = 0;
    for (int i = 0; i < count; i++) {
        if (is_float(matrices[i]->type->form)) sizes[0] = tokens * blocks * BLOCK * sizeof(float);
        else sizes[1] = tokens * blocks * sizeof(QuantBlock);
        size_t needed = matrices[i]->grid ? matrix_panel_scratch(matrices[i]) : blocks * BLOCK * sizeof(float);
        if (needed > job->private_bytes) job->private_bytes = (needed + 63) / 64 * 64;
    }
}

static Activations activations(int columns, const size_t sizes[], void *parts[]) {
    return (Activations){0, ceil_div(columns, BLOCK), sizes[0] ? parts[0] : NULL, sizes[1] ? parts[1] : NULL};
}

static void put_blocks(const Kernels *kernels, Activations *to, int token, int first, int count,
                       const float *values) {
    size_t at = (size_t)token * to->blocks + first;
    if (to->values) memcpy(to->values + at * BLOCK, values, sizeof(float) * BLOCK * count);
    if (to->quantised) kernels->quantise(values, count, to->quantised + at);
}

static void prepare_token(void *argument, int token, int thread) {
    Job *job = argument;
    const Kernels *kernels = job->context->kernels;
    const float *x = job->x + (size_t)token * job->columns;
    float *row = (float *)(job->private + thread * job->private_bytes);
    if (job->norm.weight) kernels->rms_norm(x, job->norm.weight, job->norm.eps, job->columns, row);
    else memcpy(row, x, sizeof(float) * job->columns);
    for (int i = job->columns; i % BLOCK; i++) row[i] = 0;
    put_blocks(kernels, &job->input, token, 0, job->input.blocks, row);
}

static void multiply_panel(const Job *job, const Matrix *matrix, int panel, int thread, float *out) {
    Panel weights = matrix_panel(matrix, panel, job->private + thread * job->private_bytes);
    job->context->kernels->multiply(matrix->type->form, &weights, &job->input, out);
    float unit = matrix->type->unit;
    for (int i = 0; unit != 1 && i < job->input.tokens * PANEL; i++) out[i] *= unit;
}

ALWAYS_INLINE void write_outputs(const Job *job, const float *restrict sums, int first, int rows) {
    for (int t = 0; t < job->input.tokens; t++, sums += PANEL) {
        float values[PANEL], *out = job->out + (size_t)t * job->width + first;
        memcpy(values, sums, sizeof values);
        for (int r = 0; job->bias && r < rows; r++) values[r] += job->bias[first + r];
        for (int r = 0; job->accumulate && r < rows; r++) values[r] += out[r];
        memcpy(out, values, sizeof(float) * rows);
    }
}

static void linear_panel(void *argument, int panel, int thread) {
    const Job *job = argument;
    const Matrix *const *matrix = job->matrices;
    int first = 0;
    for (; panel >= ceil_div((*matrix)->rows, PANEL); matrix++) {
        panel -= ceil_div((*matrix)->rows, PANEL);
        first += (*matrix)->rows;
    }
    _Alignas(64) float sums[PANEL_ROOM * PANEL];
    multiply_panel(job, *matrix, panel, thread, sums);
    int rows = (*matrix)->rows - panel * PANEL;
    if (rows >= PANEL) write_outputs(job, sums, first + panel * PANEL, PANEL);
    else write_outputs(job, sums, first + panel * PANEL, rows);
}

/* One block of down's input: two panels of gate and of up. */
static void gated_block(void *argument, int block, int thread) {
    Job *job = argument;
    const Kernels *kernels = job->context->kernels;
    int tokens = job->input.tokens;
    int panels = least(2, ceil_div(job->matrices[0]->rows, PANEL) - 2 * block);
    _Alignas(64) float sums[2][2][PANEL_ROOM * PANEL];
    for (int m = 0; m < 2; m++)
        for (int p = 0; p < panels; p++)
            multiply_panel(job, job->matrices[m], 2 * block + p, thread, sums[m][p]);
    for (int p = 0; p < panels; p++) kernels->swiglu(sums[0][p], sums[1][p], tokens * PANEL);
    if (panels == 1) memset(sums[0][1], 0, sizeof(float) * PANEL * tokens);
    for (int t = 0; t < tokens; t++) {
        _Alignas(64) float values[BLOCK];
        for (int p = 0; p < 2; p++) memcpy(values + p * PANEL, sums[0][p] + t * PANEL, sizeof values / 2);
        put_blocks(kernels, &job->hidden, t, block, 1, values);
    }
}

bool op_linear(Context *context, const float *x, int tokens, Norm norm,
               const Matrix *const matrices[], int count, const float *bias, bool accumulate,
               float *out) {
    Job job = {.context = context, .columns = matrices[0]->columns, .norm = norm,
               .matrices = matrices, .bias = bias, .accumulate = accumulate};
    int panels = 0;
    for (int i = 0; i < count; i++) {
        job.width += matrices[i]->rows;
        panels += ceil_div(matrices[i]->rows, PANEL);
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
        pool_run(context->pool, panels, linear_panel, &job);
    }
    return true;
}

bool op_gated_mlp(Context *context, float *x, int tokens, Norm norm, const Matrix *gate,
                  const Matrix *up, const Matrix *down) {
    const Matrix *const gated[] = {gate, up};
    Job job = {.context = context, .columns = gate->columns, .norm = norm, .matrices = gated,
               .accumulate = true, .width = down->rows};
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
        pool_run(context->pool, ceil_div(down->rows, PANEL), linear_panel, &second);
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
