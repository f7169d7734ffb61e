/* How weights lie in memory.
 *
 * A matrix is an even number of panels of 16 rows. Within a panel the rows are interleaved, so that
 * each vector lane owns one row and no sum ever crosses lanes. Columns come in blocks of 32.
 *
 * Every quantised type reduces to a form, in which weight = scale * value + offset, with an
 * unsigned value, and one scale and offset per group of columns:
 *
 *     block:   `bits` planes of [16 rows][4 bytes], then a tail for each group
 *     header:  the rest of the scales, for a chunk of 1, 2, 4 or 8 blocks
 *
 * A block has 8 steps of 4 columns, and byte j of a row belongs to column j of a step. The low
 * 8, 4, 2 or 1 bits of the steps' codes fill the first planes, from bit 0 up; any higher bits fill
 * the other planes in the same way.
 *
 * The codes of IQ1 to IQ3 would grow in that form, so a grid form keeps what is stored: indices
 * into a grid of points, each the sizes of 4 or 8 weights, and signs. A word of the grid is a point
 * as 3-bit codes, laid out as in a 4-bit plane, and a weight's sign is the fourth bit of its code.
 *
 *     block:   planes of the indices' low bytes; a plane of signs, unless they are deltas; for each
 *              row, the indices' high bits; for each row, a byte of scales, 4 bits each
 *
 * Bit i of a nibble in the plane of signs is for that nibble of the i-th eight columns. Where only
 * seven signs are stored, the top nibble takes the place of the high bits, or else of the scale.
 *
 * TQ1_0 would grow too. It has five codes in a byte, across blocks, so all of a chunk is in its
 * header: 13 planes of the bytes as they are stored, and the f16 scale.
 *
 * A float block is [column][16 rows], padded with zeros.
 *
 * One core reads four streams of memory much faster than one. So a matrix's blocks are dealt in
 * turn to four stripes (a float block gives a quarter to each), and its headers follow those.
 * Last comes a float for each row, if the form scales whole rows.
 */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#define ALWAYS_INLINE static inline __attribute__((always_inline))
#define UNROLLED_FOR _Pragma("GCC unroll 32") for
#define PAIRED_FOR _Pragma("GCC unroll 2") for
#define ROLLED_FOR _Pragma("GCC unroll 1") for

enum { PANEL = 16, BLOCK = 32, STEPS = 8, PLANE = 64, STRIPES = 4 };

/* Each field below is an array of 16, one per row. Unless said, offset = -zero * scale. */
typedef enum {
    HALF,        /* header: f16 scale */
    HALF_OFFSET, /* header: f16 scale, f16 offset */
    POWER,       /* header: u8 exponent of the scale */
    SUB,         /* header: f16 d. Tail: i8 s. scale = d * s */
    SUB_MIN,     /* header: f16 d, f16 e. Tail: u8 s, u8 m. scale = d * s, offset = -e * m */
    SUB_MIN4,    /* the same, with s and m in the low and high half of one byte */
    AFFINE,      /* header: as its Affine says */
    E4M3,        /* header: 2 u8, which are bits 20 to 27 of each group's f32 scale * 2^-117 */
    TRITS,       /* header: all of TQ1_0's chunk */
    PLAIN,       /* tail: f32 scale, f32 -ROUNDER * scale, and f32 offset unless there is a zero */
    PLAIN_LONG,  /* the same, where a scale may have too many bits for that product to be exact */
} Scaling;

/* Many types differ only in this, which is read once a chunk. So they share a form and its code. */
typedef struct {
    int span; /* a chunk has 1 << span blocks */
    enum { SCALE_F32, SCALE_F16, SCALE_BF16 } scale;
    enum {
        MIDDLE, /* nothing follows the scale, and offset = -middle * scale */
        ZEROS,  /* a u8 follows, in the place of `middle` */
        BIASES, /* the offset follows, in the scale's type */
    } offset;
    float middle;
} Affine;

typedef struct {
    int columns;   /* of a point; 0 if the form has no grid */
    int high_bits; /* of an index, past its first 8 */
    enum {
        DELTA_BY_BLOCK, /* IQ1 moves -1, 0 and 1 up or down. After the high bits: scale, sign */
        DELTA_BY_POINT, /* the sign follows each index's high bits */
        SEVEN_SIGNS,    /* the eighth makes their parity even */
        EIGHT_SIGNS,
    } signs;
    int halved; /* 1 if the values are half the grid's, and the scales double */
} Grid;

typedef struct {
    int bits;  /* of a code */
    int range; /* bits of a value */
    int group; /* columns that share a scale: 16 or 32 */
    Scaling scaling;
    int zero;             /* the value that stands for a weight of 0 */
    const uint8_t *table; /* code -> value, or NULL where they are the same */
    Grid grid;
    Affine affine; /* the one part that is not a constant of the kernels */
} Form;

