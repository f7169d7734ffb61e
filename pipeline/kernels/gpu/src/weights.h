/* Reading weights. They lie in the panels of csrc/forms.h, but without its stripes: a panel's
 * blocks, its headers, any scales of its rows, and then the next panel. Two kinds differ:
 *
 *     floats:      a block is planes of [16 rows][4 bytes] too, with the columns in order
 *     grid types:  there are no blocks, and a header is [16 rows][256 columns as they are stored]
 *
 * The host describes up to four Forms, as FORM_0 and on, so each has code of its own.
 */
#include "numbers.h"

enum { PANEL = 16, PLANE = 64, STEPS = 8, EACH_BYTE = 0x01010101 };

/* How a form is decoded: csrc/forms.h's scalings, and then types that each have their own way. */
enum {
    HALF,
    HALF_OFFSET,
    POWER,
    SUB,
    SUB_MIN,
    SUB_MIN4,
    AFFINE,
    E4M3,
    TRITS,
    F32,
    F16,
    BF16,
    IQ1_S,
    IQ1_M,
    IQ2_XXS,
    IQ2_XS,
    IQ2_S,
    IQ3_XXS,
    IQ3_S
};

enum { MIDDLE, ZEROS, BIASES };

typedef struct {
    int kind, bits, group, zero;
    int block_bytes, header_bytes, chunk_blocks;
    float unit;        /* multiplies every weight */
    u32 table[4];      /* code -> value, or zeros where they are the same */
    int grid_first;    /* the word at which its grid starts, among those of all types */
    int scale, offset; /* of an affine form: a kind of float, and MIDDLE, ZEROS or BIASES */
    float middle;
} Form;

#define FORM_CASE(n, index, statement)                       \
    if (n < FORM_COUNT && (FORM_COUNT == 1 || index == n)) { \
        const Form form = FORM_##n;                          \
        statement;                                           \
    }
#define WITH_FORM(index, statement) \
    FORM_CASE(0, index, statement)  \
    FORM_CASE(1, index, statement) FORM_CASE(2, index, statement) FORM_CASE(3, index, statement)

INLINE bool is_float(Form f) { return f.kind >= F32 && f.kind <= BF16; }
INLINE bool has_grid(Form f) { return f.kind >= IQ1_S; }

typedef struct {
    GLOBAL const u8 *blocks, *headers;
} Panel;

INLINE Panel panel_of(Form f, GLOBAL const u8 *matrix, int blocks, int row) {
    int headers_at = blocks * f.block_bytes;
    Panel panel;
    int bytes =
        headers_at + blocks / f.chunk_blocks * f.header_bytes + 4 * PANEL * (f.kind == E4M3);
    panel.blocks = matrix + (u64)(row / PANEL) * bytes;
    panel.headers = panel.blocks + headers_at;
    return panel;
}

/* What multiplies a row's finished sum. */
INLINE float unit_of(Form f, GLOBAL const u8 *matrix, int blocks, int row) {
    if (f.kind != E4M3) return f.unit;
    GLOBAL const u8 *scales = panel_of(f, matrix, blocks, row).headers + blocks * f.header_bytes;
    return ((GLOBAL const float *)scales)[row % PANEL];
}

/* A field of `size` bytes for each of 1 or 4 rows, in one load. */
INLINE void load_fields(GLOBAL const u8 *at, int size, u32 row, int rows, u32 *words) {
    at += row * size;
    if (size * rows == 16) spread_four(*(GLOBAL const Four *)at, words);
    if (size * rows == 8) {
        Two two = *(GLOBAL const Two *)at;
        words[0] = two.x, words[1] = two.y;
    }
    if (size * rows == 4) words[0] = *(GLOBAL const u32 *)at;
    if (size * rows == 2) words[0] = *(GLOBAL const u16 *)at;
    if (size * rows == 1) words[0] = *at;
}

/* Column `column` of the one or two in a word of floats. */
INLINE float float_of_kind(int kind, u32 word, int column) {
    if (kind == F32) return as_float(word);
    if (kind == F16) return half_to_float(word >> 16 * column);
    return as_float(column ? word & 0xFFFF0000 : word << 16);
}

INLINE float float_in(Form f, u32 word, int column) { return float_of_kind(f.kind, word, column); }

/* One quantised block of 1 or 4 rows, as it was loaded. Loading does nothing more with it, so that
 * other work can go on until it has arrived. */
typedef struct {
    u32 planes[8][4], header[2][4], tail[2][1];
    GLOBAL const u8 *stored; /* of a grid type, which is read as it is decoded */
    int block;
} Packed;

