/* Weights times several tokens: prompts, drafts and many streams.
 *
 * A group takes a tile of ROWS by TOKENS, a stage of columns at a time. Each thread unpacks one
 * row's block into the group's memory, while the next stage is on its way. Then each warp, which is
 * 32 threads, takes WARP_PANELS panels by WARP_OCTETS times eight tokens. The sums lie among its
 * threads as a tensor core gives them, also where there is none, and each is a chain in column
 * order.
 */
#include "product.h"

enum {
    ROW_WARPS = ROWS / PANEL / WARP_PANELS,
    WARP_OCTETS = TOKENS / 8 / (THREADS / 32 / ROW_WARPS),
    STAGE = THREADS / ROWS, /* blocks */
    AHEAD = 4 * STAGE,      /* blocks, for the prefetch */

    /* The group's memory, in words. The strides keep a warp's reads in different banks. */
    FACTORS_AT = STAGE * ROWS * STEPS,         /* after the values, [block][row][step] */
    INPUTS_AT = FACTORS_AT + STAGE * ROWS * 4, /* after [block][group][row][scale, offset] */
    TOKEN_WORDS = STAGE * BLOCK_FOURS * 4 + (STAGE % 8 ? 0 : 8),
    QUANTISED_WORDS = INPUTS_AT + TOKENS * TOKEN_WORDS * (1 + ASYNC_COPIES),

    FLOAT_STAGE = ROWS > 32 ? 1 : 2,
    FLOAT_STRIDE = FLOAT_STAGE * BLOCK + 4, /* the rows, and then the tokens */
    FLOAT_WORDS = (ROWS + TOKENS) * FLOAT_STRIDE,
    WORDS = QUANTISED_WORDS > FLOAT_WORDS ? QUANTISED_WORDS : FLOAT_WORDS,
};

typedef float Sums[WARP_PANELS][WARP_OCTETS][4];

/* Where sums[panel][octet][i] lies in the tile. */
INLINE int row_in_tile(int panel, int i) {
    return (THREAD / 32 % ROW_WARPS * WARP_PANELS + panel) * PANEL + THREAD % 32 / 4 + i / 2 * 8;
}
INLINE int octet_in_tile(int octet) { return (THREAD / 32 / ROW_WARPS * WARP_OCTETS + octet) * 8; }
INLINE int token_in_tile(int octet, int i) { return octet_in_tile(octet) + THREAD % 4 * 2 + i % 2; }

typedef struct {
    int columns, tokens;   /* the tile's tokens, rounded up to eights */
    LOCAL const int *rows; /* where each of them is in the input */
    GLOBAL const Four *quantised;
    GLOBAL const float *floats;
    int float_stride;
} Input;

INLINE void copy_inputs(Input x, int first, LOCAL u32 *to) {
    int blocks = x.columns / BLOCK, fours = (blocks - first) * BLOCK_FOURS;
    for (int i = THREAD; i < x.tokens * STAGE * BLOCK_FOURS; i += THREADS) {
        int token = i / (STAGE * BLOCK_FOURS), four = i % (STAGE * BLOCK_FOURS);
        if (four < fours)
            copy_to_group((LOCAL Four *)(to + token * TOKEN_WORDS) + four,
                          x.quantised + ((u64)x.rows[token] * blocks + first) * BLOCK_FOURS + four);
    }
}

/* A thread's part of a group of columns, for one row or token. With tensor cores, the warp holds
 * the words between its threads. Without, each thread needs them all. */
typedef struct {
    u32 words[HAS_MMA ? 2 : STEPS];
} Fragment;

INLINE Fragment load_fragment(Form f, LOCAL const u32 *block, int group) {
    Fragment out;
#if HAS_MMA
    /* Any order of a group's columns gives the same integer, so a thread takes neighbours. */
    if (f.group == BLOCK) {
        Two two = ((LOCAL const Two *)block)[THREAD % 4];
        out.words[0] = two.x, out.words[1] = two.y;
    } else out.words[0] = block[4 * group + THREAD % 4];
#else
    spread_four(((LOCAL const Four *)block)[group], out.words);
    if (f.group == BLOCK) spread_four(((LOCAL const Four *)block)[1], out.words + 4);
#endif
    return out;
}

