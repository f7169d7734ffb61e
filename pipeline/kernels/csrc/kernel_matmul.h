/* One panel times some tokens.
 *
 * A tile is 16 rows by a few tokens. Few tokens are bound by memory, and a tile decodes weights as
 * it meets them. Many are bound by arithmetic, so a slab of columns is first expanded into the
 * first-level cache, where it is just another form to the same tile.
 */
#pragma once

enum {
    SLAB_BLOCKS = 16,
    FLOAT_TILE = ACCUMULATORS / PARTS > 12 ? 12 : ACCUMULATORS / PARTS,
    PREFETCH_AHEAD = 768, /* bytes, in each stripe */
};

/* Prefetching never faults, so it may run past the end of a matrix, and on into the next. */
INLINE void prefetch(const uint8_t *from, size_t offset, int bytes) {
    UNROLLED_FOR (int i = 0; i < bytes; i += 64)
        __builtin_prefetch((const void *)((uintptr_t)from + offset + (size_t)i));
}

/* The steps that vdot may sum before it could overflow. A 16-bit sum gains at most 128 times the
 * largest value in a step (see QuantBlock), so it holds 8 steps of 5 bits, or one of 8 bits. */
INLINE int safe_steps(Form f) { return least(f.group / 4, DOT_WIDE ? STEPS : 256 >> f.range); }

INLINE Form expanded(Form f) { return (Form){8, f.range, f.group, PLAIN, 0, NULL}; }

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
    if (f.scaling == PLAIN) return values;
    if (f.bits > low) values |= code_bits(block + low * PLANE, f.bits - low, step, low);
    if (f.table) values = vi_lookup(f.table, values);
    return DOT_SIGNED && f.range == 8 ? (vi)((vu)values ^ 0x80808080) : values;
}

typedef struct {
    vf scale, offset;
} Affine;

INLINE Affine group_affine(Form f, const uint8_t *header, const uint8_t *block, int group,
                           int part) {
    const uint8_t *tail = block + f.bits * PLANE + group * tail_bytes(f);
    int row = part * LANES;
    if (f.scaling == PLAIN) return (Affine){vf_load(tail + 4 * row), vf_load(tail + 64 + 4 * row)};
    vf scale = f.scaling == POWER ? (vf)((vi_load_i8(header + row) & 255) << 23)
                                  : vf_load_f16(header + 2 * row);
    if (f.scaling == SUB) scale *= vf_from(vi_load_i8(tail + row));
    if (f.zero) return (Affine){scale, scale * (float)-f.zero};
    vf second = vf_load_f16(header + 32 + 2 * row);
    if (f.scaling == HALF_OFFSET) return (Affine){scale, second};
    vi sub = vi_load_i8(tail + row);
    vi min = f.scaling == SUB_MIN ? vi_load_i8(tail + PANEL + row) : sub >> 4 & 15;
    if (f.scaling == SUB_MIN4) sub &= 15;
    return (Affine){scale * vf_from(sub), -second * vf_from(min)};
}

/* totals[t] = the exact products of one group's values with token t's codes */
INLINE void group_dots(Form f, const uint8_t *block, int group, const QuantBlock *const x[], int b,
                       int tile, vi totals[][PARTS]) {
    int first = group * f.group / 4, end = first + f.group / 4;
    vi sums[INT_TILE][PARTS] = {0};
    UNROLLED_FOR (int step = first; step < end; step++) {
        vi w[PARTS];
        UNROLLED_FOR (int h = 0; h < PARTS; h++) w[h] = step_values(f, block, step, h);
        UNROLLED_FOR (int t = 0; t < tile; t++)
            UNROLLED_FOR (int h = 0; h < PARTS; h++) {
                sums[t][h] = vdot(sums[t][h], w[h], x[t][b].codes, step);
                if ((step + 1) % safe_steps(f)) continue;
                totals[t][h] = vdot_add(totals[t][h], sums[t][h]);
                sums[t][h] = (vi){0};
            }
    }
}

/* out[t] += one block times block b of token t */
INLINE void multiply_block(Form f, const uint8_t *header, const uint8_t *block,
                           const QuantBlock *const x[], int b, int tile, float *restrict out) {
    vf products[INT_TILE][PARTS];
    UNROLLED_FOR (int g = 0; g < BLOCK / f.group; g++) {
        vi totals[INT_TILE][PARTS] = {0};
        group_dots(f, block, g, x, b, tile, totals);
        UNROLLED_FOR (int h = 0; h < PARTS; h++) {
            Affine a = group_affine(f, header, block, g, h);
            UNROLLED_FOR (int t = 0; t < tile; t++) {
                vf sum = vf_all(f.group == BLOCK ? x[t][b].sum : x[t][b].half_sums[g]);
                vf dot = vf_from(totals[t][h]);
                if (DOT_SIGNED && f.range == 8) dot = vf_fma(sum, vf_all(128), dot); /* exact */
                dot = g ? vf_fma(dot, a.scale, products[t][h]) : dot * a.scale;
                products[t][h] = vf_fma(sum, a.offset, dot);
                if (g < BLOCK / f.group - 1) continue;
                float *o = out + t * BLOCK + h * LANES;
                vf_store(o, vf_fma(products[t][h], vf_all(x[t][b].scale), vf_load(o)));
            }
        }
    }
}

