/* Moves stored rows into panels. Each lane of a vector takes the words of one row.
 *
 * Streamed weights are repacked each time that they are read, so this is a hot loop too.
 */
#pragma once

#include "vector.h"

static const uint32_t EACH_BYTE = 0x01010101;

/* The same place in several stored rows. */
typedef struct {
    const uint8_t *at;
    size_t stride;
} Rows;

INLINE Rows rows_from(Rows b, int row) { return (Rows){b.at + row * b.stride, b.stride}; }

/* out[i] is the word at `offset` + 4i of each row, for `count` words: a multiple of four. */
INLINE void load_words(vu *out, Rows b, int offset, int count) {
    UNROLLED_FOR (int i = 0; i < count; i += 4) {
        vi r[4];
        UNROLLED_FOR (int row = 0; row < 4; row++)
            r[row] = vi_load_fours(b.at + row * b.stride + offset + 4 * i, 4 * b.stride);
        UNROLLED_FOR (int half = 0; half < 2; half++) {
            vi upper = vi_zip(r[0], r[1], 1, half), lower = vi_zip(r[2], r[3], 1, half);
            out[i + 2 * half] = (vu)vi_zip(upper, lower, 2, 0);
            out[i + 2 * half + 1] = (vu)vi_zip(upper, lower, 2, 1);
        }
    }
}

/* One word. So as not to read past a block, all but its first are taken with the 12 bytes before.
 */
INLINE vu word_at(Rows b, int offset) {
    vu four[4];
    load_words(four, b, offset < 12 ? offset : offset - 12, 4);
    return four[offset < 12 ? 0 : 3];
}

/* The fields that a form names, for a chunk of LANES rows. Each word has four codes or groups. */
typedef struct {
    vu codes[8 * STEPS], header, sub[4], min[4];
} Chunk;

/* `size` bytes of each of a panel's words, from byte `from` up, end to end. */
INLINE void put_narrow(uint8_t *to, const uint32_t words[PANEL], int from, int size) {
    uint8_t bytes[PANEL];
    uint16_t halves[PANEL];
    ROLLED_FOR (int r = 0; r < PANEL; r++) {
        if (size == 1) bytes[r] = (uint8_t)(words[r] >> 8 * from);
        else halves[r] = (uint16_t)(words[r] >> 8 * from);
    }
    memcpy(to, size == 1 ? (void *)bytes : halves, (size_t)size * PANEL);
}

/* Puts `width` bits of each of a block's codes, from bit `from` up, into LANES rows' planes. */
INLINE void put_planes(uint8_t *planes, const vu *steps, int width, int from) {
    UNROLLED_FOR (int plane = 0; plane < width; plane++) {
        vu word = {0};
        UNROLLED_FOR (int i = 0; i < 8 / width; i++)
            word |= (steps[plane * 8 / width + i] >> from & ((1u << width) - 1) * EACH_BYTE)
                    << i * width;
        memcpy(planes + plane * PLANE, &word, sizeof word);
    }
}

/* The chunk of a panel that starts at its block `first`, from 16 stored rows. */
INLINE void put_chunk(Form f, void parse(Rows, Chunk *), Rows b, Panel panel, int first) {
    uint32_t header[PANEL], sub[4][PANEL], min[4][PANEL];
    int groups = tail_bytes(f) ? chunk_blocks(f) * BLOCK / f.group : 0, low = low_bits(f);
    uint8_t *blocks[8];
    UNROLLED_FOR (int i = 0; i < chunk_blocks(f); i++) blocks[i] = block_at(f, panel, first + i);
    ROLLED_FOR (int row = 0; row < PANEL; row += LANES) {
        Chunk q;
        parse(rows_from(b, row), &q);
        UNROLLED_FOR (int i = 0; i < chunk_blocks(f); i++) {
            uint8_t *planes = blocks[i] + 4 * row;
            put_planes(planes, q.codes + i * STEPS, low, 0);
            put_planes(planes + low * PLANE, q.codes + i * STEPS, f.bits - low, low);
        }
        memcpy(header + row, &q.header, sizeof(vu));
        UNROLLED_FOR (int i = 0; i < groups / 4; i++) {
            memcpy(sub[i] + row, &q.sub[i], sizeof(vu));
            if (f.scaling == SUB_MIN) memcpy(min[i] + row, &q.min[i], sizeof(vu));
        }
    }
    uint8_t *to = header_at(f, panel, first);
    put_narrow(to, header, 0, f.scaling == POWER ? 1 : 2);
    if (header_bytes(f) == 4 * PANEL) put_narrow(to + 2 * PANEL, header, 2, 2);
    UNROLLED_FOR (int g = 0; g < groups; g++) {
        int each = BLOCK / f.group;
        uint8_t *tail = blocks[g / each] + f.bits * PLANE + g % each * tail_bytes(f);
        put_narrow(tail, sub[g / 4], g % 4, 1);
        if (f.scaling == SUB_MIN) put_narrow(tail + PANEL, min[g / 4], g % 4, 1);
    }
}

