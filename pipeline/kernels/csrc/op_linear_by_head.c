/* A product in which each head has its own rows of the matrix. A task is a head, for all tokens. */
#include <string.h>

#include "op_attend.h"
#include "product.h"

typedef struct {
    const Kernels *kernels;
    const Matrix *matrix;
    const float *x;
    float *out;
    int tokens, heads, carried, out_heads;
    Inputs plan;
    uint8_t *inputs, *private; /* for each thread; its inputs are a pass of one head */
    size_t input_bytes, private_bytes;
} Job;

static void head_pass(const Job *job, int head, int done, int tokens, int thread) {
    const Matrix *matrix = job->matrix;
    int rows = matrix->rows / job->heads, first = head * rows;
    size_t x_head = (size_t)(matrix->columns + job->carried), x_row = x_head * job->heads;
    size_t out_head = (size_t)(rows + job->carried), out_row = out_head * job->out_heads;
    const float *x = job->x + done * x_row + head * x_head;
    float *out = job->out + done * out_row + head * out_head;
    uint8_t *scratch = job->private + thread * job->private_bytes;
    Inputs inputs = job->plan;
    place_inputs(&inputs, job->inputs + thread * job->input_bytes);
    for (int t = 0; t < tokens; t++, x += x_row) {
        put_row(job->kernels, &inputs, t, (Source){x, NULL}, 0, matrix->columns, (Norm){0},
                scratch);
        memcpy(out + t * out_row + rows, x + matrix->columns, sizeof(float) * job->carried);
    }
    /* A block of rows that two heads share is multiplied for each of them. */
    for (int block = first / BLOCK; block * BLOCK < first + rows; block++) {
        Sums sums;
        Tokens pass = {.inputs = &inputs, .tokens = tokens};
        multiply_rows(job->kernels, matrix, NULL, block, pass, &sums);
        int base = block * BLOCK - first, end = least(base + BLOCK, rows);
        for (int t = 0; t < tokens; t++)
            for (int r = most(base, 0); r < end; r++)
                out[t * out_row + r] = sums.values[t * BLOCK + r - base];
    }
}

static void head_task(void *argument, int head, int thread) {
    const Job *job = argument;
    for (int done = 0; done < job->tokens; done += PASS_TOKENS)
        head_pass(job, head, done, least(PASS_TOKENS, job->tokens - done), thread);
}

bool op_linear_by_head(Context *context, const float *x, int tokens, const Matrix *matrix,
                       int heads, int carried, const float *last, float *out) {
    size_t each = (size_t)(matrix->rows / heads + carried);
    for (size_t t = 0; last && t < (size_t)tokens; t++)
        memcpy(out + (t * (heads + 1) + heads) * each, last + t * each, sizeof(float) * each);
    Job job = {.kernels = context->kernels,
               .matrix = matrix,
               .x = x,
               .out = out,
               .tokens = tokens,
               .heads = heads,
               .carried = carried,
               .out_heads = heads + (last != NULL)};
    job.input_bytes =
        plan_inputs(&job.plan, &matrix, 1, least(tokens, PASS_TOKENS), &job.private_bytes);
    size_t sizes[] = {job.input_bytes * context->threads, job.private_bytes * context->threads};
    void *parts[2];
    if (!context_scratch(context, 2, sizes, parts)) return false;
    job.inputs = parts[0];
    job.private = parts[1];
    pool_run(context->pool, heads, head_task, &job);
    return true;
}
