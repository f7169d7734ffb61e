/* Threads that read matrices from files and repack them, with no need of the GIL.
 *
 * It is the fast path of model/files/direct.py, whose rules it keeps: pieces begin in order, and no
 * prefetch begins while a demand waits or runs, or takes over half of the threads. It never
 * retries.
 */
#pragma once

#include "system.h"
#include "weight_types.h"

typedef struct Reader Reader;

typedef struct {
    const Matrix *matrix;
    File file;      /* perhaps for direct I/O */
    int64_t offset; /* of the stored rows */
} Placement;

typedef enum { FILLING, FILLED, FAILED, DROPPED } Outcome;

/* The caller zeroes it, sets the first three fields, and keeps it until it has an outcome. */
typedef struct Fill {
    bool prefetch;
    int count;
    const Placement *placements;
    _Atomic Outcome outcome;
    struct Fill *next;
    int at, row, running; /* the next piece, and how many have begun and not ended */
    Outcome trouble;
} Fill;

typedef struct {
    int64_t bytes;
    double read_s, repack_s;
} Totals;

Reader *reader_new(const Kernels *kernels, size_t chunk,
                   int threads);  /* NULL if it lacks memory or threads */
void reader_stop(Reader *reader); /* drops every fill, now and from now on */
void reader_free(Reader *reader);
Totals reader_totals(Reader *reader);

void fill_start(Reader *reader, Fill *fill);
void fill_hurry(Reader *reader, Fill *fill);
void fill_drop(Reader *reader, Fill *fill);
void fill_await(Reader *reader, Fill *fill);
