/* The queue of all reads of streamed weights, behind kernels/read_queue.py.
 *
 * Pieces begin in order. No prefetch begins while a demand waits or runs, or takes over half of the
 * threads. Native matrices are read and repacked here, with no need of the GIL and no retries. Any
 * other piece is handed back to the thread that asked for work.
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

/* One job. The caller zeroes it, sets the fields above `outcome`, and keeps it until it has one. */
typedef struct Fill {
    bool prefetch;
    int count;                   /* of its placements, or else of the caller's own pieces */
    const Placement *placements; /* NULL if the caller runs the pieces */
    const Kernels *kernels;      /* for the placements */
    int64_t ticket;              /* for the caller's pieces */
    _Atomic Outcome outcome;
    struct Fill *next;
    int at, row, running; /* the next piece, and how many have begun and not ended */
    Outcome trouble;
} Fill;

typedef struct {
    int64_t bytes;
    double read_s, repack_s;
} Totals;

Reader *reader_new(size_t chunk, int threads); /* NULL if it lacks memory */
void reader_stop(Reader *reader);              /* drops every fill, now and from now on */
void reader_free(Reader *reader);              /* once no thread serves it */
int reader_threads(const Reader *reader);
Totals reader_totals(Reader *reader);

/* The work of one thread, by its number. Returns -1 once the reader has stopped, or else the ticket
 * of a fill whose next piece the caller must run and then report with reader_end_piece. */
int64_t reader_serve(Reader *reader, int thread);
void reader_end_piece(Reader *reader, int thread, bool succeeded);

void fill_start(Reader *reader, Fill *fill);
void fill_hurry(Reader *reader, Fill *fill);
void fill_drop(Reader *reader, Fill *fill);
void fill_await(Reader *reader, Fill *fill);
