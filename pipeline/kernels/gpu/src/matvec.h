/* Weights times one token, which is bound by memory.
 *
 * A group takes 16 or 32 rows, a slab of columns at a time. Each thread takes one block of four
 * rows, with loads of 16 bytes, and starts those of the next slab before it computes. A row's sum
 * must be one chain in column order, so the threads only make its terms, and then one thread for
 * each row adds them.
 */
#include "product.h"

/* Two slabs' worth, so that one barrier a slab is enough. */
typedef struct {
    LOCAL float *terms;  /* [2][group of the slab][row] */
    LOCAL float *scales; /* [2][block of the slab]: the input's */
} Slabs;

enum { SLAB_TERMS = 8 * THREADS, SLAB_SCALES = THREADS / 4 };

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

/* The sum of row `rows.first + THREAD`, for the first `size` threads. */
INLINE float row_sum(Form f, Rows rows, int size, int columns, GLOBAL const u32 *grids,
                     GLOBAL const Four *quantised, GLOBAL const float *floats, Slabs slabs) {
    int blocks = ceil_div(columns, BLOCK), groups = BLOCK / f.group, span = 4 * THREADS / size;
    int own = THREAD / 4 % span, own_row = THREAD / 4 / span * PANEL + THREAD % 4 * 4;
    int row = rows.first + own_row, end = row < rows.end ? blocks : 0;
    Panel panel = panel_of(f, rows.matrix, blocks, end ? row : 0);
    Packed now, next;
    if (!is_float(f) && own < end) load_block(f, panel, own, row, 4, &next);
    float sum = 0;
    for (int first = 0, turn = 0; first < blocks; first += span, turn ^= 1) {
        LOCAL float *all_terms = slabs.terms + turn * SLAB_TERMS;
        LOCAL float *scales = slabs.scales + turn * SLAB_SCALES;
        int block = first + own;
        if (block < end) {
            float terms[2][4], scale;
            if (is_float(f)) {
                scale = float_terms(f, panel.blocks + block * f.block_bytes, row,
                                    floats + block * BLOCK, columns - block * BLOCK, terms[0]);
            } else {
                now = next;
                if (block + span < end) load_block(f, panel, block + span, row, 4, &next);
                scale = quantised_terms(f, &now, grids, quantised + block * BLOCK_FOURS, terms);
            }
            UNROLLED_FOR (int g = 0; g < 2; g++)
                if (g < groups)
                    *(LOCAL Four *)(all_terms + (own * groups + g) * size + own_row) =
                        four_floats(terms[g]);
            if (own_row == 0) scales[own] = scale;
        }
        sync_group();
        int count =
            THREAD < size && rows.first + THREAD < rows.end ? least(span, blocks - first) : 0;
        for (int i = 0; i < count * groups; i++)
            sum = fmaf(all_terms[i * size + THREAD], scales[i / groups], sum);
    }
    return sum * f.unit;
}

/* `size` is the rows of a group: 32 for a gated product, and otherwise 16 or 32. */
KERNEL matvec(PRODUCT_ARGUMENTS, int group_rows) {
    SHARED float terms[2 * SLAB_TERMS];
    SHARED float scales[2 * SLAB_SCALES];
    Slabs slabs = {terms, scales};
    Tile tile = FIND_TILE(1);
    if (!tile.count) return;
    Output output = FIND_OUTPUT;
    u64 input = INPUT_ROW(tile.first);
    if (quantised) quantised += input * (columns / BLOCK) * BLOCK_FOURS;
    if (floats) floats += input * float_stride;
    for (int pass = 0; pass < (activation ? 2 : 1); pass++) {
        FIND_ROWS(group_rows, pass)
        float sum = 0;
        WITH_FORM(rows.form,
                  sum = row_sum(form, rows, group_rows, columns, grids, quantised, floats, slabs))
        if (THREAD < group_rows) put_sum(output, rows, pass, tile.first, rows.first + THREAD, sum);
        sync_group();
    }
    quantise_tile(tile, group_rows, output, out_quantised);
}
