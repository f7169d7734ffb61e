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
    LOADS_EARLY =
        HAS_MMA || WARP_OCTETS == 1, /* if there are registers for the next stage's block */

    /* The group's memory, in words. The strides keep a warp's reads in different banks. */
    FACTORS_AT = STAGE * ROWS * STEPS,         /* after the values, [block][half][row][4] */
    INPUTS_AT = FACTORS_AT + STAGE * ROWS * 4, /* after [block][group][row][scale, offset] */
    TOKEN_WORDS = STAGE * BLOCK_FOURS * 4 + (STAGE % 8 ? 0 : 8),
    QUANTISED_WORDS = INPUTS_AT + TOKENS * TOKEN_WORDS * (1 + ASYNC_COPIES),

    FLOAT_STAGE = ROWS > 32 ? 1 : 2,
    FLOAT_STRIDE = FLOAT_STAGE * BLOCK + 4, /* the rows, and then the tokens */
    FLOAT_WORDS = (ROWS + TOKENS) * FLOAT_STRIDE,
    RESULT_STRIDE = ROWS + 4, /* in the end, it holds the sums of one octet of each warp */
    WORDS = QUANTISED_WORDS > FLOAT_WORDS ? QUANTISED_WORDS : FLOAT_WORDS,
};

typedef float Sums[WARP_PANELS][WARP_OCTETS][4];

/* Where sums[panel][octet][i] lies in the tile. */
INLINE int row_in_tile(int panel, int i) {
    return (THREAD / 32 % ROW_WARPS * WARP_PANELS + panel) * PANEL + THREAD % 32 / 4 + i / 2 * 8;
}
INLINE int octet_in_tile(int octet) { return (THREAD / 32 / ROW_WARPS * WARP_OCTETS + octet) * 8; }
/* The tokens of an octet are in an order that suits the banks for both the codes and the scales. */
INLINE int token_in_octet(int place) { return place ^ place / 4; }
INLINE int token_in_tile(int octet, int i) {
    return octet_in_tile(octet) + token_in_octet(THREAD % 4 * 2 + i % 2);
}

typedef struct {
    int columns, tokens;   /* the tile's tokens, rounded up to eights */
    LOCAL const int *rows; /* where each of them is in the input */
    GLOBAL const Four *quantised;
    GLOBAL const float *floats;
    int float_stride;
} Input;

enum { COPIERS = THREADS / TOKENS }; /* the threads that copy one token's input */

/* `from` is the input of this thread's token, or null. */
INLINE void copy_inputs(GLOBAL const Four *from, int first, int blocks, LOCAL u32 *inputs) {
    LOCAL Four *to = (LOCAL Four *)(inputs + THREAD / COPIERS * TOKEN_WORDS);
    int fours = from ? least(STAGE, blocks - first) * BLOCK_FOURS : 0;
    UNROLLED_FOR (int i = 0; i < STAGE * BLOCK_FOURS; i += COPIERS)
        if (THREAD % COPIERS + i < fours)
            copy_to_group(to + THREAD % COPIERS + i,
                          from + (u32)(first * BLOCK_FOURS + THREAD % COPIERS) + i);
}

/* A thread's part of a group of columns, for one row or token. With tensor cores, the warp holds
 * the words between its threads. Without, each thread needs them all. */
typedef struct {
    u32 words[HAS_MMA ? 2 : STEPS];
} Fragment;

/* The step that is word i of a row's two Fours. Any order of a group's columns gives the same
 * integer, so a tensor core's thread takes a token's neighbouring words, which are one load. */
INLINE int step_at(Form f, int i) { return HAS_MMA && f.group == BLOCK ? i % 4 * 2 + i / 4 : i; }

/* `apart` is the words from the first Four of a block to the second. */
INLINE Fragment load_fragment(Form f, LOCAL const u32 *block, int apart, int group) {
    Fragment out;
#if HAS_MMA
    out.words[0] = block[group * apart + THREAD % 4];
    if (f.group == BLOCK) out.words[1] = block[apart + THREAD % 4];
#else
    spread_four(*(LOCAL const Four *)(block + group * apart), out.words);
    if (f.group == BLOCK) spread_four(*(LOCAL const Four *)(block + apart), out.words + 4);
#endif
    return out;
}

