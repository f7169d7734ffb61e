/* Each stored block layout, described once. The comment over a parser lists the block's bytes. */
#pragma once

#include "kernel_interleave.h"

#define LAYOUT(name) INLINE void parse_##name(Rows b, Chunk *restrict out)

/* Most layouts hold `count` fields of `width` bits in runs of `run` bytes: a run's bytes give
 * their lowest field in turn, then their next. This adds the fields to `out` at bit `to`. */
INLINE void deal_words(vu *out, const vu *in, int count, int width, int run, int to) {
    int words = run / 4, fields = 8 / width;
    UNROLLED_FOR (int turn = 0; turn < count / run; turn++)
        UNROLLED_FOR (int i = 0; i < words; i++, out++) {
            vu from = in[turn / fields * words + i] >> turn % fields * width;
            vu field = (from & ((1u << width) - 1) * EACH_BYTE) << to;
            *out = to ? *out | field : field;
        }
}

INLINE void deal(vu *out, Rows b, int offset, int count, int width, int run, int to) {
    vu in[32];
    load_words(in, b, offset, count * width / 32);
    deal_words(out, in, count, width, run, to);
}

/* The lowest four fields of `width` bits, one in each byte. */
INLINE vu spread(vu fields, int width) {
    vu out = {0};
    UNROLLED_FOR (int i = 0; i < 4; i++)
        out |= (fields >> i * width & ((1u << width) - 1)) << 8 * i;
    return out;
}

/* Each byte, which has 6 bits, less 32. */
INLINE vu centred(vu bytes) { return (bytes + 96 * EACH_BYTE) ^ 0x80 * EACH_BYTE; }

/* header, then 16 of nibbles; the 5-bit types have 4 of fifth bits between them */
INLINE void small_block(Rows b, int header, bool fifth, Chunk *out) {
    out->header = word_at(b, 0);
    deal(out->codes, b, header + 4 * fifth, 32, 4, 16, 0);
    UNROLLED_FOR (int step = 0; step < STEPS * fifth; step++)
        out->codes[step] |= spread(word_at(b, header) >> 4 * step, 1) << 4;
}
LAYOUT(q4_0) { small_block(b, 2, false, out); }
LAYOUT(q4_1) { small_block(b, 4, false, out); }
LAYOUT(q5_0) { small_block(b, 2, true, out); }
LAYOUT(q5_1) { small_block(b, 4, true, out); }
LAYOUT(mxfp4) { small_block(b, 1, false, out); }

/* d 2, signed codes 32 */
LAYOUT(q8_0) {
    out->header = word_at(b, 0);
    load_words(out->codes, b, 2, STEPS);
    UNROLLED_FOR (int step = 0; step < STEPS; step++) out->codes[step] ^= 0x80 * EACH_BYTE;
}

/* scales and minima 16, codes 64, d 2, e 2 */
LAYOUT(q2_k) {
    load_words(out->sub, b, 0, 4);
    deal(out->codes, b, 16, 256, 2, 32, 0);
    out->header = word_at(b, 80);
}

/* third bits 32, codes 64, low scale bits 8, high scale bits 4, d 2 */
LAYOUT(q3_k) {
    deal(out->codes, b, 32, 256, 2, 32, 0);
    deal(out->codes, b, 0, 256, 1, 32, 2);
    vu scales[4];
    load_words(scales, b, 92, 4);
    deal_words(out->sub, scales + 1, 16, 4, 8, 0);
    deal_words(out->sub, scales + 3, 16, 2, 4, 4);
    UNROLLED_FOR (int i = 0; i < 4; i++) out->sub[i] = centred(out->sub[i]);
    out->header = word_at(b, 106) >> 16;
}

/* d 2, e 2, then 8 scales and 8 minima of 6 bits in 12 */
INLINE void six_bit_scales(Rows b, Chunk *out) {
    vu in[4];
    load_words(in, b, 0, 4);
    out->header = in[0];
    out->sub[0] = in[1] & 63 * EACH_BYTE;
    out->min[0] = in[2] & 63 * EACH_BYTE;
    out->sub[1] = (in[3] & 15 * EACH_BYTE) | (in[1] >> 2 & 48 * EACH_BYTE);
    out->min[1] = (in[3] >> 4 & 15 * EACH_BYTE) | (in[2] >> 2 & 48 * EACH_BYTE);
}

