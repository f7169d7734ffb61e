/* The stored types, and the block layouts of the grid types; kernel_layouts.h has the others.
 * The comment over a parser lists the block's bytes. */
#include "weight_types.h"

#include <string.h>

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

static const WeightType TYPES[] = {
    {"F32", FORM_F32, 1, 4, NULL, 1, 0},
    {"F16", FORM_F16, 1, 2, NULL, 1, 0},
    {"BF16", FORM_BF16, 1, 2, NULL, 1, 0},
    {"Q4_0", FORM_Q4_0, 32, 18, NULL, 1, 0},
    {"Q4_1", FORM_Q4_1, 32, 20, NULL, 1, 0},
    {"Q5_0", FORM_Q5_0, 32, 22, NULL, 1, 0},
    {"Q5_1", FORM_Q5_1, 32, 24, NULL, 1, 0},
    {"Q8_0", FORM_Q8_0, 32, 34, NULL, 1, 0},
    {"Q2_K", FORM_Q2_K, 256, 84, NULL, 1, 0},
    {"Q3_K", FORM_Q3_K, 256, 110, NULL, 1, 0},
    {"Q4_K", FORM_Q4_K, 256, 144, NULL, 1, 0},
    {"Q5_K", FORM_Q5_K, 256, 176, NULL, 1, 0},
    {"Q6_K", FORM_Q6_K, 256, 210, NULL, 1, 0},
    {"IQ4_NL", FORM_IQ4_NL, 32, 18, NULL, 1, 0},
    {"IQ4_XS", FORM_IQ4_XS, 256, 136, NULL, 1, 0},
    {"MXFP4", FORM_MXFP4, 32, 17, NULL, 0.5f, 0},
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