static const uint8_t IQ4_VALUES[16] = {1,   24,  45,  63,  79,  93,  106, 118,
                                       129, 141, 153, 166, 181, 197, 217, 241};
static const uint8_t FP4_VALUES[16] = {12, 13, 14, 15, 16, 18, 20, 24, 12, 11, 10, 9, 8, 6, 4, 0};

static const uint8_t IQ1_VALUES[16] = {2, 10, 18, [8] = 0, 8, 16};
static const uint8_t IQ2_VALUES[16] = {51, 68, 86, [8] = 35, 18, 0};
static const uint8_t IQ3_XXS_VALUES[16] = {33, 37, 41, 45, 49, 53, 57, 62,
                                           29, 25, 21, 17, 13, 9,  5,  0};
static const uint8_t IQ3_S_VALUES[16] = {16, 18, 20, 22, 24, 26, 28, 30, 14, 12, 10, 8, 6, 4, 2, 0};

#define EACH_GRID_FORM(X)                                                 \
    X(IQ1_S, 4, 5, 32, SUB, 9, IQ1_VALUES, {8, 3, DELTA_BY_BLOCK, 0})     \
    X(IQ1_M, 4, 5, 16, SUB, 9, IQ1_VALUES, {8, 3, DELTA_BY_POINT, 0})     \
    X(IQ2_XXS, 4, 7, 32, SUB, 43, IQ2_VALUES, {8, 0, SEVEN_SIGNS, 0})     \
    X(IQ2_XS, 4, 7, 16, SUB, 43, IQ2_VALUES, {8, 1, SEVEN_SIGNS, 0})      \
    X(IQ2_S, 4, 7, 16, SUB, 43, IQ2_VALUES, {8, 2, EIGHT_SIGNS, 0})       \
    X(IQ3_XXS, 4, 6, 32, SUB, 31, IQ3_XXS_VALUES, {4, 0, SEVEN_SIGNS, 1}) \
    X(IQ3_S, 4, 5, 32, SUB, 15, IQ3_S_VALUES, {4, 1, EIGHT_SIGNS, 0})

#define EACH_FORM(X)                                \
    X(Q4_0, 4, 4, 32, HALF, 8, NULL, {0})           \
    X(Q4_1, 4, 4, 32, HALF_OFFSET, 0, NULL, {0})    \
    X(Q5_0, 5, 5, 32, HALF, 16, NULL, {0})          \
    X(Q5_1, 5, 5, 32, HALF_OFFSET, 0, NULL, {0})    \
    X(Q8_0, 8, 8, 32, HALF, 128, NULL, {0})         \
    X(Q2_K, 2, 2, 16, SUB_MIN4, 0, NULL, {0})       \
    X(Q3_K, 3, 3, 16, SUB, 4, NULL, {0})            \
    X(Q4_K, 4, 4, 32, SUB_MIN, 0, NULL, {0})        \
    X(Q5_K, 5, 5, 32, SUB_MIN, 0, NULL, {0})        \
    X(Q6_K, 6, 6, 16, SUB, 32, NULL, {0})           \
    X(IQ4_NL, 4, 8, 32, HALF, 128, IQ4_VALUES, {0}) \
    X(IQ4_XS, 4, 8, 32, SUB, 128, IQ4_VALUES, {0})  \
    X(MXFP4, 4, 5, 32, POWER, 12, FP4_VALUES, {0})  \
    X(NVFP4, 4, 5, 16, E4M3, 12, FP4_VALUES, {0})   \
    X(INT1, 1, 1, 32, AFFINE, 0, NULL, {0})         \
    X(INT2, 2, 2, 32, AFFINE, 0, NULL, {0})         \
    X(INT4, 4, 4, 32, AFFINE, 0, NULL, {0})         \
    X(INT8, 8, 8, 32, AFFINE, 0, NULL, {0})         \
    X(TQ1_0, 2, 2, 32, TRITS, 1, NULL, {0})         \
    EACH_GRID_FORM(X)

#define X(name, ...) FORM_##name,
typedef enum { EACH_FORM(X) FORM_F32, FORM_F16, FORM_BF16 } FormId;
#undef X

#define X(name, ...) {__VA_ARGS__, {0}},
static const Form FORMS[] = {EACH_FORM(X)};
#undef X

ALWAYS_INLINE int ceil_div(int n, int unit) { return (n + unit - 1) / unit; }
ALWAYS_INLINE int round_up(int n, int unit) { return ceil_div(n, unit) * unit; }
ALWAYS_INLINE int least(int a, int b) { return a < b ? a : b; }
ALWAYS_INLINE int most(int a, int b) { return a > b ? a : b; }

ALWAYS_INLINE bool is_float(FormId id) { return id >= FORM_F32; }
ALWAYS_INLINE int float_bytes(FormId id) { return id == FORM_F32 ? 4 : 2; }

