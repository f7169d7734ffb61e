/* One block of quantised weights: its values and scales, and its product with a few tokens. */
#pragma once

#include "kernel_rows.h"

enum { MAX_TILE = 8, EXPANDED_BLOCK_BYTES = STEPS * PLANE + 384 /* at most */ };

/* The steps that vdot may sum before it could overflow. A 16-bit sum gains at most 128 times the
 * largest value in a step (see QuantBlock), so it holds 8 steps of 5 bits, or one of 8 bits. */
INLINE int safe_steps(Form f) { return least(f.group / 4, 256 >> f.range); }

INLINE bool has_long_scales(Form f) { return f.scaling == AFFINE || f.scaling == PLAIN_LONG; }

INLINE Form expanded(Form f) {
    return (Form){8,      f.range, f.group, has_long_scales(f) ? PLAIN_LONG : PLAIN,
                  f.zero, NULL,    {0},     {0}};
}

/* `width` bits of a step's codes, moved to bit `to`. */
INLINE vi code_bits(const uint8_t *planes, int width, int step, int to) {
    vi plane = vi_load(planes + step * width / 8 * PLANE);
    if (width == 8) return plane;
    return vi_mask_bytes(vi_shift(plane, to - step * width % 8), ((1u << width) - 1) << to);
}

/* One step's values, as vdot takes them, for the rows in vector `part`. */
INLINE vi step_values(Form f, const uint8_t *block, int step, int part) {
    block += part * sizeof(vi);
    int low = low_bits(f);
    vi values = code_bits(block, low, step, 0);
    if (is_plain(f)) return values;
    if (f.bits > low) values |= code_bits(block + low * PLANE, f.bits - low, step, low);
    if (f.table) values = vi_lookup(f.table, values);
    return DOT_SIGNED && f.range == 8 ? (vi)((vu)values ^ 0x80808080) : values;
}

/* A group's sum of products arrives as ROUNDER + sum. Unless it is long, a scale has at most 19
 * significant bits. So `bias`, which is -ROUNDER * scale, is exact, and one fused multiply-add
 * gives sum * scale. */
typedef struct {
    vf scale, bias, offset;
} Factors;

INLINE vf load_scales(Affine a, const uint8_t *scales, int row) {
    if (a.scale == SCALE_F16) return vf_load_f16(scales + 2 * row);
    if (a.scale == SCALE_BF16) return (vf)vi_shift(vi_load_u16(scales + 2 * row), 16);
    return vf_load(scales + 4 * row);
}

INLINE Factors affine_factors(Affine a, const uint8_t *header, int part) {
    const uint8_t *offsets = header + PANEL * scale_size(a);
    int row = part * LANES;
    vf scale = load_scales(a, header, row);
    if (a.offset == BIASES) return (Factors){scale, {0}, load_scales(a, offsets, row)};
    vf zero = a.offset == ZEROS ? vf_from(vi_load_i8(offsets + row) & 255) : vf_all(a.middle);
    return (Factors){scale, {0}, scale * -zero};
}

INLINE Factors group_factors(Form f, const uint8_t *header, const uint8_t *block, int group,
                             int part) {
    const uint8_t *tail = block + f.bits * PLANE + group * tail_bytes(f);
    int row = part * LANES;
    if (f.scaling == AFFINE) return affine_factors(f.affine, header, part);
    if (f.scaling == E4M3) {
        vi bits = vi_shift(vi_load_u16(header + 2 * row), 20 - 8 * group) & 255 << 20;
        vf scale = (vf)bits * 0x1p116f; /* halved, since FP4_VALUES are doubled */
        return (Factors){scale, scale * -ROUNDER, {0}};
    }
    if (is_plain(f))
        return (Factors){vf_load(tail + 4 * row), vf_load(tail + 64 + 4 * row),
                         f.zero ? (vf){0} : vf_load(tail + 128 + 4 * row)};
    vf scale = f.scaling == POWER ? (vf)((vi_load_i8(header + row) & 255) << 23)
                                  : vf_load_f16(header + 2 * row);
    vf offset = f.zero ? (vf){0} : vf_load_f16(header + 32 + 2 * row);
    if (f.scaling == SUB) scale *= vf_from(vi_load_i8(tail + row));
    if (f.scaling == SUB_MIN || f.scaling == SUB_MIN4) {
        vi sub = vi_load_i8(tail + row);
        vi min = f.scaling == SUB_MIN ? vi_load_i8(tail + PANEL + row) : sub >> 4 & 15;
        scale *= vf_from(f.scaling == SUB_MIN ? sub : sub & 15);
        offset *= -vf_from(min);
    }
    return (Factors){scale, scale * -ROUNDER, offset};
}

