/* The shaped codec, a row at a time. docs/formats.md describes the format. Every float operation
 * has its place in a fixed order, so that all machines make the same bytes and values. */
#pragma once
#include "rotated.h"

enum { MAX_EXAMPLES = 4096, MAX_SIGN_WORDS = 32 };

/* What is known of the rows at one cut. Fitted, and explained, by codecs/statistics.py. */
typedef struct {
    int count;               /* of the examples */
    const uint8_t *signs;    /* [count, sign_words] of 64 bits, set where an example is negative */
    const float *mean;       /* [width] */
    const float *deviations; /* [width] */
    const uint8_t *spreads;  /* [width] */
    const int8_t *examples;  /* [count, width] */
} Statistics;

static inline int sign_words(int width) {
    return width < 64 * MAX_SIGN_WORDS ? (width + 63) / 64 : MAX_SIGN_WORDS;
}

/* Points into the arrays, which lie end to end. False if their size does not fit the width. */
static inline bool find_statistics(Statistics *found, const void *arrays, int64_t size, int width) {
    int64_t rest = size - 9 * (int64_t)width, each = 8 * sign_words(width) + width;
    if (rest < 0 || rest % each || rest / each > MAX_EXAMPLES || (uintptr_t)arrays % 4)
        return false;
    found->count = rest / each;
    found->signs = arrays;
    found->mean = (const float *)(found->signs + 8 * sign_words(width) * found->count);
    found->deviations = found->mean + width;
    found->spreads = (const uint8_t *)(found->deviations + width);
    found->examples = (const int8_t *)found->spreads + width;
    return true;
}

static inline int least_shaped_bytes(int width) { return 3 * (int64_t)width / 16 + 10; }

/* As encode_rows and decode_rows, but `row_bytes` is from least_shaped_bytes to width + 10,
 * and the job has its own TABLES before those of the rotated types. */
int encode_shaped(const Job *job, const Statistics *statistics, const float *x, uint8_t *payload);
int decode_shaped(const Job *job, const Statistics *statistics, const uint8_t *payload, float *x);