INLINE Fragment load_codes(Form f, LOCAL const u32 *block, int group) {
    if (!HAS_MMA || f.group != BLOCK) return load_fragment(f, block, 4, group);
    Two two = ((LOCAL const Two *)block)[THREAD % 4];
    Fragment out = {{two.x, two.y}};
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

/* Where a thread's first row and tokens are in the group's memory. All else that it reads there is
 * at a constant distance from one of these, which costs neither a register nor an instruction. */
typedef struct {
    LOCAL const u32 *values;
    LOCAL const Two *factors;
    LOCAL const u32 *tokens[2]; /* those of its sums */
    LOCAL const u32 *codes;     /* for tensor cores, of the token that it holds for the warp */
} Stage;

INLINE Stage stage_at(LOCAL const u32 *shared, LOCAL const u32 *inputs) {
    Stage s;
    s.values = shared + 4 * row_in_tile(0, 0);
    s.factors = (LOCAL const Two *)(shared + FACTORS_AT) + row_in_tile(0, 0);
    UNROLLED_FOR (int i = 0; i < 2; i++) s.tokens[i] = inputs + token_in_tile(0, i) * TOKEN_WORDS;
    s.codes = inputs + (octet_in_tile(0) + token_in_octet(THREAD % 32 / 4)) * TOKEN_WORDS;
    return s;
}

/* Tensor cores take signed bytes. Each is its value less the form's zero, so that all their sums
 * start alike. With no zero, values of 8 bits are taken less 128, and their sums make up for it. */
INLINE int staged_zero(Form f) { return !HAS_MMA ? 0 : !f.zero && f.bits == 8 ? 128 : f.zero; }

/* sums += one group of columns of block `block` of the stage. */
INLINE void multiply_group(Form f, Stage s, int block, int group, int tokens, Sums sums) {
    Fragment rows[WARP_PANELS][2];
    Two factors[WARP_PANELS][2];
    UNROLLED_FOR (int p = 0; p < WARP_PANELS; p++)
        UNROLLED_FOR (int h = 0; h < 2; h++) {
            int row = p * PANEL + 8 * h;
            rows[p][h] = load_fragment(f, s.values + (2 * block * ROWS + row) * 4, ROWS * 4, group);
            factors[p][h] = s.factors[(2 * block + group) * ROWS + row];
        }
    UNROLLED_FOR (int o = 0; o < WARP_OCTETS; o++) {
        /* For tensor cores, a branch here costs more than sums that nothing reads. */
        if (!HAS_MMA && octet_in_tile(o) >= tokens) continue;
        int at = 8 * o * TOKEN_WORDS + block * BLOCK_FOURS * 4;
        Fragment codes[2];
        Four facts[2];
        UNROLLED_FOR (int i = 0; i < 2; i++) {
            facts[i] = ((LOCAL const Four *)(s.tokens[i] + at))[2];
            if (!HAS_MMA) codes[i] = load_codes(f, s.tokens[i] + at, group);
        }
        if (HAS_MMA) codes[0] = load_codes(f, s.codes + at, group);
        UNROLLED_FOR (int p = 0; p < WARP_PANELS; p++) {
            int totals[4];
            UNROLLED_FOR (int i = 0; i < 4; i++)
                totals[i] =
                    ROUNDER_BITS + (staged_zero(f) - f.zero) * sum_of_group(f, facts[i % 2], group);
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

INLINE u32 staged_values(Form f, u32 values) {
    return staged_zero(f) ? (values + (128u - staged_zero(f)) * EACH_BYTE) ^ 128u * EACH_BYTE
                          : values;
}

INLINE void put_unpacked(Form f, Unpacked w, int block, int row, LOCAL u32 *shared) {
    u32 v[STEPS];
    UNROLLED_FOR (int i = 0; i < STEPS; i++) v[i] = staged_values(f, w.values[step_at(f, i)]);
    ((LOCAL Four *)shared)[2 * block * ROWS + row] = four_of(v[0], v[1], v[2], v[3]);
    ((LOCAL Four *)shared)[(2 * block + 1) * ROWS + row] = four_of(v[4], v[5], v[6], v[7]);
    UNROLLED_FOR (int g = 0; g < 2; g++) {
        Two factors = {as_uint(w.scales[g]), as_uint(w.offsets[g])};
        if (g * f.group < BLOCK)
            ((LOCAL Two *)(shared + FACTORS_AT))[(2 * block + g) * ROWS + row] = factors;
    }
}

/* One of a panel's 16 threads asks for each line of a block. */
INLINE void prefetch_block(Form f, Panel panel, int block, int blocks) {
    if (block < blocks && THREAD % PANEL * 128 < f.block_bytes)
        prefetch_line(panel.blocks + (u32)(block * f.block_bytes + THREAD % PANEL * 128));
}

INLINE void multiply_quantised(Form f, Rows rows, GLOBAL const u32 *grids, Input x,
                               LOCAL u32 *shared, Sums sums) {
    int blocks = x.columns / BLOCK, own = THREAD / ROWS, row = rows.first + THREAD % ROWS;
    bool exists = row < rows.end;
    Panel panel = panel_of(f, rows.matrix, blocks, exists ? row : 0);
    Packed packed = {{{0}}};
    if (LOADS_EARLY && exists && own < blocks) load_block(f, panel, own, row, 1, &packed);
    for (int ahead = STAGE; exists && ahead < AHEAD; ahead += STAGE)
        prefetch_block(f, panel, own + ahead, blocks);
    GLOBAL const Four *input = 0;
    if (THREAD / COPIERS < x.tokens)
        input = x.quantised + (u64)x.rows[THREAD / COPIERS] * blocks * BLOCK_FOURS;
    if (ASYNC_COPIES) copy_inputs(input, 0, blocks, shared + INPUTS_AT);
    ROLLED_FOR (int first = 0, turn = 0; first < blocks; first += STAGE, turn ^= ASYNC_COPIES) {
        LOCAL u32 *inputs = shared + INPUTS_AT + turn * TOKENS * TOKEN_WORDS;
        if (!LOADS_EARLY) {
            Packed none = {{{0}}};
            packed = none;
            if (exists && first + own < blocks) load_block(f, panel, first + own, row, 1, &packed);
        }
        if (!ASYNC_COPIES) copy_inputs(input, first, blocks, inputs);
        Unpacked w = {{0}, {0}, {0}}; /* past either end, nothing reads what comes of it */
        if (!has_grid(f) || (exists && first + own < blocks)) w = unpack(f, &packed, 0, grids);
        put_unpacked(f, w, own, THREAD % ROWS, shared);
        await_copies();
        sync_group();
        if (exists && first + STAGE + own < blocks) {
            if (LOADS_EARLY) load_block(f, panel, first + STAGE + own, row, 1, &packed);
            prefetch_block(f, panel, first + AHEAD + own, blocks);
        }
        if (ASYNC_COPIES)
            copy_inputs(input, first + STAGE, blocks,
                        shared + INPUTS_AT + (turn ^ 1) * TOKENS * TOKEN_WORDS);
        int count = octet_in_tile(0) < x.tokens ? least(STAGE, blocks - first) : 0,
            groups = BLOCK / f.group;
        Stage stage = stage_at(shared, inputs);
        /* A warp with one octet has too little work in a block to hide the waits for it. */
        if (HAS_MMA && WARP_OCTETS == 1 && count == STAGE) {
            UNROLLED_FOR (int i = 0; i < 2 * STAGE; i++)
                if (i < STAGE * groups)
                    multiply_group(f, stage, i / groups, i % groups, x.tokens, sums);
        } else {
            ROLLED_FOR (int i = 0; i < count * groups; i++)
                multiply_group(f, stage, i / groups, i % groups, x.tokens, sums);
        }
        sync_group();
    }
}

/* sums += one block, which is summed apart, as on the CPU. No tensor core rounds as the CPU does.
 */
INLINE void multiply_float_block(LOCAL const u32 *block, int tokens, Sums sums) {
    UNROLLED_FOR (int o = 0; o < WARP_OCTETS; o++) {
        if (octet_in_tile(o) >= tokens) continue;
        float parts[WARP_PANELS][4] = {{0}};
        ROLLED_FOR (int column = 0; column < BLOCK; column += 4) {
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
        ROLLED_FOR (int block = 0; block < count; block++)
            multiply_float_block(shared + block * BLOCK, x.tokens, sums);
        sync_group();
    }
}

/* Returns the unit of the row that this thread will write. */
INLINE float multiply(Form f, Rows rows, GLOBAL const u32 *grids, Input x, LOCAL u32 *shared,
                      Sums sums) {
    if (is_float(f)) multiply_floats(f, rows, x, shared, sums);
    else multiply_quantised(f, rows, grids, x, shared, sums);
    return unit_of(f, rows.matrix, x.columns / BLOCK,
                   least(rows.first + THREAD % ROWS, rows.end - 1));
}

/* The sums pass through the group's memory, so that a warp takes 32 neighbours in the output, and
 * has all its loads under way at once. A gate waits there for the same thread's up projection. */
INLINE void put_sums(Sums sums, float unit, Tile tile, Rows rows, Output out, int pass,
                     LOCAL float *shared) {
    enum { EACH = TOKENS / WARP_OCTETS / STAGE };
    int row = rows.first + THREAD % ROWS, first = THREAD / ROWS * EACH;
    float bias = rows.bias && counts(rows, row) ? rows.bias[row] : 0.0f;
    ROLLED_FOR (int octet = 0; octet < WARP_OCTETS; octet++) {
        UNROLLED_FOR (int i = 0; i < 4 * WARP_PANELS; i++) {
            int place = THREAD / 32 / ROW_WARPS * 8 + token_in_octet(THREAD % 4 * 2 + i % 2);
            shared[place * RESULT_STRIDE + row_in_tile(i / 4, i % 4)] = sums[i / 4][0][i % 4];
            /* Registers cannot be indexed, so the next octet moves to the front. */
            UNROLLED_FOR (int o = 1; o < WARP_OCTETS; o++)
                sums[i / 4][o - 1][i % 4] = sums[i / 4][o][i % 4];
        }
        sync_group();
        int tokens[EACH];
        float before[EACH];
        int i = (first / 8 * WARP_OCTETS + octet) * 8 + first % 8;
        int count = counts(rows, row) ? tile.count - i : 0;
        UNROLLED_FOR (int n = 0; n < EACH; n++) tokens[n] = n < count ? token_at(tile, i + n) : 0;
        UNROLLED_FOR (int n = 0; n < EACH; n++)
            before[n] = n < count && (pass || out.accumulate)
                            ? *result_at(out, rows, tokens[n], row)
                            : 0.0f;
        UNROLLED_FOR (int n = 0; n < EACH; n++) {
            float sum = (shared + first * RESULT_STRIDE + THREAD % ROWS)[n * RESULT_STRIDE] * unit;
            if (n < count)
                *result_at(out, rows, tokens[n], row) =
                    result_of(out, rows, pass, before[n], sum, bias);
        }
        sync_group();
    }
}

/* A group keeps this in its memory, as the product has no registers to spare for it. */
typedef struct {
    Tile tile;
    Rows rows[2]; /* by pass */
} Task;

/* Whether two groups on a core would spill. Only CUDA's C++ reads it. */
#define NEEDS_REGISTERS \
    (WARP_OCTETS > 1 && (__CUDA_ARCH__ >= 1000 || FORM_COUNT > 2 || Form FORM_0.kind == SUB_MIN4))

KERNEL_FOR(NEEDS_REGISTERS ? 1 : 2) matmul(PRODUCT_ARGUMENTS) {
    SHARED u32 shared[WORDS];
    SHARED int input_rows[TOKENS];
    SHARED Task task;
    Tile tile = FIND_TILE(TOKENS);
    if (!tile.count) return;
    int passes = passes_of(activation);
    if (THREAD < TOKENS)
        input_rows[THREAD] = INPUT_ROW(token_at(tile, least(THREAD, tile.count - 1)));
    if (THREAD == 0) task.tile = tile;
    if (THREAD < passes) {
        FIND_ROWS(ROWS, THREAD)
        task.rows[THREAD] = rows;
    }
    sync_group();
    Output output = FIND_OUTPUT;
    ROLLED_FOR (int pass = 0; pass < passes; pass++) {
        Input x = {columns,     ceil_div(task.tile.count, 8) * 8, input_rows, quantised, floats,
                   float_stride};
        Sums sums = {{{0}}};
        float unit = 1;
        assume_global(task.rows[pass].matrix);
        WITH_FORM(task.rows[pass].form,
                  unit = multiply(form, task.rows[pass], grids, x, shared, sums))
        put_sums(sums, unit, task.tile, task.rows[pass], output, pass, (LOCAL float *)shared);
    }
    quantise_tile(task.tile, ROWS, output, out_quantised);
    end_group();
}