INLINE void keep_values(uint8_t *expansion, int step, int part, vi values) {
    vi_store(expansion + step * PLANE + part * sizeof(vi), values);
}

INLINE void keep_factors(Form f, uint8_t *expansion, int group, int part, Factors by) {
    uint8_t *tail = expansion + STEPS * PLANE + group * tail_bytes(expanded(f)) + part * sizeof(vf);
    vf_store(tail, by.scale);
    if (!has_long_scales(f)) vf_store(tail + 64, by.bias);
    if (!f.zero) vf_store(tail + 128, by.offset);
}

INLINE vf scale_total(vi total, Factors by) {
    if (FUSED) return vf_fma((vf)total, by.scale, by.bias);
    return ((vf)total - ROUNDER) * by.scale;
}

/* One block of each of a tile's panels, and of each of its tokens. */
typedef struct {
    int panels, tokens;
    const uint8_t *headers[2], *blocks[2];
    const QuantBlock *x[MAX_TILE];
    bool expands;
    uint8_t *expansions[2];  /* where the blocks are then also kept, in expanded form */
    bool zipped;             /* whether the blocks are ones that a tile kept */
    Factors held[2 * PARTS]; /* an affine form's, for the whole chunk */
} Tile;

/* Once the tile has the headers of its block number `block`. */
INLINE void hold_factors(Form f, Tile *tile, int block) {
    if (f.scaling != AFFINE || block & (chunk_blocks(f) - 1)) return;
    UNROLLED_FOR (int h = 0; h < tile->panels * PARTS; h++)
        tile->held[h] = affine_factors(f.affine, tile->headers[h / PARTS], h % PARTS);
}

typedef vf TileSums[MAX_TILE][2 * PARTS];

INLINE vi first_total(Form f, const Tile *tile, int token, int group) {
    const QuantBlock *x = tile->x[token];
    if (f.zero) return (vi){0} + x->starts[group];
    bool is_less_128 = DOT_SIGNED && f.range == 8; /* each value, as step_values gives it */
    return (vi){0} + (ROUNDER_BITS + (is_less_128 ? 128 * (int)x->sums[group] : 0));
}

#ifdef DOT_SQUARES
/* As group_dots, for an even number of tokens. A zip makes two steps of four rows into eight
 * columns of two rows. Every tile of a slab comes this way, so the first keeps them zipped. */
INLINE void group_squares(Form f, const Tile *tile, int group, vi totals[][2 * PARTS]) {
    UNROLLED_FOR (int h = 0; h < tile->panels * PARTS; h++) {
        vi sums[MAX_TILE / 2][2];
        UNROLLED_FOR (int t = 0; t < tile->tokens; t += 2)
            UNROLLED_FOR (int r = 0; r < 2; r++)
                sums[t / 2][r] = vi_zip(totals[t][h], totals[t + 1][h], 2, r);
        UNROLLED_FOR (int i = 0; i < f.group / 4; i += 2) {
            int step = group * f.group / 4 + i;
            vi even = step_values(f, tile->blocks[h / PARTS], step, h % PARTS);
            vi odd = step_values(f, tile->blocks[h / PARTS], step + 1, h % PARTS);
            UNROLLED_FOR (int r = 0; r < 2; r++) {
                vi w = !tile->zipped ? vi_zip(even, odd, 1, r) : r ? odd : even;
                if (tile->expands) keep_values(tile->expansions[h / PARTS], step + r, h % PARTS, w);
                UNROLLED_FOR (int t = 0; t < tile->tokens; t += 2)
                    sums[t / 2][r] = vdot_square(sums[t / 2][r], w, tile->x[t]->codes + 4 * step,
                                                 tile->x[t + 1]->codes + 4 * step);
            }
        }
        UNROLLED_FOR (int t = 0; t < tile->tokens; t++)
            totals[t][h] = vi_zip(sums[t / 2][0], sums[t / 2][1], 2, t % 2);
    }
}
#endif

