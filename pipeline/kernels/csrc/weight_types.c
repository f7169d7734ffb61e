/* Each stored block layout, described once. The comment over a parser lists the block's bytes. */
#include "weight_types.h"

#include <string.h>

#define PARSER(name)                                                                        \
    static void name(const uint8_t *restrict b, __attribute__((unused)) const int8_t *grid, \
                     Fields *restrict out)

ALWAYS_INLINE uint32_t read_le(const uint8_t *p, size_t bytes) {
    uint32_t value = 0;
    memcpy(&value, p, bytes);
    return value;
}

/* Most layouts hold `count` fields of `width` bits in runs of `run` bytes: a run's bytes give
 * their lowest field in turn, then their next. This adds the fields to `out` at bit `to`. */
ALWAYS_INLINE void deal(uint8_t *restrict out, const uint8_t *restrict in, int count, int width,
                        int run, int to) {
    for (; count > 0; count -= run * 8 / width, in += run)
        for (int shift = 0; shift < 8; shift += width, out += run)
            for (int i = 0; i < run; i++) {
                uint8_t field = (uint8_t)(((in[i] >> shift) & ((1 << width) - 1)) << to);
                out[i] = to ? out[i] | field : field;
            }
}

/* header, then 16 of nibbles; the 5-bit types have 4 of fifth bits between them */
ALWAYS_INLINE void small_block(const uint8_t *b, int header, bool fifth, Fields *out) {
    memcpy(out->header, b, (size_t)header);
    deal(out->codes, b + header + 4 * fifth, 32, 4, 16, 0);
    if (fifth) deal(out->codes, b + header, 32, 1, 1, 4);
}
PARSER(q4_0) { small_block(b, 2, false, out); }
PARSER(q4_1) { small_block(b, 4, false, out); }
PARSER(q5_0) { small_block(b, 2, true, out); }
PARSER(q5_1) { small_block(b, 4, true, out); }
PARSER(mxfp4) { small_block(b, 1, false, out); }

/* d 2, signed codes 32 */
PARSER(q8_0) {
    memcpy(out->header, b, 2);
    for (int i = 0; i < 32; i++) out->codes[i] = b[2 + i] ^ 0x80;
}

/* scales and minima 16, codes 64, d 2, e 2 */
PARSER(q2_k) {
    memcpy(out->sub, b, 16);
    deal(out->codes, b + 16, 256, 2, 32, 0);
    memcpy(out->header, b + 80, 4);
}

/* third bits 32, codes 64, low scale bits 8, high scale bits 4, d 2 */
PARSER(q3_k) {
    deal(out->codes, b + 32, 256, 2, 32, 0);
    deal(out->codes, b, 256, 1, 32, 2);
    deal(out->sub, b + 96, 16, 4, 8, 0);
    deal(out->sub, b + 104, 16, 2, 4, 4);
    for (int g = 0; g < 16; g++) out->sub[g] -= 32;
    memcpy(out->header, b + 108, 2);
}

/* d 2, e 2, then 8 scales and 8 minima of 6 bits in 12 */
ALWAYS_INLINE void six_bit_scales(const uint8_t *b, Fields *out) {
    memcpy(out->header, b, 4);
    for (int g = 0; g < 4; g++) {
        uint8_t scale = b[4 + g], min = b[8 + g], both = b[12 + g];
        out->sub[g] = scale & 63;
        out->min[g] = min & 63;
        out->sub[g + 4] = (uint8_t)((both & 15) | (scale >> 6 << 4));
        out->min[g + 4] = (uint8_t)((both >> 4) | (min >> 6 << 4));
    }
}

/* scales 16, codes 128 */
PARSER(q4_k) {
    six_bit_scales(b, out);
    deal(out->codes, b + 16, 256, 4, 32, 0);
}

/* scales 16, fifth bits 32, codes 128 */
PARSER(q5_k) {
    six_bit_scales(b, out);
    deal(out->codes, b + 48, 256, 4, 32, 0);
    deal(out->codes, b + 16, 256, 1, 32, 4);
}

/* low code bits 128, high code bits 64, scales 16, d 2 */
PARSER(q6_k) {
    deal(out->codes, b, 256, 4, 64, 0);
    deal(out->codes, b + 128, 256, 2, 32, 4);
    memcpy(out->sub, b + 192, 16);
    memcpy(out->header, b + 208, 2);
}

/* d 2, high scale bits 2, low scale bits 4, codes 128 */
PARSER(iq4_xs) {
    memcpy(out->header, b, 2);
    deal(out->sub, b + 4, 8, 4, 1, 0);
    deal(out->sub, b + 2, 8, 2, 1, 4);
    for (int g = 0; g < 8; g++) out->sub[g] -= 32;
    deal(out->codes, b + 8, 256, 4, 16, 0);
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

static const WeightType TYPES[] = {
    {"F32", FORM_F32, 1, 4, NULL, 1, 0},
    {"F16", FORM_F16, 1, 2, NULL, 1, 0},
    {"BF16", FORM_BF16, 1, 2, NULL, 1, 0},
    {"Q4_0", FORM_Q4_0, 32, 18, q4_0, 1, 0},
    {"Q4_1", FORM_Q4_1, 32, 20, q4_1, 1, 0},
    {"Q5_0", FORM_Q5_0, 32, 22, q5_0, 1, 0},
    {"Q5_1", FORM_Q5_1, 32, 24, q5_1, 1, 0},
    {"Q8_0", FORM_Q8_0, 32, 34, q8_0, 1, 0},
    {"Q2_K", FORM_Q2_K, 256, 84, q2_k, 1, 0},
    {"Q3_K", FORM_Q3_K, 256, 110, q3_k, 1, 0},
    {"Q4_K", FORM_Q4_K, 256, 144, q4_k, 1, 0},
    {"Q5_K", FORM_Q5_K, 256, 176, q5_k, 1, 0},
    {"Q6_K", FORM_Q6_K, 256, 210, q6_k, 1, 0},
    {"IQ4_NL", FORM_IQ4_NL, 32, 18, q4_0, 1, 0},
    {"IQ4_XS", FORM_IQ4_XS, 256, 136, iq4_xs, 1, 0},
    {"MXFP4", FORM_MXFP4, 32, 17, mxfp4, 0.5f, 0},
    {"IQ1_S", FORM_GRID, 256, 50, iq1_s, 0.125f, 2048 * 8},
    {"IQ1_M", FORM_GRID, 256, 56, iq1_m, 0.125f, 2048 * 8},
    {"IQ2_XXS", FORM_GRID, 256, 66, iq2_xxs, 0.125f, 256 * 8},
    {"IQ2_XS", FORM_GRID, 256, 74, iq2_xs, 0.125f, 512 * 8},
    {"IQ2_S", FORM_GRID, 256, 82, iq2_s, 0.125f, 1024 * 8},
    {"IQ3_XXS", FORM_GRID, 256, 98, iq3_xxs, 0.25f, 256 * 4},
    {"IQ3_S", FORM_GRID, 256, 110, iq3_s, 1, 512 * 4},
};

const WeightType *weight_type(const char *name) {
    for (size_t i = 0; i < sizeof TYPES / sizeof *TYPES; i++)
        if (!strcmp(TYPES[i].name, name)) return &TYPES[i];
    return NULL;
}
