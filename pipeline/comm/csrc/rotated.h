/* The rotated codecs, a row at a time. docs/formats.md describes the format, and
 * rotated_twin.py must make the same bytes: every float operation has its place in a fixed order.
 */
#pragma once
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

enum { STATE_BITS = 12, STATES = 1 << STATE_BITS, FIRST_TABLE = 6, LAST_TABLE = 26 };
enum { TABLES = LAST_TABLE - FIRST_TABLE + 1, MAX_WIDTH = 1 << 26 };

/* Built, and explained, by codecs/rotated.py. */
typedef struct {
    double base, slope;
    int64_t edge;
    struct {
        int32_t shed, offset;
    } symbols[256];
    uint16_t next[STATES];
    struct {
        uint16_t start;
        uint8_t bits;
        int8_t symbol;
    } states[STATES];
} Table;

typedef struct {
    const Table *tables;
    int rows, width;
    int row_bytes; /* at least width / 4 + 4, and at most width + 4 */
    int portable;  /* leave AVX2 unused even where it exists */
} Job;

enum { DONE = -1, NO_MEMORY = -2 };

/* Each returns DONE, NO_MEMORY, or the index of the row that failed. */
int encode_rows(const Job *job, const float *x, uint8_t *payload);
int decode_rows(const Job *job, const uint8_t *payload, float *x);