/* A tile that runs past the last token repeats it. */
INLINE int tile_token(const Activations *x, int token) { return least(token, x->tokens - 1); }

INLINE void copy_tile(float *to, const float *from, int tile) {
    UNROLLED_FOR (int t = 0; t < tile; t++)
        UNROLLED_FOR (int i = t * BLOCK; i < t * BLOCK + PANEL; i += LANES)
            vf_store(to + i, vf_load(from + i));
}

/* All the tokens in one tile, straight from memory. */
INLINE void stream_tile(Form f, Panel panel, const Activations *x, int tile, float *restrict out) {
    _Alignas(64) float sums[INT_TILE * BLOCK]; /* local, so that it can stay in registers */
    const QuantBlock *rows[INT_TILE];
    UNROLLED_FOR (int t = 0; t < tile; t++)
        rows[t] = x->quantised + (size_t)tile_token(x, t) * x->blocks;
    copy_tile(sums, out, tile);
    for (int b = 0, blocks = x->blocks; b < blocks; b++) {
        const uint8_t *header = header_at(f, panel, b), *block = block_at(f, panel, b);
        prefetch(header, 256, 1);
        prefetch(block, PREFETCH_AHEAD, block_bytes(f));
        multiply_block(f, header, block, rows, b, tile, sums);
    }
    copy_tile(out, sums, tile);
}

INLINE void expand(Form f, Panel panel, int b, uint8_t *restrict out) {
    const uint8_t *header = header_at(f, panel, b), *block = block_at(f, panel, b);
    UNROLLED_FOR (int step = 0; step < STEPS; step++, out += PLANE)
        UNROLLED_FOR (int h = 0; h < PARTS; h++)
            vi_store(out + h * sizeof(vi), step_values(f, block, step, h));
    UNROLLED_FOR (int g = 0; g < BLOCK / f.group; g++, out += 128)
        UNROLLED_FOR (int h = 0; h < PARTS; h++) {
            Affine a = group_affine(f, header, block, g, h);
            vf_store(out + h * sizeof(vf), a.scale);
            vf_store(out + 64 + h * sizeof(vf), a.offset);
        }
}

enum { EXPANDED_BLOCK_BYTES = STEPS * PLANE + 256 }; /* at most */

INLINE void slab_tile(Form e, const uint8_t *slab, const Activations *x, int token, int from,
                      int count, float *restrict out) {
    const QuantBlock *rows[INT_TILE];
    UNROLLED_FOR (int t = 0; t < INT_TILE; t++)
        rows[t] = x->quantised + (size_t)tile_token(x, token + t) * x->blocks + from;
    for (int b = 0; b < count; b++, slab += block_bytes(e)) {
        multiply_block(e, NULL, slab, rows, b, INT_TILE, out + token * BLOCK);
        __asm__ volatile("" ::: "memory"); /* or the compiler keeps a second copy of `out` */
    }
}

INLINE void multiply_quantised(Form f, Panel panel, const Activations *x, float *restrict out) {
    if (x->tokens == 1) return stream_tile(f, panel, x, 1, out);
    if (x->tokens == 2 && INT_TILE > 2) return stream_tile(f, panel, x, 2, out);
    if (x->tokens <= 4 && INT_TILE > 4) return stream_tile(f, panel, x, 4, out);
    if (x->tokens <= INT_TILE) return stream_tile(f, panel, x, INT_TILE, out);
    int tiles = ceil_div(x->tokens, INT_TILE), fetch = ceil_div(SLAB_BLOCKS, tiles);
    _Alignas(64) uint8_t slab[SLAB_BLOCKS * EXPANDED_BLOCK_BYTES];
    for (int from = 0; from < x->blocks; from += SLAB_BLOCKS) {
        int count = least(SLAB_BLOCKS, x->blocks - from);
        for (int b = 0; b < count; b++)
            expand(f, panel, from + b, slab + b * block_bytes(expanded(f)));
        for (int tile = 0; tile < tiles; tile++) {
            /* The tiles share the fetching of the next slab. */
            for (int b = tile * fetch; b < least((tile + 1) * fetch, SLAB_BLOCKS); b++) {
                prefetch(header_at(f, panel, from + count + b), 0, 1);
                prefetch(block_at(f, panel, from + count + b), 0, block_bytes(f));
            }
            slab_tile(expanded(f), slab, x, tile * INT_TILE, from, count, out);
        }
    }
}