/* totals[t] += the exact products of one group's values with token t's codes */
INLINE void group_dots(Form f, const Tile *tile, int group, vi totals[][2 * PARTS]) {
#ifdef DOT_SQUARES
    if (tile->tokens % 2 == 0) return group_squares(f, tile, group, totals);
#endif
    int first = group * f.group / 4, end = first + f.group / 4, parts = tile->panels * PARTS;
    vi halves[MAX_TILE][2 * PARTS] = {0};
    vi(*sums)[2 * PARTS] = DOT_WIDE ? totals : halves;
    UNROLLED_FOR (int step = first; step < end; step++) {
        vi w[2 * PARTS];
        UNROLLED_FOR (int h = 0; h < parts; h++) {
            w[h] = step_values(f, tile->blocks[h / PARTS], step, h % PARTS);
            if (tile->expands) keep_values(tile->expansions[h / PARTS], step, h % PARTS, w[h]);
            w[h] = vi_pin(w[h]);
        }
        UNROLLED_FOR (int t = 0; t < tile->tokens; t++)
            UNROLLED_FOR (int h = 0; h < parts; h++) {
                sums[t][h] = vdot(sums[t][h], w[h], tile->x[t]->codes, step);
                if (DOT_WIDE || (step + 1) % safe_steps(f)) continue;
                if (step + 1 == first + safe_steps(f))
                    totals[t][h] = first_total(f, tile, t, group);
                totals[t][h] = vdot_add(totals[t][h], sums[t][h]);
                sums[t][h] = (vi){0};
            }
    }
}

/* sums[t] += the blocks times token t */
INLINE void multiply_block(Form f, const Tile *tile, TileSums sums) {
    int parts = tile->panels * PARTS;
    UNROLLED_FOR (int g = 0; g < BLOCK / f.group; g++) {
        vi totals[MAX_TILE][2 * PARTS];
        UNROLLED_FOR (int t = 0; t < tile->tokens; t++)
            UNROLLED_FOR (int h = 0; h < parts; h++)
                if (DOT_WIDE) totals[t][h] = first_total(f, tile, t, g);
        group_dots(f, tile, g, totals);
        UNROLLED_FOR (int h = 0; h < parts; h++) {
            Factors by = f.scaling == AFFINE ? tile->held[h]
                                             : group_factors(f, tile->headers[h / PARTS],
                                                             tile->blocks[h / PARTS], g, h % PARTS);
            if (tile->expands) keep_factors(f, tile->expansions[h / PARTS], g, h % PARTS, by);
            UNROLLED_FOR (int t = 0; t < tile->tokens; t++) {
                vf product = has_long_scales(f) ? ((vf)totals[t][h] - ROUNDER) * by.scale
                                                : scale_total(totals[t][h], by);
                if (!f.zero) product = vf_fma(vf_all(tile->x[t]->sums[g]), by.offset, product);
                sums[t][h] = vf_fma(product, vf_all(tile->x[t]->scale), sums[t][h]);
            }
        }
    }
}

INLINE void dequantise_block(Form f, const uint8_t *header, const uint8_t *block, int row,
                             float *out) {
    int part = row / LANES, lane = row % LANES;
    ROLLED_FOR (int step = 0; step < STEPS; step++) {
        Factors by = group_factors(f, header, block, 4 * step / f.group, part);
        uint32_t four = (uint32_t)step_values(f, block, step, part)[lane];
        if (DOT_SIGNED && f.range == 8) four ^= 0x80808080;
        ROLLED_FOR (int i = 0; i < 4; i++, four >>= 8)
            *out++ =
                (float)((double)by.scale[lane] * ((int)(four & 255) - f.zero) + by.offset[lane]);
    }
}
