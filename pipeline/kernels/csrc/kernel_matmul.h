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
    PREFETCH_AHEAD = 2048,
};

/* Prefetching never faults, so it may run past the end of a matrix, and on into the next. */
INLINE void prefetch(const uint8_t *from, size_t offset, int bytes) {
    UNROLLED for (int i = 0; i < bytes; i += 64)
        __builtin_prefetch((const void *)((uintptr_t)from + offset + (size_t)i));
}

/* 16-bit sums cannot hold products of whole bytes, so such values go as two digits of 4 bits. */
INLINE int digits(Form f) { return !DOT_WIDE && f.range == 8 ? 2 : 1; }

/* The steps that vdot may sum before it could overflow: 8 * 2 * 15 * 127 < 32768. */
INLINE int safe_steps(Form f) {
    return least(f.group / 4, DOT_WIDE || digits(f) == 2 || f.range <= 4 ? 8 : 8 >> (f.range - 4));
}

INLINE Form expanded(Form f) { return (Form){8 * digits(f), f.range, f.group, PLAIN, 0, NULL}; }

/* `width` bits of a step's codes, moved to bit `to`. */
INLINE vi code_bits(const uint8_t *planes, int width, int step, int to) {
    vi plane = vi_load(planes + step * width / 8 * PLANE);
    if (width == 8) return plane;
    return vi_mask_bytes(vi_shift(plane, to - step * width % 8), ((1u << width) - 1) << to);
}

/* One digit of one step's values, as vdot takes them, for the rows in vector `part`. */
INLINE vi step_values(Form f, const uint8_t *block, int step, int digit, int part) {
    block += part * sizeof(vi);
    if (f.scaling == PLAIN) return vi_load(block + (digit * STEPS + step) * PLANE);
    int low = low_bits(f);
    vi values = code_bits(block, low, step, 0);
    if (f.bits > low) values |= code_bits(block + low * PLANE, f.bits - low, step, low);
    if (f.table) {
        vi table = {0};
        memcpy(&table, f.table, 16);
        if (digits(f) == 2) table = vi_mask_bytes(vi_shift(table, -4 * digit), 15);
        values = vi_lookup(&table, values);
    } else if (digits(f) == 2) {
        values = vi_mask_bytes(vi_shift(values, -4 * digit), 15);
    }
    return DOT_SIGNED && f.range == 8 ? (vi)((vu)values ^ 0x80808080) : values;
}

typedef struct {
    vf scale, offset;
} Affine;

INLINE Affine group_affine(Form f, const uint8_t *header, const uint8_t *block, int group, int part) {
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
    UNROLLED for (int digit = 0; digit < digits(f); digit++)
        UNROLLED for (int run = first; run < end; run += safe_steps(f)) {
            vi sums[INT_TILE][PARTS] = {0};
            UNROLLED for (int step = run; step < run + safe_steps(f); step++) {
                vi w[PARTS];
                UNROLLED for (int h = 0; h < PARTS; h++) w[h] = step_values(f, block, step, digit, h);
                UNROLLED for (int t = 0; t < tile; t++)
                    UNROLLED for (int h = 0; h < PARTS; h++)
                        sums[t][h] = vdot(sums[t][h], w[h], x[t][b].codes, step);
            }
            UNROLLED for (int t = 0; t < tile; t++)
                UNROLLED for (int h = 0; h < PARTS; h++)
                    totals[t][h] += vdot_total(sums[t][h], digit ? 16 : 1);
        }
}

/* out[t] += one block times block b of token t */
INLINE void multiply_block(Form f, const uint8_t *header, const uint8_t *block,
                           const QuantBlock *const x[], int b, int tile, float *restrict out) {
    vf products[INT_TILE][PARTS];
    UNROLLED for (int g = 0; g < BLOCK / f.group; g++) {
        vi totals[INT_TILE][PARTS] = {0};
        group_dots(f, block, g, x, b, tile, totals);
        UNROLLED for (int h = 0; h < PARTS; h++) {
            Affine a = group_affine(f, header, block, g, h);
            UNROLLED for (int t = 0; t < tile; t++) {
                vf sum = vf_all(f.group == BLOCK ? x[t][b].sum : x[t][b].half_sums[g]);
                vf dot = vf_from(totals[t][h]);
                if (DOT_SIGNED && f.range == 8) dot = vf_fma(sum, vf_all(128), dot); /* exact */
                dot = g ? vf_fma(dot, a.scale, products[t][h]) : dot * a.scale;
                products[t][h] = vf_fma(sum, a.offset, dot);
                if (g < BLOCK / f.group - 1) continue;
                float *o = out + t * PANEL + h * LANES;
                vf_store(o, vf_fma(products[t][h], vf_all(x[t][b].scale), vf_load(o)));
            }
        }
    }
}

