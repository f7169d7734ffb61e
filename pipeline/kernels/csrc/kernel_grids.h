/* Decodes the blocks of a grid form, or of TQ1_0 (see forms.h), a chunk at a time. */
#pragma once

#include "kernel_block.h"
#include "prefetch.h"

enum { GRID_CHUNK = 8 };

INLINE vu load_bytes(const uint8_t *p) { return (vu)vi_load_i8(p) & 255; }

INLINE const uint8_t *grid_tail(Grid g, const uint8_t *block) {
    return block + (index_planes(g) + has_sign_plane(g)) * PLANE;
}

INLINE vu stored_signs(Grid g, const uint8_t *block, int row) {
    return (vu)vi_load(block + index_planes(g) * PLANE + 4 * row);
}

INLINE vu high_fields(Grid g, const uint8_t *block, int row) {
    if (high_bytes(g) == 2) return (vu)vi_load_u16(grid_tail(g, block) + 2 * row);
    return high_bytes(g) ? load_bytes(grid_tail(g, block) + row)
                         : stored_signs(g, block, row) >> 28;
}

/* Each plane of indices becomes two, of 16 bits each: the first and third, then the others. */
INLINE void widen_indices(Grid g, const uint8_t *block, int row, uint8_t *out) {
    int apart = g.signs == DELTA_BY_POINT ? 4 : g.high_bits;
    uint32_t mask = ((1u << g.high_bits) - 1) * 0x01000100;
    vu high = high_fields(g, block, row), both = high << 8 | high << (24 - 2 * apart);
    UNROLLED_FOR (int p = 0; p < index_planes(g); p++) {
        vu low = (vu)vi_load(block + p * PLANE + 4 * row);
        UNROLLED_FOR (int odd = 0; odd < 2; odd++)
            vi_store(out + (2 * p + odd) * PLANE + 4 * row,
                     (vi)((low >> 8 * odd & 0x00FF00FF) | (both >> (4 * p + odd * apart) & mask)));
    }
}

INLINE Factors grid_factors(Form f, const uint8_t *header, const uint8_t *block, int group,
                            int row) {
    const Grid g = f.grid;
    vu s = scale_bytes(f) ? load_bytes(grid_tail(g, block) + high_bytes(g) * PANEL + row)
           : g.signs == DELTA_BY_BLOCK ? high_fields(g, block, row) >> 12 & 7
                                       : stored_signs(g, block, row) >> 28;
    if (f.group < BLOCK) s = group ? s >> 4 : s & 15;
    vf scale = vf_load_f16(header + 2 * row) * vf_from((vi)((s + s + 1) << g.halved));
    return (Factors){scale, scale * -ROUNDER, {0}};
}

/* The plane of signs with every eighth sign in place, or else the fields that hold the deltas'. */
INLINE vu grid_signs(Grid g, const uint8_t *block, int row) {
    if (!has_sign_plane(g)) return high_fields(g, block, row);
    vu signs = stored_signs(g, block, row), parity = signs ^ signs << 4;
    parity ^= parity << 8;
    return g.signs == SEVEN_SIGNS ? signs ^ ((parity ^ parity << 16) & 0xF0000000) : signs;
}

/* The values of steps 2 * octet and the next. `indices` are the block's, or those widened. */
INLINE void grid_values(Form f, const uint32_t *points, const uint8_t *indices, vu signs, int octet,
                        vi out[2]) {
    const Grid g = f.grid;
    const int planes = index_planes(g), delta = g.signs == DELTA_BY_BLOCK ? 15 : 4 * octet + 3;
    vi minus = has_sign_plane(g) ? (vi)(signs << (3 - octet)) : (vi)(signs << (31 - delta)) >> 31;
    vi codes[2];
    UNROLLED_FOR (int half = 0; half < planes; half++) {
        int p = (octet * planes + half) / 4, i = (octet * planes + half) % 4;
        int at = g.high_bits ? (2 * p + i % 2) * PLANE + i / 2 * 2 : p * PLANE + i;
        codes[half] = vi_gather(points, indices + at, g.high_bits ? 2 : 1);
    }
    UNROLLED_FOR (int half = 0; half < 2; half++)
        out[half] = vi_lookup(
            f.table,
            planes == 1
                ? vi_mask_bytes(vi_shift(codes[0] | vi_mask_bytes(minus, 0x88), -4 * half), 15)
                : vi_mask_bytes(vi_shift(minus, -4 * half), 8) | codes[half]);
}

/* The chunk of a panel that starts at its block `first` is expanded, into blocks `stride` bytes
 * apart. Or else, given one token's blocks `x`, it is multiplied by them and added to `sums`. */
