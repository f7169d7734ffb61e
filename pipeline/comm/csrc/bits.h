/* Fields of bits, lowest first. The entropy code is a stack, so rows are written back to front. */
#pragma once
#include <stdint.h>
#include <string.h>

_Static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "words are copied as little-endian");

#define INLINE static inline __attribute__((always_inline))

INLINE int floor_log2(uint32_t n) { return 31 - __builtin_clz(n); }
INLINE uint64_t low_bits(uint64_t word, unsigned count) { return word & ((1ull << count) - 1); }

typedef struct {
    uint8_t *front; /* of the finished bytes; the 8 before it get scribbled on */
    uint64_t held;
    unsigned count; /* of the held bits: at most 7 after a flush, and 63 before */
} Writer;

INLINE void hold(Writer *w, uint64_t value, unsigned count) {
    w->held = w->held << count | value;
    w->count += count;
}

INLINE void flush(Writer *w) {
    uint64_t word = w->held << (-w->count & 63);
    memcpy(w->front - 8, &word, 8);
    w->front -= w->count / 8;
    w->count %= 8;
}

INLINE void prepend(Writer *w, uint64_t value, unsigned count) {
    hold(w, value, count);
    flush(w);
}

/* So many zeros, then a one. */
INLINE void prepend_unary(Writer *w, int64_t zeros) {
    prepend(w, 1, 1);
    for (; zeros > 0; zeros -= 32) prepend(w, 0, zeros < 32 ? zeros : 32);
}

/* Elias's code for n >= 1: its count of bits below the top one in unary, then those bits. */
INLINE void prepend_gamma(Writer *w, uint32_t n) {
    prepend(w, low_bits(n, floor_log2(n)), floor_log2(n));
    prepend_unary(w, floor_log2(n));
}

INLINE int gamma_bits(uint32_t n) { return 2 * floor_log2(n) + 1; }

/* A read may run past `end`, where the caller keeps spare bytes and looks for it afterwards. */
typedef struct {
    const uint8_t *bytes;
    int64_t at, end; /* in bits */
} Reader;

/* At least 57 bits. */
INLINE uint64_t peek(const Reader *r) {
    uint64_t word;
    memcpy(&word, r->bytes + (r->at >> 3), 8);
    return word >> (r->at & 7);
}

INLINE uint32_t take(Reader *r, unsigned count) {
    uint32_t value = low_bits(peek(r), count);
    r->at += count;
    return value;
}

/* -1 if the row ends first. */
INLINE int64_t take_unary(Reader *r) {
    for (int64_t start = r->at; r->at < r->end; r->at += 32) {
        uint32_t word = peek(r);
        if (word) return (r->at += __builtin_ctz(word) + 1) - start - 1;
    }
    return -1;
}

/* 0 if it is not below 2 ** limit. */
INLINE uint32_t take_gamma(Reader *r, int limit) {
    int64_t count = take_unary(r);
    return count < 0 || count >= limit ? 0 : 1u << count | take(r, count);
}