/* Blocks [from, from + count) times `tile` tokens; a tile past the last token repeats it. Block b
 * prefetches `ahead_bytes` at `ahead + b * ahead_bytes`. */
INLINE void multiply_tile(Form f, const uint8_t *chunks, const Activations *x, int token, int tile,
                          int from, int count, const uint8_t *ahead, int ahead_bytes,
                          float *restrict out) {
    const QuantBlock *rows[INT_TILE];
    UNROLLED for (int t = 0; t < tile; t++)
        rows[t] = x->quantised + (size_t)least(token + t, x->tokens - 1) * x->blocks + from;
    for (int c = 0; c < count; c += chunk_blocks(f), chunks += chunk_bytes(f))
        _Pragma("GCC unroll 1") for (int b = 0; b < chunk_blocks(f); b++) {
            prefetch(ahead, (size_t)(c + b) * ahead_bytes, ahead_bytes);
            const uint8_t *block = chunks + header_bytes(f) + b * block_bytes(f);
            multiply_block(f, chunks, block, rows, c + b, tile, out + token * PANEL);
        }
}

/* All the tokens in one tile, straight from memory. */
INLINE void stream_tile(Form f, const uint8_t *panel, const Activations *x, int tile,
                        float *restrict out) {
    _Alignas(64) float sums[INT_TILE * PANEL] = {0};
    const uint8_t *ahead = (const uint8_t *)((uintptr_t)panel + PREFETCH_AHEAD);
    multiply_tile(f, panel, x, 0, tile, 0, x->blocks, ahead, chunk_bytes(f) / chunk_blocks(f), sums);
    memcpy(out, sums, sizeof(float) * PANEL * tile);
}

INLINE void expand(Form f, const uint8_t *chunks, int count, uint8_t *restrict out) {
    for (int c = 0; c < count; c += chunk_blocks(f), chunks += chunk_bytes(f))
        _Pragma("GCC unroll 1") for (int b = 0; b < chunk_blocks(f); b++) {
            const uint8_t *block = chunks + header_bytes(f) + b * block_bytes(f);
            UNROLLED for (int i = 0; i < digits(f) * STEPS; i++, out += PLANE)
                UNROLLED for (int h = 0; h < PARTS; h++)
                    vi_store(out + h * sizeof(vi), step_values(f, block, i % STEPS, i / STEPS, h));
            UNROLLED for (int g = 0; g < BLOCK / f.group; g++, out += 128)
                UNROLLED for (int h = 0; h < PARTS; h++) {
                    Affine a = group_affine(f, chunks, block, g, h);
                    vf_store(out + h * sizeof(vf), a.scale);
                    vf_store(out + 64 + h * sizeof(vf), a.offset);
                }
        }
}

enum { EXPANDED_BLOCK_BYTES = 2 * STEPS * PLANE + 256 }; /* at most */

INLINE void multiply_quantised(Form f, const uint8_t *panel, const Activations *x,
                               float *restrict out) {
    int stride = chunk_bytes(f) / chunk_blocks(f); /* a block with its share of the header */
    if (x->tokens == 1) return stream_tile(f, panel, x, 1, out);
    if (x->tokens == 2 && INT_TILE > 2) return stream_tile(f, panel, x, 2, out);
    if (x->tokens <= 4 && INT_TILE > 4) return stream_tile(f, panel, x, 4, out);
    if (x->tokens <= INT_TILE) return stream_tile(f, panel, x, INT_TILE, out);
    memset(out, 0, sizeof(float) * PANEL * round_up(x->tokens, INT_TILE));
    _Alignas(64) uint8_t slab[SLAB_BLOCKS * EXPANDED_BLOCK_BYTES];
    for (int from = 0; from < x->blocks; from += SLAB_BLOCKS) {
        int count = least(SLAB_BLOCKS, x->blocks - from);
        expand(f, panel, count, slab);
        panel += count * stride;
        /* The first tiles fetch the next slab between them, two cache lines a block. */
        for (int token = 0, fetched = 0; token < x->tokens; token += INT_TILE) {
            const uint8_t *ahead = (const uint8_t *)((uintptr_t)panel + (size_t)fetched);
            multiply_tile(expanded(f), slab, x, token, INT_TILE, from, count, ahead, 128, out);
            if (fetched + count * 128 < SLAB_BLOCKS * stride) fetched += count * 128;
        }
    }
}