/* scales 16, codes 128 */
LAYOUT(q4_k) {
    six_bit_scales(b, out);
    deal(out->codes, b, 16, 256, 4, 32, 0);
}

/* scales 16, fifth bits 32, codes 128 */
LAYOUT(q5_k) {
    six_bit_scales(b, out);
    deal(out->codes, b, 48, 256, 4, 32, 0);
    deal(out->codes, b, 16, 256, 1, 32, 4);
}

/* low code bits 128, high code bits 64, scales 16, d 2 */
LAYOUT(q6_k) {
    deal(out->codes, b, 0, 256, 4, 64, 0);
    deal(out->codes, b, 128, 256, 2, 32, 4);
    load_words(out->sub, b, 192, 4);
    out->header = word_at(b, 206) >> 16;
}

/* d 2, high scale bits 2, low scale bits 4, codes 128 */
LAYOUT(iq4_xs) {
    out->header = word_at(b, 0);
    UNROLLED_FOR (int i = 0; i < 2; i++)
        out->sub[i] = centred(spread(word_at(b, 4) >> 16 * i, 4) |
                              spread(out->header >> (16 + 8 * i), 2) << 4);
    deal(out->codes, b, 8, 256, 4, 16, 0);
}

/* 16 bytes of codes of `width` bits, in the order of their columns. */
INLINE void in_order(vu *out, Rows b, int offset, int width) {
    vu in[4];
    load_words(in, b, offset, 4);
    UNROLLED_FOR (int step = 0; step < 32 / width; step++)
        out[step] = spread(in[step * width / 8] >> 4 * step * width % 32, width);
}

/* d 2, codes 16 */
LAYOUT(q1_0) { out->header = word_at(b, 0), in_order(out->codes, b, 2, 1); }
LAYOUT(q2_0) { out->header = word_at(b, 0), in_order(out->codes, b, 2, 2); }

/* codes 64, d 2 */
LAYOUT(tq2_0) {
    deal(out->codes, b, 0, 256, 2, 32, 0);
    out->header = word_at(b, 62) >> 16;
}

/* Only codes: these types have their scales further on in the row, where repack.c finds them. */
LAYOUT(nibbles) { in_order(out->codes, b, 0, 4); }
LAYOUT(bytes) { load_words(out->codes, b, 0, STEPS); }

/* An affine form whose header is one f16 for 1 << span blocks. */
INLINE Form with_span(FormId id, int span) {
    Form f = FORMS[id];
    f.affine = (Affine){.span = span, .scale = SCALE_F16};
    return f;
}

/* The grid types. Each parser takes block i of a chunk, whose bytes but for a leading d are `in`.
 */

#define GRID_LAYOUT(name) INLINE GridBlock parse_##name(const vu *in, int i)

/* Field i of those of `width` bits that start at byte `at`. */
INLINE vu field(const vu *in, int at, int i, int width) {
    int bit = 8 * at + i * width;
    return in[bit / 32] >> bit % 32 & ((1u << width) - 1);
}

INLINE vu swap_bits(vu v, uint32_t lower, int apart) {
    vu differing = (v ^ v >> apart) & lower;
    return v ^ differing ^ differing << apart;
}

/* From a byte for each eight columns: bit 8i + 4h + j moves to 8j + 4h + i. */
INLINE vu sign_plane(vu bytes) { return swap_bits(swap_bits(bytes, 0x00AA00AA, 7), 0xCCCC, 14); }

/* The same from 4 x 7 signs, with the word's top nibble kept. */
INLINE vu seven_sign_plane(vu word) {
    vu bytes = {0};
    UNROLLED_FOR (int i = 0; i < 4; i++) bytes |= word << i & 127u << 8 * i;
    return sign_plane(bytes) | (word & 0xF0000000);
}

/* d 2, indices 32, then per 32 columns: 4 x 3 high index bits, a 3-bit scale, the delta's sign */
GRID_LAYOUT(IQ1_S) { return (GridBlock){{in[i]}, .high = field(in, 32, i, 16)}; }