/* totals[i] += the exact dot of row i / 2 with token i % 2. */
INLINE void add_dots(Form f, const Fragment *rows, const Fragment *tokens, int *totals) {
#if HAS_MMA
    if (f.group == BLOCK) {
        Two upper = {rows[0].words[0], rows[0].words[1]},
            lower = {rows[1].words[0], rows[1].words[1]};
        Two codes = {tokens[0].words[0], tokens[0].words[1]};
        mma32(totals, upper, lower, codes);
    } else mma16(totals, rows[0].words[0], rows[1].words[0], tokens[0].words[0]);
#else
    UNROLLED_FOR (int i = 0; i < 4; i++)
        UNROLLED_FOR (int step = 0; step < STEPS; step++)
            if (4 * step < f.group)
                totals[i] = dot4(rows[i / 2].words[step], tokens[i % 2].words[step], totals[i]);
#endif
}

/* sums += one group of columns of block `block` of the stage. */
INLINE void multiply_group(Form f, LOCAL const u32 *shared, LOCAL const u32 *inputs, int block,
                           int group, int tokens, Sums sums) {
    Fragment rows[WARP_PANELS][2];
    Two factors[WARP_PANELS][2];
    UNROLLED_FOR (int p = 0; p < WARP_PANELS; p++)
        UNROLLED_FOR (int h = 0; h < 2; h++) {
            int row = row_in_tile(p, 2 * h);
            rows[p][h] = load_fragment(f, shared + (block * ROWS + row) * STEPS, group);
            factors[p][h] =
                ((LOCAL const Two *)(shared + FACTORS_AT))[(2 * block + group) * ROWS + row];
        }
    inputs += block * BLOCK_FOURS * 4;
    UNROLLED_FOR (int o = 0; o < WARP_OCTETS; o++) {
        if (octet_in_tile(o) >= tokens) continue;
        Fragment codes[2];
        Four facts[2];
        UNROLLED_FOR (int i = 0; i < 2; i++) {
            LOCAL const u32 *own = inputs + token_in_tile(o, i) * TOKEN_WORDS;
            facts[i] = ((LOCAL const Four *)own)[2];
            if (!HAS_MMA) codes[i] = load_fragment(f, own, group);
        }
        if (HAS_MMA)
            codes[0] = load_fragment(f, inputs + (octet_in_tile(o) + THREAD % 32 / 4) * TOKEN_WORDS,
                                     group);
        UNROLLED_FOR (int p = 0; p < WARP_PANELS; p++) {
            int totals[4];
            UNROLLED_FOR (int i = 0; i < 4; i++)
                totals[i] = first_total(f, sum_of_group(f, facts[i % 2], group));
            add_dots(f, rows[p], codes, totals);
            UNROLLED_FOR (int i = 0; i < 4; i++) {
                Two by = factors[p][i / 2];
                float term = group_term(f, totals[i], as_float(by.x), as_float(by.y),
                                        sum_of_group(f, facts[i % 2], group));
                sums[p][o][i] = fmaf(term, as_float(facts[i % 2].x), sums[p][o][i]);
            }
        }
    }
}

INLINE void put_unpacked(Form f, Unpacked w, int block, int row, LOCAL u32 *shared) {
    LOCAL Four *values = (LOCAL Four *)(shared + (block * ROWS + row) * STEPS);
    values[0] = four_of(w.values[0], w.values[1], w.values[2], w.values[3]);
    values[1] = four_of(w.values[4], w.values[5], w.values[6], w.values[7]);
    UNROLLED_FOR (int g = 0; g < 2; g++) {
        Two factors = {as_uint(w.scales[g]), as_uint(w.offsets[g])};
        if (g * f.group < BLOCK)
            ((LOCAL Two *)(shared + FACTORS_AT))[(2 * block + g) * ROWS + row] = factors;
    }
}

