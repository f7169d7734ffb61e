/* Weights times one token, which is bound by memory.
 *
 * A group takes 16 or 32 rows, a slab of columns at a time. Each thread takes one block of four
 * rows, with loads of 16 bytes. A row's sum must be one chain in column order, so the threads only
 * make its terms. One thread for each row then adds them, while the next slab is on its way.
 */
#include "product.h"

/* Two slabs' worth, so that one barrier a slab is enough. */
typedef struct {
    LOCAL float *terms; /* [2][panel][group of the slab][row], with the panels in different banks */
    LOCAL float *scales; /* [2][block of the slab]: the input's */
} Slabs;

enum { SLAB_TERMS = 8 * THREADS + PANEL, SLAB_SCALES = THREADS / 4, CHAIN = 16 /* blocks */ };

INLINE Four four_floats(const float *x) {
    return four_of(as_uint(x[0]), as_uint(x[1]), as_uint(x[2]), as_uint(x[3]));
}

/* terms[group][r], and the scale by which they count. */
INLINE float quantised_terms(Form f, const Packed *packed, GLOBAL const u32 *grids,
                             GLOBAL const Four *x, float terms[2][4]) {
    u32 codes[STEPS];
    spread_four(x[0], codes);
    spread_four(x[1], codes + 4);
    Four facts = x[2];
    UNROLLED_FOR (int r = 0; r < 4; r++) {
        Unpacked w = unpack(f, packed, r, grids);
        UNROLLED_FOR (int g = 0; g < 2; g++) {
            if (g * f.group >= BLOCK) continue;
            int sum = sum_of_group(f, facts, g), total = first_total(f, sum);
            UNROLLED_FOR (int step = 0; step < STEPS; step++)
                if (4 * step / f.group == g) total = dot4(w.values[step], codes[step], total);
            terms[g][r] = group_term(f, total, w.scales[g], w.offsets[g], sum);
        }
    }
    return as_float(facts.x);
}

/* A float block is summed apart, as on the CPU. x has `left` values from this block on. */
INLINE float float_terms(Form f, GLOBAL const u8 *block, int row, GLOBAL const float *x, int left,
                         float *terms) {
    UNROLLED_FOR (int r = 0; r < 4; r++) terms[r] = 0;
    for (int first = 0, each = 32 / f.bits; first < f.bits; first += 16) {
        u32 words[16][4];
        UNROLLED_FOR (int i = 0; i < 16; i++)
            load_fields(block + (first + i) * PLANE, 4, row % PANEL, 4, words[i]);
        UNROLLED_FOR (int i = 0; i < 32; i++) {
            if (i >= 16 * each) continue;
            float value = first + i < left ? x[first + i] : 0.0f;
            UNROLLED_FOR (int r = 0; r < 4; r++)
                terms[r] = fmaf(float_in(f, words[i / each][r], i % each), value, terms[r]);
        }
    }
    return 1;
}

/* sum + a row's terms for some blocks, and for any more up to a multiple of CHAIN. */
INLINE float add_terms(Form f, LOCAL const float *terms, LOCAL const float *scales, int blocks,
                       float sum) {
    ROLLED_FOR (int first = 0, groups = BLOCK / f.group; first < blocks; first += CHAIN) {
        u32 by[CHAIN];
        UNROLLED_FOR (int i = 0; i < CHAIN; i += 4)
            spread_four(*(LOCAL const Four *)(scales + first + i), by + i);
        UNROLLED_FOR (int i = 0; i < 2 * CHAIN; i++)
            if (i < groups * CHAIN)
                sum = fmaf(terms[(first * groups + i) * PANEL], as_float(by[i / groups]), sum);
    }
    return sum;
}

