/* The weight types of GGUF files, and how their rows become panels. */
#pragma once

#include "kernels.h"

/* One row's chunk of a grid type, taken apart into the fields that its form names. */
typedef struct {
    uint8_t codes[8 * BLOCK];
    uint8_t header[2];
    uint8_t sub[16]; /* per group */
} Fields;

typedef struct {
    const char *name;
    FormId form;
    int columns, bytes;                                                   /* of one stored block */
    void (*parse)(const uint8_t *block, const int8_t *grid, Fields *out); /* if it has a grid */
    float unit;     /* a power of two that multiplies every weight */
    int grid_bytes; /* Codes that index a grid would grow if repacked, so they stay as stored, and
                       each panel is repacked when it is used. 0 for the other types. */
} WeightType;

const WeightType *weight_type(const char *name); /* NULL if unknown */

typedef struct {
    const WeightType *type;
    int rows, columns;
    uint8_t *data;
    const int8_t *grid;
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

/* The bytes of scratch that matrix_panels needs, and the panels of rows 32 * pair onwards. */
size_t matrix_scratch(const Matrix *matrix);
void matrix_panels(const Matrix *matrix, int pair, uint8_t *scratch, Panel out[2]);