INLINE void dequantise_row(Form f, Panel panel, int blocks, int row, float *out) {
    for (int b = 0; b < blocks; b++) {
        _Alignas(64) uint8_t block[EXPANDED_BLOCK_BYTES];
        expand(f, panel, b, block);
        ROLLED_FOR (int i = 0; i < BLOCK; i++) {
            int value =
                block[i / 4 * PLANE + 4 * row + i % 4] ^ (DOT_SIGNED && f.range == 8 ? 0x80 : 0);
            float affine[2 * PANEL];
            memcpy(affine, block + STEPS * PLANE + i / f.group * sizeof affine, sizeof affine);
            *out++ = (float)((double)affine[row] * value + affine[PANEL + row]);
        }
    }
}

INLINE vf load_floats(FormId form, const uint8_t *weights, int index) {
    if (form == FORM_F32) return vf_load(weights + 4 * index);
    if (form == FORM_F16) return vf_load_f16(weights + 2 * index);
    return (vf)vi_shift(vi_load_u16(weights + 2 * index), 16);
}

/* Each block is summed apart and then added, so that successive blocks overlap in the processor. */
INLINE void float_tile(FormId form, Panel panel, const Activations *x, int token, int tile,
                       int from, int end, float *restrict out) {
    const int run = BLOCK / STRIPES, size = float_bytes(form);
    const float *rows[FLOAT_TILE];
    UNROLLED_FOR (int t = 0; t < tile; t++)
        rows[t] = x->values + (size_t)tile_token(x, token + t) * x->blocks * BLOCK;
    for (int b = from; b < end; b++) {
        vf sums[FLOAT_TILE][PARTS];
        UNROLLED_FOR (int t = 0; t < tile; t++)
            UNROLLED_FOR (int h = 0; h < PARTS; h++) sums[t][h] = (vf){0};
        ROLLED_FOR (int column = 0; column < BLOCK; column += run) {
            const uint8_t *weights = floats_at(size, panel, b, column);
            prefetch(weights, PREFETCH_AHEAD, run * PANEL * size);
            UNROLLED_FOR (int i = 0; i < run; i++) {
                vf w[PARTS];
                UNROLLED_FOR (int h = 0; h < PARTS; h++)
                    w[h] = load_floats(form, weights, i * PANEL + h * LANES);
                UNROLLED_FOR (int t = 0; t < tile; t++)
                    UNROLLED_FOR (int h = 0; h < PARTS; h++)
                        sums[t][h] =
                            vf_fma(w[h], vf_all((rows[t] + b * BLOCK + column)[i]), sums[t][h]);
            }
        }
        UNROLLED_FOR (int t = 0; t < tile; t++)
            UNROLLED_FOR (int h = 0; h < PARTS; h++) {
                float *o = out + (token + t) * BLOCK + h * LANES;
                vf_store(o, vf_load(o) + sums[t][h]);
            }
    }
}

INLINE void multiply_floats(FormId form, Panel panel, const Activations *x, float *restrict out) {
    for (int from = 0; from < x->blocks; from += SLAB_BLOCKS)
        for (int token = 0; token < x->tokens; token += FLOAT_TILE) {
            int left = x->tokens - token, end = least(from + SLAB_BLOCKS, x->blocks);
            if (left == 1 && FLOAT_TILE > 1) float_tile(form, panel, x, token, 1, from, end, out);
            else if (left == 2 && FLOAT_TILE > 2)
                float_tile(form, panel, x, token, 2, from, end, out);
            else if (left <= 4 && FLOAT_TILE > 4)
                float_tile(form, panel, x, token, 4, from, end, out);
            else float_tile(form, panel, x, token, FLOAT_TILE, from, end, out);
        }
}

/* A function for each form, so that each has the registers to itself. */
#define X(name, ...)                                                                    \
    KERNEL void multiply_##name(const Panel *panel, const Activations *x, float *out) { \
        multiply_quantised((Form){__VA_ARGS__}, *panel, x, out);                        \
    }
EACH_FORM(X)
#undef X

KERNEL void multiply(FormId form, const Panel *panel, const Activations *x, float *out) {
    switch (form) {
#define X(name, ...) \
    case FORM_##name: multiply_##name(panel, x, out); break;
        EACH_FORM(X)
#undef X
    case FORM_F32: multiply_floats(FORM_F32, *panel, x, out); break;
    case FORM_F16: multiply_floats(FORM_F16, *panel, x, out); break;
    case FORM_BF16: multiply_floats(FORM_BF16, *panel, x, out); break;
    }
}

KERNEL void dequantise(FormId form, const Panel *panel, int blocks, int row, float *out) {
    switch (form) {
#define X(name, ...) \
    case FORM_##name: dequantise_row((Form){__VA_ARGS__}, *panel, blocks, row, out); break;
        EACH_FORM(X)
#undef X
    default:
        for (int c = 0; c < blocks * BLOCK; c++) {
            const uint8_t *column = floats_at(float_bytes(form), *panel, c / BLOCK, c % BLOCK);
            out[c] = load_floats(form, column, row / LANES * LANES)[row % LANES];
        }
    }
}
