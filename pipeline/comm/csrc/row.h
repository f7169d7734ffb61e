/* What the encoder and the decoder share: a row's fields, and the memory to work in. */
#pragma once
#include <float.h>
#include <math.h>
#include <stdlib.h>

#include "rotated.h"
#include "rotation.h"
#include "trellis.h"

enum {
    HEADER_BITS = 1 + 2 * STATE_BITS, /* the padding's end, and the entropy code's two states */
    NOT_FINITE = 255,                 /* as a unit's exponent: the row is all NaN */
    MULTIPLE_BITS = 8,                /* an outlier of 2 ** this many units goes as float32 */
    GAIN_BIAS = 96 << 23,             /* a gain is 16 bits of a float32 from 2 ** -31 to 2 */
    GAIN_SHIFT = 12,
};

typedef struct {
    int32_t index;
    int32_t multiple; /* of the row's unit, without the sign; 0 if it goes exactly */
    float value;
} Outlier;

/* The arrays hold the width rounded up to LANES. */
typedef struct {
    float *values, *spare;
    int16_t *targets, *points;
    Outlier *outliers; /* up to most_outliers */
    uint8_t *bytes;    /* as many as byte_room */
    void *block;
} Work;

INLINE int most_outliers(int width) { return width / 8 + 1; }
INLINE ptrdiff_t steps_of(int width) { return (width + LANES - 1) / LANES; }

/* Past any row, with all that its symbols can make a writer write or a reader read. */
INLINE size_t byte_room(int width) { return 5 * (size_t)width + 64; }

INLINE bool make_work(Work *work, int width) {
    size_t padded = steps_of(width) * LANES, outliers = most_outliers(width) * sizeof(Outlier);
    work->block = malloc(64 + 12 * padded + outliers + byte_room(width));
    if (!work->block) return false;
    work->values = (float *)((char *)work->block + (-(uintptr_t)work->block & 63));
    work->spare = work->values + padded;
    work->targets = (int16_t *)(work->spare + padded);
    work->points = work->targets + padded;
    work->outliers = (Outlier *)(work->points + padded);
    work->bytes = (uint8_t *)work->outliers + outliers;
    return true;
}

/* How many low bits of the gap before an outlier go as they are. The rest goes in unary. */
INLINE int gap_bits(int width, int outliers) { return floor_log2(width / (outliers + 1) | 1); }

/* The code for a row that has `room` bits for its symbols. */
INLINE const Table *table_for(const Job *job, int64_t room) {
    int64_t quarters = (4 * room + job->width / 2) / job->width;
    quarters = quarters < FIRST_TABLE ? FIRST_TABLE : quarters > LAST_TABLE ? LAST_TABLE : quarters;
    return &job->tables[quarters - FIRST_TABLE];
}

/* A step of the model leaves nothing in cache, and a state's look-up waits for the one before.
 * These are loads, since a processor drops most of so many hints. */
INLINE void prefetch(const void *start, size_t size) {
    for (size_t at = 0; at < size; at += 64) (void)((const volatile char *)start)[at];
}

/* Whether any symbol, `values[i] >> shift`, is one of the table's two last or lies past them. */
INLINE bool reaches_edge(const int16_t *values, int count, int shift, int edge) {
    int16_t top = 0;
    for (int i = 0; i < count; i++) {
        int16_t size = values[i] ^ values[i] >> 15;
        top = size > top ? size : top;
    }
    return top >> shift >= edge - 1;
}

INLINE void push(Writer *w, const Table *table, uint32_t *state, uint8_t symbol) {
    uint32_t count = (*state + table->symbols[symbol].shed) >> 16;
    hold(w, low_bits(*state, count), count);
    *state = table->next[(ptrdiff_t)(*state >> count) + table->symbols[symbol].offset];
}

INLINE int16_t pop(Reader *r, uint64_t *word, const Table *table, size_t *state) {
    int16_t symbol = table->states[*state].symbol;
    unsigned count = table->states[*state].bits;
    *state = table->states[*state].start + low_bits(*word, count);
    *word >>= count, r->at += count;
    return symbol;
}

/* Defines `name` over `name##_inline`, which is compiled a second time for AVX2. */
#if defined(__x86_64__)
#define DISPATCH(name, parameters, arguments)                                            \
    __attribute__((target("avx2,bmi,bmi2"))) static int name##_avx2 parameters {         \
        return name##_inline arguments;                                                  \
    }                                                                                    \
    int name parameters {                                                                \
        bool avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("bmi") &&   \
                    __builtin_cpu_supports("bmi2");                                      \
        return avx2 && !job->portable ? name##_avx2 arguments : name##_inline arguments; \
    }
#else
#define DISPATCH(name, parameters, arguments) \
    int name parameters { return name##_inline arguments; }
#endif