/* Whether two forms multiply the same Activations. */
ALWAYS_INLINE bool same_input(FormId a, FormId b) {
    if (is_float(a) || is_float(b)) return is_float(a) && is_float(b);
    return FORMS[a].zero == FORMS[b].zero && FORMS[a].group == FORMS[b].group;
}

ALWAYS_INLINE bool has_grid(FormId id) { return !is_float(id) && FORMS[id].grid.columns; }
ALWAYS_INLINE int grid_points(FormId id) {
    return has_grid(id) ? 256 << FORMS[id].grid.high_bits : 0;
}
ALWAYS_INLINE int index_planes(Grid g) { return 8 / g.columns; }
ALWAYS_INLINE bool has_sign_plane(Grid g) { return g.signs >= SEVEN_SIGNS; }

/* For each row of a grid form's block. */
ALWAYS_INLINE int high_bytes(Grid g) { return !has_sign_plane(g) ? 2 : g.signs == EIGHT_SIGNS; }
ALWAYS_INLINE int scale_bytes(Form f) { return f.group < BLOCK || f.grid.signs == EIGHT_SIGNS; }

ALWAYS_INLINE int low_bits(Form f) { return f.bits >= 8 ? 8 : f.bits >= 4 ? 4 : least(f.bits, 2); }

ALWAYS_INLINE bool is_plain(Form f) { return f.scaling >= PLAIN; }
ALWAYS_INLINE bool scales_rows(FormId id) { return !is_float(id) && FORMS[id].scaling == E4M3; }

/* For each row of an affine header. */
ALWAYS_INLINE int scale_size(Affine a) { return a.scale == SCALE_F32 ? 4 : 2; }
ALWAYS_INLINE int offset_size(Affine a) {
    return a.offset == BIASES ? scale_size(a) : a.offset == ZEROS;
}

ALWAYS_INLINE int chunk_span(Form f) {
    static const int span[PLAIN_LONG + 1] = {[SUB] = 3, [SUB_MIN] = 3, [SUB_MIN4] = 3, [TRITS] = 3};
    return f.scaling == AFFINE ? f.affine.span : span[f.scaling];
}

ALWAYS_INLINE int chunk_blocks(Form f) { return 1 << chunk_span(f); }

ALWAYS_INLINE int header_bytes(Form f) {
    static const int row[PLAIN_LONG + 1] = {
        [HALF] = 2,    [HALF_OFFSET] = 4, [POWER] = 1, [SUB] = 2,
        [SUB_MIN] = 4, [SUB_MIN4] = 4,    [E4M3] = 2,  [TRITS] = 54};
    if (f.scaling == AFFINE) return PANEL * (scale_size(f.affine) + offset_size(f.affine));
    return PANEL * row[f.scaling];
}

ALWAYS_INLINE int tail_bytes(Form f) {
    static const int row[] = {
        [SUB] = 1, [SUB_MIN] = 2, [SUB_MIN4] = 1, [PLAIN] = 8, [PLAIN_LONG] = 8};
    return PANEL * (row[f.scaling] + (is_plain(f) && !f.zero ? 4 : 0));
}

ALWAYS_INLINE int block_bytes(Form f) {
    Grid g = f.grid;
    if (f.scaling == TRITS) return 0;
    if (!g.columns) return f.bits * PLANE + BLOCK / f.group * tail_bytes(f);
    return (index_planes(g) + has_sign_plane(g)) * PLANE + (high_bytes(g) + scale_bytes(f)) * PANEL;
}

typedef struct {
    uint8_t *stripes, *headers; /* of the whole matrix */
    size_t stripe_bytes;
    size_t first;           /* the number of this panel's first block in the matrix */
    const uint32_t *points; /* of a grid form */
    float *row_scales;      /* from this panel's on; NULL unless the form scales whole rows */
    Affine affine;
} Panel;

ALWAYS_INLINE uint8_t *block_at(Form f, Panel p, int block) {
    size_t n = p.first + (size_t)block;
    return p.stripes + n % STRIPES * p.stripe_bytes + n / STRIPES * block_bytes(f);
}

ALWAYS_INLINE uint8_t *header_at(Form f, Panel p, int block) {
    return p.headers + ((p.first + (size_t)block) >> chunk_span(f)) * header_bytes(f);
}

/* The blocks from one token's floats to the next one's. An odd number keeps the rows of a tile in
 * different sets of the first-level cache. */
ALWAYS_INLINE size_t float_stride(int blocks) { return (size_t)blocks | 1; }

/* Column `column` of a block, for weights of `size` bytes. */
ALWAYS_INLINE uint8_t *floats_at(int size, Panel p, int block, int column) {
    const size_t run = BLOCK / STRIPES;
    size_t n = (p.first + (size_t)block) * run + column % run;
    return p.stripes + column / run * p.stripe_bytes + n * PANEL * size;
}
