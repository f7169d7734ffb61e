#include "product.h"

#include <string.h>

static const Activations *input_for(const Inputs *inputs, const Matrix *matrix) {
    for (int i = 0; i < inputs->count; i++)
        if (same_input(inputs->kinds[i].form, matrix->type->form)) return &inputs->kinds[i];
    return NULL;
}

static size_t row_bytes(const Activations *x) {
    if (is_float(x->form)) return float_stride(x->blocks) * BLOCK * sizeof(float);
    return x->blocks * sizeof(QuantBlock);
}

static size_t input_bytes(const Activations *x) {
    return (x->tokens * row_bytes(x) + 63) / 64 * 64;
}

size_t plan_inputs(Inputs *inputs, const Matrix *const matrices[], int count, int tokens,
                   size_t *private_bytes) {
    int blocks = ceil_div(matrices[0]->columns, BLOCK);
    size_t bytes = 0;
    inputs->count = 0;
    size_t row = blocks * BLOCK * sizeof(float);
    if (row > *private_bytes) *private_bytes = row;
    for (int i = 0; i < count; i++) {
        if (input_for(inputs, matrices[i])) continue;
        Activations *kind = &inputs->kinds[inputs->count++];
        *kind = (Activations){.form = matrices[i]->type->form, .tokens = tokens, .blocks = blocks};
        bytes += input_bytes(kind);
    }
    return bytes;
}

void place_inputs(Inputs *inputs, uint8_t *memory) {
    for (int i = 0; i < inputs->count; memory += input_bytes(&inputs->kinds[i++]))
        inputs->kinds[i].values = (float *)memory;
}

/* Puts `count` blocks of values from a token's block `block` on: along its row, or down a column.
 */
static void put_blocks(const Kernels *kernels, const Inputs *inputs, int token, int block,
                       bool is_column, int count, const float *values) {
    for (const Activations *to = inputs->kinds; to < inputs->kinds + inputs->count; to++) {
        size_t row = is_float(to->form) ? float_stride(to->blocks) : (size_t)to->blocks;
        size_t first = token * row + block, stride = is_column ? row : 1;
        if (!is_float(to->form))
            kernels->quantise(to->form, values, count, to->quantised + first, stride);
        for (int i = 0; is_float(to->form) && i < count; i++)
            memcpy(to->values + (first + i * stride) * BLOCK, values + i * BLOCK,
                   sizeof(float) * BLOCK);
    }
}

void put_row(const Kernels *kernels, const Inputs *inputs, int token, Source source, size_t number,
             int columns, Norm norm, uint8_t *scratch) {
    int blocks = inputs->kinds[0].blocks;
    if (source.packed) {
        for (const Activations *to = inputs->kinds; to < inputs->kinds + inputs->count; to++)
            kernels->unpack(to->form, source.packed + number * blocks, blocks,
                            to->quantised + (size_t)token * blocks);
        return;
    }
    const float *x = source.floats + number * columns;
    if (norm.weight || columns % BLOCK) {
        float *row = (float *)scratch;
        if (norm.weight) kernels->rms_norm(x, norm.weight, norm.eps, columns, row);
        else memcpy(row, x, sizeof(float) * columns);
        for (int i = columns; i % BLOCK; i++) row[i] = 0;
        x = row;
    }
    put_blocks(kernels, inputs, token, 0, false, blocks, x);
}

void put_column(const Kernels *kernels, const Inputs *inputs, int block, int first, int tokens,
                const float *values) {
    put_blocks(kernels, inputs, first, block, true, tokens, values);
}

void multiply_rows(const Kernels *kernels, const Matrix *matrix, const float *bias, int block,
                   Tokens x, Sums *sums) {
    Activations input = *input_for(x.inputs, matrix);
    input.values = (float *)((uint8_t *)input.values + x.first * row_bytes(&input));
    input.tokens = x.tokens;
    input.rows = x.rows;
    float *out = sums->values, unit = matrix->type->unit;
    memset(out, 0, sizeof(float) * BLOCK * (x.tokens == 1 ? 1 : x.tokens + SPARE_TOKENS));
    Panel panels[2];
    matrix_panels(matrix, block, panels);
    kernels->multiply(matrix->type->form, panels, &input, out);
    for (int i = 0; unit != 1 && i < x.tokens * BLOCK; i++) out[i] *= unit;
    for (int t = 0; panels->row_scales && t < x.tokens; t++)
        for (int r = 0; r < BLOCK; r++) out[t * BLOCK + r] *= panels->row_scales[r];
    for (int t = 0, rows = least(matrix->rows - block * BLOCK, BLOCK); bias && t < x.tokens; t++)
        for (int r = 0; r < rows; r++) out[t * BLOCK + r] += bias[block * BLOCK + r];
}

void gate_rows(const Kernels *kernels, const Mlp *mlp, Activation activation, int block, Tokens x,
               Sums *sums) {
    Sums up;
    multiply_rows(kernels, mlp->matrices[GATE], mlp->biases[GATE], block, x, sums);
    if (activation.kind != RELU2)
        multiply_rows(kernels, mlp->matrices[UP], mlp->biases[UP], block, x, &up);
    kernels->activate(activation, sums->values, up.values, x.tokens * BLOCK);
}