/* indices 32, 32 x (3 high index bits, the delta's sign) 16, 4 x (4 x 3 scale bits, 4 of d) 8 */
GRID_LAYOUT(IQ1_M) {
    vu scales = field(in, 48, i / 2, 16) >> i % 2 * 6;
    return (GridBlock){
        {in[i]}, .high = field(in, 32, i, 16), .scales = (scales & 7) | (scales << 1 & 0x70)};
}

/* d 2, then per 32 columns: 4 indices, and a word of 4 x 7 signs and a scale */
GRID_LAYOUT(IQ2_XXS) {
    return (GridBlock){{in[2 * i], seven_sign_plane(in[2 * i + 1])}, .high = {0}};
}

/* d 2, 32 x (9-bit index, 7 signs) 64, scales 8 */
GRID_LAYOUT(IQ2_XS) {
    vu low = {0}, rest = {0};
    UNROLLED_FOR (int j = 0; j < 4; j++) {
        vu word = in[2 * i + j / 2] >> j % 2 * 16;
        low |= (word & 255) << 8 * j;
        rest |= (word >> 8 & 255) << 8 * j;
    }
    vu signs = sign_plane((rest >> 1 & 127 * EACH_BYTE) | (rest << 7 & 128 * EACH_BYTE));
    return (GridBlock){{low, signs}, .scales = field(in, 64, i, 8)};
}

/* d 2, indices 32, signs 32, high index bits 8, scales 8 */
GRID_LAYOUT(IQ2_S) {
    return (GridBlock){{in[i], sign_plane(in[8 + i])}, field(in, 64, i, 8), field(in, 72, i, 8)};
}

/* d 2, indices 64, then per 32 columns a word of 4 x 7 signs and a scale */
GRID_LAYOUT(IQ3_XXS) {
    return (GridBlock){{in[2 * i], in[2 * i + 1], seven_sign_plane(in[16 + i])}, .high = {0}};
}

/* d 2, indices 64, high index bits 8, signs 32, scales 4 */
GRID_LAYOUT(IQ3_S) {
    return (GridBlock){{in[2 * i], in[2 * i + 1], sign_plane(in[18 + i])},
                       field(in, 64, i, 8),
                       field(in, 104, i, 4)};
}

#define EACH_LAYOUT(X) \
    X(Q4_0, q4_0)      \
    X(Q4_1, q4_1)      \
    X(Q5_0, q5_0)      \
    X(Q5_1, q5_1)      \
    X(Q8_0, q8_0)      \
    X(Q2_K, q2_k)      \
    X(Q3_K, q3_k)      \
    X(Q4_K, q4_k) X(Q5_K, q5_k) X(Q6_K, q6_k) X(IQ4_NL, q4_0) X(IQ4_XS, iq4_xs) X(MXFP4, mxfp4)

KERNEL void pack(FormId form, const uint8_t *stored, size_t stride, Panel panel, int first) {
    Rows b = {stored, stride};
    switch (form) {
#define X(form, layout) \
    case FORM_##form: put_chunk(FORMS[FORM_##form], parse_##layout, b, panel, first); break;
        EACH_LAYOUT(X)
#undef X
#define X(form, ...) \
    case FORM_##form: put_grid_chunk(FORMS[FORM_##form], parse_##form, b, panel, first); break;
        EACH_GRID_FORM(X)
#undef X
    case FORM_INT1: put_chunk(with_span(FORM_INT1, 2), parse_q1_0, b, panel, first); break;
    case FORM_INT2:
        if (panel.affine.span == 1) put_chunk(with_span(FORM_INT2, 1), parse_q2_0, b, panel, first);
        else put_chunk(with_span(FORM_INT2, 3), parse_tq2_0, b, panel, first);
        break;
    case FORM_TQ1_0: put_trits(b, panel, first); break;
    case FORM_NVFP4:
    case FORM_INT4: put_codes(FORMS[FORM_INT4], parse_nibbles, b, panel, first); break;
    case FORM_INT8: put_codes(FORMS[FORM_INT8], parse_bytes, b, panel, first); break;
    case FORM_F32: put_floats(4, b, panel, first); break;
    default: put_floats(2, b, panel, first);
    }
}