INLINE void grid_chunk(Form f, const Panel *panel, int first, uint8_t *restrict out, size_t stride,
                       const QuantBlock *x, vf sums[PARTS]) {
    const Grid g = f.grid;
    const int ahead = weights_ahead(1, f.bits), octets = f.group / 8;
    const uint8_t *header = header_at(f, *panel, first), *blocks[GRID_CHUNK];
    const uint32_t *points = panel->points;
    /* Indices are widened well before they are read back, or each read would wait for its store. */
    _Alignas(64) uint8_t wide[GRID_CHUNK][4 * PLANE];
    prefetch_weights(header, ahead / 3, 1);
    ROLLED_FOR (int b = 0; b < GRID_CHUNK; b++) {
        blocks[b] = block_at(f, *panel, first + b);
        UNROLLED_FOR (int row = 0; row < PANEL; row += LANES)
            if (g.high_bits) widen_indices(g, blocks[b], row, wide[b]);
    }
    ROLLED_FOR (int b = 0; b < GRID_CHUNK; b++) {
        const uint8_t *block = blocks[b], *indices = g.high_bits ? wide[b] : block;
        prefetch_weights(block, ahead, block_bytes(f));
        ROLLED_FOR (int part = 0; part < PARTS; part++) {
            vu signs = grid_signs(g, block, part * LANES);
            UNROLLED_FOR (int group = 0; group < BLOCK / f.group; group++) {
                vi total = (vi){0} + (sums ? x[b].starts[group] : 0), partial = {0};
                UNROLLED_FOR (int step = 2 * octets * group; step < 2 * octets * (group + 1);
                              step += 2) {
                    vi w[2];
                    grid_values(f, points, indices + part * sizeof(vi), signs, step / 2, w);
                    UNROLLED_FOR (int i = 0; i < 2; i++)
                        if (sums) partial = vdot(partial, w[i], x[b].codes, step + i);
                        else keep_values(out + b * stride, step + i, part, w[i]);
                    if (sums && (step + 2) % (DOT_WIDE ? 2 * octets : safe_steps(f)) == 0)
                        total = vdot_add(total, partial), partial = (vi){0};
                }
                Factors by = grid_factors(f, header, block, group, part * LANES);
                if (sums)
                    sums[part] = vf_fma(scale_total(total, by), vf_all(x[b].scale), sums[part]);
                else keep_factors(f, out + b * stride, group, part, by);
            }
        }
    }
}

INLINE void multiply_grid(Form f, const Panel *panel, const QuantBlock *x, int blocks, float *out) {
    vf sums[PARTS];
    memcpy(sums, out, sizeof sums);
    for (int b = 0; b < blocks; b += GRID_CHUNK) grid_chunk(f, panel, b, NULL, 0, x + b, sums);
    memcpy(out, sums, sizeof sums);
}

#define X(name, ...)                                                                        \
    KERNEL void expand_##name(const Panel *panel, int first, uint8_t *out, size_t stride) { \
        grid_chunk((Form){__VA_ARGS__, {0}}, panel, first, out, stride, NULL, NULL);        \
    }
EACH_GRID_FORM(X)
#undef X

typedef uint8_t vb __attribute__((vector_size(4 * LANES)));
typedef int8_t vsb __attribute__((vector_size(4 * LANES)));

/* A byte is a fraction of 256 whose first five digits in base 3 are codes. Of the 13 planes, 8 hold
 * the first 40 steps, a digit at a time, 4 hold the next 20, and the last has four digits. */
KERNEL void expand_trits(const Panel *panel, int first, uint8_t *restrict out, size_t stride) {
    const Form f = FORMS[FORM_TQ1_0];
    const uint8_t *header = header_at(f, *panel, first);
    prefetch_weights(header, 3 * header_bytes(f), header_bytes(f));
    ROLLED_FOR (int part = 0; part < PARTS; part++) {
        UNROLLED_FOR (int plane = 0; plane < 13; plane++) {
            int start = plane < 8 ? plane : plane < 12 ? 32 + plane : 60;
            int apart = plane < 8 ? 8 : plane < 12 ? 4 : 1;
            /* Less 128, which tripling keeps, so that a signed comparison serves. */
            vb rest = (vb)vi_load(header + plane * PLANE + part * sizeof(vi)) ^ 128;
            UNROLLED_FOR (int digit = 0; digit < 5 - plane / 12; digit++) {
                vb code = -(vb)((vsb)rest > 85 - 128) - (vb)((vsb)rest > 170 - 128);
                int step = start + digit * apart;
                keep_values(out + step / STEPS * stride, step % STEPS, part, (vi)code);
                rest += rest + rest;
            }
        }
        vf scale = vf_load_f16(header + 13 * PLANE + 2 * part * LANES);
        UNROLLED_FOR (int b = 0; b < GRID_CHUNK; b++)
            keep_factors(f, out + b * stride, 0, part, (Factors){scale, scale * -ROUNDER, {0}});
    }
}

INLINE bool is_expanded_first(Form f) { return f.grid.columns || f.scaling == TRITS; }

/* The chunk of a panel that starts at its block `first`, as expanded blocks `stride` bytes apart.
 */
INLINE void expand_grid(FormId form, const Panel *panel, int first, uint8_t *out, size_t stride) {
    if (form == FORM_TQ1_0) expand_trits(panel, first, out, stride);
#define X(name, ...) \
    if (form == FORM_##name) expand_##name(panel, first, out, stride);
    EACH_GRID_FORM(X)
#undef X
}