/* One of a panel's 16 threads asks for each line of a block. */
INLINE void prefetch_block(Form f, Panel panel, int block, int blocks) {
    if (block < blocks && THREAD % PANEL * 128 < f.block_bytes)
        prefetch_line(panel.blocks + block * f.block_bytes + THREAD % PANEL * 128);
}

INLINE void multiply_quantised(Form f, Rows rows, GLOBAL const u32 *grids, Input x,
                               LOCAL u32 *shared, Sums sums) {
    int blocks = x.columns / BLOCK, own = THREAD / ROWS, row = rows.first + THREAD % ROWS;
    bool exists = row < rows.end;
    Panel panel = panel_of(f, rows.matrix, blocks, exists ? row : 0);
    Packed packed;
    if (exists && own < blocks) load_block(f, panel, own, row, 1, &packed);
    for (int ahead = STAGE; exists && ahead < AHEAD; ahead += STAGE)
        prefetch_block(f, panel, own + ahead, blocks);
    if (ASYNC_COPIES) copy_inputs(x, 0, shared + INPUTS_AT);
    for (int first = 0, turn = 0; first < blocks; first += STAGE, turn ^= ASYNC_COPIES) {
        LOCAL u32 *inputs = shared + INPUTS_AT + turn * TOKENS * TOKEN_WORDS;
        if (!ASYNC_COPIES) copy_inputs(x, first, inputs);
        Unpacked w = {{0}, {0}, {0}};
        if (exists && first + own < blocks) w = unpack(f, &packed, 0, grids);
        put_unpacked(f, w, own, THREAD % ROWS, shared);
        await_copies();
        sync_group();
        if (exists && first + STAGE + own < blocks) {
            load_block(f, panel, first + STAGE + own, row, 1, &packed);
            prefetch_block(f, panel, first + AHEAD + own, blocks);
        }
        if (ASYNC_COPIES)
            copy_inputs(x, first + STAGE, shared + INPUTS_AT + (turn ^ 1) * TOKENS * TOKEN_WORDS);
        int count = octet_in_tile(0) < x.tokens ? least(STAGE, blocks - first) : 0;
        for (int i = 0, groups = BLOCK / f.group; i < count * groups; i++)
            multiply_group(f, shared, inputs, i / groups, i % groups, x.tokens, sums);
        sync_group();
    }
}

/* sums += one block, which is summed apart, as on the CPU. No tensor core rounds as the CPU does.
 */
INLINE void multiply_float_block(LOCAL const u32 *block, int tokens, Sums sums) {
    UNROLLED_FOR (int o = 0; o < WARP_OCTETS; o++) {
        if (octet_in_tile(o) >= tokens) continue;
        float parts[WARP_PANELS][4] = {{0}};
        for (int column = 0; column < BLOCK; column += 4) {
            u32 x[2][4], w[WARP_PANELS][2][4];
            UNROLLED_FOR (int i = 0; i < 2; i++) {
                LOCAL const u32 *at = block + column;
                spread_four(*(LOCAL const Four *)(at + (ROWS + token_in_tile(o, i)) * FLOAT_STRIDE),
                            x[i]);
                UNROLLED_FOR (int p = 0; p < WARP_PANELS; p++)
                    spread_four(*(LOCAL const Four *)(at + row_in_tile(p, 2 * i) * FLOAT_STRIDE),
                                w[p][i]);
            }
            UNROLLED_FOR (int c = 0; c < 4; c++)
                UNROLLED_FOR (int p = 0; p < WARP_PANELS; p++)
                    UNROLLED_FOR (int i = 0; i < 4; i++)
                        parts[p][i] =
                            fmaf(as_float(w[p][i / 2][c]), as_float(x[i % 2][c]), parts[p][i]);
        }
        UNROLLED_FOR (int p = 0; p < WARP_PANELS; p++)
            UNROLLED_FOR (int i = 0; i < 4; i++) sums[p][o][i] += parts[p][i];
    }
}

