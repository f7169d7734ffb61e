/* A product in which each head has its own rows of the matrix. A task is a head, for all tokens. */
#include <string.h>

#include "op_attend.h"

typedef struct {
    const Kernels *kernels;
    const Matrix *matrix;
    const float *x;
    float *out;
    int tokens, heads, carried, out_heads;
    uint8_t *inputs,
        *panels; /* for each thread: a pass of one head's input, and a row or two panels */
    size_t input_bytes, panel_bytes;
} Job;

static void put_input(const Job *job, const float *x, int token, float *row,
                      const Activations *to) {
    size_t columns = (size_t)job->matrix->columns, padded = (size_t)to->blocks * BLOCK;
    if (is_float(to->form)) row = to->values + token * padded;
    memcpy(row, x, sizeof(float) * columns);
    memset(row + columns, 0, sizeof(float) * (padded - columns));
    if (!is_float(to->form))
        job->kernels->quantise(to->form, row, to->blocks, to->quantised + token * to->blocks, 1);
}

static void head_pass(const Job *job, int head, int done, int tokens, int thread) {
    const Matrix *matrix = job->matrix;
    int rows = matrix->rows / job->heads, first = head * rows;
    size_t x_head = (size_t)(matrix->columns + job->carried), x_row = x_head * job->heads;
    size_t out_head = (size_t)(rows + job->carried), out_row = out_head * job->out_heads;
    const float *x = job->x + done * x_row + head * x_head;
    float *out = job->out + done * out_row + head * out_head;
    uint8_t *scratch = job->panels + thread * job->panel_bytes;
    Activations input = {matrix->type->form,
                         tokens,
                         ceil_div(matrix->columns, BLOCK),
                         .values = (float *)(job->inputs + thread * job->input_bytes)};
    for (int t = 0; t < tokens; t++) {
        put_input(job, x + t * x_row, t, (float *)scratch, &input);
        memcpy(out + t * out_row + rows, x + t * x_row + matrix->columns,
               sizeof(float) * job->carried);
    }
    /* A block of rows that two heads share is multiplied for each of them. */
    for (int block = first / BLOCK; block * BLOCK < first + rows; block++) {
        _Alignas(64) float sums[(PASS_TOKENS + SPARE_TOKENS) * BLOCK];
        memset(sums, 0, sizeof(float) * BLOCK * (tokens + SPARE_TOKENS));
        Panel panels[2];
        matrix_panels(matrix, block, scratch, panels);
        job->kernels->multiply(input.form, panels, &input, sums);
        int base = block * BLOCK - first, end = least(base + BLOCK, rows);
        float unit = matrix->type->unit;
        for (int t = 0; t < tokens; t++)
            for (int r = most(base, 0); r < end; r++)
                out[t * out_row + r] = sums[t * BLOCK + r - base] * unit;
    }
}

static void head_task(void *argument, int head, int thread) {
    const Job *job = argument;
    for (int done = 0; done < job->tokens; done += PASS_TOKENS)
        head_pass(job, head, done, least(PASS_TOKENS, job->tokens - done), thread);
}

bool op_linear_by_head(Context *context, const float *x, int tokens, const Matrix *matrix,
                       int heads, int carried, int out_heads, float *out) {
    size_t row = sizeof(float) * round_up(matrix->columns, BLOCK); /* quantised, it is smaller */
    Job job = {context->kernels,
               matrix,
               x,
               out,
               tokens,
               heads,
               carried,
               out_heads,
               .input_bytes = row * least(tokens, PASS_TOKENS),
               .panel_bytes = matrix->grid ? matrix_scratch(matrix) : row};
    size_t sizes[] = {job.input_bytes * context->threads, job.panel_bytes * context->threads};
    void *parts[2];
    if (!context_scratch(context, 2, sizes, parts)) return false;
    job.inputs = parts[0];
    job.panels = parts[1];
    pool_run(context->pool, heads, head_task, &job);
    return true;
}
