/* Each stored block layout but those of the grid types, described once. The comment over a parser
 * lists the block's bytes. */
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

#define EACH_LAYOUT(X)                                                                  \
    X(Q4_0, q4_0)                                                                       \
    X(Q4_1, q4_1)                                                                       \
    X(Q5_0, q5_0)                                                                       \
    X(Q5_1, q5_1) X(Q8_0, q8_0) X(Q2_K, q2_k) X(Q3_K, q3_k) X(Q4_K, q4_k) X(Q5_K, q5_k) \
        X(Q6_K, q6_k) X(IQ4_NL, q4_0) X(IQ4_XS, iq4_xs) X(MXFP4, mxfp4)

KERNEL void pack(FormId form, const uint8_t *stored, size_t stride, Panel panel, int first) {
    Rows b = {stored, stride};
    switch (form) {
#define X(form, layout) \
    case FORM_##form: put_chunk(FORMS[FORM_##form], parse_##layout, b, panel, first); break;
        EACH_LAYOUT(X)
#undef X
    case FORM_F32: put_floats(4, b, panel, first); break;
    default: put_floats(2, b, panel, first);
    }
}