INLINE void dequantise_row(Form f, const uint8_t *panel, int blocks, int row, float *out) {
    _Alignas(64) uint8_t slab[8 * EXPANDED_BLOCK_BYTES];
    Form e = expanded(f);
    for (int b = 0; b < blocks; b++) {
        int inner = b % chunk_blocks(f);
        if (!inner) expand(f, panel + (size_t)b / chunk_blocks(f) * chunk_bytes(f), chunk_blocks(f), slab);
        const uint8_t *block = slab + inner * block_bytes(e);
        _Pragma("GCC unroll 1") for (int i = 0; i < BLOCK; i++) {
            const uint8_t *code = block + i / 4 * PLANE + 4 * row + i % 4;
            int value = digits(f) == 2 ? code[0] + 16 * code[STEPS * PLANE] : code[0];
            if (DOT_SIGNED && f.range == 8) value ^= 0x80;
            float affine[2 * PANEL];
            memcpy(affine, block + e.bits * PLANE + i / f.group * sizeof affine, sizeof affine);
            *out++ = (float)((double)affine[row] * value + affine[PANEL + row]);
        }
    }
}

INLINE vf load_floats(FormId form, const uint8_t *weights, size_t index) {
    if (form == FORM_F32) return vf_load(weights + 4 * index);
    if (form == FORM_F16) return vf_load_f16(weights + 2 * index);
    return (vf)vi_shift(vi_load_u16(weights + 2 * index), 16);
}

/* Each block is summed apart and then added, so that successive blocks overlap in the processor. */
INLINE void float_tile(FormId form, const uint8_t *panel, const Activations *x, int token, int tile,
                       int from, int end, float *restrict out) {
    const float *rows[FLOAT_TILE];
    UNROLLED for (int t = 0; t < tile; t++)
        rows[t] = x->values + (size_t)least(token + t, x->tokens - 1) * x->blocks * BLOCK;
    for (size_t b = (size_t)from; b < (size_t)end; b++) {
        vf sums[FLOAT_TILE][PARTS] = {0};
        _Pragma("GCC unroll 1") for (size_t pair = b * BLOCK; pair < (b + 1) * BLOCK; pair += 2) {
            prefetch(panel, pair * PANEL * float_bytes(form) + PREFETCH_AHEAD, 2 * PANEL * float_bytes(form));
            UNROLLED for (int i = 0; i < 2; i++) {
                vf w[PARTS];
                UNROLLED for (int h = 0; h < PARTS; h++)
                    w[h] = load_floats(form, panel, (pair + i) * PANEL + h * LANES);
                UNROLLED for (int t = 0; t < tile; t++)
                    UNROLLED for (int h = 0; h < PARTS; h++)
                        sums[t][h] = vf_fma(w[h], vf_all(rows[t][pair + i]), sums[t][h]);
            }
        }
        UNROLLED for (int t = 0; t < tile; t++)
            UNROLLED for (int h = 0; h < PARTS; h++) {
                float *o = out + (token + t) * PANEL + h * LANES;
                vf_store(o, vf_load(o) + sums[t][h]);
            }
    }
}

INLINE void multiply_floats(FormId form, const uint8_t *panel, const Activations *x,
                            float *restrict out) {
    memset(out, 0, sizeof(float) * PANEL * round_up(x->tokens, FLOAT_TILE));
    for (int from = 0; from < x->blocks; from += SLAB_BLOCKS)
        for (int token = 0; token < x->tokens; token += FLOAT_TILE) {
            int left = x->tokens - token, end = least(from + SLAB_BLOCKS, x->blocks);
            if (left == 1) float_tile(form, panel, x, token, 1, from, end, out);
            else if (left == 2) float_tile(form, panel, x, token, least(2, FLOAT_TILE), from, end, out);
            else if (left <= 4) float_tile(form, panel, x, token, least(4, FLOAT_TILE), from, end, out);
            else float_tile(form, panel, x, token, FLOAT_TILE, from, end, out);
        }
}

/* A function for each form, so that each has the registers to itself. */
#define X(name, ...)                                                                           \
    KERNEL void multiply_##name(const uint8_t *panel, const Activations *x, float *out) {      \
        multiply_quantised((Form){__VA_ARGS__}, panel, x, out);                                \
    }
EACH_FORM(X)
#undef X

KERNEL void multiply(FormId form, const uint8_t *panel, const Activations *x, float *out) {
    switch (form) {
#define X(name, ...) \
    case FORM_##name: multiply_##name(panel, x, out); break;
        EACH_FORM(X)
#undef X
    case FORM_F32: multiply_floats(FORM_F32, panel, x, out); break;
    case FORM_F16: multiply_floats(FORM_F16, panel, x, out); break;
    case FORM_BF16: multiply_floats(FORM_BF16, panel, x, out); break;
    }
}

KERNEL void dequantise(FormId form, const uint8_t *panel, int blocks, int row, float *out) {
    switch (form) {
#define X(name, ...) \
    case FORM_##name: dequantise_row((Form){__VA_ARGS__}, panel, blocks, row, out); break;
        EACH_FORM(X)
#undef X
    default:
        for (size_t c = 0; c < (size_t)blocks * BLOCK; c++)
            out[c] = load_floats(form, panel, c * PANEL + row / LANES * LANES)[row % LANES];
    }
}
