/* Decoding the grid types, whose layouts csrc/kernel_layouts.h lists. Part of weights.h. */

/* Stored chunks are aligned to two bytes only. */
INLINE u32 read16(GLOBAL const u8 *at) { return *(GLOBAL const u16 *)at; }
INLINE u32 read32(GLOBAL const u8 *at) { return read16(at) | read16(at + 2) << 16; }

/* 128 plus or minus each of four magnitudes */
INLINE u32 with_signs(u32 magnitudes, u32 signs) {
    u32 minus = (((signs & 15) * EACH_BYTE & 0x08040201) + 0x7F7F7F7F) >> 7 & EACH_BYTE;
    return ((magnitudes + 0x80808080) ^ minus * 255) + minus;
}

/* Seven sign bits are stored, and the eighth makes their parity even. */
INLINE u32 eight_signs(u32 bits) {
    bits &= 127;
    return bits | (0x6996u >> ((bits ^ bits >> 4) & 15) & 1) << 7;
}

/* 128 + 8 * point, plus or minus 1, for four points of -1, 0 and 1 */
INLINE u32 with_delta(u32 points, u32 minus) {
    return (((points & 0x03030303) ^ 0x02020202) << 3) + (minus ? 111u : 113u) * EACH_BYTE;
}

/* Eight columns: the grid's two words for them, their signs or their delta's, and their scale. */
typedef struct {
    u32 first, second, signs, scale;
} Octet;

/* Octet j of block i of a chunk. */
INLINE Octet octet_at(int kind, GLOBAL const u8 *chunk, int i, int j) {
    Octet o;
    u32 point = 0; /* of the types whose points are eight columns long */
    if (kind == IQ1_S) {
        u32 word = read16(chunk + 34 + 2 * i);
        point = (read32(chunk + 2 + 4 * i) >> 8 * j & 255) | (word >> 3 * j & 7) << 8;
        o.signs = word >> 15, o.scale = word >> 12 & 7;
    }
    if (kind == IQ1_M) {
        u32 extra = read16(chunk + 32 + 2 * i) >> 4 * j;
        point = (read32(chunk + 4 * i) >> 8 * j & 255) | (extra & 7) << 8;
        o.signs = extra & 8,
        o.scale = read16(chunk + 48 + i / 2 * 2) >> (i % 2 * 6 + j / 2 * 3) & 7;
    }
    if (kind == IQ2_XXS || kind == IQ3_XXS) {
        u32 word = read32(chunk + (kind == IQ2_XXS ? 6 + 8 * i : 66 + 4 * i));
        if (kind == IQ2_XXS) point = read32(chunk + 2 + 8 * i) >> 8 * j & 255;
        o.signs = eight_signs(word >> 7 * j), o.scale = word >> 28;
    }
    if (kind == IQ2_XS) {
        u32 word = read16(chunk + 2 + 8 * i + 2 * j);
        point = word & 511;
        o.signs = eight_signs(word >> 9), o.scale = chunk[66 + i] >> j / 2 * 4 & 15;
    }
    if (kind == IQ2_S) {
        point = (read32(chunk + 2 + 4 * i) >> 8 * j & 255) | (chunk[66 + i] >> 2 * j & 3) << 8;
        o.signs = read32(chunk + 34 + 4 * i) >> 8 * j, o.scale = chunk[74 + i] >> j / 2 * 4 & 15;
    }
    if (kind == IQ3_S)
        o.signs = read32(chunk + 74 + 4 * i) >> 8 * j,
        o.scale = chunk[106 + i / 2] >> i % 2 * 4 & 15;
    o.first = 2 * point, o.second = 2 * point + 1;
    if (kind == IQ3_XXS || kind == IQ3_S) {
        u32 both = read16(chunk + 2 + 8 * i + 2 * j),
            high = kind == IQ3_S ? chunk[66 + i] >> 2 * j : 0;
        o.first = (both & 255) | (high & 1) << 8, o.second = both >> 8 | (high & 2) << 7;
    }
    return o;
}

INLINE Unpacked unpack_grid(int kind, GLOBAL const u8 *chunk, int block, GLOBAL const u32 *grid) {
    u32 half_bits = kind == IQ1_M ? 0 : read16(chunk);
    UNROLLED_FOR (int i = 0; i < 4; i++)
        if (kind == IQ1_M) half_bits |= read16(chunk + 48 + 2 * i) >> 12 << 4 * i;
    Unpacked out;
    UNROLLED_FOR (int j = 0; j < 4; j++) {
        Octet o = octet_at(kind, chunk, block, j);
        u32 first = grid[o.first], second = grid[o.second];
        out.values[2 * j] = kind <= IQ1_M ? with_delta(first, o.signs) : with_signs(first, o.signs);
        out.values[2 * j + 1] =
            kind <= IQ1_M ? with_delta(second, o.signs) : with_signs(second, o.signs >> 4);
        out.scales[j / 2] = half_to_float(half_bits) * small_float(2 * o.scale + 1);
        out.offsets[j / 2] = 0;
    }
    return out;
}
