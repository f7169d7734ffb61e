/* The weight types, and how their rows become panels. */
#pragma once

#include "kernels.h"

typedef struct {
    const char *name;
    FormId form;
    int columns, bytes; /* of one stored block */
    float unit;         /* a power of two that multiplies every weight */
    Affine affine;      /* if its form is */
} WeightType;

const WeightType *weight_type(const char *name); /* NULL if unknown */

typedef struct {
    const WeightType *type;
    int rows, columns;
    uint8_t *data;
    const uint32_t *points; /* of its grid, as forms.h has them; NULL for most types */
} Matrix;

size_t stored_row_bytes(const Matrix *matrix);
size_t matrix_bytes(const Matrix *matrix);

/* Fills rows [first, first + count) from stored ones: whole panels, or up to the last row, which
 * brings the padding. */
void matrix_load(const Kernels *kernels, const Matrix *matrix, int first, int count,
                 const uint8_t *stored);

/* The layout of a GPU's panel, which gpu/src/weights.h describes. */
typedef struct {
    int block_bytes, header_bytes, chunk_blocks;
} GpuLayout;

GpuLayout gpu_layout(const WeightType *type);
size_t gpu_matrix_bytes(const Matrix *matrix);

/* All of a matrix's stored rows become such panels in its data. False if memory is short. */
bool gpu_matrix_load(const Kernels *kernels, const Matrix *matrix, const uint8_t *stored);

/* The panels of rows 32 * pair onwards. */
void matrix_panels(const Matrix *matrix, int pair, Panel out[2]);