/* The same for a block whose stored codes lie apart from its scales, which are left out. */
INLINE void put_codes(Form f, void parse(Rows, Chunk *), Rows b, Panel panel, int block) {
    ROLLED_FOR (int row = 0; row < PANEL; row += LANES) {
        Chunk q;
        parse(rows_from(b, row), &q);
        put_planes(block_at(f, panel, block) + 4 * row, q.codes, f.bits, 0);
    }
}

/* TQ1_0 stores 13 words of codes, and then d. */
INLINE void put_trits(Rows b, Panel panel, int first) {
    uint8_t *to = header_at(FORMS[FORM_TQ1_0], panel, first);
    uint32_t scales[PANEL];
    ROLLED_FOR (int row = 0; row < PANEL; row += LANES) {
        vu words[13];
        load_words(words, rows_from(b, row), 0, 12);
        words[12] = word_at(rows_from(b, row), 48);
        UNROLLED_FOR (int i = 0; i < 13; i++) vi_store(to + i * PLANE + 4 * row, (vi)words[i]);
        vi_store(scales + row, (vi)word_at(rows_from(b, row), 50));
    }
    put_narrow(to + 13 * PLANE, scales, 2, 2);
}

/* The fields that a grid form names, for one block of LANES rows. */
typedef struct {
    vu planes[3], high, scales;
} GridBlock;

INLINE void put_grid_chunk(Form f, GridBlock parse(const vu *, int), Rows b, Panel panel,
                           int first) {
    const Grid g = f.grid;
    const int planes = index_planes(g) + has_sign_plane(g);
    const bool leading_d = g.signs != DELTA_BY_POINT;
    /* IQ1_M stores its d among its scales, and IQ3_S two scales in a byte. */
    const int words = (8 * block_bytes(f) / PANEL - 4 * (g.columns == 4 && g.high_bits)) / 4;
    uint32_t header[PANEL], high[8][PANEL], scales[8][PANEL];
    ROLLED_FOR (int row = 0; row < PANEL; row += LANES) {
        vu in[28], d = word_at(rows_from(b, row), 0);
        load_words(in, rows_from(b, row), 2 * leading_d, words / 4 * 4);
        if (words % 4)
            load_words(in + words - 4, rows_from(b, row), 2 * leading_d + 4 * (words - 4), 4);
        if (!leading_d)
            d = (in[12] >> 12 & 15) | (in[12] >> 24 & 0xF0) | (in[13] >> 4 & 0xF00) |
                (in[13] >> 16 & 0xF000);
        memcpy(header + row, &d, sizeof d);
        ROLLED_FOR (int i = 0; i < 8; i++) {
            GridBlock q = parse(in, i);
            UNROLLED_FOR (int p = 0; p < planes; p++)
                vi_store(block_at(f, panel, first + i) + p * PLANE + 4 * row, (vi)q.planes[p]);
            vi_store(high[i] + row, (vi)q.high);
            vi_store(scales[i] + row, (vi)q.scales);
        }
    }
    put_narrow(header_at(f, panel, first), header, 0, 2);
    ROLLED_FOR (int i = 0; i < 8; i++) {
        uint8_t *tail = block_at(f, panel, first + i) + planes * PLANE;
        if (high_bytes(g)) put_narrow(tail, high[i], 0, high_bytes(g));
        if (scale_bytes(f)) put_narrow(tail + high_bytes(g) * PANEL, scales[i], 0, 1);
    }
}

/* Block `block` of a panel of floats of `size` bytes, from 16 stored rows. */
INLINE void put_floats(int size, Rows b, Panel panel, int block) {
    UNROLLED_FOR (int offset = 0; offset < BLOCK * size; offset += 16) {
        uint32_t words[4][PANEL];
        UNROLLED_FOR (int row = 0; row < PANEL; row += LANES) {
            vu four[4];
            load_words(four, rows_from(b, row), offset, 4);
            UNROLLED_FOR (int i = 0; i < 4; i++) memcpy(words[i] + row, &four[i], sizeof(vu));
        }
        UNROLLED_FOR (int c = 0; c < 16 / size; c++) {
            uint8_t *to = floats_at(size, panel, block, offset / size + c);
            if (size == 4) memcpy(to, words[c], sizeof words[c]);
            else put_narrow(to, words[c / 2], c % 2 * 2, 2);
        }
    }
}
