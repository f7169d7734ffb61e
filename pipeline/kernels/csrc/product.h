/* The steps that every op with weights is made of. A task is 32 rows, which are two panels. */
#pragma once

#include "ops.h"

/* The same rows, once for each way in which some matrices read them. */
typedef struct {
    int count;
    Activations kinds[MAX_STACKED];
} Inputs;

/* Lists what these matrices read, and returns the bytes that `tokens` rows of it need. Raises
 * *private_bytes to what one thread needs as scratch for put_row. */
size_t plan_inputs(Inputs *inputs, const Matrix *const matrices[], int count, int tokens,
                   size_t *private_bytes);
void place_inputs(Inputs *inputs, uint8_t *memory);

/* Row `token` of the inputs becomes the norm of row `row` of x. */
void put_row(const Kernels *kernels, const Inputs *inputs, int token, Source x, size_t row,
             int columns, Norm norm, uint8_t *scratch);

/* Block `block` of `tokens` rows, from row `first` on, becomes values[token][BLOCK]. */
void put_column(const Kernels *kernels, const Inputs *inputs, int block, int first, int tokens,
                const float *values);

/* Up to PASS_TOKENS rows of some inputs: those listed in `rows`, or else those from `first` on. */
typedef struct {
    const Inputs *inputs;
    int first, tokens;
    const int32_t *rows;
} Tokens;

typedef struct {
    _Alignas(64) float values[(PASS_TOKENS + SPARE_TOKENS) * BLOCK];
} Sums;

/* sums[token][32] = rows [32 * block, 32 * block + 32) times each token, plus their part of the
 * matrix's `bias` unless that is NULL. 0 past the last row. */
void multiply_rows(const Kernels *kernels, const Matrix *matrix, const float *bias, int block,
                   Tokens x, Sums *sums);

/* The same for the first half of a gated MLP. */
void gate_rows(const Kernels *kernels, const Mlp *mlp, Activation activation, int block, Tokens x,
               Sums *sums);