/* Which of TQ1_0's 13 planes has a step of a chunk's block, and as which digit. */
INLINE int trit_plane(int block, int step) {
    return block < 5 ? step : 2 * block + step / 4 < 15 ? 8 + step % 4 : 12;
}
INLINE int trit_digit(int block, int step) {
    return block < 5 ? block : 2 * block + step / 4 < 15 ? 2 * block + step / 4 - 10 : step % 4;
}

INLINE void load_block(Form f, Panel panel, u32 block, u32 row, int rows, Packed *packed) {
    GLOBAL const u8 *at = panel.blocks + block * f.block_bytes;
    GLOBAL const u8 *header = panel.headers + block / f.chunk_blocks * f.header_bytes;
    row %= PANEL;
    if (has_grid(f)) {
        packed->stored = header + row * (f.header_bytes / PANEL);
        packed->block = block % 8;
        prefetch_line(packed->stored);
        return;
    }
    if (f.kind == TRITS) {
        packed->block = block % 8;
        UNROLLED_FOR (int step = 0; step < STEPS; step++)
            load_fields(header + trit_plane(block % 8, step) * PLANE, 4, row, rows,
                        packed->planes[step]);
        load_fields(header + 13 * PLANE, 2, row, rows, packed->header[0]);
        return;
    }
    UNROLLED_FOR (int i = 0; i < 8; i++)
        if (i < f.bits) load_fields(at + i * PLANE, 4, row, rows, packed->planes[i]);
    if (f.kind == AFFINE) {
        int size = f.scale == F32 ? 4 : 2;
        load_fields(header, size, row, rows, packed->header[0]);
        if (f.offset != MIDDLE)
            load_fields(header + size * PANEL, f.offset == ZEROS ? 1 : size, row, rows,
                        packed->header[1]);
        return;
    }
    load_fields(header, f.kind == POWER ? 1 : 2, row, rows, packed->header[0]);
    if (!f.zero) load_fields(header + 2 * PANEL, 2, row, rows, packed->header[1]);
    UNROLLED_FOR (int i = 0; i < 2; i++)
        if (f.bits * PLANE + i * PANEL < f.block_bytes)
            load_fields(at + f.bits * PLANE + i * PANEL, 1, row, rows, packed->tail[i]);
}

/* One row's block: weight = scale * (value - zero) + offset, with a byte for each value. */
typedef struct {
    u32 values[STEPS];
    float scales[2], offsets[2]; /* for each group */
} Unpacked;

#include "grids.h"

INLINE u32 look_up(Form f, u32 codes) {
    u32 nibbles = codes | codes >> 4, picks = pick_bytes(nibbles, 0, 0x4420) & 0x7777;
    u32 upper = (codes >> 3 & EACH_BYTE) * 255;
    return (pick_bytes(f.table[0], f.table[1], picks) & ~upper) |
           (pick_bytes(f.table[2], f.table[3], picks) & upper);
}

INLINE u32 code_bits(const Packed *packed, int r, int first_plane, int width, int step) {
    u32 plane = packed->planes[first_plane + step * width / 8][r];
    return plane >> step * width % 8 & ((1u << width) - 1) * EACH_BYTE;
}

/* One digit in base 3 of each byte, which is a fraction of 256. */
INLINE u32 trits(u32 bytes, int digit) {
    u32 power = digit ? 0x511B0903u >> 8 * (digit - 1) & 255 : 1, low = 0x00FF00FF;
    u32 even = ((bytes & low) * power & low) * 3, odd = ((bytes >> 8 & low) * power & low) * 3;
    return (even >> 8 & low) | (odd & ~low);
}

/* Row r's float, of the fields that were loaded together. */
INLINE float float_field(int kind, const u32 *words, int r) {
    return float_of_kind(kind, words[kind == F32 ? r : r / 2], r % 2);
}