/* The sum of row `rows.first + THREAD`, for the threads of one panel, or of two if `wide` is 1. */
INLINE float row_sum(Form f, Rows rows, int wide, int columns, GLOBAL const u32 *grids,
                     GLOBAL const Four *quantised, GLOBAL const float *floats, Slabs slabs) {
    int blocks = ceil_div(columns, BLOCK), groups = BLOCK / f.group, span = THREADS / 4 >> wide;
    int own = THREAD / 4 & (span - 1), own_panel = THREAD / 4 >= span;
    int row = rows.first + own_panel * PANEL + THREAD % 4 * 4, end = row < rows.end ? blocks : 0;
    int panel_terms = (span * groups + 1) * PANEL;
    Panel panel = panel_of(f, rows.matrix, blocks, end ? row : 0);
    Packed packed;
    if (!is_float(f) && own < end) load_block(f, panel, own, row, 4, &packed);
    float sum = 0;
    ROLLED_FOR (int first = 0, turn = 0; first < blocks; first += span, turn ^= 1) {
        LOCAL float *all_terms = slabs.terms + turn * SLAB_TERMS;
        LOCAL float *scales = slabs.scales + turn * SLAB_SCALES;
        int block = first + own;
        float terms[2][4], scale = 0; /* past the end, -0 times 0 changes no sum, not even -0 */
        UNROLLED_FOR (int i = 0; i < 8; i++) terms[i / 4][i % 4] = -0.0f;
        if (block < end && is_float(f))
            scale = float_terms(f, panel.blocks + block * f.block_bytes, row,
                                floats + block * BLOCK, columns - block * BLOCK, terms[0]);
        if (block < end && !is_float(f))
            scale = quantised_terms(f, &packed, grids, quantised + block * BLOCK_FOURS, terms);
        if (block + span < end && !is_float(f)) load_block(f, panel, block + span, row, 4, &packed);
        LOCAL Four *to = (LOCAL Four *)(all_terms + own_panel * panel_terms + own * groups * PANEL);
        UNROLLED_FOR (int g = 0; g < 2; g++)
            if (g < groups) to[4 * g + THREAD % 4] = four_floats(terms[g]);
        if (row == rows.first) scales[own] = scale;
        sync_group();
        if (THREAD < PANEL << wide)
            sum = add_terms(f, all_terms + THREAD / PANEL * panel_terms + THREAD % PANEL, scales,
                            least(span, blocks - first), sum);
    }
    return sum * unit_of(f, rows.matrix, blocks, least(rows.first + THREAD, rows.end - 1));
}

/* More groups keep more loads in flight, but these forms would spill. Only CUDA's C++ reads it. */
#define NEEDS_REGISTERS                                                      \
    (FORM_COUNT > 1 || Form FORM_0.kind >= IQ1_S || Form FORM_0.bits == 6 || \
     Form FORM_0.kind == E4M3 || Form FORM_0.kind == TRITS ||                \
     (Form FORM_0.kind == AFFINE && Form FORM_0.bits == 8))

/* `group_rows` is 32 for a gated product, and otherwise 16 or 32. */
KERNEL_FOR(FORM_COUNT > 2 ? 1 : NEEDS_REGISTERS ? 2 : 3)
matvec(PRODUCT_ARGUMENTS, int group_rows) {
    SHARED float terms[2 * SLAB_TERMS];
    SHARED float scales[2 * SLAB_SCALES];
    Slabs slabs = {terms, scales};
    Tile tile = FIND_TILE(1);
    if (!tile.count) return;
    Output output = FIND_OUTPUT;
    u64 input = INPUT_ROW(tile.first);
    if (quantised) quantised += input * (columns / BLOCK) * BLOCK_FOURS;
    if (floats) floats += input * float_stride;
    int wide = group_rows > PANEL;
    float result = 0;
    ROLLED_FOR (int pass = 0; pass < passes_of(activation); pass++) {
        FIND_ROWS(PANEL << wide, pass)
        int row = rows.first + THREAD;
        bool has_row = THREAD < group_rows && counts(rows, row);
        float sum = 0, row_bias = has_row && rows.bias ? rows.bias[row] : 0.0f;
        if (has_row && accumulate) result = *result_at(output, rows, tile.first, row);
        WITH_FORM(rows.form,
                  sum = row_sum(form, rows, wide, columns, grids, quantised, floats, slabs))
        if (has_row) {
            result = result_of(output, rows, pass, result, sum, row_bias);
            *result_at(output, rows, tile.first, row) = result;
        }
        sync_group();
    }
    quantise_tile(tile, 2 * PANEL, output, out_quantised);
    end_group();
}
