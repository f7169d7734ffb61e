/* What matvec.h and matmul.h share: which rows and tokens a group takes, and what becomes of their
 * sums. GROUP_Y counts tiles of rows, and GROUP_X tiles of tokens. A product is one of these:
 *
 *     a stack:   up to four matrices, whose results lie side by side
 *     gated:     a gate and an up matrix, whose results the activation joins; or an up alone
 *     by head:   each head of the input has its own rows of one matrix
 *     experts:   a stack of one, or gated. Its tokens are uses: one token's choice of one expert
 */
#include "weights.h"

/* A matrix starts `at` times 256 bytes into its memory. For experts, `at` is a column of `places`.
 */
#define MATRIX_ARGUMENTS(n) GLOBAL const u8 *memory##n, int at##n, int rows##n, int form##n

#define PRODUCT_ARGUMENTS                                                                          \
    MATRIX_ARGUMENTS(0), MATRIX_ARGUMENTS(1), MATRIX_ARGUMENTS(2), MATRIX_ARGUMENTS(3),            \
        GLOBAL const u32 *grids, GLOBAL const Four *quantised, GLOBAL const float *floats,         \
        int float_stride, int columns, int tokens, GLOBAL const float *bias,                       \
        GLOBAL const float *up_bias, int activation, float limit, GLOBAL float *out, int out_at,   \
        int out_stride, GLOBAL Four *out_quantised, int accumulate, float scale, int heads,        \
        int head_stride, GLOBAL const int *places, GLOBAL const int *ids, GLOBAL const int *tiles, \
        int uses_of_input, int first_expert, int stop_expert

/* The tokens of a group. Token i of them is `first + i`, or the use that `uses` lists there. */
typedef struct {
    int first, count, head, expert;
    GLOBAL const int *uses;
} Tile;

/* `tiles` is what sort_uses wrote. The count is 0 if there is nothing to do. */
INLINE Tile tile_of_group(int size, int tokens, int heads, GLOBAL const int *places,
                          GLOBAL const int *ids, GLOBAL const int *tiles, int first_expert,
                          int stop_expert) {
    Tile t;
    int index = quotient(GROUP_X, heads);
    t.head = GROUP_X - index * heads, t.first = index * size, t.expert = 0, t.uses = tiles;
    t.count = least(size, tokens - t.first);
    if (tiles) {
        GLOBAL const int *own = tiles + tokens + 3 * GROUP_X;
        t.expert = own[0], t.first = own[1], t.count = own[2];
    } else if (ids) t.expert = ids[t.first];
    if (places && (t.expert < first_expert || t.expert >= stop_expert || places[3 * t.expert] < 0))
        t.count = 0;
    return t;
}

INLINE int token_at(Tile t, int i) { return t.uses ? t.uses[t.first + i] : t.first + i; }

/* The rows of a group, in one matrix. */
typedef struct {
    GLOBAL const u8 *matrix;
    GLOBAL const float *bias; /* by row of the matrix, or null */
    int form;
    int first;     /* a multiple of PANEL */
    int from, end; /* the rows that count */
    int column;    /* where row 0 would go in a row of the output */
} Rows;

#define OF_PART(name) (part == 0 ? name##0 : part == 1 ? name##1 : part == 2 ? name##2 : name##3)
#define SKIP_PART(n)                                                                \
    if (!activation && part == n && index >= ceil_div(rows##n, size) && heads == 1) \
    index -= ceil_div(rows##n, size), before += rows##n, part++

/* Declares `rows`, the group's `size` rows. `pass` is 1 for an up matrix, and otherwise 0. */
#define FIND_ROWS(size_of_tile, pass)                                          \
    Rows rows;                                                                 \
    {                                                                          \
        int size = size_of_tile, part = pass, index = GROUP_Y, before = 0;     \
        SKIP_PART(0);                                                          \
        SKIP_PART(1);                                                          \
        SKIP_PART(2);                                                          \
        int at = places ? places[3 * tile.expert + OF_PART(at)] : OF_PART(at); \
        int count = quotient(OF_PART(rows), heads);                            \
        rows.matrix = OF_PART(memory) + (u64)at * 256;                         \
        rows.bias = pass ? up_bias : bias;                                     \
        if (rows.bias) rows.bias += out_at + before + tile.expert * count;     \
        rows.form = OF_PART(form);                                             \
        rows.from = tile.head * count, rows.end = rows.from + count;           \
        rows.first = rows.from / PANEL * PANEL + index * size;                 \
        rows.column = out_at + before + tile.head * head_stride - rows.from;   \
    }

#define FIND_TILE(size) \
    tile_of_group(size, tokens, heads, places, ids, tiles, first_expert, stop_expert)
#define INPUT_ROW(token) (quotient(token, uses_of_input) * heads + tile.head)

typedef struct {
    GLOBAL float *values;
    int stride, activation, accumulate;
    float limit, scale;
} Output;

#define FIND_OUTPUT \
    { out, out_stride, activation, accumulate, limit, scale }

INLINE int passes_of(int activation) { return activation && activation != RELU2 ? 2 : 1; }

INLINE bool counts(Rows rows, int row) { return row >= rows.from && row < rows.end; }

INLINE GLOBAL float *result_at(Output out, Rows rows, int token, int row) {
    return out.values + (u64)token * out.stride + (rows.column + row);
}

/* `before` is what a sum is added to, or for an up projection, the result for its gate. */
INLINE float result_of(Output out, Rows rows, int pass, float before, float sum, float bias) {
    if (rows.bias) sum += bias;
    if (out.activation == RELU2) return relu2(sum);
    if (out.activation) return pass ? activate(out.activation, out.limit, before, sum) : sum;
    return out.accumulate ? before + sum * out.scale : sum * out.scale;
}

/* After a gated product and a barrier: quantises the group's results for the down matrix. */
INLINE void quantise_tile(Tile tile, int size, Output out, GLOBAL Four *quantised) {
    ROLLED_FOR (int i = THREAD, each = size / BLOCK; quantised && i < tile.count * each;
                i += THREADS) {
        int block = GROUP_Y * each + i % each, blocks = out.stride / BLOCK;
        if (block < blocks)
            quantise_result(quantised, out.values, (u64)token_at(tile, i / each) * blocks + block);
    }
}