/* Row r of those that were loaded. */
INLINE Unpacked unpack(Form f, const Packed *packed, int r, GLOBAL const u32 *grids) {
    if (has_grid(f))
        return unpack_grid(f.kind, packed->stored + r * (f.header_bytes / PANEL), packed->block,
                           grids + f.grid_first);
    Unpacked out;
    int low = f.bits >= 8 ? 8 : f.bits >= 4 ? 4 : least(f.bits, 2);
    UNROLLED_FOR (int step = 0; step < STEPS; step++) {
        u32 codes = code_bits(packed, r, 0, low, step);
        if (f.bits > low) codes |= code_bits(packed, r, low, f.bits - low, step) << low;
        if (f.kind == TRITS)
            codes = trits(packed->planes[step][r], trit_digit(packed->block, step));
        out.values[step] = f.table[0] ? look_up(f, codes) : codes;
    }
    if (f.kind == AFFINE) {
        float scale = out.scales[0] = float_field(f.scale, packed->header[0], r);
        float zero =
            f.offset == ZEROS ? small_float(packed->header[1][0] >> 8 * r & 255) : f.middle;
        out.offsets[0] =
            f.offset == BIASES ? float_field(f.scale, packed->header[1], r) : scale * -zero;
        out.scales[1] = out.offsets[1] = 0;
        return out;
    }
    float scale = f.kind == POWER ? as_float((packed->header[0][0] >> 8 * r & 255) << 23)
                                  : half_to_float(packed->header[0][r / 2] >> r % 2 * 16);
    float offset = f.zero ? 0.0f : half_to_float(packed->header[1][r / 2] >> r % 2 * 16);
    UNROLLED_FOR (int g = 0; g < 2; g++) {
        out.scales[g] = scale, out.offsets[g] = offset;
        if (f.kind == E4M3)
            out.scales[g] =
                as_float((packed->header[0][r / 2] >> (r % 2 * 16 + 8 * g) & 255) << 20) *
                as_float((127u + 116) << 23);
        if (f.kind < SUB || f.kind > SUB_MIN4 || g * f.group >= BLOCK) continue;
        int sub = (i8)(packed->tail[g][0] >> 8 * r);
        out.scales[g] *= small_float(f.kind == SUB_MIN4 ? sub & 15 : sub);
        if (f.kind == SUB_MIN4) out.offsets[g] *= -small_float(sub >> 4 & 15);
        if (f.kind == SUB_MIN) out.offsets[g] *= -small_float(packed->tail[1][0] >> 8 * r & 255);
    }
    return out;
}

/* A group's integer sum starts from this, and so ends as the float ROUNDER + the true sum. */
INLINE int first_total(Form f, int sum_of_codes) { return ROUNDER_BITS - f.zero * sum_of_codes; }

/* A group's term in its row's sum, but for the scale of the input: as csrc/kernel_block.h. */
INLINE float group_term(Form f, int total, float scale, float offset, int sum_of_codes) {
    float term = f.kind == AFFINE ? (as_float((u32)total) - ROUNDER) * scale
                                  : fmaf(as_float((u32)total), scale, scale * -ROUNDER);
    return f.zero ? term : fmaf(small_float(sum_of_codes), offset, term);
}

/* `facts` is the last Four of a quantised block. */
INLINE int sum_of_group(Form f, Four facts, int group) {
    return (int)(f.group == BLOCK ? facts.y : group ? facts.w : facts.z);
}

#ifdef KERNEL_take_rows
INLINE void take_block(Form f, GLOBAL const u8 *matrix, GLOBAL const u32 *grids, int row,
                       int columns, int block, GLOBAL float *out) {
    Panel panel = panel_of(f, matrix, ceil_div(columns, BLOCK), row);
    if (is_float(f)) {
        GLOBAL const u32 *words = (GLOBAL const u32 *)(panel.blocks + block * f.block_bytes);
        for (int i = 0, each = 32 / f.bits; i < least(BLOCK, columns - block * BLOCK); i++)
            out[i] = float_in(f, words[i / each * PANEL + row % PANEL], i % each);
        return;
    }
    Packed packed;
    load_block(f, panel, block, row, 1, &packed);
    Unpacked w = unpack(f, &packed, 0, grids);
    float unit = unit_of(f, matrix, columns / BLOCK, row);
    UNROLLED_FOR (int i = 0; i < BLOCK; i++) {
        float value = small_float((int)(w.values[i / 4] >> i % 4 * 8 & 255) - f.zero);
        out[i] = fmaf(w.scales[i / f.group], value, w.offsets[i / f.group]) * unit;
    }
}

/* Group i dequantises row rows[i]. */
KERNEL take_rows(GLOBAL const u8 *memory, int at, GLOBAL const u32 *grids, int columns,
                 GLOBAL const int *rows, GLOBAL float *out) {
    const Form form = FORM_0;
    for (int block = THREAD; block * BLOCK < columns; block += THREADS)
        take_block(form, memory + (u64)at * 256, grids, rows[GROUP_X], columns, block,
                   out + (u64)GROUP_X * columns + block * BLOCK);
}
#endif
