/* How weights lie in memory.
 *
 * A matrix is an even number of panels of 16 rows. Within a panel the rows are interleaved, so that
 * each vector lane owns one row and no sum ever crosses lanes. Columns come in blocks of 32.
 *
 * Every quantised type reduces to a form, in which weight = scale * value + offset, with an
 * unsigned value, and one scale and offset per group of columns:
 *
 *     block:   `bits` planes of [16 rows][4 bytes], then a tail for each group
 *     header:  the rest of the scales, for a chunk of 1 or 8 blocks
 *
 * A block has 8 steps of 4 columns, and byte j of a row belongs to column j of a step. The low
 * 8, 4 or 2 bits of the steps' codes fill the first planes, from bit 0 up; any higher bits fill the
 * other planes in the same way.
 *
 * A float block is [column][16 rows], padded with zeros.
 *
 * One core reads four streams of memory much faster than one. So a matrix's blocks are dealt in
 * turn to four stripes (a float block gives a quarter to each), and its headers follow those.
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
    PLAIN,       /* tail: f32 scale, f32 -ROUNDER * scale, and f32 offset unless there is a zero */
} Scaling;

typedef struct {
    int bits;  /* of a stored code */
    int range; /* bits of a value */
    int group; /* columns that share a scale: 16 or 32 */
    Scaling scaling;
    int zero;             /* the value that stands for a weight of 0 */
    const uint8_t *table; /* code -> value, or NULL where they are the same */
} Form;

static const uint8_t IQ4_VALUES[16] = {1,   24,  45,  63,  79,  93,  106, 118,
                                       129, 141, 153, 166, 181, 197, 217, 241};
static const uint8_t FP4_VALUES[16] = {12, 13, 14, 15, 16, 18, 20, 24, 12, 11, 10, 9, 8, 6, 4, 0};

#define EACH_FORM(X)                           \
    X(Q4_0, 4, 4, 32, HALF, 8, NULL)           \
    X(Q4_1, 4, 4, 32, HALF_OFFSET, 0, NULL)    \
    X(Q5_0, 5, 5, 32, HALF, 16, NULL)          \
    X(Q5_1, 5, 5, 32, HALF_OFFSET, 0, NULL)    \
    X(Q8_0, 8, 8, 32, HALF, 128, NULL)         \
    X(Q2_K, 2, 2, 16, SUB_MIN4, 0, NULL)       \
    X(Q3_K, 3, 3, 16, SUB, 4, NULL)            \
    X(Q4_K, 4, 4, 32, SUB_MIN, 0, NULL)        \
    X(Q5_K, 5, 5, 32, SUB_MIN, 0, NULL)        \
    X(Q6_K, 6, 6, 16, SUB, 32, NULL)           \
    X(IQ4_NL, 4, 8, 32, HALF, 128, IQ4_VALUES) \
    X(IQ4_XS, 4, 8, 32, SUB, 128, IQ4_VALUES)  \
    X(MXFP4, 4, 5, 32, POWER, 12, FP4_VALUES)  \
    X(GRID, 8, 8, 16, SUB, 128, NULL)

#define X(name, ...) FORM_##name,
typedef enum { EACH_FORM(X) FORM_F32, FORM_F16, FORM_BF16 } FormId;
#undef X

#define X(name, ...) {__VA_ARGS__},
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

ALWAYS_INLINE int low_bits(Form f) { return f.bits >= 8 ? 8 : f.bits >= 4 ? 4 : 2; }

ALWAYS_INLINE int chunk_blocks(Form f) {
    return f.scaling == SUB || f.scaling == SUB_MIN || f.scaling == SUB_MIN4 ? 8 : 1;
}

ALWAYS_INLINE int header_bytes(Form f) {
    static const int row[] = {[HALF] = 2,    [HALF_OFFSET] = 4, [POWER] = 1, [SUB] = 2,
                              [SUB_MIN] = 4, [SUB_MIN4] = 4,    [PLAIN] = 0};
    return PANEL * row[f.scaling];
}

ALWAYS_INLINE int tail_bytes(Form f) {
    static const int row[] = {[SUB] = 1, [SUB_MIN] = 2, [SUB_MIN4] = 1, [PLAIN] = 8};
    return PANEL * (row[f.scaling] + (f.scaling == PLAIN && !f.zero ? 4 : 0));
}

ALWAYS_INLINE int block_bytes(Form f) { return f.bits * PLANE + BLOCK / f.group * tail_bytes(f); }

typedef struct {
    uint8_t *stripes, *headers; /* of the whole matrix */
    size_t stripe_bytes;
    size_t first; /* the number of this panel's first block in the matrix */
} Panel;

ALWAYS_INLINE uint8_t *block_at(Form f, Panel p, int block) {
    size_t n = p.first + (size_t)block;
    return p.stripes + n % STRIPES * p.stripe_bytes + n / STRIPES * block_bytes(f);
}

ALWAYS_INLINE uint8_t *header_at(Form f, Panel p, int block) {
    return p.headers + (p.first + (size_t)block) / chunk_blocks(f) * header_bytes(f);
}

/* Column `column` of a block, for weights of `size` bytes. */
ALWAYS_INLINE uint8_t *floats_at(int size, Panel p, int block, int column) {
    const size_t run = BLOCK / STRIPES;
    size_t n = (p.first + (size_t)block) * run + column % run;
    return p.stripes + column / run * p.stripe_bytes + n * PANEL * size;
}
