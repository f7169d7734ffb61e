/* Each stored block layout, described once. The comment over a parser lists the block's bytes. */
#include "weight_types.h"

#include "interleave.h"

/* Also makes `name`_pack, which is the parser and the writing of its form, compiled as one. */
#define LAYOUT(name, form)                                                                  \
    ALWAYS_INLINE void name(Rows b, Quad *restrict out);                                    \
    static void name##_pack(const uint8_t *stored, size_t stride, Panel panel, int first) { \
        put_panel_chunk(FORMS[FORM_##form], name, (Rows){stored, stride}, panel, first);    \
    }                                                                                       \
    ALWAYS_INLINE void name(Rows b, Quad *restrict out)

/* Most layouts hold `count` fields of `width` bits in runs of `run` bytes: a run's bytes give
 * their lowest field in turn, then their next. This adds the fields to `out` at bit `to`. */
ALWAYS_INLINE void deal_words(Words *out, const Words *in, int count, int width, int run, int to) {
    int words = run / 4, fields = 8 / width;
    UNROLLED_FOR (int turn = 0; turn < count / run; turn++)
        UNROLLED_FOR (int i = 0; i < words; i++, out++) {
            Words from = in[turn / fields * words + i] >> turn % fields * width;
            Words field = (from & ((1u << width) - 1) * EACH_BYTE) << to;
            *out = to ? *out | field : field;
        }
}

ALWAYS_INLINE void deal(Words *out, Rows b, int offset, int count, int width, int run, int to) {
    Words in[32];
    load_words(in, b, offset, count * width / 32);
    deal_words(out, in, count, width, run, to);
}

/* The lowest four fields of `width` bits, one in each byte. */
ALWAYS_INLINE Words spread(Words fields, int width) {
    Words out = {0};
    UNROLLED_FOR (int i = 0; i < 4; i++)
        out |= (fields >> i * width & ((1u << width) - 1)) << 8 * i;
    return out;
}

/* Each byte, which has 6 bits, less 32. */
ALWAYS_INLINE Words centred(Words bytes) { return (bytes + 96 * EACH_BYTE) ^ 0x80 * EACH_BYTE; }

/* header, then 16 of nibbles; the 5-bit types have 4 of fifth bits between them */
ALWAYS_INLINE void small_block(Rows b, int header, bool fifth, Quad *out) {
    out->header = word_at(b, 0);
    deal(out->codes, b, header + 4 * fifth, 32, 4, 16, 0);
    UNROLLED_FOR (int step = 0; step < STEPS * fifth; step++)
        out->codes[step] |= spread(word_at(b, header) >> 4 * step, 1) << 4;
}
LAYOUT(q4_0, Q4_0) { small_block(b, 2, false, out); }
LAYOUT(q4_1, Q4_1) { small_block(b, 4, false, out); }
LAYOUT(q5_0, Q5_0) { small_block(b, 2, true, out); }
LAYOUT(q5_1, Q5_1) { small_block(b, 4, true, out); }
LAYOUT(mxfp4, MXFP4) { small_block(b, 1, false, out); }

/* d 2, signed codes 32 */
LAYOUT(q8_0, Q8_0) {
    out->header = word_at(b, 0);
    load_words(out->codes, b, 2, STEPS);
    UNROLLED_FOR (int step = 0; step < STEPS; step++) out->codes[step] ^= 0x80 * EACH_BYTE;
}

/* scales and minima 16, codes 64, d 2, e 2 */
LAYOUT(q2_k, Q2_K) {
    load_words(out->sub, b, 0, 4);
    deal(out->codes, b, 16, 256, 2, 32, 0);
    out->header = word_at(b, 80);
}

/* third bits 32, codes 64, low scale bits 8, high scale bits 4, d 2 */
LAYOUT(q3_k, Q3_K) {
    deal(out->codes, b, 32, 256, 2, 32, 0);
    deal(out->codes, b, 0, 256, 1, 32, 2);
    Words scales[4];
    load_words(scales, b, 92, 4);
    deal_words(out->sub, scales + 1, 16, 4, 8, 0);
    deal_words(out->sub, scales + 3, 16, 2, 4, 4);
    UNROLLED_FOR (int i = 0; i < 4; i++) out->sub[i] = centred(out->sub[i]);
    out->header = word_at(b, 106) >> 16;
}

/* d 2, e 2, then 8 scales and 8 minima of 6 bits in 12 */
ALWAYS_INLINE void six_bit_scales(Rows b, Quad *out) {
    Words in[4];
    load_words(in, b, 0, 4);
    out->header = in[0];
    out->sub[0] = in[1] & 63 * EACH_BYTE;
    out->min[0] = in[2] & 63 * EACH_BYTE;
    out->sub[1] = (in[3] & 15 * EACH_BYTE) | (in[1] >> 2 & 48 * EACH_BYTE);
    out->min[1] = (in[3] >> 4 & 15 * EACH_BYTE) | (in[2] >> 2 & 48 * EACH_BYTE);
}

/* scales 16, codes 128 */
LAYOUT(q4_k, Q4_K) {
    six_bit_scales(b, out);
    deal(out->codes, b, 16, 256, 4, 32, 0);
}

/* scales 16, fifth bits 32, codes 128 */
LAYOUT(q5_k, Q5_K) {
    six_bit_scales(b, out);
    deal(out->codes, b, 48, 256, 4, 32, 0);
    deal(out->codes, b, 16, 256, 1, 32, 4);
}

/* low code bits 128, high code bits 64, scales 16, d 2 */
LAYOUT(q6_k, Q6_K) {
    deal(out->codes, b, 0, 256, 4, 64, 0);
    deal(out->codes, b, 128, 256, 2, 32, 4);
    load_words(out->sub, b, 192, 4);
    out->header = word_at(b, 206) >> 16;
}

/* d 2, high scale bits 2, low scale bits 4, codes 128 */
LAYOUT(iq4_xs, IQ4_XS) {
    out->header = word_at(b, 0);
    UNROLLED_FOR (int i = 0; i < 2; i++)
        out->sub[i] = centred(spread(word_at(b, 4) >> 16 * i, 4) |
                              spread(out->header >> (16 + 8 * i), 2) << 4);
    deal(out->codes, b, 8, 256, 4, 16, 0);
}

#define PARSER(name) \
    static void name(const uint8_t *restrict b, const int8_t *grid, Fields *restrict out)

ALWAYS_INLINE uint32_t read_le(const uint8_t *p, size_t bytes) {
    uint32_t value = 0;
    memcpy(&value, p, bytes);
    return value;
}

/* The grid types. Octet i is columns [8i, 8i + 8), handled as the bytes of one integer. */

static const uint64_t ONES = 0x0101010101010101;

ALWAYS_INLINE uint64_t point8(const int8_t *grid, uint32_t index) {
    uint64_t point;
    memcpy(&point, grid + 8 * index, 8);
    return point;
}

ALWAYS_INLINE uint64_t point4x2(const int8_t *grid, uint32_t first, uint32_t second) {
    const uint8_t *bytes = (const uint8_t *)grid;
    return read_le(bytes + 4 * first, 4) | (uint64_t)read_le(bytes + 4 * second, 4) << 32;
}

ALWAYS_INLINE void put_octet(Fields *out, int i, uint64_t values, uint32_t scale) {
    memcpy(out->codes + 8 * i, &values, 8);
    out->sub[i / 2] = (uint8_t)(2 * scale + 1);
}

/* 128 plus or minus each magnitude */
ALWAYS_INLINE uint64_t with_signs(uint64_t magnitudes, uint32_t signs) {
    uint64_t minus = ((((signs * ONES) & 0x8040201008040201) + 0x7F * ONES) >> 7) & ONES;
    return ((magnitudes + 0x80 * ONES) ^ (minus * 0xFF)) + minus;
}

/* Seven sign bits are stored, and the eighth makes their parity even. */
ALWAYS_INLINE uint32_t eight_signs(uint32_t bits) {
    return (bits & 127) | (uint32_t)__builtin_parity(bits & 127) << 7;
}

/* 128 + 8 * point, plus or minus 1, for a point of -1, 0 and 1 */
ALWAYS_INLINE uint64_t with_delta(uint64_t point, bool minus) {
    return (((point & 3 * ONES) ^ 2 * ONES) << 3) + (minus ? 111 : 113) * ONES;
}

ALWAYS_INLINE uint32_t field_at(const uint8_t *p, int i, int width) {
    return (p[i * width / 8] >> (i * width % 8)) & ((1u << width) - 1);
}

/* d 2, then per 32 columns: 4 indices, and a word of 4 x 7 signs and a scale */
PARSER(iq2_xxs) {
    memcpy(out->header, b, 2);
    for (int i = 0; i < 32; i++) {
        const uint8_t *part = b + 2 + i / 4 * 8;
        uint32_t word = read_le(part + 4, 4), signs = eight_signs(word >> i % 4 * 7);
        put_octet(out, i, with_signs(point8(grid, part[i % 4]), signs), word >> 28);
    }
}

/* d 2, 32 x (9-bit index, 7 signs) 64, scales 8 */
PARSER(iq2_xs) {
    memcpy(out->header, b, 2);
    for (int i = 0; i < 32; i++) {
        uint32_t word = read_le(b + 2 + 2 * i, 2);
        uint64_t values = with_signs(point8(grid, word & 511), eight_signs(word >> 9));
        put_octet(out, i, values, field_at(b + 66, i / 2, 4));
    }
}

/* d 2, indices 32, signs 32, high index bits 8, scales 8 */
PARSER(iq2_s) {
    memcpy(out->header, b, 2);
    for (int i = 0; i < 32; i++) {
        uint64_t point = point8(grid, b[2 + i] | field_at(b + 66, i, 2) << 8);
        put_octet(out, i, with_signs(point, b[34 + i]), field_at(b + 74, i / 2, 4));
    }
}

/* d 2, indices 64, then per 32 columns a word of 4 x 7 signs and a scale */
PARSER(iq3_xxs) {
    memcpy(out->header, b, 2);
    for (int i = 0; i < 32; i++) {
        uint32_t word = read_le(b + 66 + i / 4 * 4, 4), signs = eight_signs(word >> i % 4 * 7);
        put_octet(out, i, with_signs(point4x2(grid, b[2 + 2 * i], b[3 + 2 * i]), signs),
                  word >> 28);
    }
}

/* d 2, indices 64, high index bits 8, signs 32, scales 4 */
PARSER(iq3_s) {
    memcpy(out->header, b, 2);
    for (int i = 0; i < 32; i++) {
        uint32_t high = field_at(b + 66, i, 2);
        uint64_t point =
            point4x2(grid, b[2 + 2 * i] | (high & 1) << 8, b[3 + 2 * i] | high >> 1 << 8);
        put_octet(out, i, with_signs(point, b[74 + i]), field_at(b + 106, i / 4, 4));
    }
}

/* d 2, indices 32, then per 32 columns: 4 x 3 high index bits, a 3-bit scale, the delta's sign */
PARSER(iq1_s) {
    memcpy(out->header, b, 2);
    for (int i = 0; i < 32; i++) {
        uint32_t word = read_le(b + 34 + i / 4 * 2, 2);
        uint64_t point = point8(grid, b[2 + i] | (word >> i % 4 * 3 & 7) << 8);
        put_octet(out, i, with_delta(point, word >> 15), word >> 12 & 7);
    }
}

/* indices 32, 32 x (3 high index bits, the delta's sign) 16, 4 x (4 x 3 scale bits, 4 of d) 8 */
PARSER(iq1_m) {
    for (int i = 0; i < 2; i++) out->header[i] = (b[49 + 4 * i] >> 4) | (b[51 + 4 * i] & 0xF0);
    for (int i = 0; i < 32; i++) {
        uint32_t extra = field_at(b + 32, i, 4), scales = read_le(b + 48 + i / 8 * 2, 2);
        uint64_t point = point8(grid, b[i] | (extra & 7) << 8);
        put_octet(out, i, with_delta(point, extra >> 3), scales >> i / 2 % 4 * 3 & 7);
    }
}

static void wide_pack(const uint8_t *stored, size_t stride, Panel panel, int first) {
    put_panel_floats(4, (Rows){stored, stride}, panel, first);
}

static void half_pack(const uint8_t *stored, size_t stride, Panel panel, int first) {
    put_panel_floats(2, (Rows){stored, stride}, panel, first);
}

static const WeightType TYPES[] = {
    {"F32", FORM_F32, 1, 4, wide_pack, NULL, 1, 0},
    {"F16", FORM_F16, 1, 2, half_pack, NULL, 1, 0},
    {"BF16", FORM_BF16, 1, 2, half_pack, NULL, 1, 0},
    {"Q4_0", FORM_Q4_0, 32, 18, q4_0_pack, NULL, 1, 0},
    {"Q4_1", FORM_Q4_1, 32, 20, q4_1_pack, NULL, 1, 0},
    {"Q5_0", FORM_Q5_0, 32, 22, q5_0_pack, NULL, 1, 0},
    {"Q5_1", FORM_Q5_1, 32, 24, q5_1_pack, NULL, 1, 0},
    {"Q8_0", FORM_Q8_0, 32, 34, q8_0_pack, NULL, 1, 0},
    {"Q2_K", FORM_Q2_K, 256, 84, q2_k_pack, NULL, 1, 0},
    {"Q3_K", FORM_Q3_K, 256, 110, q3_k_pack, NULL, 1, 0},
    {"Q4_K", FORM_Q4_K, 256, 144, q4_k_pack, NULL, 1, 0},
    {"Q5_K", FORM_Q5_K, 256, 176, q5_k_pack, NULL, 1, 0},
    {"Q6_K", FORM_Q6_K, 256, 210, q6_k_pack, NULL, 1, 0},
    {"IQ4_NL", FORM_IQ4_NL, 32, 18, q4_0_pack, NULL, 1, 0},
    {"IQ4_XS", FORM_IQ4_XS, 256, 136, iq4_xs_pack, NULL, 1, 0},
    {"MXFP4", FORM_MXFP4, 32, 17, mxfp4_pack, NULL, 0.5f, 0},
    {"IQ1_S", FORM_GRID, 256, 50, NULL, iq1_s, 0.125f, 2048 * 8},
    {"IQ1_M", FORM_GRID, 256, 56, NULL, iq1_m, 0.125f, 2048 * 8},
    {"IQ2_XXS", FORM_GRID, 256, 66, NULL, iq2_xxs, 0.125f, 256 * 8},
    {"IQ2_XS", FORM_GRID, 256, 74, NULL, iq2_xs, 0.125f, 512 * 8},
    {"IQ2_S", FORM_GRID, 256, 82, NULL, iq2_s, 0.125f, 1024 * 8},
    {"IQ3_XXS", FORM_GRID, 256, 98, NULL, iq3_xxs, 0.25f, 256 * 4},
    {"IQ3_S", FORM_GRID, 256, 110, NULL, iq3_s, 1, 512 * 4},
};

const WeightType *weight_type(const char *name) {
    for (size_t i = 0; i < sizeof TYPES / sizeof *TYPES; i++)
        if (!strcmp(TYPES[i].name, name)) return &TYPES[i];
    return NULL;
}
