/* Moves stored rows into panels, four rows at a time: each lane of a vector takes one row's words.
 *
 * Streamed weights are repacked each time that they are read. Vectors of 16 bytes, which every
 * processor has, do that about as fast as memory takes the result.
 */
#pragma once

#include <string.h>

#include "forms.h"

enum { QUAD = 4 };
typedef uint32_t Words __attribute__((vector_size(4 * QUAD)));
static const uint32_t EACH_BYTE = 0x01010101;

/* The same place in several stored rows. */
typedef struct {
    const uint8_t *at;
    size_t stride;
} Rows;

ALWAYS_INLINE Rows rows_from(Rows b, int row) { return (Rows){b.at + row * b.stride, b.stride}; }

/* out[i] is the word at `offset` + 4i of four rows, for `count` words: a multiple of four. */
ALWAYS_INLINE void load_words(Words *out, Rows b, int offset, int count) {
    UNROLLED_FOR (int i = 0; i < count; i += 4) {
        Words r[QUAD];
        UNROLLED_FOR (int row = 0; row < QUAD; row++)
            memcpy(&r[row], b.at + row * b.stride + offset + 4 * i, sizeof *r);
        Words a = {r[0][0], r[1][0], r[0][1], r[1][1]}, c = {r[0][2], r[1][2], r[0][3], r[1][3]};
        Words e = {r[2][0], r[3][0], r[2][1], r[3][1]}, g = {r[2][2], r[3][2], r[2][3], r[3][3]};
        out[i] = (Words){a[0], a[1], e[0], e[1]};
        out[i + 1] = (Words){a[2], a[3], e[2], e[3]};
        out[i + 2] = (Words){c[0], c[1], g[0], g[1]};
        out[i + 3] = (Words){c[2], c[3], g[2], g[3]};
    }
}

/* One word. So as not to read past a block, all but its first are taken with the 12 bytes before.
 */
ALWAYS_INLINE Words word_at(Rows b, int offset) {
    Words four[4];
    load_words(four, b, offset < 12 ? offset : offset - 12, 4);
    return four[offset < 12 ? 0 : 3];
}

/* A chunk of four rows, taken apart as Fields is, with four of its bytes in each word. */
typedef struct {
    Words codes[8 * STEPS], header, sub[4], min[4];
} Quad;

/* `size` bytes of each of a panel's words, from byte `from` up, end to end. */
ALWAYS_INLINE void put_narrow(uint8_t *to, const uint32_t words[PANEL], int from, int size) {
    uint8_t bytes[PANEL];
    uint16_t halves[PANEL];
    ROLLED_FOR (int r = 0; r < PANEL; r++) {
        if (size == 1) bytes[r] = (uint8_t)(words[r] >> 8 * from);
        else halves[r] = (uint16_t)(words[r] >> 8 * from);
    }
    memcpy(to, size == 1 ? (void *)bytes : halves, (size_t)size * PANEL);
}

/* Puts `width` bits of each of a block's codes, from bit `from` up, into four rows' planes. */
ALWAYS_INLINE void put_quad_planes(uint8_t *planes, const Words *steps, int width, int from) {
    UNROLLED_FOR (int plane = 0; plane < width; plane++) {
        Words word = {0};
        UNROLLED_FOR (int i = 0; i < 8 / width; i++)
            word |= (steps[plane * 8 / width + i] >> from & ((1u << width) - 1) * EACH_BYTE)
                    << i * width;
        memcpy(planes + plane * PLANE, &word, sizeof word);
    }
}

/* The chunk of a panel that starts at its block `first`, from 16 stored rows. */
ALWAYS_INLINE void put_panel_chunk(Form f, void parse(Rows, Quad *), Rows b, Panel panel,
                                   int first) {
    uint32_t header[PANEL], sub[4][PANEL], min[4][PANEL];
    int groups = tail_bytes(f) ? chunk_blocks(f) * BLOCK / f.group : 0, low = low_bits(f);
    uint8_t *blocks[8];
    UNROLLED_FOR (int i = 0; i < chunk_blocks(f); i++) blocks[i] = block_at(f, panel, first + i);
    ROLLED_FOR (int row = 0; row < PANEL; row += QUAD) {
        Quad q;
        parse(rows_from(b, row), &q);
        UNROLLED_FOR (int i = 0; i < chunk_blocks(f); i++) {
            uint8_t *planes = blocks[i] + 4 * row;
            put_quad_planes(planes, q.codes + i * STEPS, low, 0);
            put_quad_planes(planes + low * PLANE, q.codes + i * STEPS, f.bits - low, low);
        }
        memcpy(header + row, &q.header, sizeof(Words));
        UNROLLED_FOR (int i = 0; i < groups / 4; i++) {
            memcpy(sub[i] + row, &q.sub[i], sizeof(Words));
            if (f.scaling == SUB_MIN) memcpy(min[i] + row, &q.min[i], sizeof(Words));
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

/* Block `block` of a panel of floats of `size` bytes, from 16 stored rows. */
ALWAYS_INLINE void put_panel_floats(int size, Rows b, Panel panel, int block) {
    UNROLLED_FOR (int offset = 0; offset < BLOCK * size; offset += 16) {
        uint32_t words[4][PANEL];
        UNROLLED_FOR (int row = 0; row < PANEL; row += QUAD) {
            Words four[4];
            load_words(four, rows_from(b, row), offset, 4);
            UNROLLED_FOR (int i = 0; i < 4; i++) memcpy(words[i] + row, &four[i], sizeof(Words));
        }
        UNROLLED_FOR (int c = 0; c < 16 / size; c++) {
            uint8_t *to = floats_at(size, panel, block, offset / size + c);
            if (size == 4) memcpy(to, words[c], sizeof words[c]);
            else put_narrow(to, words[c / 2], c % 2 * 2, 2);
        }
    }
}
