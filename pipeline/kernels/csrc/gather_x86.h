/* Eight lanes of vi_gather. The gather instructions are slower than this on AMD's processors, and on
 * Intel's with the microcode against Downfall. */
#pragma once

/* With the intrinsic, gcc loads each word apart. */
#define INSERT_WORD(v, word, at) __asm__("vinsertps $" #at ", %2, %1, %0" : "=x"(v) : "x"(v), "m"(word))

INLINE __m256i gather_eight(const uint32_t *table, const uint8_t *p, int size) {
    __m128i halves[2];
    UNROLLED_FOR (int h = 0; h < 2; h++) {
        __m128i v = _mm_cvtsi32_si128((int)table[index_at(p, size, 4 * h)]);
        INSERT_WORD(v, table[index_at(p, size, 4 * h + 1)], 0x10);
        INSERT_WORD(v, table[index_at(p, size, 4 * h + 2)], 0x20);
        INSERT_WORD(v, table[index_at(p, size, 4 * h + 3)], 0x30);
        halves[h] = v;
    }
    return _mm256_set_m128i(halves[1], halves[0]);
}