INLINE void multiply_floats(Form f, Rows rows, Input x, LOCAL u32 *shared, Sums sums) {
    int blocks = ceil_div(x.columns, BLOCK), each = 32 / f.bits, row = rows.first + THREAD % ROWS;
    bool exists = row < rows.end;
    Panel panel = panel_of(f, rows.matrix, blocks, exists ? row : 0);
    GLOBAL const u32 *words = (GLOBAL const u32 *)panel.blocks + row % PANEL;
    for (int first = 0; first < blocks; first += FLOAT_STAGE) {
        int count = least(FLOAT_STAGE, blocks - first), own = THREAD / ROWS;
        if (exists && own < FLOAT_STAGE)
            prefetch_block(f, panel, first + 8 * FLOAT_STAGE + own, blocks);
        UNROLLED_FOR (int n = 0; n < FLOAT_STAGE * BLOCK / STAGE; n++) {
            int plane = n * STAGE + own;
            if (plane >= count * f.bits) continue;
            u32 word = exists ? words[(first * f.bits + plane) * PANEL] : 0;
            LOCAL u32 *to = shared + THREAD % ROWS * FLOAT_STRIDE + plane * each;
            to[0] = as_uint(float_in(f, word, 0));
            if (each > 1) to[1] = as_uint(float_in(f, word, 1));
        }
        for (int i = THREAD; i < x.tokens * FLOAT_STAGE * BLOCK; i += THREADS) {
            int token = i / (FLOAT_STAGE * BLOCK), at = i % (FLOAT_STAGE * BLOCK),
                column = first * BLOCK + at;
            float value =
                column < x.columns ? x.floats[(u64)x.rows[token] * x.float_stride + column] : 0.0f;
            shared[(ROWS + token) * FLOAT_STRIDE + at] = as_uint(value);
        }
        sync_group();
        for (int block = 0; block < count; block++)
            multiply_float_block(shared + block * BLOCK, x.tokens, sums);
        sync_group();
    }
}

/* Returns the form's unit. */
INLINE float multiply(Form f, Rows rows, GLOBAL const u32 *grids, Input x, LOCAL u32 *shared,
                      Sums sums) {
    if (is_float(f)) multiply_floats(f, rows, x, shared, sums);
    else multiply_quantised(f, rows, grids, x, shared, sums);
    return f.unit;
}

KERNEL matmul(PRODUCT_ARGUMENTS) {
    SHARED u32 shared[WORDS];
    SHARED int input_rows[TOKENS];
    Tile tile = FIND_TILE(TOKENS);
    if (!tile.count) return;
    if (THREAD < TOKENS)
        input_rows[THREAD] = INPUT_ROW(token_at(tile, least(THREAD, tile.count - 1)));
    sync_group();
    Input x = {columns, ceil_div(tile.count, 8) * 8, input_rows, quantised, floats, float_stride};
    Output output = FIND_OUTPUT;
    for (int pass = 0; pass < (activation ? 2 : 1); pass++) {
        FIND_ROWS(ROWS, pass)
        Sums sums = {{{0}}};
        float unit = 1;
        WITH_FORM(rows.form, unit = multiply(form, rows, grids, x, shared, sums))
        UNROLLED_FOR (int o = 0; o < WARP_OCTETS; o++)
            UNROLLED_FOR (int i = 0; i < 4; i++) {
                if (token_in_tile(o, i) >= tile.count) continue;
                int token = token_at(tile, token_in_tile(o, i));
                UNROLLED_FOR (int p = 0; p < WARP_PANELS; p++)
                    put_sum(output, rows, pass, token, rows.first + row_in_tile(p, i),
                            sums[p][o][i] * unit);
            }
    }
    sync_group();
    quantise_tile(tile, ROWS, output, out_quantised);
}
